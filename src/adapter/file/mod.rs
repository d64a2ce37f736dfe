//! Adapters as PEFT, mlx-lm and llama.cpp store them.
//!
//! A file's every tensor must find its place, and every target its tensors.

pub mod gguf;
mod mlx;
mod peft;
mod peft_config;
mod run;

use std::path::{Path, PathBuf};

use candle_core::{DType, Device, Tensor};
use indexmap::IndexMap;
pub use peft::save;
pub use peft_config::PeftConfig;
pub use run::{ADAPTER, RECORD, STATE, TrainedOn, checkpoint, checkpoints, in_run};

use super::{Adapter, Host};
use crate::{
    error::{Result, bail, input_error},
    files::{Progress, Repo, TensorFile, file_name, read_json},
    graph::Parameter,
    ops::all_finite,
    text::{display_path, list, plural, quote},
};

pub const CONFIG: &str = "adapter_config.json";
pub const WEIGHTS: &str = "adapter_model.safetensors";

/// An adapter's files on disk.
pub enum Files {
    Gguf(PathBuf),
    Safetensors { config: PathBuf, weights: PathBuf },
}

impl Files {
    /// From a file, a folder or a hub id.
    pub fn find(name: &str, progress: Progress) -> Result<Self> {
        let path = Path::new(name);
        if path.is_absolute() && path.is_file() {
            return match path.extension().and_then(|extension| extension.to_str()) {
                Some("gguf") => Ok(Self::Gguf(path.into())),
                Some("safetensors") => {
                    Ok(Self::Safetensors { config: path.with_file_name(CONFIG), weights: path.into() })
                }
                Some("bin" | "pt" | "pth" | "ckpt" | "pkl") => Err(pickle(path)),
                _ if file_name(path) == CONFIG => Self::find(&path.with_file_name("").to_string_lossy(), progress),
                _ => bail!("{} is no adapter: give its folder, or a .safetensors or .gguf file", display_path(path)),
            };
        }
        let repo = Repo::open(name)?;
        let config = repo.get(CONFIG, progress)?;
        for candidate in [WEIGHTS, "adapters.safetensors"] {
            if let Some(weights) = repo.find(candidate, progress)? {
                return Ok(Self::Safetensors { config, weights });
            }
        }
        Err(repo
            .find("adapter_model.bin", progress)?
            .map_or_else(|| input_error!("{} has no {WEIGHTS}", display_path(path)), |file| pickle(&file)))
    }

    /// The model that the adapter says it was made for.
    pub fn base_model(&self) -> Option<String> {
        let Self::Safetensors { config, .. } = self else { return None };
        let config: serde_json::Value = read_json(config).ok()?;
        Some(config.get("base_model_name_or_path").or(config.get("model"))?.as_str()?.to_owned())
            .filter(|name| !name.is_empty())
    }

    /// Copies a PEFT adapter's two files into a folder.
    pub fn copy_to(&self, folder: &Path) -> Result<()> {
        let Self::Safetensors { config, weights } = self else { return Ok(()) };
        crate::files::copy(config, &folder.join(CONFIG))?;
        crate::files::copy(weights, &folder.join(WEIGHTS))
    }

    /// With `trained`, its parameters take gradients.
    pub fn load(&self, host: &Host, device: &Device, trained: bool) -> Result<Adapter> {
        let (path, tensors, settings) = match self {
            Self::Gguf(path) => {
                return gguf::read(path, host, device).map_err(|error| error.within(display_path(path)));
            }
            Self::Safetensors { config, weights } => {
                (weights, TensorFile::open(weights)?, read_json::<serde_json::Value>(config)?)
            }
        };
        let read = |name: String| tensors.read(&name).map(|tensor| (name, tensor));
        let mut unplaced =
            Unplaced { tensors: tensors.names().into_iter().map(read).collect::<Result<_>>()?, device, trained };
        let reader = if settings.get("lora_parameters").is_some() || settings.get("fine_tune_type").is_some() {
            mlx::read
        } else {
            peft::read
        };
        let adapter = reader(settings, host, &mut unplaced).and_then(|adapter| unplaced.finish(adapter));
        Ok(Adapter {
            base_model: self.base_model(),
            ..adapter.map_err(|error| error.within(display_path(&path.with_file_name(""))))?
        })
    }
}

fn pickle(path: &Path) -> crate::Error {
    input_error!("{} is a pickle, which can run code when it is opened", display_path(path))
        .note("If you trust it, load it in PEFT and save it with `save_pretrained(folder, safe_serialization=True)`.")
}

fn typed<T: serde::de::DeserializeOwned>(settings: serde_json::Value) -> Result<T> {
    serde_path_to_error::deserialize(settings)
        .map_err(|error| input_error!("{CONFIG}: {}", crate::text::clip(&error.to_string(), 300)))
}

/// A file's tensors that have not found their place yet.
struct Unplaced<'a> {
    tensors: IndexMap<String, Tensor>,
    device: &'a Device,
    trained: bool,
}

impl Unplaced<'_> {
    fn shape(&self, name: &str) -> Option<&[usize]> {
        self.tensors.get(name).map(Tensor::dims)
    }

    /// The tensor in f32 on the device, if it has this shape and is finite.
    fn take(&mut self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let Some(tensor) = self.tensors.swap_remove(name) else {
            bail!("it has no tensor {}: it is incomplete, or was made for another model", quote(name));
        };
        if tensor.dims() != shape || shape.contains(&0) {
            bail!(
                "{} has the shape {:?}, and this model needs {shape:?}: it was made for another model",
                quote(name),
                tensor.dims()
            );
        }
        let tensor = tensor.to_dtype(DType::F32)?;
        if !all_finite(&tensor)? {
            bail!("{} holds NaN or infinite values", quote(name));
        }
        Ok(tensor.to_device(self.device)?)
    }

    fn parameter(&mut self, name: &str, shape: &[usize]) -> Result<Parameter> {
        Parameter::holding(name, &self.take(name, shape)?, self.trained)
    }

    fn finish(&self, adapter: Adapter) -> Result<Adapter> {
        if !self.tensors.is_empty() {
            let mut names: Vec<_> = self.tensors.keys().collect();
            names.sort();
            bail!(
                "{} found no place in this model, such as {}; was it made for another?",
                plural(names.len(), "tensor"),
                list(names.iter().take(2))
            );
        }
        if adapter.parts.is_empty() {
            bail!("it adapts no module of this model");
        }
        Ok(adapter.sorted())
    }
}
