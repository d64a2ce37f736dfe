//! The shell commands that serve an export. A command is given only if its program runs the export as it was trained.
//!
//! `tests/peer` runs the commands for llama.cpp and Ollama. A command that it does not run ends in `# untried`.

use std::path::Path;

use serde_json::{Map, Value, json};

use super::{lora::PeftContents, vllm};
use crate::{
    adapter::file::{CHAT_TEMPLATE, gguf_names::architecture},
    data::{ENABLE_THINKING, Encoder, is_thinking_off_by_default},
    model::Model,
    text::{display_path, shell_word},
};

const UNTRIED: &str = "  # untried";

/// A path as one word of a shell command.
fn path_word(path: &Path) -> String {
    shell_word(&display_path(path))
}

/// A flag with a template's arguments, or nothing if there are none.
fn arguments_flag(flag: &str, arguments: &Map<String, Value>) -> String {
    if arguments.is_empty() {
        return String::new();
    }
    format!(" {flag} {}", shell_word(&json!(arguments).to_string()))
}

/// The arguments that llama.cpp and Ollama must give the template. Both turn thinking on unless they are told not to.
pub fn template_arguments(encoder: &Encoder) -> Map<String, Value> {
    let mut arguments = encoder.template_args.clone();
    if let Some(source) = encoder.template_source()
        && !arguments.contains_key(ENABLE_THINKING)
    {
        let mut variables = encoder.tokenizer.specials.clone();
        variables.extend(arguments.clone());
        if is_thinking_off_by_default(source, &variables) {
            arguments.insert(ENABLE_THINKING.into(), false.into());
        }
    }
    arguments
}

/// For a PEFT adapter that vLLM can load.
pub fn vllm_with_adapter(model: &Model, encoder: &Encoder, out: &Path, contents: &PeftContents) -> String {
    let base = path_word(model.name().unwrap_or_default().as_ref());
    let mut command = format!("vllm serve {base} --enable-lora {}", vllm::adapter_flags(model, out, contents));
    if let Some(commit) = model.revision() {
        command += &format!(" --revision {commit}");
    }
    if encoder.own_template.is_some() {
        command += &format!(" --chat-template {}", path_word(&out.join(CHAT_TEMPLATE)));
    }
    command += &arguments_flag("--default-chat-template-kwargs", &encoder.template_args);
    command + UNTRIED
}

/// For any PEFT adapter.
pub fn loradeck_with_adapter(model: &Model, out: &Path) -> String {
    let mut base = display_path(model.name().unwrap_or_default().as_ref());
    if let Some(commit) = model.revision() {
        base += &format!("@{commit}");
    }
    let named_adapter = format!("mix={}", display_path(out));
    format!("loradeck serve --model {} --adapter {}", shell_word(&base), shell_word(&named_adapter))
}

/// For a GGUF adapter. The user puts the base model's file in place of `BASE.gguf`.
pub fn gguf_adapter(encoder: &Encoder, out: &Path) -> String {
    let mut command = format!("llama-server --model BASE.gguf --lora {} --jinja", path_word(out));
    // llama.cpp takes a whole file for the template, so one that is a key of a JSON file is given as text.
    if let Some(file) = &encoder.own_template_file
        && file.extension().is_none_or(|ending| ending != "json")
    {
        command += &format!(" --chat-template-file {}", path_word(file));
    } else if let Some(template) = &encoder.own_template {
        command += &format!(" --chat-template {}", shell_word(template));
    }
    command + &arguments_flag("--chat-template-kwargs", &template_arguments(encoder))
}

/// For a merged model. With `needs_f32`, a server must not round it.
pub fn merged(model: &Model, encoder: &Encoder, out: &Path, needs_f32: bool) -> String {
    if !model.is_standard() {
        return format!("loradeck generate --model {} --prompt TEXT", path_word(out));
    }

    let dtype = if needs_f32 { " --dtype float32" } else { "" };
    let arguments = arguments_flag("--default-chat-template-kwargs", &encoder.template_args);
    format!("vllm serve {}{dtype}{arguments}{UNTRIED}", path_word(out))
}

/// For a whole GGUF model.
pub fn gguf(encoder: &Encoder, out: &Path, context_limit: Option<usize>) -> String {
    let context = context_limit.map(|tokens| format!(" --ctx-size {tokens}")).unwrap_or_default();
    let arguments = arguments_flag("--chat-template-kwargs", &template_arguments(encoder));
    format!("llama-server --model {} --jinja{context}{arguments}", path_word(out))
}

/// For a GGUF model's Modelfile. Ollama has its own code for some architectures, and has been run with these two.
pub fn ollama(model: &Model, modelfile: &Path) -> String {
    let command = format!("ollama create mix -f {}", path_word(modelfile));
    let is_tried = matches!(architecture(&model.base_modules), Ok("llama" | "granite"));
    if is_tried { command } else { command + UNTRIED }
}
