# Every key, with its default. This file is generated from src/config/schema/keys.rs, and is not read.
# The comment above a key is its description in the manual, the schema and the workbench.

## train.yaml: model and data

# A hub id (`owner/name`, or `owner/name@revision`) or a folder. Required unless there is a graph.yaml.
base_model: null
# The data's language code. It goes on the model card, and picks the word lists with which inject.yaml adds noise to clean sentences.
language: en
# The training data: a file, a folder with `train` and perhaps `val` and `test` files, a hub data set, or a list of `{path, …}`.
data_dir: null
# The most tokens in a row, with its prompt and its reply together. `null` fits the data, up to the model's context and the memory.
max_seq_length: null
# For a row over `max_seq_length`: `cut` its end, `drop` it, `split` plain text, or `shorten` prompt and reply. `null` allows only a few.
long_rows: null
# Compute the loss on the prompts too, and not only on the replies.
train_on_inputs: false
# Render a conversation `per_reply`, as at inference, or once, and train the replies' whole `turns` (as TRL) or `contents` (as Axolotl).
conversations: per_reply
# Tokenise each prompt and reply by itself, as Axolotl and LLaMA-Factory do, so that no token spans both.
tokenize_apart: false
# Train on only the first N rows. `null` uses all of them.
train_rows: null
# Evaluate on only the first N validation rows. `null` uses all of them, and 0 turns validation off.
val_rows: null
# About what fraction of the rows to hold out for validation, when the data is one file or a hub data set with no validation split.
val_share: 0.1
# Hold out exactly this number of training rows, or this fraction of them. It overrides `val_share` and any validation files.
val_size: null
# More data sets to evaluate on, as `{NAME: PATH}`. The loss on each is logged as `eval_NAME_loss`.
eval_sets: {}
# The system message for rows that have none of their own.
system_prompt: null
# The chat template: `auto` (the model's own), `chatml`, `none` (prompt and reply are joined as they are), or the path of a Jinja file.
chat_template: auto
# Keyword arguments for the chat template, as `apply_chat_template` takes them, such as `{enable_thinking: false}`.
template_args: {}
# An adapter or model whose tokenizer and vocabulary size to use. `null` uses those of `init_adapter`, or else of the base model.
tokenizer: null
# Ordinary tokens to add to the tokenizer, which appear in decoded replies. The embeddings of new tokens are trained.
added_tokens: []
# Special tokens to add, which decoded replies leave out, such as a chat template's markers. The embeddings of new tokens are trained.
special_tokens: []
# The end-of-sequence token, in place of the tokenizer's. It is added to the vocabulary if it is new.
eos_token: null
# Which columns of the data to read, such as `{prompt: …, completion: …}`, `{text: …}` or `{messages: …}`. `null` detects the usual names.
columns: null
# What to do with a malformed row: stop with an `error`, or `skip` it and report how many were skipped.
bad_rows: error
# How many extra threads tokenise the data as it is loaded. 0 is none, and `null` uses every core.
dataloader_num_workers: null

## train.yaml: the adapter

lora:
  # The LoRA rank.
  r: 16
  # PEFT's `lora_alpha`. The update is scaled by alpha / r.
  alpha: 32.0
  # Other ranks for some modules, such as `{v_proj: 32}`, as in PEFT.
  rank_pattern: {}
  # Other alphas for some modules, written likewise.
  alpha_pattern: {}
  # The dropout probability on the adapter's input.
  dropout: 0.05
  # Biases to train: `none`, `all`, or `lora_only` (those of the target modules).
  bias: none
  # The modules to adapt: a list of names, a regular expression for the whole path, or `all-linear` (all but the head, routers and experts).
  target_modules: all-linear
  # Modules to leave out of `target_modules`: a list of names, or a regular expression for the whole path.
  exclude_modules: null
  # Adapt only the layers with these indices, counting from 0. `null` adapts all layers.
  layers_to_transform: null
  # Embeddings, norms and linear layers to train in full and save with the adapter, such as `[embed_tokens, lm_head]`.
  modules_to_save: []
  # The ids of tokens whose embeddings are trained, while the rest of the embedding matrix stays frozen.
  trainable_token_indices: []
  # Mixture-of-experts weights to adapt, such as `[experts.gate_up_proj, experts.down_proj]`. Each expert gets its own A and B, with no dropout.
  target_parameters: []
  # Use rank-stabilised LoRA, which scales the update by alpha / sqrt(r).
  use_rslora: false
  # Use DoRA, which trains the magnitude of each output's weights apart from their direction.
  use_dora: false
# Continue training this PEFT LoRA adapter: a folder, a run or a hub id. Its own config then replaces the `lora` settings.
init_adapter: null
# Also train the embeddings of the special tokens in replies that the base model has never learned, such as its stop token.
train_unlearned_tokens: true

## train.yaml: the objective

# The training method: `sft` (on replies), `dpo`, `orpo` or `simpo` (on pairs), `grpo` (on rewards), `distill` (on a teacher) or `slider`.
objective: sft
# TRL's beta: the KL penalty (dpo, grpo), odds-ratio weight (orpo), reward scale (simpo) or reverse KL's share. `null` is 0.1 on pairs, else 0.
beta: null
# The variant of the loss, as in TRL: `sigmoid` or `ipo` for dpo, and `dapo`, `grpo` or `dr_grpo` for grpo. `null` is the first of each.
loss_type: null
# What dpo and grpo compare with: the `initial` model, with any `init_adapter`, or the `base` alone.
reference_model: initial
# SimPO's target margin between the rewards of the chosen and the rejected reply.
simpo_gamma: 0.5
# Turn all dropout off during training. `null` does so for dpo, orpo and simpo, as TRL does.
disable_dropout: null
# Add this weight of drift from the base model on general prompts to any objective. 1 is usual, and 0 turns it off.
keep: 0.0
# A file of the prompts on which `keep` measures drift. `null` uses the built-in ones.
keep_prompts: null

## train.yaml: teachers

# What `distill` learns from: any of `{model, adapters, system_prompt}`. What it leaves out is the student's own.
teacher: null
# The sentences of a slider from words, as `{more: …, less: …}`, for its scales of 1 and -1. `less` is optional.
slider: null
# For a row with only a prompt, the student samples the reply, and not the teacher.
on_policy: false

## train.yaml: grpo

# GRPO's reward functions, such as `[exact_match, {type: length, weight: 0.5}]`. Their weighted sum is a reply's reward.
rewards: []
# One weight for each item of `rewards`. It overrides the weights that are given there.
reward_weights: []
# How many replies GRPO samples for each prompt. `train_batch_size` counts these replies, and not prompts.
num_generations: 8
# The most tokens in a reply that GRPO samples, or that is written for `distill` or `slider`.
max_completion_length: 512
# The sampling temperature of GRPO and `on_policy`. The probabilities in GRPO's loss use the same temperature.
temperature: 1.0
# Sample only from the likeliest tokens that together have this probability (nucleus sampling).
top_p: 1.0
# Sample only from this many of the likeliest tokens. 0 means no limit.
top_k: 0
# How many optimiser steps GRPO takes on each batch of sampled replies.
num_iterations: 1
# GRPO clips a token's probability ratio below at 1 - `epsilon`, as PPO does. It matters only if `num_iterations` is above 1.
epsilon: 0.2
# GRPO clips a token's probability ratio above at 1 + `epsilon_high`. `null` uses `epsilon`.
epsilon_high: null
# GRPO divides advantages by the standard deviation of the rewards in each `group` or in the whole `batch`. `none` does not divide.
scale_rewards: group
# Leave a sampled reply out of GRPO's loss if it was cut off at `max_completion_length`.
mask_truncated_completions: false

## train.yaml: the optimiser

# The peak learning rate.
learning_rate: 2.0e-4
# AdamW's weight decay. It is not applied to biases and norms.
weight_decay: 0.0
# The fraction of the steps over which the learning rate rises from 0 to its peak.
warmup_ratio: 0.05
# The number of warm-up steps. It overrides `warmup_ratio`.
warmup_steps: null
# The learning rate at which a `linear`, `cosine` or `polynomial` schedule ends.
min_learning_rate: 0.0
# LoRA+: the B matrices, and vectors such as biases, use the learning rate times this ratio. `null` turns it off.
loraplus_lr_ratio: null
# Gradients are clipped to this global norm. 0 turns clipping off.
max_grad_norm: 1.0
# Adam's beta1, the decay rate of the running mean of the gradient.
adam_beta1: 0.9
# Adam's beta2, the decay rate of the running mean of the squared gradient.
adam_beta2: 0.999
# Adam's epsilon, which is added to the denominator of its update.
adam_epsilon: 1.0e-8
# How many passes to make over the training rows. It may be fractional.
num_epochs: 3.0
# Train for exactly this many optimiser steps. It overrides `num_epochs`, unless it is `null` or -1.
max_steps: null
# The learning rate schedule: `linear`, `cosine`, `cosine_with_restarts`, `polynomial`, `inverse_sqrt`, `constant_with_warmup` or `constant`.
lr_scheduler_type: linear
# Rows in a training batch, in total and not per device. For dpo, orpo and simpo it counts pairs, and for grpo sampled replies.
train_batch_size: 8
# Rows in an evaluation batch. It affects only speed and memory.
eval_batch_size: 8
# How many batches are accumulated for each optimiser step.
gradient_accumulation_steps: 1
# Shuffle the training rows for each epoch.
shuffle: true
# The random seed for the initial weights, the order of the rows and dropout. `random_seed` chooses the validation rows.
seed: 42

## train.yaml: device, precision and memory

# Where to compute: `auto` (the GPU with the most free memory, or else the CPU), `cpu`, `cuda` or `cuda:N`.
device: auto
# Compute in bfloat16. `null` does so on a GPU that supports it, and in training on a CPU that is faster with it.
bf16: null
# Compute in float16 on a GPU, with loss scaling.
fp16: false
# Let float32 matrix multiplications on a GPU use TensorFloat-32, which is faster and less precise.
tf32: false
# Save memory by keeping only each layer's input, and recomputing its other activations in the backward pass.
gradient_checkpointing: false
# Quantise the base model's frozen linear layers to save memory: `q8` or `q4` (llama.cpp's Q8_0 or Q4_1), or `none`.
quantize: none

## train.yaml: bookkeeping

# The folder in which each new run gets a folder of its own.
output_dir: runs
# Log the training metrics after every N steps.
logging_steps: 1
# Evaluate every N steps, every `epoch`, or every fraction of the run such as 0.25, and also at the end. `null` is only at the end.
eval_steps: 50
# Evaluate before the first step too, so that each curve starts from the model as the run began.
eval_on_start: true
# Stop the run after N evaluations in a row that do not improve `metric_for_best_model`. `null` never stops early.
early_stopping_patience: null
# For early stopping, an evaluation counts as an improvement only if it beats the best so far by more than this.
early_stopping_threshold: 0.0
# How often to save a checkpoint, written like `eval_steps`. The last step and each new best are always saved, even with `null`.
save_steps: 50
# Keep at most N checkpoints, but always the newest and the best. `null` keeps all of them.
save_total_limit: 3
# What picks the best checkpoint: `loss`, `exact_match`, `chrf`, `wer`, `call_accuracy`, `tool_accuracy`, `NAME_loss` of a set, `reward_accuracy`, `reward_margin` or `reward`.
metric_for_best_model: loss
# Whether a higher `metric_for_best_model` is better. `null` infers it from the metric.
greater_is_better: null
# Whether a run's `adapter/` is its best checkpoint, and not its last.
load_best_model_at_end: true
# Rewards, as in `rewards`, by which the Mixer, `tune` and `eval` also judge replies to supervised rows and general prompts. They train nothing.
eval_rewards: []
# Prompts on which the Mixer view previews adapters, as texts or `{prompt: …, completion: …}`. With none, it uses validation rows.
probes: []

## data.yaml

# A file of prompt and reply pairs, or of clean sentences, which `loradeck prepare` splits into the files in `data_dir`.
seed_path: null
# The fractions of the rows of `seed_path` that go to each split. They must sum to 1, and one that is left out is 0.
splits: {train: 0.8, val: 0.1, test: 0.1}
# The random seed for the data: which rows are held out, and the noise that inject.yaml adds.
random_seed: 42

## inject.yaml

sampling:
  # The fewest kinds of noise that are drawn from `ops` for a sentence.
  ops_per_example_min: 1
  # The most kinds of noise that are drawn from `ops` for a sentence.
  ops_per_example_max: 3
# The kinds of noise that turn clean sentences from `seed_path` into prompts, each with its weight, such as `{filler: 4, typo: 1}`.
ops: {}
