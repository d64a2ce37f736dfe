//! Recognises the recipes and the keys of other fine-tuning tools, so that an error can say what to do in their place.

use serde_json::{Map, Value};

use super::source::Source;
use crate::{
    error::{Error, Result, input_error},
    text::{display_path, quote, shell_word},
};

/// A tool whose recipes `loradeck init --from` reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Tool {
    Axolotl,
    LlamaFactory,
    Trl,
}

impl Tool {
    /// The tool that a file with these keys is written for.
    pub fn of_recipe(recipe: &Map<String, Value>) -> Option<Self> {
        let has_any = |keys: &[&str]| keys.iter().any(|key| recipe.contains_key(*key));

        if recipe.contains_key("base_model") && has_any(&["datasets", "pretraining_dataset"]) {
            return Some(Self::Axolotl);
        }
        if !recipe.contains_key("model_name_or_path") {
            return None;
        }
        if has_any(&["dataset_name", "datasets", "use_peft"]) {
            return Some(Self::Trl);
        }
        if has_any(&["dataset", "stage", "finetuning_type"]) {
            return Some(Self::LlamaFactory);
        }
        None
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Axolotl => "Axolotl",
            Self::LlamaFactory => "LLaMA-Factory",
            Self::Trl => "TRL",
        }
    }
}

/// Fails if a train file is another tool's recipe, which would otherwise give an error for nearly every line.
pub(super) fn refuse_recipe(file: &Source) -> Result<()> {
    let Ok(Value::Object(keys)) = file.value_in_python() else { return Ok(()) };
    // A file with our `data_dir` is taken for a train file, whatever other keys it has.
    if keys.contains_key("data_dir") {
        return Ok(());
    }
    let Some(tool) = Tool::of_recipe(&keys) else { return Ok(()) };

    let path = display_path(&file.path);
    let advice = format!("To make an experiment of it:\n  loradeck init NEW_FOLDER --from {}", shell_word(&path));
    Err(input_error!("{path} is a recipe for {}", tool.name()).note(advice))
}

/// Other tools' keys, separated by spaces, and our key for the same.
const EQUIVALENTS: &[(&str, &str)] = &[
    ("model_name_or_path model_name model model_revision revision_of_model", "base_model"),
    ("datasets dataset dataset_name dataset_dir dataset_config dataset_train_split", "data_dir"),
    ("test_datasets eval_dataset", "eval_sets"),
    ("sequence_len cutoff_len max_length max_seq_len", "max_seq_length"),
    ("excess_length_strategy", "long_rows"),
    ("train_on_prompt completion_only_loss assistant_only_loss", "train_on_inputs"),
    ("max_samples", "train_rows"),
    ("val_set_size test_split_size", "val_size"),
    ("default_system default_system_message", "system_prompt"),
    ("template chat_template_jinja chat_template_path", "chat_template"),
    ("chat_template_kwargs enable_thinking", "template_args"),
    ("dataset_text_field", "columns"),
    ("tokens add_tokens", "added_tokens"),
    ("add_special_tokens additional_special_tokens", "special_tokens"),
    ("tokenizer_config", "tokenizer"),
    ("lora_r lora_rank lora.rank lora.lora_r", "lora.r"),
    ("lora_alpha lora.lora_alpha", "lora.alpha"),
    ("lora_rank_pattern", "lora.rank_pattern"),
    ("lora_alpha_pattern", "lora.alpha_pattern"),
    ("lora_dropout lora.lora_dropout", "lora.dropout"),
    ("lora_target lora_target_modules lora_target_linear target_modules", "lora.target_modules"),
    ("lora_target_parameters", "lora.target_parameters"),
    ("lora_modules_to_save additional_target modules_to_save", "lora.modules_to_save"),
    ("peft_layers_to_transform", "lora.layers_to_transform"),
    ("peft_trainable_token_indices", "lora.trainable_token_indices"),
    ("peft_use_dora use_dora", "lora.use_dora"),
    ("peft_use_rslora use_rslora", "lora.use_rslora"),
    ("lora_model_dir adapter_name_or_path", "init_adapter"),
    ("rl stage", "objective"),
    ("rl_beta dpo_beta pref_beta orpo_alpha", "beta"),
    ("pref_loss dpo_loss_type", "loss_type"),
    ("lr", "learning_rate"),
    ("cosine_min_lr_ratio lr_scheduler_kwargs min_lr", "min_learning_rate"),
    ("num_train_epochs epochs", "num_epochs"),
    ("lr_scheduler", "lr_scheduler_type"),
    ("micro_batch_size per_device_train_batch_size batch_size", "train_batch_size"),
    ("per_device_eval_batch_size", "eval_batch_size"),
    ("disable_shuffling", "shuffle"),
    ("load_in_4bit load_in_8bit quantization_bit", "quantize"),
    ("evals_per_epoch eval_strategy evaluation_strategy", "eval_steps"),
    ("saves_per_epoch save_strategy", "save_steps"),
    ("early_stopping_steps", "early_stopping_patience"),
    ("preprocessing_num_workers dataset_num_proc dataset_processes", "dataloader_num_workers"),
];

/// Other tools' keys that have no equivalent, and why.
const WITHOUT_EQUIVALENT: &[(&str, &str)] = &[
    ("flash_attention flash_attn attn_implementation sdp_attention", "the fastest attention is always used"),
    ("sample_packing packing pad_to_sequence_len group_by_length", "rows are never padded"),
    ("optimizer optim", "the optimiser is always AdamW"),
    ("adapter finetuning_type use_peft", "a LoRA is always trained, as `lora` describes it"),
    ("trust_remote_code", "a model's own code is never run"),
];

/// The error for a key that is unknown here, if another tool has it.
pub(super) fn foreign_key_error(key: &str) -> Option<Error> {
    if let Some(ours) = look_up(EQUIVALENTS, key) {
        return Some(input_error!("unknown key {}; here that is `{ours}`", quote(key)));
    }

    let why = look_up(WITHOUT_EQUIVALENT, key)?;
    Some(input_error!("unknown key {}; leave it out, since {why}", quote(key)))
}

/// The text of the first entry of `table` that lists `key`.
fn look_up(table: &[(&str, &'static str)], key: &str) -> Option<&'static str> {
    for (keys, text) in table {
        if keys.split(' ').any(|known| known == key) {
            return Some(text);
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::keys::KEYS;

    #[test]
    fn every_hint_is_for_a_key_that_we_lack_and_names_one_that_we_have() {
        let naming_no_key: Vec<_> = EQUIVALENTS.iter().filter(|(_, ours)| !KEYS.contains_key(*ours)).collect();
        assert_eq!(naming_no_key, [&("", ""); 0]);

        let theirs = EQUIVALENTS.iter().chain(WITHOUT_EQUIVALENT).flat_map(|(keys, _)| keys.split(' '));
        let also_ours: Vec<_> = theirs.filter(|key| KEYS.contains_key(*key)).collect();
        assert_eq!(also_ours, [""; 0]);
    }
}
