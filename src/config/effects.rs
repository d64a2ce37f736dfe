//! Tells which of an experiment's settings have an effect, and which keys make the figures of two runs unlike.

use std::sync::LazyLock;

use indexmap::IndexMap;
use serde_json::{Value, json};

use super::{
    changes::flatten,
    experiment::Experiment,
    load::setting::Setting,
    schema::{
        effect::{Aspect, Needs},
        keys::{KEYS, TrainConfig},
        metric::Metric,
        objective::ObjectiveName,
        train::{DeviceChoice, Scheduler},
    },
};

/// Every setting at its default, in the form that a run stores.
pub static DEFAULT_SETTINGS: LazyLock<IndexMap<String, Value>> = LazyLock::new(|| {
    // A config must name a model. With one the defaults are valid, so this does not fail.
    let defaults = Experiment::bare(".".as_ref(), vec![Setting::new("base_model", "none")]);
    defaults.map(|defaults| flatten(&defaults)).unwrap_or_default()
});

/// The dotted names of the keys that can change this aspect.
pub fn keys_swaying(aspect: Aspect) -> impl Iterator<Item = &'static str> {
    let swaying = KEYS.values().filter(move |key| key.properties.sways.contains(&aspect));
    swaying.map(|key| key.name.as_str())
}

/// Whether runs that differ in this key may have figures that cannot be compared.
pub fn may_sway_figures(key: &str) -> bool {
    KEYS.get(key).is_some_and(|key| key.properties.changes_tokens || !key.properties.sways.is_empty())
}

/// Whether all that this key changes shows in the tokenised rows.
pub fn acts_only_through_tokens(key: &str, config: &TrainConfig) -> bool {
    // A source may have a teacher of its own.
    if key == "data_dir" && config.objective.has_teacher() {
        return false;
    }

    let Some(key) = KEYS.get(key) else { return false };
    let properties = &key.properties;
    properties.changes_tokens && !properties.changes_weights && !properties.changes_loss
}

/// What a dotted key needs in order to have an effect, if this config lacks that.
pub fn unmet_need(key: &str, config: &TrainConfig) -> Option<Needs> {
    if key.starts_with("lora.") && !is_met(Needs::NewAdapter, config) {
        return Some(Needs::NewAdapter);
    }

    let needs = KEYS.get(key)?.properties.needs;
    if is_met(needs, config) { None } else { Some(needs) }
}

/// Whether the config has what a key `needs` in order to change what a run learns.
fn is_met(needs: Needs, config: &TrainConfig) -> bool {
    let is_grpo = config.objective == ObjectiveName::Grpo;
    let schedule = config.lr_scheduler_type;
    match needs {
        Needs::Nothing => true,
        Needs::Impossible => false,
        Needs::Grpo => is_grpo,
        Needs::WrittenReplies => config.objective.writes_replies(),
        Needs::Sampling => is_grpo || config.on_policy,
        Needs::ReusedReplies => is_grpo && config.num_iterations.get() > 1,
        Needs::Simpo => config.objective == ObjectiveName::Simpo,
        Needs::InitialReference => config.needs_reference() && config.init_adapter.is_some(),
        Needs::NewAdapter => config.init_adapter.is_none(),
        Needs::Dropout => !config.disables_dropout(),
        Needs::Warmup => schedule != Scheduler::Constant,
        Needs::WarmupByRatio => schedule != Scheduler::Constant && config.warmup_steps.is_none(),
        Needs::Decay => {
            !matches!(schedule, Scheduler::Constant | Scheduler::ConstantWithWarmup | Scheduler::InverseSqrt)
        }
        Needs::Epochs => config.max_steps.is_none(),
        Needs::Evaluations => {
            let has_rows = config.val_rows != Some(0) || matches!(config.metric_for_best_model, Metric::SetLoss(_));
            has_rows && config.eval_steps.is_some()
        }
        Needs::EarlyStopping => config.early_stopping_patience.is_some(),
        Needs::Gpu => config.device != DeviceChoice::Cpu,
    }
}

/// The settings that change what the experiment learns, by dotted key. Values that mean the same are spelled alike.
pub fn effective_settings(experiment: &Experiment) -> IndexMap<String, Value> {
    let config = &experiment.train;
    let mut settings = flatten(experiment);

    settings["beta"] = json!(config.beta());
    settings["loss_type"] = json!(config.loss_type());
    settings["disable_dropout"] = json!(config.disables_dropout());
    settings["epsilon_high"] = json!(config.epsilon_high.unwrap_or(config.epsilon));
    settings["greater_is_better"] = json!(config.maximises());
    settings["loraplus_lr_ratio"] = json!(config.loraplus_lr_ratio.unwrap_or(1.0));
    // With transformers' default of one cycle, there is no restart.
    if config.lr_scheduler_type == Scheduler::CosineWithRestarts {
        settings["lr_scheduler_type"] = json!(Scheduler::Cosine);
    }

    settings.retain(|key, _| unmet_need(key, config).is_none());
    settings
}
