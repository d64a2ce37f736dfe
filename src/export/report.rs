//! The report of a finished export, and its text for the user.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::request::{Format, Provenance, Quant};
use crate::{
    config::TemplateChoice,
    text::{display_path, figure, one_line},
};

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
        writeln!(f, "Loaded again, its logits differ from the live mix's by at most {}.", figure(difference.into()))?;
        let usual = match self.quant {
            Some(Quant::Q8_0) => {
                Some("Quantising to q8_0 commonly gives a difference of up to 2; in f32 it should be below 0.01.")
            }
            Some(Quant::Q4KM) => {
                Some("Quantising to q4_k_m commonly gives a difference of up to 10; in f32 it should be below 0.01.")
            }
            _ => (self.warning.is_none() && difference > 1e-2).then_some(
                "Rounding to 16 bits commonly gives a difference of up to 1; in f32 it should be below 0.01.",
            ),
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
            f.write_str("For llama.cpp or Ollama, `--format gguf` is more reliable.\n")?;
        }
        f.write_str("To serve it:")?;
        self.serve.iter().try_for_each(|command| write!(f, "\n  {command}"))
    }
}
