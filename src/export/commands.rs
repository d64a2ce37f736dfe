//! The shell commands that serve an export.
//!
//! `tests/peer` runs the commands for llama.cpp and Ollama. A command that it does not run ends in `# untried`.

use std::path::Path;

use crate::{
    adapter::file::{CHAT_TEMPLATE, gguf_names::architecture},
    data::Encoder,
    model::Model,
    text::{display_path, shell_word},
};

const UNTRIED: &str = "  # untried";

fn word(path: &Path) -> String {
    shell_word(&display_path(path))
}

/// The commands for a PEFT adapter of this `rank`.
pub fn peft(model: &Model, encoder: &Encoder, out: &Path, rank: usize) -> Vec<String> {
    let base = word(model.name().unwrap_or_default().as_ref());
    let named = shell_word(&format!("mix={}", display_path(out)));
    if !model.is_standard() {
        return vec![format!("loradeck generate --model {base} --adapter {named} --prompt TEXT")];
    }
    // vLLM accepts only these values for `--max-lora-rank` above its default of 16.
    let max_rank = [32, 64, 128, 256, 320, 512].into_iter().find(|&max_rank| max_rank >= rank).unwrap_or(rank);
    let mut flags = if rank > 16 { format!(" --max-lora-rank {max_rank}") } else { String::new() };
    flags.extend(model.revision().map(|commit| format!(" --revision {commit}")));
    if encoder.own_template.is_some() {
        flags += &format!(" --chat-template {}", word(&out.join(CHAT_TEMPLATE)));
    }
    vec![format!("vllm serve {base} --enable-lora --lora-modules {named}{flags}{UNTRIED}")]
}

pub fn gguf_adapter(encoder: &Encoder, out: &Path) -> Vec<String> {
    let template = encoder.own_template_file.iter().map(|file| format!(" --jinja --chat-template-file {}", word(file)));
    vec![format!("llama-server --model BASE.gguf --lora {}{}", word(out), template.collect::<String>())]
}

/// For a merged model. With `needs_f32`, a server must not round it.
pub fn merged(model: &Model, out: &Path, needs_f32: bool) -> Vec<String> {
    if !model.is_standard() {
        return vec![format!("loradeck generate --model {} --prompt TEXT", word(out))];
    }
    vec![
        format!("vllm serve {}{}{UNTRIED}", word(out), if needs_f32 { " --dtype float32" } else { "" }),
        format!("ollama create mix -f {}{UNTRIED}", word(&out.join("Modelfile"))),
    ]
}

pub fn gguf(encoder: &Encoder, out: &Path) -> Vec<String> {
    let mut command = format!("llama-server --model {} --jinja", word(out));
    if !encoder.template_args.is_empty() {
        command +=
            &format!(" --chat-template-kwargs {}", shell_word(&serde_json::json!(encoder.template_args).to_string()));
    }
    vec![command]
}

/// For a GGUF model's Modelfile. Ollama has its own code for some architectures, and has been run with these two.
pub fn ollama(model: &Model, modelfile: &Path) -> String {
    let is_tried = architecture(&model.base_modules).is_ok_and(|name| ["llama", "granite"].contains(&name));
    format!("ollama create mix -f {}{}", word(modelfile), if is_tried { "" } else { UNTRIED })
}
