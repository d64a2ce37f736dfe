//! What to export, and the report of a finished export. The doc comments on the enums' variants are `--help` text.

use std::path::PathBuf;

use candle_core::DType;
use serde::{Deserialize, Serialize};

use crate::text::display_path;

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
        [Self::F32, Self::F16, Self::BF16][precision as usize]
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
    /// Whether to replace an earlier export at `out`.
    pub force: bool,
}

/// The report of a finished export, which `--json` prints as it is.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Exported {
    pub path: PathBuf,
    pub format: Format,
    /// The largest difference between a logit of the export, loaded again, and of the live mix, on a built-in text.
    pub max_logit_difference: f32,
    /// Shell commands that serve the export, such as `vllm serve …`.
    pub serve: Vec<String>,
    /// Says how much of the mix is lost, or would have been, by rounding a merged model to 16 bits.
    pub warning: Option<String>,
}

impl std::fmt::Display for Exported {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let path = display_path(&self.path);
        let difference = self.max_logit_difference;
        write!(
            f,
            "exported {path}\nLoaded again, its logits differ from the live mix's by at most {difference:.1e}.\n"
        )?;
        if let Some(warning) = &self.warning {
            writeln!(f, "{warning}")?;
        } else if difference > 1e-2 {
            f.write_str("Rounding to 16 bits commonly gives up to 1; in f32 it should be below 0.01.\n")?;
        }
        f.write_str("To serve it:")?;
        self.serve.iter().try_for_each(|command| write!(f, "\n  {command}"))
    }
}
