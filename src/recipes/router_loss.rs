//! Reports the loss with which transformers balances the load on a sparse model's experts, where a tool would add it.

use super::{
    import::Import,
    loaded::{Loaded, ModelConfig},
    section::Given,
};
use crate::{
    config::{ObjectiveName, Tool},
    error::Result,
};

/// The keys of a model's config.json that turn the loss on, and that give its weight.
const SWITCH_KEY: &str = "output_router_logits";
const WEIGHT_KEY: &str = "router_aux_loss_coef";

/// The weight in transformers' configs, and in the version of TRL with which Axolotl trains DPO.
const DEFAULT_WEIGHT: f64 = 0.001;

/// What a recipe makes of the loss, for a model that has one.
struct RouterLoss {
    /// The recipe's key for it.
    given: Given,
    /// It is 0 if the loss is not added.
    weight: f64,
}

pub fn report(import: &mut Import, loaded: &Loaded) -> Result<()> {
    let config = &loaded.config;
    let objective = loaded.experiment.train.objective;
    let RouterLoss { given, weight } = match import.tool() {
        Tool::Axolotl => in_axolotl(import, config, objective)?,
        Tool::LlamaFactory => in_llama_factory(import, config, objective)?,
        Tool::Trl => in_trl(import, config, objective)?,
    };

    let has_experts = loaded.model.base_modules.experts().next().is_some();
    // Gemma 4 has experts, but transformers gives it no such loss.
    let has_router_loss = has_experts && !config.model_type.starts_with("gemma4");
    if has_router_loss && weight != 0.0 {
        let what_happens = format!("the routers' load-balancing loss, times {weight}, is not added to the loss");
        import.not_supported(&given, what_happens);
    } else {
        import.not_needed(&given, "it adds no loss to this model's training");
    }
    Ok(())
}

/// The weight with which a model adds the loss by itself, which it does only if its config turns that on.
fn weight_in_model(config: &ModelConfig) -> f64 {
    if config.output_router_logits == Some(true) { config.router_aux_loss_coef.unwrap_or(DEFAULT_WEIGHT) } else { 0.0 }
}

/// TRL's trainers for SFT and DPO add the loss unless its weight is 0. The others leave it to the model's config.
fn in_trl(import: &mut Import, config: &ModelConfig, objective: ObjectiveName) -> Result<RouterLoss> {
    let given = import.take(WEIGHT_KEY);
    let weight = match objective {
        ObjectiveName::Sft | ObjectiveName::Dpo => {
            given.number()?.or(config.router_aux_loss_coef).unwrap_or(DEFAULT_WEIGHT)
        }
        _ => weight_in_model(config),
    };
    Ok(RouterLoss { given, weight })
}

/// Axolotl leaves the loss to the model's config, which a recipe may override. With DPO, TRL adds it in any case.
fn in_axolotl(import: &mut Import, config: &ModelConfig, objective: ObjectiveName) -> Result<RouterLoss> {
    let mut overrides = import.recipe.take_any(&["model_config", "overrides_of_model_config"]).section()?;
    let switch = overrides.take(SWITCH_KEY);
    let coefficient = overrides.take(WEIGHT_KEY);
    import.report_rest(overrides);

    let overridden = ModelConfig {
        model_type: config.model_type.clone(),
        output_router_logits: switch.flag().or(config.output_router_logits),
        router_aux_loss_coef: coefficient.number()?.or(config.router_aux_loss_coef),
    };
    let weight = if objective == ObjectiveName::Dpo { DEFAULT_WEIGHT } else { weight_in_model(&overridden) };

    // The loss gets one line in the report, under the switch if the recipe has both keys.
    let given = if switch.is_present() {
        import.not_needed(&coefficient, "see `output_router_logits`");
        switch
    } else if coefficient.is_present() {
        coefficient
    } else {
        Given::absent(WEIGHT_KEY)
    };
    Ok(RouterLoss { given, weight })
}

/// Of the sparse families here, LLaMA-Factory's key turns the loss on only for Qwen3. A loss on pairs never has it.
fn in_llama_factory(import: &mut Import, config: &ModelConfig, objective: ObjectiveName) -> Result<RouterLoss> {
    let given = import.take("moe_aux_loss_coef");
    let weight = match given.number()? {
        _ if objective.takes_pairs() => 0.0,
        Some(weight) if weight != 0.0 && config.model_type == "qwen3_moe" => weight,
        _ => weight_in_model(config),
    };
    Ok(RouterLoss { given, weight })
}
