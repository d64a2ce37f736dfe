//! The options of an export. The doc comments on the enums' variants are `--help` text.

use std::path::PathBuf;

use candle_core::DType;
use serde::{Deserialize, Serialize};

use crate::infer::PromptFormat;

/// The kind of file or folder to write.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Format {
    /// One plain LoRA in PEFT's layout
    Peft,
    /// A whole Hugging Face model folder
    Merged,
    /// One LoRA file for llama.cpp
    GgufAdapter,
    /// The whole model as one file, for llama.cpp and Ollama
    Gguf,
}

impl Format {
    /// Whether it is one file, and not a folder.
    pub fn is_file(self) -> bool {
        matches!(self, Self::GgufAdapter | Self::Gguf)
    }
}

/// How a GGUF file stores the model's matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Quant {
    F32,
    F16,
    Bf16,
    /// 8.5 bits for each weight
    #[value(name = "q8_0")]
    Q8_0,
    /// About 5 bits for each weight
    #[value(name = "q4_k_m")]
    #[serde(rename = "q4_k_m")]
    Q4KM,
}

impl Quant {
    /// Its floating-point type, or `None` if it is quantised.
    pub fn precision(self) -> Option<Precision> {
        match self {
            Self::F32 => Some(Precision::F32),
            Self::F16 => Some(Precision::F16),
            Self::Bf16 => Some(Precision::Bf16),
            Self::Q8_0 | Self::Q4KM => None,
        }
    }
}

/// The dtype of the exported tensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    F32,
    F16,
    Bf16,
}

impl From<Precision> for DType {
    fn from(precision: Precision) -> Self {
        match precision {
            Precision::F32 => Self::F32,
            Precision::F16 => Self::F16,
            Precision::Bf16 => Self::BF16,
        }
    }
}

impl From<Precision> for Quant {
    fn from(precision: Precision) -> Self {
        match precision {
            Precision::F32 => Self::F32,
            Precision::F16 => Self::F16,
            Precision::Bf16 => Self::Bf16,
        }
    }
}

/// The options of one export.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Request {
    pub format: Format,
    /// The absolute path of the folder or file to write.
    pub out: PathBuf,
    /// By default an adapter is f32. A merged model keeps the dtype of its weights, unless rounding to it would lose
    /// too much of the mix.
    pub dtype: Option<Precision>,
    /// For [`Format::Gguf`] only.
    pub quant: Option<Quant>,
    /// Whether to replace an earlier export at `out`.
    pub force: bool,
}

impl Request {
    /// How a GGUF model is stored: as `quant` or `dtype` says, or else in q8_0. It is `None` for the other formats.
    pub fn quant(&self) -> Option<Quant> {
        if self.format != Format::Gguf {
            return None;
        }
        let chosen = self.quant.or(self.dtype.map(Quant::from));
        Some(chosen.unwrap_or(Quant::Q8_0))
    }

    /// The floating-point type that it asks for. It is `None` for a quantised file, and for a format's default.
    pub(super) fn float_dtype(&self) -> Option<DType> {
        let precision = match self.quant() {
            Some(quant) => quant.precision(),
            None => self.dtype,
        };
        precision.map(DType::from)
    }

    /// Whether it asks for a GGUF model in quantised blocks.
    pub(super) fn is_quantized(&self) -> bool {
        self.quant().is_some_and(|quant| quant.precision().is_none())
    }
}

/// What must be known to prompt an export as it was trained.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Provenance {
    /// The base model's commit, if it came from the hub.
    pub revision: Option<String>,
    /// Its `chat_template` is `auto` for the base model's, `none`, or the name of the file in the export.
    pub prompt: PromptFormat,
}
