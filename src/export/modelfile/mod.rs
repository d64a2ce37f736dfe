//! Makes the Modelfile with which Ollama imports a GGUF file or a merged model's folder.
//!
//! Ollama builds a prompt from the Modelfile's `template`, except for `gemma4`, whose prompts it builds in its own code.
//! `beside` puts a GGUF file's Modelfile in its place.

mod beside;
mod gemma4;
mod syntax;
mod template;

use std::path::Path;

pub use beside::{check_earlier, replace_earlier};

use self::{syntax::quoted, template::go_template};
use super::commands::template_arguments;
use crate::{data::Encoder, files::file_name};

/// Newer versions of Ollama would run a file's Jinja template in place of the Modelfile's, with arguments of their own
/// choice. They do not if a parser is named. This one leaves the reply as it is, and does not turn thinking on.
const NO_PARSER: &str = "PARSER passthrough\n";

/// What Ollama does with a model by itself.
#[derive(Clone, Copy)]
pub struct Import<'a> {
    /// The model's architecture in llama.cpp, which Ollama goes by too.
    pub architecture: &'a str,
    /// Whether it puts a BOS token before every prompt.
    pub adds_bos: bool,
    /// The largest context with which it computes what the model does, if that is below the model's own.
    pub context_limit: Option<usize>,
}

/// The text of a Modelfile.
#[derive(Clone)]
pub struct Modelfile {
    pub text: String,
    /// A sentence that says why Ollama would not run the model as it was trained, if that is so.
    pub problem: Option<&'static str>,
}

impl Modelfile {
    /// For the GGUF file at `gguf`, beside which it will be.
    pub fn for_file(encoder: &Encoder, gguf: &Path, import: Import) -> Self {
        let mut modelfile = Self::new(from_line(gguf), encoder, import);
        if import.architecture == "qwen3vl" {
            modelfile.problem = Some("Ollama 0.24 cannot load Qwen3-VL without its vision tower: use llama.cpp.");
        }
        modelfile
    }

    /// For the merged model's folder in which it will be.
    pub fn for_folder(encoder: &Encoder, import: Import) -> Self {
        Self::new("FROM .\n".into(), encoder, import)
    }

    fn new(from_line: String, encoder: &Encoder, import: Import) -> Self {
        let mut text = from_line;
        if let Some(system) = &encoder.system_prompt {
            text += &format!("SYSTEM {}\n", quoted(system));
        }

        if let Some(templates) = &encoder.form.prompt_template {
            text += &format!("# It was trained on messages of this form: {}\n", serde_json::json!(templates));
        }

        let prompting = match import.architecture {
            "gemma4" => gemma4::renderer_lines(encoder),
            _ => template_lines(encoder, import),
        };
        text += &prompting.text;

        for &id in &encoder.stops {
            let stop = encoder.tokenizer.decode_with_special_tokens(&[id]);
            text += &format!("PARAMETER stop {}\n", quoted(&stop));
        }
        if let Some(tokens) = import.context_limit {
            text += &format!("PARAMETER num_ctx {tokens}\n");
        }
        // Ollama's default penalty would harm a model that was trained to copy from its prompt.
        text += "PARAMETER repeat_penalty 1\n";
        Self { text, problem: prompting.problem }
    }
}

/// The line that begins the Modelfile of a GGUF file.
fn from_line(gguf: &Path) -> String {
    let source = format!("./{}", file_name(gguf));
    format!("FROM {}\n", quoted(&source))
}

/// The part of a Modelfile that gives Ollama the chat template.
fn template_lines(encoder: &Encoder, import: Import) -> Modelfile {
    let bos = if import.adds_bos { encoder.tokenizer.bos().unwrap_or_default() } else { "" };
    let Some(template) = go_template(encoder, bos) else {
        let problem = "Its chat template cannot be put into Ollama's syntax, so add a TEMPLATE to the Modelfile.";
        return Modelfile { text: String::new(), problem: Some(problem) };
    };

    let mut text = format!("TEMPLATE {}\n", quoted(&template));
    // Only a template that needs arguments suffers if Ollama runs the Jinja one.
    // For gpt-oss, Ollama keeps the template anyway, and chooses the parser that its replies need.
    if !template_arguments(encoder).is_empty() && import.architecture != "gpt-oss" {
        text += NO_PARSER;
    }
    Modelfile { text, problem: None }
}
