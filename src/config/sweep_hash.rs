//! The settings from which a sweep's folder name is hashed.
//!
//! A sweep finds its finished points by that name, so the name must survive a new version that has more config keys.

use indexmap::IndexMap;
use serde_json::Value;

use super::{changes::flatten, experiment::Experiment, layers::Setting};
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
    Ok(select_hashed(flatten(experiment), &flatten(&defaults)))
}

/// The [`ALWAYS_HASHED`] keys of `settings`, and then the others that differ from `defaults`, sorted by name.
fn select_hashed(mut settings: IndexMap<String, Value>, defaults: &IndexMap<String, Value>) -> IndexMap<String, Value> {
    let mut hashed: IndexMap<_, _> =
        ALWAYS_HASHED.split(' ').filter_map(|key| settings.swap_remove_entry(key)).collect();
    settings.retain(|key, value| key != "device" && defaults.get(key) != Some(value));
    settings.sort_keys();
    hashed.extend(settings);
    hashed
}
