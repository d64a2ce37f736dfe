//! Finds an adapter's files, detects their format, and loads them with that format's reader. Pickle files are refused,
//! because opening one can run code.

use std::path::{Path, PathBuf};

use candle_core::Device;
use indexmap::IndexMap;
use serde_json::Value;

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
            return Self::of_file(path, reporter);
        }

        let repo = Repo::open(name)?;
        let config = repo.get(CONFIG, reporter)?;
        // The second name is mlx-lm's.
        for candidate in [WEIGHTS, "adapters.safetensors"] {
            if let Some(weights) = repo.find(candidate, reporter)? {
                return Ok(Self::Safetensors { config, weights });
            }
        }

        match repo.find("adapter_model.bin", reporter)? {
            Some(pickle) => Err(pickle_error(&pickle)),
            None => bail!("{} has no {WEIGHTS}", display_path(path)),
        }
    }

    /// Finds an adapter from the path of one of its files.
    fn of_file(path: &Path, reporter: &dyn Reporter) -> Result<Self> {
        if file_name(path) == CONFIG {
            let folder = path.with_file_name("");
            return Self::find(&folder.to_string_lossy(), reporter);
        }

        match path.extension().and_then(|extension| extension.to_str()) {
            Some("gguf") => Ok(Self::Gguf(path.into())),
            Some("safetensors") => Ok(Self::Safetensors { config: path.with_file_name(CONFIG), weights: path.into() }),
            Some("bin" | "pt" | "pth" | "ckpt" | "pkl") => Err(pickle_error(path)),
            _ => bail!("{} is not an adapter: give its folder, or a .safetensors or .gguf file", display_path(path)),
        }
    }

    /// The JSON of its config, if it has one that can be read.
    fn settings(&self) -> Option<Value> {
        let Self::Safetensors { config, .. } = self else { return None };
        read_json(config).ok()
    }

    /// The model that the adapter says it was made for.
    pub fn base_model(&self) -> Option<String> {
        let settings = self.settings()?;
        // The first key is PEFT's, and the second is mlx-lm's.
        let name = settings.get("base_model_name_or_path").or(settings.get("model"))?;
        non_empty_text(name)
    }

    /// The revision of its model that the adapter says it was made for.
    pub fn base_revision(&self) -> Option<String> {
        non_empty_text(&self.settings()?["revision"])
    }

    /// The number of tokens in the whole embedding or head that it holds, if it holds one.
    pub fn vocabulary(&self) -> Option<usize> {
        let Self::Safetensors { weights, .. } = self else { return None };
        let file = TensorFile::open(weights).ok()?;
        let table = file.names().into_iter().find(|name| is_whole_table(name))?;
        let shape = file.shape(&table).ok()?;
        shape.first().copied()
    }

    /// Copies its config and its weights into a folder, under PEFT's names. A GGUF file is not copied.
    pub fn copy_to(&self, folder: &Path) -> Result<()> {
        let Self::Safetensors { config, weights } = self else { return Ok(()) };
        copy(config, &folder.join(CONFIG))?;
        copy(weights, &folder.join(WEIGHTS))
    }

    /// Loads the adapter onto a device, checking it against the base model's modules.
    pub fn load(&self, base_modules: &BaseModules, device: &Device, purpose: Purpose) -> Result<Adapter> {
        let (config, weights) = match self {
            Self::Gguf(path) => {
                return gguf::read(path, base_modules, device).map_err(|error| error.within(display_path(path)));
            }
            Self::Safetensors { config, weights } => (config, weights),
        };
        let file = TensorFile::open(weights)?;
        let settings: Value = read_json(config)?;

        let mut tensors = IndexMap::new();
        let mut ignored_tensors = Vec::new();
        for name in file.names() {
            // An adapter may also change parts of the model that we do not load, such as a vision tower.
            if base_modules.is_not_loaded(&name) {
                ignored_tensors.push(name);
            } else {
                let tensor = file.read(&name)?;
                tensors.insert(name, tensor);
            }
        }

        let pending = PendingTensors { tensors, device, trainable: purpose == Purpose::Training };
        // Some options matter only if loading fails, and are then the likely cause.
        let likely_cause = unimplemented_option(&settings);
        let adapter = match read_adapter(settings, base_modules, pending) {
            Ok(adapter) => adapter,
            Err(mut error) => {
                if let Some(cause) = likely_cause {
                    error = cause.note(format_args!("Loading it without that option failed: {error}."));
                }
                let folder = weights.with_file_name("");
                return Err(error.within(display_path(&folder)));
            }
        };
        Ok(Adapter { base_model: self.base_model(), base_revision: self.base_revision(), ignored_tensors, ..adapter })
    }
}

/// Builds an adapter from all of a file's tensors, with the reader for the library that wrote its config.
fn read_adapter(settings: Value, base_modules: &BaseModules, mut file: PendingTensors) -> Result<Adapter> {
    let is_mlx = settings.get("lora_parameters").is_some() || settings.get("fine_tune_type").is_some();
    let adapter = if is_mlx {
        mlx::read(settings, base_modules, &mut file)?
    } else {
        peft::read(settings, base_modules, &mut file)?
    };
    file.finish(adapter)
}

fn non_empty_text(value: &Value) -> Option<String> {
    value.as_str().filter(|text| !text.is_empty()).map(String::from)
}

/// Whether a tensor's name is that of the whole weight of an embedding or a head, in any of PEFT's wrappers.
fn is_whole_table(name: &str) -> bool {
    const WRAPPER_NAMES: [&str; 5] = ["weight", "base_layer", "token_adapter", "modules_to_save", "default"];
    const TABLES: [&str; 3] = ["embed_tokens", "wte", "lm_head"];

    let module = name.rsplit('.').find(|part| !WRAPPER_NAMES.contains(part));
    name.ends_with(".weight") && module.is_some_and(|module| TABLES.contains(&module))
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
