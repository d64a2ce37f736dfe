//! Which PEFT adapters vLLM can serve, and the flags that it needs for them.
//!
//! An export is always a plain LoRA of one rank, so vLLM's limits on DoRA, biases and patterns do not arise.

use std::{collections::HashMap, path::Path};

use serde_json::json;

use super::lora::PeftContents;
use crate::{
    adapter::{BaseModule, file::gguf_names::architecture},
    files::Repo,
    model::Model,
    text::{display_path, shell_word},
};

const DEFAULT_RANK: usize = 16;

/// The only values above its default that it accepts for `--max-lora-rank`.
const LARGER_RANKS: [usize; 6] = [32, 64, 128, 256, 320, 512];

/// Why vLLM would refuse the adapter or leave out a part of it, as the end of a sentence. `None` if it serves it whole.
pub fn obstacle(model: &Model, contents: &PeftContents) -> Option<&'static str> {
    if !model.is_standard() {
        return Some("its base is built from a graph.yaml");
    }
    if architecture(&model.base_modules).is_ok_and(|name| name == "gpt2") {
        return Some("vLLM takes no adapter on GPT-2");
    }
    if is_in_subfolder_on_hub(model) {
        return Some("its base is in a subfolder on the hub");
    }

    if contents.has_whole_modules {
        return Some("it has whole modules, under `modules_to_save`");
    }
    if model.tokenizer.is_changed() {
        return Some("it has a tokenizer of its own");
    }
    if LARGER_RANKS.iter().all(|&max_rank| max_rank < contents.rank) {
        return Some("its rank is above 512");
    }

    // For some families it refuses a LoRA on the head, and for the others it leaves that out by default.
    if contents.targets.iter().any(|module| module.is_head) {
        return Some("it has a LoRA on the output head");
    }
    // It fuses some routers with their experts, and has other names for others.
    if contents.targets.iter().any(|module| module.is_router) {
        return Some("it has a LoRA on a router");
    }
    if has_half_of_experts(&contents.targets) {
        return Some("it has a LoRA on only one of the experts' two matrices");
    }
    None
}

fn is_in_subfolder_on_hub(model: &Model) -> bool {
    let Some(base) = &model.base else { return false };
    let has_more_than_owner_and_name = base.name.split('/').count() > 2;
    matches!(base.repo, Repo::Hub(_)) && has_more_than_owner_and_name
}

/// Whether some layer has a LoRA on its experts' input matrix or their output matrix, and not on both.
fn has_half_of_experts(targets: &[BaseModule]) -> bool {
    let mut matrices_by_layer = HashMap::new();
    for module in targets.iter().filter(|module| module.experts().is_some()) {
        *matrices_by_layer.entry(module.layer()).or_insert(0) += 1;
    }
    matrices_by_layer.into_values().any(|matrices| matrices == 1)
}

/// The flags that load the adapter at `out` under the name `mix`.
pub fn adapter_flags(model: &Model, out: &Path, contents: &PeftContents) -> String {
    let path = display_path(out);
    let has_experts = contents.targets.iter().any(|module| module.experts().is_some());
    // For the other families it expects a pair of tensors for each expert, where PEFT stacks them.
    let expects_stacked_experts = matches!(architecture(&model.base_modules), Ok("gpt-oss" | "gemma4"));

    let mut flags = if has_experts && !expects_stacked_experts {
        let adapter = json!({"name": "mix", "path": path, "is_3d_lora_weight": true});
        format!("--lora-modules {} --enable-mixed-moe-lora-format", shell_word(&adapter.to_string()))
    } else if path.contains(',') {
        // It reads any value that has a comma as JSON.
        let adapter = json!({"name": "mix", "path": path});
        format!("--lora-modules {}", shell_word(&adapter.to_string()))
    } else {
        format!("--lora-modules {}", shell_word(&format!("mix={path}")))
    };

    if contents.rank > DEFAULT_RANK
        && let Some(max_rank) = LARGER_RANKS.into_iter().find(|&max_rank| max_rank >= contents.rank)
    {
        flags += &format!(" --max-lora-rank {max_rank}");
    }
    flags
}
