//! Finds an adapter's files, detects their format, and loads them with that format's reader. Pickle files are refused,
//! because opening one can run code.

use std::path::{Path, PathBuf};

use candle_core::Device;

use super::{
    gguf, mlx,
    peft::{self, WEIGHTS},
    pending::PendingTensors,
};
use crate::{
    adapter::{
        Adapter, BaseModules,
        peft_config::{CONFIG, unimplemented_option},
    },
    error::{Error, Result, bail, input_error},
    files::{Repo, TensorFile, copy, file_name, read_json},
    report::Reporter,
    text::display_path,
};

/// An adapter's files on disk.
pub enum AdapterFiles {
    /// llama.cpp's single file.
    Gguf(PathBuf),
    /// PEFT's or mlx-lm's pair of files.
    Safetensors { config: PathBuf, weights: PathBuf },
}

impl AdapterFiles {
    /// Finds an adapter from the absolute path of a file or folder, or from a hub id, in which case it may be
    /// downloaded.
    pub fn find(name: &str, reporter: &dyn Reporter) -> Result<Self> {
        let path = Path::new(name);
        if path.is_absolute() && path.is_file() {
            return match path.extension().and_then(|extension| extension.to_str()) {
                Some("gguf") => Ok(Self::Gguf(path.into())),
                Some("safetensors") => {
                    Ok(Self::Safetensors { config: path.with_file_name(CONFIG), weights: path.into() })
                }
                Some("bin" | "pt" | "pth" | "ckpt" | "pkl") => Err(pickle_error(path)),
                _ if file_name(path) == CONFIG => Self::find(&path.with_file_name("").to_string_lossy(), reporter),
                _ => {
                    bail!("{} is not an adapter: give its folder, or a .safetensors or .gguf file", display_path(path))
                }
            };
        }
        let repo = Repo::open(name)?;
        let config = repo.get(CONFIG, reporter)?;
        for candidate in [WEIGHTS, "adapters.safetensors"] {
            if let Some(weights) = repo.find(candidate, reporter)? {
                return Ok(Self::Safetensors { config, weights });
            }
        }
        Err(repo
            .find("adapter_model.bin", reporter)?
            .map_or_else(|| input_error!("{} has no {WEIGHTS}", display_path(path)), |file| pickle_error(&file)))
    }

    /// The model that the adapter says it was made for.
    pub fn base_model(&self) -> Option<String> {
        let Self::Safetensors { config, .. } = self else { return None };
        let config: serde_json::Value = read_json(config).ok()?;
        Some(config.get("base_model_name_or_path").or(config.get("model"))?.as_str()?.to_owned())
            .filter(|name| !name.is_empty())
    }

    /// The revision of its model that the adapter says it was made for.
    pub fn base_revision(&self) -> Option<String> {
        let Self::Safetensors { config, .. } = self else { return None };
        Some(read_json::<serde_json::Value>(config).ok()?["revision"].as_str()?.to_owned())
            .filter(|name| !name.is_empty())
    }

    /// The number of tokens in the whole embedding or head that it holds, if it holds one.
    pub fn vocabulary(&self) -> Option<usize> {
        let Self::Safetensors { weights, .. } = self else { return None };
        const WRAPPER_NAMES: [&str; 5] = ["weight", "base_layer", "token_adapter", "modules_to_save", "default"];
        let is_table = |name: &String| {
            let mut parts = name.rsplit('.').skip_while(|part| WRAPPER_NAMES.contains(part));
            name.ends_with(".weight")
                && parts.next().is_some_and(|part| ["embed_tokens", "wte", "lm_head"].contains(&part))
        };
        let file = TensorFile::open(weights).ok()?;
        file.layout(&file.names().into_iter().find(is_table)?).ok()?.1.first().copied()
    }

    /// Copies a PEFT adapter's two files into a folder.
    pub fn copy_to(&self, folder: &Path) -> Result<()> {
        let Self::Safetensors { config, weights } = self else { return Ok(()) };
        copy(config, &folder.join(CONFIG))?;
        copy(weights, &folder.join(WEIGHTS))
    }

    /// Loads the adapter onto a device, checking it against the base model's modules. With `trainable`, its parameters
    /// take gradients.
    pub fn load(&self, base_modules: &BaseModules, device: &Device, purpose: Purpose) -> Result<Adapter> {
        let (path, tensors, settings) = match self {
            Self::Gguf(path) => {
                return gguf::read(path, base_modules, device).map_err(|error| error.within(display_path(path)));
            }
            Self::Safetensors { config, weights } => {
                (weights, TensorFile::open(weights)?, read_json::<serde_json::Value>(config)?)
            }
        };
        let read = |name: String| tensors.read(&name).map(|tensor| (name, tensor));
        let (ignored_tensors, names): (Vec<_>, Vec<_>) =
            tensors.names().into_iter().partition(|name| base_modules.is_not_loaded(name));
        let trainable = purpose == Purpose::Training;
        let mut pending =
            PendingTensors { tensors: names.into_iter().map(read).collect::<Result<_>>()?, device, trainable };
        let reader = if settings.get("lora_parameters").is_some() || settings.get("fine_tune_type").is_some() {
            mlx::read
        } else {
            peft::read
        };
        let unimplemented = unimplemented_option(&settings);
        let adapter = reader(settings, base_modules, &mut pending).and_then(|adapter| pending.finish(adapter));
        let adapter = adapter.map_err(|error| {
            unimplemented.map_or(error.clone(), |cause| {
                cause.note(format_args!("Loading it without that option failed: {error}."))
            })
        });
        Ok(Adapter {
            base_model: self.base_model(),
            base_revision: self.base_revision(),
            ignored_tensors,
            ..adapter.map_err(|error| error.within(display_path(&path.with_file_name(""))))?
        })
    }
}

/// What an adapter is loaded for. Only one that is to be trained has parameters that take gradients.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Inference,
    Training,
}

fn pickle_error(path: &Path) -> Error {
    input_error!("{} is a pickle, which can run code when it is opened", display_path(path))
        .note("If you trust it, load it in PEFT and save it with `save_pretrained(folder, safe_serialization=True)`.")
}
