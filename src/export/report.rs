//! The report of a finished export, and its text for the user.

use std::{fmt, path::PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::request::{Format, Provenance, Quant};
use crate::{
    config::TemplateChoice,
    text::{display_path, figure},
};

/// The largest difference in a logit that an export in f32 should have.
const F32_LOGIT_DIFFERENCE: f32 = 1e-2;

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
    /// Says how much of the mix is lost, or would have been, by rounding a merged model to 16 bits, where
    /// llama.cpp differs from the model, which program cannot serve it, and which earlier files have been kept.
    pub warning: Option<String>,
    #[serde(flatten)]
    pub provenance: Provenance,
}

impl Exported {
    /// One line that says what was done.
    pub fn title(&self) -> String {
        format!("exported {}", display_path(&self.path))
    }

    /// A sentence that says which difference in the logits is usual, if the user needs one.
    fn usual_difference(&self) -> Option<&'static str> {
        match self.quant {
            Some(Quant::Q8_0) => {
                Some("Quantising to q8_0 commonly gives a difference of up to 2; in f32 it should be below 0.01.")
            }
            Some(Quant::Q4KM) => {
                Some("Quantising to q4_k_m commonly gives a difference of up to 10; in f32 it should be below 0.01.")
            }
            _ if self.warning.is_none() && self.max_logit_difference > F32_LOGIT_DIFFERENCE => {
                Some("Rounding to 16 bits commonly gives a difference of up to 1; in f32 it should be below 0.01.")
            }
            _ => None,
        }
    }

    /// A sentence for each other part of the prompt format, which says whether a caller must supply it.
    fn rest_of_prompt(&self) -> Vec<String> {
        let prompt = &self.provenance.prompt;
        let is_model = matches!(self.format, Format::Merged | Format::Gguf);
        let is_built_in = is_model && prompt.template() != TemplateChoice::None;
        let verb = if is_built_in { "Built into it:" } else { "Give it" };

        let mut sentences = Vec::new();
        if !prompt.template_args.is_empty() {
            sentences.push(format!("{verb} the template's arguments {}", json!(prompt.template_args)));
        }
        if let Some(text) = &prompt.system_prompt {
            sentences.push(format!("{verb} the system prompt {}", json!(text)));
        }
        if let Some(templates) = &prompt.form.prompt_template {
            // A chat template cannot fill a form that has several fields.
            let verb = if prompt.form.frame_of_plain_message().is_some() { verb } else { "Give it" };
            sentences.push(format!("{verb} the form {} for each message", json!(templates)));
        }
        sentences
    }

    /// A sentence that says which chat template it has, and where.
    fn chat_template(&self) -> String {
        match self.provenance.prompt.template() {
            TemplateChoice::Auto => "Its chat template is the base model's.".into(),
            TemplateChoice::None => "It takes plain text, with no chat template.".into(),
            TemplateChoice::ChatMl => "Its chat template is ChatML.".into(),
            TemplateChoice::File(file) => match self.format {
                Format::GgufAdapter => {
                    "It has a chat template of its own, in its metadata. llama.cpp needs it as a file.".into()
                }
                Format::Gguf => "It has a chat template of its own, in its metadata.".into(),
                Format::Peft | Format::Merged => format!("It has a chat template of its own, in {}.", file.display()),
            },
        }
    }
}

impl fmt::Display for Exported {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let difference = figure(self.max_logit_difference.into());
        writeln!(f, "Loaded again, its logits differ from the live mix's by at most {difference}.")?;
        if let Some(usual) = self.usual_difference() {
            writeln!(f, "{usual}")?;
        }
        if let Some(warning) = &self.warning {
            writeln!(f, "{warning}")?;
        }

        writeln!(f, "{}", self.chat_template())?;
        for sentence in self.rest_of_prompt() {
            writeln!(f, "{sentence}")?;
        }
        if let Some(commit) = &self.provenance.revision {
            writeln!(f, "Its base is at revision {commit}.")?;
        }

        if self.format == Format::Merged {
            writeln!(f, "For llama.cpp or Ollama, use `--format gguf`.")?;
        }
        write!(f, "To serve it:")?;
        for command in &self.serve {
            write!(f, "\n  {command}")?;
        }
        Ok(())
    }
}
