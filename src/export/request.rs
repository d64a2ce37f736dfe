//! What to export, and the report of a finished export. The doc comments on the enums' variants are `--help` text.

use std::path::PathBuf;

use candle_core::DType;
use serde::{Deserialize, Serialize};

use crate::{
    adapter::file::PromptFormat,
    config::TemplateChoice,
    text::{display_path, one_line},
};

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
    /// The plain type that it is, unless it is in blocks.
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
    /// For [`Format::Gguf`] only.
    pub quant: Option<Quant>,
    /// Whether to replace an earlier export at `out`.
    pub force: bool,
}

impl Request {
    /// How a GGUF model is stored: as `quant` or `dtype` says, or else in q8_0.
    pub fn quant(&self) -> Option<Quant> {
        let plain = self.dtype.map(|dtype| [Quant::F32, Quant::F16, Quant::Bf16][dtype as usize]);
        (self.format == Format::Gguf).then(|| self.quant.or(plain).unwrap_or(Quant::Q8_0))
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

/// The report of a finished export, which `--json` prints as it is.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Exported {
    pub path: PathBuf,
    pub format: Format,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub quant: Option<Quant>,
    /// Where the Modelfile of a GGUF model was written.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub modelfile: Option<PathBuf>,
    /// The largest difference between a logit of the export, loaded again, and of the live mix, on a built-in text.
    pub max_logit_difference: f32,
    /// Shell commands that serve the export, such as `vllm serve …`. One that was never run ends in a comment that says so.
    pub serve: Vec<String>,
    /// Says how much of the mix is lost, or would have been, by rounding a merged model to 16 bits, and where
    /// llama.cpp differs from the model.
    pub warning: Option<String>,
    #[serde(flatten)]
    pub provenance: Provenance,
}

impl Exported {
    /// One line that says what was done.
    pub fn title(&self) -> String {
        format!("exported {}", display_path(&self.path))
    }
}

impl std::fmt::Display for Exported {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let difference = self.max_logit_difference;
        writeln!(f, "Loaded again, its logits differ from the live mix's by at most {difference:.1e}.")?;
        let usual = match self.quant {
            Some(Quant::Q8_0) => Some("Quantising to q8_0 commonly gives up to 2; in f32 it should be below 0.01."),
            Some(Quant::Q4KM) => Some("Quantising to q4_k_m commonly gives up to 10; in f32 it should be below 0.01."),
            _ => (self.warning.is_none() && difference > 1e-2)
                .then_some("Rounding to 16 bits commonly gives up to 1; in f32 it should be below 0.01."),
        };
        usual.into_iter().chain(self.warning.as_deref()).try_for_each(|line| writeln!(f, "{line}"))?;
        let Provenance { revision, prompt } = &self.provenance;
        match (prompt.chat_template.clone().into(), self.format) {
            (TemplateChoice::Auto, _) => writeln!(f, "Its chat template is the base model's."),
            (TemplateChoice::None, _) => writeln!(f, "It takes plain text, with no chat template."),
            (TemplateChoice::File(_), Format::GgufAdapter) => {
                writeln!(f, "It has a chat template of its own, in its metadata. llama.cpp needs it as a file.")
            }
            (TemplateChoice::File(_), Format::Gguf) => {
                writeln!(f, "It has a chat template of its own, in its metadata.")
            }
            (TemplateChoice::ChatMl, _) => writeln!(f, "Its chat template is ChatML."),
            (TemplateChoice::File(file), _) => writeln!(f, "It has a chat template of its own, in {}.", file.display()),
        }?;
        if !prompt.template_args.is_empty() {
            writeln!(f, "Give the template these arguments: {}", serde_json::json!(prompt.template_args))?;
        }
        prompt
            .system_prompt
            .iter()
            .try_for_each(|text| writeln!(f, "Give it this system prompt: {}", one_line(text)))?;
        revision.iter().try_for_each(|commit| writeln!(f, "Its base is at revision {commit}."))?;
        if self.format == Format::Merged {
            f.write_str("For llama.cpp or Ollama, `--format gguf` is the surer way.\n")?;
        }
        f.write_str("To serve it:")?;
        self.serve.iter().try_for_each(|command| write!(f, "\n  {command}"))
    }
}
