# Every key, with its default. This file is built into the program.
# The comment above a key is its description in the manual, the schema and the workbench.

## train.yaml: model and data

# A hub id (`owner/name`, or `owner/name@revision`) or a folder. Required unless there is a graph.yaml.
base_model: null
# The language of the data. It picks the word lists with which inject.yaml adds noise to sentences, and goes on the model card.
language: en
# A file, a folder with `train` and perhaps `val` and `test` files, a hub data set, or a list of `{path, …}`. Required.
data_dir: null
# The most tokens in a row.
max_seq_length: 1024
# What becomes of a longer row: `cut` its end off, `drop` it, or `split` a plain text into several.
long_rows: cut
# Train on the prompts too, and not only on the replies.
train_on_inputs: false
# Train on the first N rows. `null` is all.
train_rows: null
# Evaluate on the first N validation rows. `null` is all, and 0 is none.
val_rows: null
# The chance that a row is set aside for validation when its data is one file.
val_share: 0.1
# Set exactly this many training rows aside, or this share of them, in place of `val_share` and any validation files.
val_size: null
# More data to evaluate, as `{general: PATH}`. Each set's loss is logged as `eval_NAME_loss`.
eval_sets: {}
# The system turn for rows that have none of their own.
system_prompt: null
# `auto` (the model's), `chatml`, `none`, or a Jinja file.
chat_template: auto
# More variables for the chat template, such as `{enable_thinking: false}`.
template_args: {}
# Take the tokenizer, and the size of the vocabulary, from this adapter or model. `null` is `init_adapter`'s or the model's.
tokenizer: null
# Tokens to add to the tokenizer, which a reply shows. The embeddings of new ones are trained.
added_tokens: []
# Tokens to add in the same way that a reply does not show, such as a chat template's markers.
special_tokens: []
# The token that ends a text, in place of the tokenizer's. It is added if it is new.
eos_token: null
# Which columns to read, such as `{prompt: …, completion: …}`, `{text: …}` or `{messages: …}`. `null` finds the usual names.
columns: null
# What a row that cannot be read does: `error`, or `skip` and count it.
bad_rows: error
# How rows become tokens and splits. 1 repeats the first release with its mistakes, and is for its runs.
reader_version: 2
# Threads that tokenise beside the main one. 0 is none extra, and `null` is one for each other core.
dataloader_num_workers: null

## train.yaml: the adapter

lora:
  # The rank.
  r: 16
  # The update is scaled by alpha / r.
  alpha: 32.0
  # Dropout on the adapter's input.
  dropout: 0.05
  # Biases to train: `none`, `all`, or `lora_only` (those of the target modules).
  bias: none
  # `all-linear` (not the output head, a router or experts), a list of names, or one regular expression for the whole path.
  target_modules: all-linear
  # Modules to leave out of those: a list of names, or one regular expression for the whole path.
  exclude_modules: null
  # The numbers of the only layers to adapt, counting from 0. `null` is all.
  layers_to_transform: null
  # Embeddings, norms and linear layers to train in full, such as `[embed_tokens, lm_head]`.
  modules_to_save: []
  # The ids of tokens whose embeddings are trained.
  trainable_token_indices: []
  # The experts to train, as `[experts.gate_up_proj, experts.down_proj]`. Each gets its own pair, with no dropout.
  target_parameters: []
  # Scale by alpha / sqrt(r).
  use_rslora: false
  # Train each output's magnitude apart from its direction.
  use_dora: false
# Start from this PEFT LoRA adapter (a folder, run or hub id). Its own config then replaces `lora`.
init_adapter: null

## train.yaml: the objective

# `sft` learns replies, `dpo`, `orpo` and `simpo` learn from pairs of replies, and `grpo` learns from rewards.
objective: sft
# For dpo and grpo, how closely the model is held to its start; for orpo and simpo, the preference's weight. `null` is 0.1, and 0 for grpo.
beta: null
# `sigmoid` or `ipo` for dpo, and `dapo`, `grpo` or `dr_grpo` for grpo. `null` is the first of each.
loss_type: null
# The margin by which simpo wants the chosen reply to lead.
simpo_gamma: 0.5
# Train with no dropout. `null` does so for dpo, orpo and simpo.
disable_dropout: null

## train.yaml: grpo

# What a reply is rewarded for, as `[exact_match, {type: length, weight: 0.5}]`.
rewards: []
# A weight for each of `rewards`, in place of their own.
reward_weights: []
# Replies that are sampled for each prompt. A batch counts replies.
num_generations: 8
# The most tokens in a sampled reply.
max_completion_length: 512
# The temperature of sampling, and of the probabilities in the loss.
temperature: 1.0
# Sample from the likeliest tokens that together have this probability.
top_p: 1.0
# Sample from this many of the likeliest tokens. 0 is all.
top_k: 0
# Steps that train on the same replies.
num_iterations: 1
# From the second of those steps on, a token's probability gains nothing by falling more than this share.
epsilon: 0.2
# The same for rising. `null` is `epsilon`.
epsilon_high: null
# Divide advantages by the rewards' standard deviation in the `group` or the `batch`, or by `none`.
scale_rewards: group
# Do not train on a reply that has not ended within `max_completion_length`.
mask_truncated_completions: false

## train.yaml: the optimiser

# The peak learning rate.
learning_rate: 2.0e-4
# AdamW's decay. Biases and norms have none.
weight_decay: 0.0
# The share of the steps over which the rate rises from 0.
warmup_ratio: 0.05
# The number of those steps, whatever `warmup_ratio` says.
warmup_steps: null
# The rate at which a `linear`, `cosine` or `polynomial` schedule ends.
min_learning_rate: 0.0
# LoRA+: the B matrices, and vectors such as biases, learn at this many times the rate.
loraplus_lr_ratio: null
# Gradients are clipped to this joint norm. 0 is no clipping.
max_grad_norm: 1.0
# The decay of Adam's mean gradient.
adam_beta1: 0.9
# The decay of Adam's mean squared gradient.
adam_beta2: 0.999
# Added to Adam's denominator.
adam_epsilon: 1.0e-8
# Passes over the training rows. It may be fractional.
num_epochs: 3.0
# Train for exactly this many steps, whatever `num_epochs` says. -1 is the same as `null`.
max_steps: null
# `linear`, `cosine`, `cosine_with_restarts`, `polynomial`, `inverse_sqrt`, `constant_with_warmup` or `constant`.
lr_scheduler_type: linear
# Rows in a batch, over all MPI processes. It counts pairs, and for grpo replies.
train_batch_size: 8
# Rows in an evaluation batch. It changes no result.
eval_batch_size: 8
# Batches in a step.
gradient_accumulation_steps: 1
# Draw a new order of rows for each epoch.
shuffle: true
# Seeds the first weights, the order of rows and dropout.
seed: 42

## train.yaml: device, precision and memory

# `auto` (the GPU with the most free memory, else the CPU), `cpu`, `cuda` or `cuda:N`.
device: auto
# Compute in bfloat16. `null` does so on a GPU that has it. A CPU computes in f32.
bf16: null
# Compute in float16 on a GPU, with loss scaling.
fp16: false
# Let f32 products on a GPU use TensorFloat-32.
tf32: false
# Keep one activation for each layer, and compute the rest again in the backward pass.
gradient_checkpointing: false
# Hold the frozen linear layers in `q8` or `q4` blocks, or `none`.
quantize: none

## train.yaml: bookkeeping

# Where new runs go.
output_dir: runs
# Write a row of metrics after every N steps.
logging_steps: 1
# Evaluate after every N steps, every `epoch`, or every such share of the run as 0.25, and after the last. `null` is after the last only.
eval_steps: 50
# Evaluate before the first step too, so that each curve starts from the untrained model.
eval_on_start: true
# End the run when N evaluations in a row have not improved `metric_for_best_model`. `null` never does.
early_stopping_patience: null
# By how much more than this an evaluation must beat the best so far to count as an improvement.
early_stopping_threshold: 0.0
# Keep a checkpoint at an interval such as `eval_steps` takes, and of the last step and each new best. `null` is only those two.
save_steps: 50
# Keep at most N checkpoints, but always the newest and the best. `null` keeps all.
save_total_limit: 3
# What picks the best checkpoint: `loss`, `exact_match`, `chrf`, `wer`, a set's `NAME_loss`, `reward_accuracy`, `reward_margin` or `reward`, with or without `eval_`.
metric_for_best_model: loss
# Whether more of that metric is better. `null` knows from the metric.
greater_is_better: null
# Example prompts for the Mixer: texts, or `{prompt: …, completion: …}`. None means validation rows.
probes: []

## data.yaml

# Pairs or clean sentences, from which `prepare` makes the files in `data_dir`.
seed_path: null
# The shares of the seed rows. They sum to 1, and one that is left out is 0.
splits: {train: 0.8, val: 0.1, test: 0.1}
# Seeds the splits, the noise that inject.yaml adds, and the choice of validation rows.
random_seed: 42

## inject.yaml

sampling:
  # The fewest kinds of noise that are added to a row.
  ops_per_example_min: 1
  # The most kinds of noise that are added to a row.
  ops_per_example_max: 3
# The weight of each kind of noise, such as `filler`, or `{weight, always, …}` with its own settings.
ops: {}
