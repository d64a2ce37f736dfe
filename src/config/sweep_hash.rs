//! The settings from which a sweep's folder name is hashed.
//!
//! A sweep finds its finished points by that name, so the name must survive a new version that has more config keys.

use indexmap::IndexMap;
use serde_json::Value;

use super::{
    changes::flatten,
    experiment::Experiment,
    load::setting::Setting,
    schema::{
        keys::TrainConfig,
        retired::{RETIRED_KEYS, RetiredKey},
        train::LongRows,
    },
};
use crate::error::Result;

/// The keys that are always hashed, in order. This is a stored format: an edit here renames every sweep's folder, and a
/// new key needs none.
const ALWAYS_HASHED: &str = "\
    base_model language data_dir max_seq_length train_rows val_rows val_share system_prompt chat_template \
    template_args columns bad_rows dataloader_num_workers lora.r lora.alpha lora.dropout lora.bias \
    lora.target_modules lora.use_rslora lora.use_dora init_adapter learning_rate weight_decay warmup_ratio \
    max_grad_norm adam_beta1 adam_beta2 adam_epsilon num_epochs max_steps lr_scheduler_type train_batch_size \
    eval_batch_size gradient_accumulation_steps shuffle seed bf16 fp16 tf32 gradient_checkpointing quantize \
    output_dir logging_steps eval_steps save_steps save_total_limit metric_for_best_model greater_is_better probes \
    seed_path splits random_seed sampling.ops_per_example_min sampling.ops_per_example_max ops graph";

/// The settings that a sweep hashes for the name of its folder, by dotted key.
///
/// `device` is left out, so that a sweep can continue on another machine. So is any key outside [`ALWAYS_HASHED`] while
/// it has its default, so that adding a key renames no folder.
pub fn sweep_settings(experiment: &Experiment) -> Result<IndexMap<String, Value>> {
    // The defaults are loaded as an experiment so that their paths and numbers take the form that the real values have.
    let defaults = Experiment::bare(&experiment.root, vec![Setting::new("base_model", "none")])?;

    let mut settings = flatten(experiment);
    keep_spelling_of_length(&mut settings, &experiment.train);
    for key in &RETIRED_KEYS {
        if let Some(value) = retired_value(experiment, key)
            && value != key.default
        {
            settings.insert(key.name.into(), value);
        }
    }
    Ok(select_hashed(settings, &flatten(&defaults)))
}

/// Spells the limit on a row's length as the folders of stored sweeps have it: an unset limit as 1024, and `cut` as the
/// default, since a limit that is set cuts without it too.
fn keep_spelling_of_length(settings: &mut IndexMap<String, Value>, config: &TrainConfig) {
    if config.max_seq_length.is_none() {
        settings.insert("max_seq_length".into(), 1024.into());
    }
    if config.long_rows == Some(LongRows::Cut) {
        settings.insert("long_rows".into(), Value::Null);
    }
}

/// The value that a `--set` or the train file gives a retired key.
fn retired_value(experiment: &Experiment, key: &RetiredKey) -> Option<Value> {
    if let Some(setting) = experiment.overrides().iter().rfind(|setting| setting.key == key.name) {
        return Some(setting.value.clone());
    }

    let written = experiment.train_source()?.value().ok()?;
    written.get(key.name).cloned()
}

/// The [`ALWAYS_HASHED`] keys of `settings`, and then the others that differ from `defaults`, sorted by name.
fn select_hashed(mut settings: IndexMap<String, Value>, defaults: &IndexMap<String, Value>) -> IndexMap<String, Value> {
    let mut hashed = IndexMap::new();
    for key in ALWAYS_HASHED.split(' ') {
        if let Some((key, value)) = settings.swap_remove_entry(key) {
            hashed.insert(key, value);
        }
    }

    settings.retain(|key, value| key != "device" && defaults.get(key) != Some(value));
    settings.sort_keys();
    hashed.extend(settings);
    hashed
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn experiment() -> Experiment {
        Experiment::bare("/experiment".as_ref(), vec![Setting::new("base_model", "owner/model")]).unwrap()
    }

    /// The experiment's settings, as a version with one more key would have them.
    fn with_later_key(value: i32) -> IndexMap<String, Value> {
        let mut settings = flatten(&experiment());
        keep_spelling_of_length(&mut settings, &experiment().train);
        settings.shift_insert(0, "later".into(), value.into());
        settings
    }

    /// If this fails, finished sweeps would get new folder names and be trained again.
    #[test]
    fn the_hashed_text_never_changes() {
        let expected = concat!(
            r#"{"base_model":"owner/model","language":"en","data_dir":null,"max_seq_length":1024,"train_rows":null,"#,
            r#""val_rows":null,"val_share":0.1,"system_prompt":null,"chat_template":"auto","template_args":{},"#,
            r#""columns":null,"bad_rows":"error","dataloader_num_workers":null,"lora.r":16,"lora.alpha":32.0,"#,
            r#""lora.dropout":0.05,"lora.bias":"none","lora.target_modules":"all-linear","lora.use_rslora":false,"#,
            r#""lora.use_dora":false,"init_adapter":null,"learning_rate":0.0002,"weight_decay":0.0,"#,
            r#""warmup_ratio":0.05,"max_grad_norm":1.0,"adam_beta1":0.9,"adam_beta2":0.999,"adam_epsilon":1e-8,"#,
            r#""num_epochs":3.0,"max_steps":null,"lr_scheduler_type":"linear","train_batch_size":8,"#,
            r#""eval_batch_size":8,"gradient_accumulation_steps":1,"shuffle":true,"seed":42,"bf16":null,"#,
            r#""fp16":false,"tf32":false,"gradient_checkpointing":false,"quantize":"none","#,
            r#""output_dir":"/experiment/runs","logging_steps":1,"eval_steps":50,"save_steps":50,"save_total_limit":3,"#,
            r#""metric_for_best_model":"loss","greater_is_better":null,"probes":[],"seed_path":null,"#,
            r#""splits":{"train":0.8,"val":0.1,"test":0.1},"random_seed":42,"sampling.ops_per_example_min":1,"#,
            r#""sampling.ops_per_example_max":3,"ops":{},"graph":null}"#,
        );
        assert_eq!(json!(sweep_settings(&experiment()).unwrap()).to_string(), expected);
    }

    #[test]
    fn a_later_key_is_hashed_only_when_it_is_not_at_its_default() {
        let hashed_text = |value| json!(select_hashed(with_later_key(value), &with_later_key(1))).to_string();
        let without = json!(sweep_settings(&experiment()).unwrap()).to_string();
        assert_eq!(hashed_text(1), without);
        assert_eq!(hashed_text(2), format!(r#"{},"later":2}}"#, without.strip_suffix('}').unwrap()));
    }
}
