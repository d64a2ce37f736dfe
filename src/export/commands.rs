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

const VLLM_DEFAULT_RANK: usize = 16;

/// The only values above its default that vLLM accepts for `--max-lora-rank`.
const VLLM_LARGER_RANKS: [usize; 6] = [32, 64, 128, 256, 320, 512];

/// A path as one word of a shell command.
fn path_word(path: &Path) -> String {
    shell_word(&display_path(path))
}

/// The commands for a PEFT adapter of this `rank`.
pub fn peft(model: &Model, encoder: &Encoder, out: &Path, rank: usize) -> Vec<String> {
    let base = path_word(model.name().unwrap_or_default().as_ref());
    let named_adapter = shell_word(&format!("mix={}", display_path(out)));
    if !model.is_standard() {
        return vec![format!("loradeck generate --model {base} --adapter {named_adapter} --prompt TEXT")];
    }

    let mut command = format!("vllm serve {base} --enable-lora --lora-modules {named_adapter}");
    if rank > VLLM_DEFAULT_RANK {
        let max_rank = VLLM_LARGER_RANKS.into_iter().find(|&max_rank| max_rank >= rank).unwrap_or(rank);
        command += &format!(" --max-lora-rank {max_rank}");
    }
    if let Some(commit) = model.revision() {
        command += &format!(" --revision {commit}");
    }
    if encoder.own_template.is_some() {
        command += &format!(" --chat-template {}", path_word(&out.join(CHAT_TEMPLATE)));
    }
    vec![command + UNTRIED]
}

pub fn gguf_adapter(encoder: &Encoder, out: &Path) -> Vec<String> {
    let mut command = format!("llama-server --model BASE.gguf --lora {}", path_word(out));
    if let Some(file) = &encoder.own_template_file {
        command += &format!(" --jinja --chat-template-file {}", path_word(file));
    }
    vec![command]
}

/// For a merged model. With `needs_f32`, a server must not round it.
pub fn merged(model: &Model, out: &Path, needs_f32: bool) -> Vec<String> {
    if !model.is_standard() {
        return vec![format!("loradeck generate --model {} --prompt TEXT", path_word(out))];
    }

    let dtype = if needs_f32 { " --dtype float32" } else { "" };
    vec![
        format!("vllm serve {}{dtype}{UNTRIED}", path_word(out)),
        format!("ollama create mix -f {}{UNTRIED}", path_word(&out.join("Modelfile"))),
    ]
}

pub fn gguf(encoder: &Encoder, out: &Path) -> Vec<String> {
    let mut command = format!("llama-server --model {} --jinja", path_word(out));
    if !encoder.template_args.is_empty() {
        let arguments = serde_json::json!(encoder.template_args).to_string();
        command += &format!(" --chat-template-kwargs {}", shell_word(&arguments));
    }
    vec![command]
}

/// For a GGUF model's Modelfile. Ollama has its own code for some architectures, and has been run with these two.
pub fn ollama(model: &Model, modelfile: &Path) -> String {
    let command = format!("ollama create mix -f {}", path_word(modelfile));
    let is_tried = matches!(architecture(&model.base_modules), Ok("llama" | "granite"));
    if is_tried { command } else { command + UNTRIED }
}
