//! Reports what a tool does with a recipe's model that is not done here, although no key of the recipe asks for it.

use super::{import::Import, loaded::Loaded, section::Given};
use crate::{
    config::{ObjectiveName, TargetModules, Tool},
    data::{self, Encoder},
    error::Result,
};

/// The weight of the router loss in transformers, if a model's config gives none.
const DEFAULT_ROUTER_WEIGHT: f64 = 0.001;

/// Reports the differences that more than one tool has.
pub fn report(import: &mut Import, loaded: &Loaded) -> Result<()> {
    report_router_loss(import, loaded)?;
    report_pair_ends(import, loaded);
    report_embedding_rate(import, loaded);
    Ok(())
}

/// Reports the loss with which transformers balances the load on a sparse model's experts, if the tool adds it.
fn report_router_loss(import: &mut Import, loaded: &Loaded) -> Result<()> {
    let tool = import.tool();
    let key = if tool == Tool::LlamaFactory { "moe_aux_loss_coef" } else { "router_aux_loss_coef" };
    let given = import.take(key);

    // TRL's trainers for SFT and DPO ask for the loss. Any other adds it only if the model's config does.
    let objective = loaded.experiment.train.objective;
    let is_asked_for = match tool {
        Tool::Trl => matches!(objective, ObjectiveName::Sft | ObjectiveName::Dpo),
        Tool::Axolotl => objective == ObjectiveName::Dpo,
        Tool::LlamaFactory => given.is_present(),
    };
    let config = &loaded.config;
    let has_experts = loaded.model.base_modules.experts().next().is_some();
    let has_router_loss = has_experts && !config.model_type.starts_with("gemma4");
    let weight = given.number()?.or(config.router_aux_loss_coef).unwrap_or(DEFAULT_ROUTER_WEIGHT);

    if has_router_loss && weight != 0.0 && (is_asked_for || config.output_router_logits == Some(true)) {
        let what_happens = format!("the routers' load-balancing loss, times {weight}, is not added to the loss");
        import.not_supported(&given, what_happens);
    } else {
        import.not_needed(&given, "the model's loss has no term for routers");
    }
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
