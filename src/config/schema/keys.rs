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
//! The number in `resumable`, `model_card` or `starter` is the key's position in that list. `needs` is what else a
//! config must have for the key to change what a run learns, and is `Impossible` for a key that never does. `sways`
//! lists the respects in which runs that differ in the key cannot be compared.
//!
//! To add a key, declare it here and run the tests with `UPDATE_DOCS=1`, which rewrites the two generated files. The
//! Config view has room for about 140 characters of a description on a terminal of 80 columns.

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
    effect::{Aspect, Needs},
    eval_set::EvalSets,
    metric::Metric,
    objective::{LossType, ObjectiveName, Reward, ScaleRewards},
    teaching::{SliderSentences, Teacher},
    train::{
        BadRows, Bias, Conversations, DeviceChoice, LongRows, Probe, Quantize, ReferenceModel, Scheduler,
        TargetModules, TemplateChoice,
    },
};
use crate::config::load::deserialize::by_name;

// The keys of train.yaml.
config_struct! {
    pub struct TrainConfig {
        #[section = "model and data"]
        /// A hub id (`owner/name`, or `owner/name@revision`) or a folder. Required unless there is a graph.yaml.
        base_model: Option<String> = "null", path_or_hub_id, changes_tokens, changes_weights, sways([Aspect::Tokens, Aspect::Reference]);
        /// The data's language code. It goes on the model card, and picks the word lists with which inject.yaml adds noise to clean sentences.
        language: String = "en", changes_tokens;
        /// The training data: a file, a folder with `train` and perhaps `val` and `test` files, a hub data set, or a list of `{path, …}`.
        data_dir: Option<DataDir> = "null", data_paths, changes_tokens, sways([Aspect::Rows, Aspect::Teacher]);
        /// The most tokens in a row, with its prompt and its reply together. `null` fits the data, up to the model's context and the memory.
        max_seq_length: Option<usize> = "null", changes_tokens, model_card(7), sways([Aspect::Tokens]);
        /// For a row over `max_seq_length`: `cut` its end, `drop` it, `split` plain text, or `shorten` prompt and reply. `null` allows only a few.
        long_rows: Option<LongRows> = "null", changes_tokens, sways([Aspect::Tokens]);
        /// Compute the loss on the prompts too, and not only on the replies.
        train_on_inputs: bool = "false", changes_tokens, sways([Aspect::Prompts]);
        /// Render a conversation `per_reply`, as at inference, or once, and train the replies' whole `turns` (as TRL) or `contents` (as Axolotl).
        conversations: Conversations = "per_reply", changes_tokens, sways([Aspect::Tokens]);
        /// Tokenise each prompt and reply by itself, as Axolotl and LLaMA-Factory do, so that no token spans both.
        tokenize_apart: bool = "false", changes_tokens, sways([Aspect::Tokens]);
        /// Train on only the first N rows. `null` uses all of them.
        train_rows: Option<usize> = "null", changes_tokens, sways([Aspect::TrainingLoss]);
        /// Evaluate on only the first N validation rows. `null` uses all of them, and 0 turns validation off.
        val_rows: Option<usize> = "null", changes_tokens, starter(6), sways([Aspect::Rows]);
        /// About what fraction of the rows to hold out for validation, when the data is one file or a hub data set with no validation split.
        val_share: f64 = "0.1", changes_tokens, sways([Aspect::Rows]);
        /// Hold out exactly this number of training rows, or this fraction of them. It overrides `val_share` and any validation files.
        val_size: Option<Amount> = "null", changes_tokens, sways([Aspect::Rows]);
        /// More data sets to evaluate on, as `{NAME: PATH}`. The loss on each is logged as `eval_NAME_loss`.
        eval_sets: EvalSets = "{}", named_paths, changes_tokens, resumable(5);
        /// The system message for rows that have none of their own.
        system_prompt: Option<String> = "null", free_text, changes_tokens, model_card(10), starter(1), sways([Aspect::Prompts, Aspect::Teacher]);
        /// The chat template: `auto` (the model's own), `chatml`, `none` (prompt and reply are joined as they are), or the path of a Jinja file.
        #[schemars(with = "String")]
        chat_template: TemplateChoice = "auto", path, changes_tokens, sways([Aspect::Tokens, Aspect::Prompts]);
        /// Keyword arguments for the chat template, as `apply_chat_template` takes them, such as `{enable_thinking: false}`.
        template_args: serde_json::Map<String, serde_json::Value> = "{}", changes_tokens, sways([Aspect::Prompts]);
        /// An adapter or model whose tokenizer and vocabulary size to use. `null` uses those of `init_adapter`, or else of the base model.
        tokenizer: Option<String> = "null", path_or_hub_id, changes_tokens, changes_weights, sways([Aspect::Tokens]);
        /// Ordinary tokens to add to the tokenizer, which appear in decoded replies. The embeddings of new tokens are trained.
        added_tokens: Vec<String> = "[]", changes_tokens, changes_weights, sways([Aspect::Tokens]);
        /// Special tokens to add, which decoded replies leave out, such as a chat template's markers. The embeddings of new tokens are trained.
        special_tokens: Vec<String> = "[]", changes_tokens, changes_weights, sways([Aspect::Tokens]);
        /// The end-of-sequence token, in place of the tokenizer's. It is added to the vocabulary if it is new.
        eos_token: Option<String> = "null", free_text, changes_tokens, changes_weights, sways([Aspect::Tokens]);
        /// Which columns of the data to read, such as `{prompt: …, completion: …}`, `{text: …}` or `{messages: …}`. `null` detects the usual names.
        columns: Option<Columns> = "null", changes_tokens, sways([Aspect::Rows]);
        /// What to do with a malformed row: stop with an `error`, or `skip` it and report how many were skipped.
        bad_rows: BadRows = "error", changes_tokens;
        /// How many extra threads tokenise the data as it is loaded. 0 is none, and `null` uses every core.
        dataloader_num_workers: Option<usize> = "null", resumable(4), needs(Needs::Impossible);

        #[section = "the adapter"]
        lora: Lora;
        /// Continue training this PEFT LoRA adapter: a folder, a run or a hub id. Its own config then replaces the `lora` settings.
        init_adapter: Option<String> = "null", path_or_hub_id, sways([Aspect::Reference]);
        /// Also train the embeddings of the special tokens in replies that the base model has never learned, such as its stop token.
        train_unlearned_tokens: bool = "true", needs(Needs::NewAdapter);

        #[section = "the objective"]
        /// The training method: `sft` (on replies), `dpo`, `orpo` or `simpo` (on pairs), `grpo` (on rewards), `distill` (on a teacher) or `slider`.
        objective: ObjectiveName = "sft", changes_tokens, changes_loss, sways([Aspect::Objective]);
        /// TRL's beta: the KL penalty (dpo, grpo), odds-ratio weight (orpo), reward scale (simpo) or reverse KL's share. `null` is 0.1 on pairs, else 0.
        beta: Option<f64> = "null", sways([Aspect::LossScale]);
        /// The variant of the loss, as in TRL: `sigmoid` or `ipo` for dpo, and `dapo`, `grpo` or `dr_grpo` for grpo. `null` is the first of each.
        loss_type: Option<LossType> = "null", sways([Aspect::LossScale]);
        /// What dpo and grpo compare with: the `initial` model, with any `init_adapter`, or the `base` alone.
        reference_model: ReferenceModel = "initial", sways([Aspect::Reference]), needs(Needs::InitialReference);
        /// SimPO's target margin between the rewards of the chosen and the rejected reply.
        simpo_gamma: f64 = "0.5", sways([Aspect::LossScale]), needs(Needs::Simpo);
        /// Turn all dropout off during training. `null` does so for dpo, orpo and simpo, as TRL does.
        disable_dropout: Option<bool> = "null", sways([Aspect::TrainingLoss]);
        /// Add this weight of drift from the base model on general prompts to any objective. 1 is usual, and 0 turns it off.
        keep: f64 = "0.0", changes_tokens, changes_loss, sways([Aspect::TrainingLoss]);
        /// A file of the prompts on which `keep` measures drift. `null` uses the built-in ones.
        keep_prompts: Option<PathBuf> = "null", path, changes_tokens, changes_loss, sways([Aspect::TrainingLoss]);

        #[section = "teachers"]
        /// What `distill` learns from: any of `{model, adapters, system_prompt}`. What it leaves out is the student's own.
        teacher: Option<Teacher> = "null", model_paths, changes_tokens, changes_loss, sways([Aspect::Teacher]);
        /// The sentences of a slider from words, as `{more: …, less: …}`, for its scales of 1 and -1. `less` is optional.
        slider: Option<SliderSentences> = "null", changes_tokens, changes_loss, sways([Aspect::Teacher]);
        /// For a row with only a prompt, the student samples the reply, and not the teacher.
        on_policy: bool = "false", sways([Aspect::TrainingLoss]);

        #[section = "grpo"]
        /// GRPO's reward functions, such as `[exact_match, {type: length, weight: 0.5}]`. Their weighted sum is a reply's reward.
        rewards: Vec<Reward> = "[]", listed_paths, sways([Aspect::Reward]);
        /// One weight for each item of `rewards`. It overrides the weights that are given there.
        reward_weights: Vec<f64> = "[]", timing(Live), sways([Aspect::Reward]), needs(Needs::Grpo);
        /// How many replies GRPO samples for each prompt. `train_batch_size` counts these replies, and not prompts.
        num_generations: usize = "8", needs(Needs::Grpo);
        /// The most tokens in a reply that GRPO samples, or that is written for `distill` or `slider`.
        max_completion_length: NonZeroUsize = "512", sways([Aspect::LengthReward, Aspect::Teacher]), needs(Needs::WrittenReplies);
        /// The sampling temperature of GRPO and `on_policy`. The probabilities in GRPO's loss use the same temperature.
        temperature: f64 = "1.0", needs(Needs::Sampling);
        /// Sample only from the likeliest tokens that together have this probability (nucleus sampling).
        top_p: f64 = "1.0", needs(Needs::Sampling);
        /// Sample only from this many of the likeliest tokens. 0 means no limit.
        top_k: usize = "0", needs(Needs::Sampling);
        /// How many optimiser steps GRPO takes on each batch of sampled replies.
        num_iterations: NonZeroUsize = "1", needs(Needs::Grpo);
        /// GRPO clips a token's probability ratio below at 1 - `epsilon`, as PPO does. It matters only if `num_iterations` is above 1.
        epsilon: f64 = "0.2", needs(Needs::ReusedReplies);
        /// GRPO clips a token's probability ratio above at 1 + `epsilon_high`. `null` uses `epsilon`.
        epsilon_high: Option<f64> = "null", needs(Needs::ReusedReplies);
        /// GRPO divides advantages by the standard deviation of the rewards in each `group` or in the whole `batch`. `none` does not divide.
        scale_rewards: ScaleRewards = "group", needs(Needs::Grpo);
        /// Leave a sampled reply out of GRPO's loss if it was cut off at `max_completion_length`.
        mask_truncated_completions: bool = "false", needs(Needs::Grpo);

        #[section = "the optimiser"]
        /// The peak learning rate.
        learning_rate: f64 = "2.0e-4", timing(Live), model_card(2), starter(4);
        /// AdamW's weight decay. It is not applied to biases and norms.
        weight_decay: f64 = "0.0", timing(Live), model_card(5);
        /// The fraction of the steps over which the learning rate rises from 0 to its peak.
        warmup_ratio: f64 = "0.05", timing(Live), model_card(4), needs(Needs::WarmupByRatio);
        /// The number of warm-up steps. It overrides `warmup_ratio`.
        warmup_steps: Option<usize> = "null", timing(Live), needs(Needs::Warmup);
        /// The learning rate at which a `linear`, `cosine` or `polynomial` schedule ends.
        min_learning_rate: f64 = "0.0", timing(Live), needs(Needs::Decay);
        /// LoRA+: the B matrices, and vectors such as biases, use the learning rate times this ratio. `null` turns it off.
        loraplus_lr_ratio: Option<f64> = "null";
        /// Gradients are clipped to this global norm. 0 turns clipping off.
        max_grad_norm: f64 = "1.0", timing(Live);
        /// Adam's beta1, the decay rate of the running mean of the gradient.
        adam_beta1: f64 = "0.9", timing(Live);
        /// Adam's beta2, the decay rate of the running mean of the squared gradient.
        adam_beta2: f64 = "0.999", timing(Live);
        /// Adam's epsilon, which is added to the denominator of its update.
        adam_epsilon: f64 = "1.0e-8", timing(Live);
        /// How many passes to make over the training rows. It may be fractional.
        num_epochs: f64 = "3.0", timing(Live), sets_run_length, starter(4), needs(Needs::Epochs), sways([Aspect::TrainingLoss]);
        /// Train for exactly this many optimiser steps. It overrides `num_epochs`, unless it is `null` or -1.
        #[serde(deserialize_with = "steps_or_unset")]
        #[schemars(with = "Option<i64>")]
        max_steps: Option<NonZeroUsize> = "null", timing(Live), sets_run_length, sways([Aspect::TrainingLoss]);
        /// The learning rate schedule: `linear`, `cosine`, `cosine_with_restarts`, `polynomial`, `inverse_sqrt`, `constant_with_warmup` or `constant`.
        lr_scheduler_type: Scheduler = "linear", timing(Live), model_card(3);
        /// Rows in a training batch, in total and not per device. For dpo, orpo and simpo it counts pairs, and for grpo sampled replies.
        train_batch_size: NonZeroUsize = "8", resumable(2), model_card(6), starter(4), sways([Aspect::TrainingLoss]);
        /// Rows in an evaluation batch. It affects only speed and memory.
        eval_batch_size: NonZeroUsize = "8", timing(Live), needs(Needs::Impossible);
        /// How many batches are accumulated for each optimiser step.
        gradient_accumulation_steps: NonZeroUsize = "1", resumable(2), model_card(6), starter(4), sways([Aspect::TrainingLoss]);
        /// Shuffle the training rows for each epoch.
        shuffle: bool = "true", sways([Aspect::TrainingLoss]);
        /// The random seed for the initial weights, the order of the rows and dropout. `random_seed` chooses the validation rows.
        seed: u64 = "42", model_card(9), sways([Aspect::TrainingLoss]);

        #[section = "device, precision and memory"]
        /// Where to compute: `auto` (the GPU with the most free memory, or else the CPU), `cpu`, `cuda` or `cuda:N`.
        #[schemars(with = "String")]
        device: DeviceChoice = "auto", changes_weights, resumable(3), needs(Needs::Impossible);
        /// Compute in bfloat16. `null` does so on a GPU that supports it, and in training on a CPU that is faster with it.
        bf16: Option<bool> = "null", changes_weights, resumable(3);
        /// Compute in float16 on a GPU, with loss scaling.
        fp16: bool = "false", changes_weights, resumable(3), needs(Needs::Gpu);
        /// Let float32 matrix multiplications on a GPU use TensorFloat-32, which is faster and less precise.
        tf32: bool = "false", changes_weights, resumable(3), needs(Needs::Gpu);
        /// Save memory by keeping only each layer's input, and recomputing its other activations in the backward pass.
        gradient_checkpointing: bool = "false", resumable(1), starter(7), needs(Needs::Impossible);
        /// Quantise the base model's frozen linear layers to save memory: `q8` or `q4` (llama.cpp's Q8_0 or Q4_1), or `none`.
        quantize: Quantize = "none", changes_weights, resumable(1), model_card(8);

        #[section = "bookkeeping"]
        /// The folder in which each new run gets a folder of its own.
        output_dir: PathBuf = "runs", path, needs(Needs::Impossible);
        /// Log the training metrics after every N steps.
        logging_steps: NonZeroUsize = "1", timing(Live), needs(Needs::Impossible), sways([Aspect::TrainingLoss]);
        /// Evaluate every N steps, every `epoch`, or every fraction of the run such as 0.25, and also at the end. `null` is only at the end.
        eval_steps: Option<Interval> = "50", timing(Live), starter(5), needs(Needs::EarlyStopping);
        /// Evaluate before the first step too, so that each curve starts from the model as the run began.
        eval_on_start: bool = "true", needs(Needs::Impossible);
        /// Stop the run after N evaluations in a row that do not improve `metric_for_best_model`. `null` never stops early.
        early_stopping_patience: Option<NonZeroUsize> = "null", timing(Live), needs(Needs::Evaluations);
        /// For early stopping, an evaluation counts as an improvement only if it beats the best so far by more than this.
        early_stopping_threshold: f64 = "0.0", timing(Live), needs(Needs::EarlyStopping);
        /// How often to save a checkpoint, written like `eval_steps`. The last step and each new best are always saved, even with `null`.
        save_steps: Option<Interval> = "50", timing(Live), needs(Needs::Impossible);
        /// Keep at most N checkpoints, but always the newest and the best. `null` keeps all of them.
        save_total_limit: Option<NonZeroUsize> = "3", timing(Live), needs(Needs::Impossible);
        /// What picks the best checkpoint: `loss`, `exact_match`, `chrf`, `wer`, `call_accuracy`, `tool_accuracy`, `NAME_loss` of a set, `reward_accuracy`, `reward_margin` or `reward`.
        metric_for_best_model: Metric = "loss", sways([Aspect::Metric]);
        /// Whether a higher `metric_for_best_model` is better. `null` infers it from the metric.
        greater_is_better: Option<bool> = "null", sways([Aspect::Metric]);
        /// Whether a run's `adapter/` is its best checkpoint, and not its last.
        load_best_model_at_end: bool = "true";
        /// Rewards, as in `rewards`, by which the Mixer, `tune` and `eval` also judge replies to supervised rows and general prompts. They train nothing.
        eval_rewards: Vec<Reward> = "[]", listed_paths, timing(AtOnce), needs(Needs::Impossible);
        /// Prompts on which the Mixer view previews adapters, as texts or `{prompt: …, completion: …}`. With none, it uses validation rows.
        probes: Vec<Probe> = "[]", timing(AtOnce), needs(Needs::Impossible);
    }
}

// The keys under `lora` in train.yaml.
config_struct! {
    pub struct Lora {
        /// The LoRA rank.
        r: NonZeroUsize = "16", model_card(1), starter(3);
        /// PEFT's `lora_alpha`. The update is scaled by alpha / r.
        alpha: f64 = "32.0", model_card(1), starter(3);
        /// Other ranks for some modules, such as `{v_proj: 32}`, as in PEFT.
        rank_pattern: IndexMap<String, NonZeroUsize> = "{}";
        /// Other alphas for some modules, written likewise.
        alpha_pattern: IndexMap<String, f64> = "{}";
        /// The dropout probability on the adapter's input.
        dropout: f64 = "0.05", timing(Live), model_card(1), starter(3), sways([Aspect::TrainingLoss]), needs(Needs::Dropout);
        /// Biases to train: `none`, `all`, or `lora_only` (those of the target modules).
        bias: Bias = "none", model_card(1);
        /// The modules to adapt: a list of names, a regular expression for the whole path, or `all-linear` (all but the head, routers and experts).
        target_modules: TargetModules = "all-linear", model_card(1), starter(3);
        /// Modules to leave out of `target_modules`: a list of names, or a regular expression for the whole path.
        exclude_modules: Option<TargetModules> = "null";
        /// Adapt only the layers with these indices, counting from 0. `null` adapts all layers.
        layers_to_transform: Option<Vec<usize>> = "null";
        /// Embeddings, norms and linear layers to train in full and save with the adapter, such as `[embed_tokens, lm_head]`.
        modules_to_save: Vec<String> = "[]";
        /// The ids of tokens whose embeddings are trained, while the rest of the embedding matrix stays frozen.
        trainable_token_indices: Vec<u32> = "[]";
        /// Mixture-of-experts weights to adapt, such as `[experts.gate_up_proj, experts.down_proj]`. Each expert gets its own A and B, with no dropout.
        target_parameters: Vec<String> = "[]";
        /// Use rank-stabilised LoRA, which scales the update by alpha / sqrt(r).
        use_rslora: bool = "false", model_card(1);
        /// Use DoRA, which trains the magnitude of each output's weights apart from their direction.
        use_dora: bool = "false", model_card(1);
    }
}

// The keys of data.yaml.
config_struct! {
    pub struct DataConfig {
        /// A file of prompt and reply pairs, or of clean sentences, which `loradeck prepare` splits into the files in `data_dir`.
        seed_path: Option<PathBuf> = "null", path, changes_tokens, sways([Aspect::Rows]);
        /// The fractions of the rows of `seed_path` that go to each split. They must sum to 1, and one that is left out is 0.
        splits: Splits = "{train: 0.8, val: 0.1, test: 0.1}", changes_tokens, sways([Aspect::Rows]);
        /// The random seed for the data: which rows are held out, and the noise that inject.yaml adds.
        random_seed: u64 = "42", changes_tokens, sways([Aspect::Rows]);
    }
}

// The keys of inject.yaml.
config_struct! {
    pub struct InjectConfig {
        sampling: Sampling;
        /// The kinds of noise that turn clean sentences from `seed_path` into prompts, each with its weight, such as `{filler: 4, typo: 1}`.
        #[serde(deserialize_with = "by_name")]
        ops: IndexMap<OpName, Op> = "{}", changes_tokens, sways([Aspect::Rows]);
    }
}

// The keys under `sampling` in inject.yaml.
config_struct! {
    pub struct Sampling {
        /// The fewest kinds of noise that are drawn from `ops` for a sentence.
        ops_per_example_min: usize = "1", changes_tokens, sways([Aspect::Rows]);
        /// The most kinds of noise that are drawn from `ops` for a sentence.
        ops_per_example_max: usize = "3", changes_tokens, sways([Aspect::Rows]);
    }
}

/// Every key by its dotted name, in the order of declaration, which is also the manual's order.
pub(in crate::config) static KEYS: LazyLock<IndexMap<String, Key>> = LazyLock::new(|| {
    let mut keys = TrainConfig::keys(File::Train, "");
    keys.extend(DataConfig::keys(File::Data, ""));
    keys.extend(InjectConfig::keys(File::Inject, ""));
    keys.into_iter().map(|key| (key.name.clone(), key)).collect()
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

/// The keys that `resume --set` accepts, in the order in which its error lists them. It also accepts the live keys,
/// which are those that can be edited while a run trains.
pub fn resumable() -> Vec<&'static str> {
    names_by_position(|properties| properties.resumable)
}

/// The settings that a run's model card lists, in the card's order.
pub fn on_model_card() -> Vec<&'static str> {
    names_by_position(|properties| properties.model_card)
}

/// The keys that `loradeck init` writes into a new train.yaml at their defaults, in that file's order.
pub fn in_starter_config() -> Vec<&'static str> {
    names_by_position(|properties| properties.starter)
}

/// The keys on which the tokenised rows depend. When one changes, the data must be loaded again.
pub fn changing_tokens() -> Vec<&'static str> {
    names_where(|properties| properties.changes_tokens)
}

/// The keys on which the base model's weights in memory depend. When one changes, the model must be loaded again.
pub fn changing_weights() -> Vec<&'static str> {
    names_where(|properties| properties.changes_weights)
}

/// The keys that set a run's total number of steps, for refusing an edit that makes it fewer than those done.
pub fn setting_run_length() -> Vec<&'static str> {
    names_where(|properties| properties.sets_run_length)
}

/// The description of a key, or of the key that contains it, such as `splits` for `splits.val`. Empty if it is unknown.
pub fn description(key: &str) -> &'static str {
    let known = KEYS.get(key).or_else(|| KEYS.get(first_part(key)));
    known.map_or("", |known| known.description)
}

/// What comes before the first dot of a dotted key, or all of a key that has none.
fn first_part(key: &str) -> &str {
    key.split('.').next().unwrap_or(key)
}

/// A key's default as YAML text, for showing or for writing into a config file. It is `null` for an unknown key.
pub fn default_text(key: &str) -> &'static str {
    KEYS.get(key).map_or("null", |key| key.default)
}

/// Whether `--set` takes this key's value as it is typed, so that a colon or a `#` in it is not read as YAML.
pub(in crate::config) fn takes_free_text(key: &str) -> bool {
    KEYS.get(key).is_some_and(|key| key.properties.free_text) || holds_path(key)
}

/// Whether this key's value may be a list of paths, which `--set` reads as YAML although it takes a lone path as typed.
pub(in crate::config) fn takes_list_of_paths(key: &str) -> bool {
    KEYS.get(key).is_some_and(|key| key.properties.data_paths)
}

/// Whether this key's value may be a path.
pub fn holds_path(key: &str) -> bool {
    let Some(Key { properties, .. }) = KEYS.get(key) else {
        return false;
    };
    properties.path || properties.path_or_hub_id || properties.data_paths
}

/// Whether this key's value may be a hub id in place of a path.
pub(in crate::config) fn takes_hub_id(key: &str) -> bool {
    KEYS.get(key).is_some_and(|key| key.properties.path_or_hub_id || key.properties.model_paths)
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
        let first = first_part(key);
        let known = KEYS.values().find(|known| first_part(&known.name) == first)?;
        Some(known.file)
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

    /// The length of a row, for an estimate that has no data at hand.
    pub fn assumed_row_length(&self) -> usize {
        self.max_seq_length.unwrap_or(1024)
    }

    /// Whether it lists tokens to add to the tokenizer.
    pub fn adds_tokens(&self) -> bool {
        !self.added_tokens.is_empty() || !self.special_tokens.is_empty()
    }

    /// Whether a higher `metric_for_best_model` is better.
    pub fn maximises(&self) -> bool {
        self.greater_is_better.unwrap_or(self.metric_for_best_model.rises())
    }
}
