//! Reports what a tool does with a recipe's model and rows that is not done here, although no key of the recipe asks for it.

use super::{import::Import, loaded::Loaded, mended_rows, router_loss, section::Given};
use crate::{
    config::{ObjectiveName, TargetModules, Tool},
    data::{self, Encoder},
    error::Result,
};

/// Reports the differences that more than one tool has.
pub fn report(import: &mut Import, loaded: &Loaded) -> Result<()> {
    router_loss::report(import, loaded)?;
    mended_rows::report(import, loaded);
    report_pair_ends(import, loaded);
    report_embedding_rate(import, loaded);
    Ok(())
}

/// Reports the BOS and EOS that TRL's trainers put around a pair which has reached them as text.
fn report_pair_ends(import: &mut Import, loaded: &Loaded) {
    let config = &loaded.experiment.train;
    let is_dpo = config.objective == ObjectiveName::Dpo;
    let passes_text = match import.tool() {
        Tool::Axolotl => true,
        Tool::Trl => !is_dpo,
        Tool::LlamaFactory => false,
    };
    if !config.objective.takes_pairs() || !passes_text {
        return;
    }
    let Some(ends) = loaded.row_ends() else { return };

    let tokenizer = &loaded.model.tokenizer;
    let mut missing = Vec::new();
    // The trainer for DPO adds BOS only if the tokenizer does, and the others always add it.
    if let Some(bos) = loaded.token_id(tokenizer.bos())
        && ends.first != bos
        && (!is_dpo || first_token_of_text(loaded) == Some(bos))
    {
        missing.push("BOS before a prompt");
    }
    if loaded.token_id(tokenizer.eos()).is_some_and(|eos| ends.last != eos) {
        missing.push("EOS after a reply");
    }

    if !missing.is_empty() {
        let what_happens = format!("a pair is as the chat template writes it, with no {}", missing.join(" and no "));
        import.not_supported(&Given::absent("the ends of a pair"), what_happens);
    }
}

/// The token with which the tokenizer begins any plain text, which is BOS if it adds one.
fn first_token_of_text(loaded: &Loaded) -> Option<u32> {
    let encoder = Encoder::new(&loaded.model.tokenizer, &loaded.experiment.train, data::now()).ok()?;
    let ids = encoder.text_prompt("a", usize::MAX).ok()??;
    ids.first().copied()
}

/// Reports the rate of its own that the tools' LoRA+ gives a LoRA on the embedding.
fn report_embedding_rate(import: &mut Import, loaded: &Loaded) {
    let given = import.take("loraplus_lr_embedding");
    let names: Option<TargetModules> = serde_json::from_value(import.setting("lora.target_modules").clone()).ok();

    if loaded.experiment.train.loraplus_lr_ratio.is_some()
        && let Some(TargetModules::Names(names)) = names
        && let Some(embedding) = loaded.model.base_modules.embedding()
        && names.iter().any(|name| embedding.matches_name(name))
    {
        import.not_supported(&given, "the embedding's LoRA has the same rates as the others");
    } else {
        import.not_needed(&given, "LoRA+ reaches no embedding");
    }
}
