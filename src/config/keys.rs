//! The table of config keys, and the queries that other modules use in place of keeping lists of keys.
//!
//! Each key is declared once. The config structs, the defaults, the JSON Schema, `configs/defaults.yaml` and the table
//! in `docs/config.md` all come from that declaration:
//!
//! ```text
//! /// The description that users see.
//! name: Type = "the default, as YAML", property, property(value);
//! ```
//!
//! [`Properties`] lists the properties. A field with no default is a nested struct whose keys are `name.inner`, and
//! `#[section = "title"]` begins a section of `configs/defaults.yaml`.
//!
//! To add a key, declare it here and run the tests with `UPDATE_DOCS=1`, which rewrites the two generated files.

use std::{
    num::NonZeroUsize,
    path::{Path, PathBuf},
    sync::LazyLock,
};

use indexmap::IndexMap;

use super::{
    amount::{Amount, Interval, steps_or_unset},
    columns::Columns,
    data::{Op, OpName, Splits},
    data_source::DataDir,
    declare::{
        ConfigStruct, File, HoldsPath, Key, Properties,
        Timing::{self, AtOnce, Live},
        config_struct,
    },
    deserialize::by_name,
    eval_set::EvalSets,
    metric::Metric,
    objective::{LossType, ObjectiveName, Reward, ScaleRewards},
    train::{BadRows, Bias, DeviceChoice, LongRows, Probe, Quantize, Scheduler, TargetModules, TemplateChoice},
};

// The keys of train.yaml.
config_struct! {
    pub struct TrainConfig {
        #[section = "model and data"]
        /// A hub id (`owner/name`, or `owner/name@revision`) or a folder. Required unless there is a graph.yaml.
        base_model: Option<String> = "null", path_or_hub_id, changes_tokens, changes_weights;
        /// The language of the data. It picks the word lists with which inject.yaml adds noise to sentences, and goes on the model card.
        language: String = "en", changes_tokens;
        /// A file, a folder with `train` and perhaps `val` and `test` files, a hub data set, or a list of `{path, …}`. Required.
        data_dir: Option<DataDir> = "null", data_paths, changes_tokens;
        /// The most tokens in a row.
        max_seq_length: usize = "1024", changes_tokens, model_card(7), starter(2);
        /// What becomes of a longer row: `cut` its end off, `drop` it, or `split` a plain text into several.
        long_rows: LongRows = "cut", changes_tokens;
        /// Train on the prompts too, and not only on the replies.
        train_on_inputs: bool = "false", changes_tokens;
        /// Train on the first N rows. `null` is all.
        train_rows: Option<usize> = "null", changes_tokens;
        /// Evaluate on the first N validation rows. `null` is all, and 0 is none.
        val_rows: Option<usize> = "null", changes_tokens, starter(6);
        /// The chance that a row is set aside for validation when its data is one file.
        val_share: f64 = "0.1", changes_tokens;
        /// Set exactly this many training rows aside, or this share of them, in place of `val_share` and any validation files.
        val_size: Option<Amount> = "null", changes_tokens;
        /// More data to evaluate, as `{general: PATH}`. Each set's loss is logged as `eval_NAME_loss`.
        eval_sets: EvalSets = "{}", named_paths, changes_tokens, resumable(5);
        /// The system turn for rows that have none of their own.
        system_prompt: Option<String> = "null", free_text, changes_tokens, model_card(10), starter(1);
        /// `auto` (the model's), `chatml`, `none`, or a Jinja file.
        #[schemars(with = "String")]
        chat_template: TemplateChoice = "auto", path, changes_tokens;
        /// More variables for the chat template, such as `{enable_thinking: false}`.
        template_args: serde_json::Map<String, serde_json::Value> = "{}", changes_tokens;
        /// Take the tokenizer, and the size of the vocabulary, from this adapter or model. `null` is `init_adapter`'s or the model's.
        tokenizer: Option<String> = "null", path_or_hub_id, changes_tokens, changes_weights;
        /// Tokens to add to the tokenizer, which a reply shows. The embeddings of new ones are trained.
        added_tokens: Vec<String> = "[]", changes_tokens, changes_weights;
        /// Tokens to add in the same way that a reply does not show, such as a chat template's markers.
        special_tokens: Vec<String> = "[]", changes_tokens, changes_weights;
        /// The token that ends a text, in place of the tokenizer's. It is added if it is new.
        eos_token: Option<String> = "null", free_text, changes_tokens, changes_weights;
        /// Which columns to read, such as `{prompt: …, completion: …}`, `{text: …}` or `{messages: …}`. `null` finds the usual names.
        columns: Option<Columns> = "null", changes_tokens;
        /// What a row that cannot be read does: `error`, or `skip` and count it.
        bad_rows: BadRows = "error", changes_tokens;
        /// How rows become tokens and splits. 1 repeats the first release with its mistakes, and is for its runs.
        reader_version: u8 = "2", changes_tokens, changes_weights;
        /// Threads that tokenise beside the main one. 0 is none extra, and `null` is one for each other core.
        dataloader_num_workers: Option<usize> = "null", resumable(4);

        #[section = "the adapter"]
        lora: Lora;
        /// Start from this PEFT LoRA adapter (a folder, run or hub id). Its own config then replaces `lora`.
        init_adapter: Option<String> = "null", path_or_hub_id;

        #[section = "the objective"]
        /// `sft` learns replies, `dpo`, `orpo` and `simpo` learn from pairs of replies, and `grpo` learns from rewards.
        objective: ObjectiveName = "sft", changes_tokens;
        /// For dpo and grpo, how closely the model is held to its start; for orpo and simpo, the preference's weight. `null` is 0.1, and 0 for grpo.
        beta: Option<f64> = "null";
        /// `sigmoid` or `ipo` for dpo, and `dapo`, `grpo` or `dr_grpo` for grpo. `null` is the first of each.
        loss_type: Option<LossType> = "null";
        /// The margin by which simpo wants the chosen reply to lead.
        simpo_gamma: f64 = "0.5";
        /// Train with no dropout. `null` does so for dpo, orpo and simpo.
        disable_dropout: Option<bool> = "null";

        #[section = "grpo"]
        /// What a reply is rewarded for, as `[exact_match, {type: length, weight: 0.5}]`.
        rewards: Vec<Reward> = "[]", listed_paths;
        /// A weight for each of `rewards`, in place of their own.
        reward_weights: Vec<f64> = "[]", timing(Live);
        /// Replies that are sampled for each prompt. A batch counts replies.
        num_generations: usize = "8";
        /// The most tokens in a sampled reply.
        max_completion_length: NonZeroUsize = "512";
        /// The temperature of sampling, and of the probabilities in the loss.
        temperature: f64 = "1.0";
        /// Sample from the likeliest tokens that together have this probability.
        top_p: f64 = "1.0";
        /// Sample from this many of the likeliest tokens. 0 is all.
        top_k: usize = "0";
        /// Steps that train on the same replies.
        num_iterations: NonZeroUsize = "1";
        /// From the second of those steps on, a token's probability gains nothing by falling more than this share.
        epsilon: f64 = "0.2";
        /// The same for rising. `null` is `epsilon`.
        epsilon_high: Option<f64> = "null";
        /// Divide advantages by the rewards' standard deviation in the `group` or the `batch`, or by `none`.
        scale_rewards: ScaleRewards = "group";
        /// Do not train on a reply that has not ended within `max_completion_length`.
        mask_truncated_completions: bool = "false";

        #[section = "the optimiser"]
        /// The peak learning rate.
        learning_rate: f64 = "2.0e-4", timing(Live), model_card(2), starter(4);
        /// AdamW's decay. Biases and norms have none.
        weight_decay: f64 = "0.0", timing(Live), model_card(5);
        /// The share of the steps over which the rate rises from 0.
        warmup_ratio: f64 = "0.05", timing(Live), model_card(4);
        /// The number of those steps, whatever `warmup_ratio` says.
        warmup_steps: Option<usize> = "null", timing(Live);
        /// The rate at which a `linear`, `cosine` or `polynomial` schedule ends.
        min_learning_rate: f64 = "0.0", timing(Live);
        /// LoRA+: the B matrices, and vectors such as biases, learn at this many times the rate.
        loraplus_lr_ratio: Option<f64> = "null";
        /// Gradients are clipped to this joint norm. 0 is no clipping.
        max_grad_norm: f64 = "1.0", timing(Live);
        /// The decay of Adam's mean gradient.
        adam_beta1: f64 = "0.9", timing(Live);
        /// The decay of Adam's mean squared gradient.
        adam_beta2: f64 = "0.999", timing(Live);
        /// Added to Adam's denominator.
        adam_epsilon: f64 = "1.0e-8", timing(Live);
        /// Passes over the training rows. It may be fractional.
        num_epochs: f64 = "3.0", timing(Live), sets_run_length, starter(4);
        /// Train for exactly this many steps, whatever `num_epochs` says. -1 is the same as `null`.
        #[serde(deserialize_with = "steps_or_unset")]
        #[schemars(with = "Option<i64>")]
        max_steps: Option<NonZeroUsize> = "null", timing(Live), sets_run_length;
        /// `linear`, `cosine`, `cosine_with_restarts`, `polynomial`, `inverse_sqrt`, `constant_with_warmup` or
        /// `constant`.
        lr_scheduler_type: Scheduler = "linear", timing(Live), model_card(3);
        /// Rows in a batch, over all MPI processes. It counts pairs, and for grpo replies.
        train_batch_size: NonZeroUsize = "8", resumable(2), model_card(6), starter(4);
        /// Rows in an evaluation batch. It changes no result.
        eval_batch_size: NonZeroUsize = "8", timing(Live);
        /// Batches in a step.
        gradient_accumulation_steps: NonZeroUsize = "1", resumable(2), model_card(6), starter(4);
        /// Draw a new order of rows for each epoch.
        shuffle: bool = "true";
        /// Seeds the first weights, the order of rows and dropout.
        seed: u64 = "42", model_card(9);

        #[section = "device, precision and memory"]
        /// `auto` (the GPU with the most free memory, else the CPU), `cpu`, `cuda` or `cuda:N`.
        #[schemars(with = "String")]
        device: DeviceChoice = "auto", changes_weights, resumable(3);
        /// Compute in bfloat16. `null` does so on a GPU that has it. A CPU computes in f32.
        bf16: Option<bool> = "null", changes_weights, resumable(3);
        /// Compute in float16 on a GPU, with loss scaling.
        fp16: bool = "false", changes_weights, resumable(3);
        /// Let f32 products on a GPU use TensorFloat-32.
        tf32: bool = "false", changes_weights, resumable(3);
        /// Keep one activation for each layer, and compute the rest again in the backward pass.
        gradient_checkpointing: bool = "false", resumable(1), starter(7);
        /// Hold the frozen linear layers in `q8` or `q4` blocks, or `none`.
        quantize: Quantize = "none", changes_weights, resumable(1), model_card(8);

        #[section = "bookkeeping"]
        /// Where new runs go.
        output_dir: PathBuf = "runs", path;
        /// Write a row of metrics after every N steps.
        logging_steps: NonZeroUsize = "1", timing(Live);
        /// Evaluate after every N steps, every `epoch`, or every such share of the run as 0.25, and after the last. `null` is after the last only.
        eval_steps: Option<Interval> = "50", timing(Live), starter(5);
        /// Evaluate before the first step too, so that each curve starts from the untrained model.
        eval_on_start: bool = "true";
        /// End the run when N evaluations in a row have not improved `metric_for_best_model`. `null` never does.
        early_stopping_patience: Option<NonZeroUsize> = "null", timing(Live);
        /// By how much more than this an evaluation must beat the best so far to count as an improvement.
        early_stopping_threshold: f64 = "0.0", timing(Live);
        /// Keep a checkpoint at an interval such as `eval_steps` takes, and of the last step and each new best. `null` is only those two.
        save_steps: Option<Interval> = "50", timing(Live);
        /// Keep at most N checkpoints, but always the newest and the best. `null` keeps all.
        save_total_limit: Option<NonZeroUsize> = "3", timing(Live);
        /// What picks the best checkpoint: `loss`, `exact_match`, `chrf`, `wer`, a set's `NAME_loss`, `reward_accuracy`, `reward_margin` or `reward`, with or without `eval_`.
        metric_for_best_model: Metric = "loss";
        /// Whether more of that metric is better. `null` knows from the metric.
        greater_is_better: Option<bool> = "null";
        /// Example prompts for the Mixer: texts, or `{prompt: …, completion: …}`. None means validation rows.
        probes: Vec<Probe> = "[]", timing(AtOnce);
    }
}

// The keys under `lora` in train.yaml.
config_struct! {
    pub struct Lora {
        /// The rank.
        r: NonZeroUsize = "16", model_card(1), starter(3);
        /// The update is scaled by alpha / r.
        alpha: f64 = "32.0", model_card(1), starter(3);
        /// Dropout on the adapter's input.
        dropout: f64 = "0.05", timing(Live), model_card(1), starter(3);
        /// Biases to train: `none`, `all`, or `lora_only` (those of the target modules).
        bias: Bias = "none", model_card(1);
        /// `all-linear` (not the output head, a router or experts), a list of names, or one regular expression for the whole path.
        target_modules: TargetModules = "all-linear", model_card(1), starter(3);
        /// Modules to leave out of those: a list of names, or one regular expression for the whole path.
        exclude_modules: Option<TargetModules> = "null";
        /// The numbers of the only layers to adapt, counting from 0. `null` is all.
        layers_to_transform: Option<Vec<usize>> = "null";
        /// Embeddings, norms and linear layers to train in full, such as `[embed_tokens, lm_head]`.
        modules_to_save: Vec<String> = "[]";
        /// The ids of tokens whose embeddings are trained.
        trainable_token_indices: Vec<u32> = "[]";
        /// The experts to train, as `[experts.gate_up_proj, experts.down_proj]`. Each gets its own pair, with no dropout.
        target_parameters: Vec<String> = "[]";
        /// Scale by alpha / sqrt(r).
        use_rslora: bool = "false", model_card(1);
        /// Train each output's magnitude apart from its direction.
        use_dora: bool = "false", model_card(1);
    }
}

// The keys of data.yaml.
config_struct! {
    pub struct DataConfig {
        /// Pairs or clean sentences, from which `prepare` makes the files in `data_dir`.
        seed_path: Option<PathBuf> = "null", path, changes_tokens;
        /// The shares of the seed rows. They sum to 1, and one that is left out is 0.
        splits: Splits = "{train: 0.8, val: 0.1, test: 0.1}", changes_tokens;
        /// Seeds the splits, the noise that inject.yaml adds, and the choice of validation rows.
        random_seed: u64 = "42", changes_tokens;
    }
}

// The keys of inject.yaml.
config_struct! {
    pub struct InjectConfig {
        sampling: Sampling;
        /// The weight of each kind of noise, such as `filler`, or `{weight, always, …}` with its own settings.
        #[serde(deserialize_with = "by_name")]
        ops: IndexMap<OpName, Op> = "{}", changes_tokens;
    }
}

// The keys under `sampling` in inject.yaml.
config_struct! {
    pub struct Sampling {
        /// The fewest kinds of noise that are added to a row.
        ops_per_example_min: usize = "1", changes_tokens;
        /// The most kinds of noise that are added to a row.
        ops_per_example_max: usize = "3", changes_tokens;
    }
}

/// Every key by its dotted name, in the order of declaration, which is also the manual's order.
pub(super) static KEYS: LazyLock<IndexMap<String, Key>> = LazyLock::new(|| {
    let files =
        [TrainConfig::keys(File::Train, ""), DataConfig::keys(File::Data, ""), InjectConfig::keys(File::Inject, "")];
    files.into_iter().flatten().map(|key| (key.name.clone(), key)).collect()
});

/// The dotted names of all keys, in the order of the table.
pub fn names() -> impl Iterator<Item = &'static str> {
    KEYS.keys().map(String::as_str)
}

/// The dotted names of the keys that have a property, in the order of the table.
fn names_where(has_property: impl Fn(&Properties) -> bool) -> Vec<&'static str> {
    KEYS.values().filter(|key| has_property(&key.properties)).map(|key| key.name.as_str()).collect()
}

/// The dotted names of the keys that have a position in a list, sorted by that position.
fn names_by_position(position: impl Fn(&Properties) -> Option<u8>) -> Vec<&'static str> {
    let mut names = names_where(|properties| position(properties).is_some());
    names.sort_by_key(|name| position(&KEYS[*name].properties));
    names
}

/// The keys that `resume --set` accepts besides the live ones, in the order in which its error lists them.
pub fn resumable() -> Vec<&'static str> {
    names_by_position(|key| key.resumable)
}

/// The settings that a run's model card lists, in the card's order.
pub fn on_model_card() -> Vec<&'static str> {
    names_by_position(|key| key.model_card)
}

/// The keys that `loradeck init` writes into a new train.yaml at their defaults, in that file's order.
pub fn in_starter_config() -> Vec<&'static str> {
    names_by_position(|key| key.starter)
}

/// The keys on which the tokenised rows depend. When one changes, the data must be loaded again.
pub fn changing_tokens() -> Vec<&'static str> {
    names_where(|key| key.changes_tokens)
}

/// The keys on which the base model's weights in memory depend. When one changes, the model must be loaded again.
pub fn changing_weights() -> Vec<&'static str> {
    names_where(|key| key.changes_weights)
}

/// The keys that set a run's total number of steps, for refusing an edit that would end a run before its last step.
pub fn setting_run_length() -> Vec<&'static str> {
    names_where(|key| key.sets_run_length)
}

/// The description of a key, or of the key that contains it, such as `splits` for `splits.val`. Empty if it is unknown.
pub fn description(key: &str) -> &'static str {
    KEYS.get(key).or_else(|| KEYS.get(key.split('.').next()?)).map_or("", |key| key.description)
}

/// A key's default as YAML text, for showing or for writing into a config file.
pub fn default_text(key: &str) -> &'static str {
    KEYS.get(key).map_or("null", |key| key.default)
}

/// Whether `--set` takes this key's value as it is typed, so that a colon or a `#` in it is not read as YAML.
pub(super) fn takes_free_text(key: &str) -> bool {
    KEYS.get(key).is_some_and(|Key { properties: key, .. }| key.free_text) || holds_path(key)
}

/// Whether `--set` reads this key's value as YAML if it begins as a list does.
pub(super) fn takes_list_of_paths(key: &str) -> bool {
    KEYS.get(key).is_some_and(|key| key.properties.data_paths)
}

/// Whether this key's value may be a path.
pub fn holds_path(key: &str) -> bool {
    KEYS.get(key).is_some_and(|Key { properties: key, .. }| key.path || key.path_or_hub_id || key.data_paths)
}

/// Whether this key's value may be a hub id in place of a path.
pub(super) fn takes_hub_id(key: &str) -> bool {
    KEYS.get(key).is_some_and(|key| key.properties.path_or_hub_id)
}

impl Timing {
    /// When an edit of this dotted key takes effect. Anything that is not in the table needs a new run.
    pub fn of(key: &str) -> Self {
        KEYS.get(key).map_or(Self::NewRun, |key| key.properties.timing)
    }
}

impl File {
    /// The file that a dotted key belongs in, judged by its first part.
    pub fn of(key: &str) -> Option<Self> {
        let first = key.split('.').next();
        KEYS.values().find(|known| known.name.split('.').next() == first).map(|known| known.file)
    }
}

impl TrainConfig {
    /// How many rows one optimiser step trains on.
    pub fn rows_in_a_step(&self) -> usize {
        self.train_batch_size.saturating_mul(self.gradient_accumulation_steps).get()
    }

    /// How many sequences of one data row a batch counts. Only GRPO has several, which are its sampled replies.
    pub fn samples_of_a_row(&self) -> usize {
        if self.objective == ObjectiveName::Grpo { self.num_generations.max(1) } else { 1 }
    }

    /// Whether it lists tokens to add to the tokenizer.
    pub fn adds_tokens(&self) -> bool {
        !self.added_tokens.is_empty() || !self.special_tokens.is_empty()
    }

    /// Whether data, templates and tokenizers are read as the first release read them.
    pub fn uses_legacy_reader(&self) -> bool {
        self.reader_version == 1
    }

    /// Whether a higher `metric_for_best_model` is better.
    pub fn maximises(&self) -> bool {
        self.greater_is_better.unwrap_or(self.metric_for_best_model.rises())
    }
}
