//! Estimates a plan's peak memory from the model's shapes and its largest batch, without loading any weights.
//!
//! A plan that cannot fit is refused before it starts, with the smallest change of settings that would make it fit.

use std::collections::BTreeSet;

use serde::Serialize;

use super::run_plan::{RunPlan, trained_values};
use crate::{
    adapter::{Adapter, Part},
    config::{ObjectiveName, Quantize, TrainConfig},
    error::{Result, input_error},
    graph::Operation,
    infer::MAX_ROWS,
    model::{Model, Weights, device::Placement},
    nn::Experts,
    ops::{BackendKind, Packing, cuda::fused_scan_bytes, queries_at_once},
    text::bytes,
    train::{objective::pair_batch, ranks},
};

/// The bytes in an f32.
const F32_BYTES: u64 = 4;
/// The bytes taken on a CPU by the program, its tokenizer and its scratch space.
const PROCESS_OVERHEAD: u64 = 60_000_000;
/// The bytes taken on a GPU by the CUDA context and cuBLAS.
const CUDA_OVERHEAD: u64 = 700_000_000;
/// How many of the first epoch's batches are measured. The batch with the longest row is always measured too.
const STEPS_MEASURED: usize = 2000;

/// A plan's estimated memory, in bytes.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Estimate {
    pub weights: u64,
    /// The trained values, their gradients and the optimiser's state.
    pub trained: u64,
    pub activations: u64,
    /// Fixed overhead, and on a CPU the tokenized data.
    pub other: u64,
    pub peak: u64,
    /// What the device has available for the plan, if that is known.
    pub free: Option<u64>,
}

/// The sizes of a batch that decide its memory.
#[derive(Clone, Copy, Default)]
struct BatchSize {
    /// The tokens after packing.
    tokens: usize,
    /// The tokens that count towards the loss.
    trained: usize,
    /// The number of rows times the length of the longest.
    padded: usize,
    longest: usize,
}

impl BatchSize {
    fn max(self, other: Self) -> Self {
        Self {
            tokens: self.tokens.max(other.tokens),
            trained: self.trained.max(other.trained),
            padded: self.padded.max(other.padded),
            longest: self.longest.max(other.longest),
        }
    }
}

/// The maximum of each size over the measured batches.
fn largest_batch(plan: &RunPlan, config: &TrainConfig) -> BatchSize {
    let data = &plan.corpus.train;
    if config.objective == ObjectiveName::Grpo {
        return largest_sampled_batch(plan, config);
    }
    let order = plan.schedule().order(config, 0);
    let size = ranks::per_rank_batch_size(config.train_batch_size.get());
    let longest = order
        .iter()
        .enumerate()
        .max_by_key(|(_, index)| data.sequence(**index).len())
        .map_or(0, |(place, _)| place / size);
    let measured: BTreeSet<_> = (0..order.len().div_ceil(size).min(STEPS_MEASURED)).chain([longest]).collect();
    measured.into_iter().filter_map(|index| order.chunks(size).nth(index)).fold(BatchSize::default(), |most, rows| {
        if config.objective.takes_pairs() {
            let batch = pair_batch(&plan.model, config, data, rows);
            let longest = batch.packing.lengths().iter().copied().max().unwrap_or(0);
            return most.max(BatchSize {
                tokens: batch.ids.len(),
                trained: batch.targets.len(),
                padded: 2 * rows.len() * longest,
                longest,
            });
        }
        let ids: Vec<_> = rows.iter().map(|&index| data.sequence(index).ids()).collect();
        let tokens = Packing::of(&ids.iter().map(Vec::as_slice).collect::<Vec<_>>()).1.len();
        let longest = ids.iter().map(Vec::len).max().unwrap_or(0);
        let trained = rows.iter().map(|&index| data.sequence(index).trained().count()).sum();
        most.max(BatchSize { tokens, trained, padded: rows.len() * longest, longest })
    })
}

/// A batch of the longest prompt, with every reply at its limit.
fn largest_sampled_batch(plan: &RunPlan, config: &TrainConfig) -> BatchSize {
    let (data, replies) = (&plan.corpus.train, ranks::per_rank_batch_size(config.train_batch_size.get()));
    let prompt = (0..data.len()).filter_map(|index| data.sequence(index).trained().next()).max().unwrap_or(0);
    let reply = config.max_completion_length.get().min(plan.model.room_after(prompt));
    // Replies that get no pass leave room for those of more groups.
    let prompts = (replies.div_ceil(config.num_generations) + 1).min(config.rows_in_a_step() / config.num_generations);
    let (trained, longest) = (replies * reply, prompt + reply);
    BatchSize { tokens: prompts * prompt + trained, trained, padded: replies * longest, longest }
}

/// What an estimate depends on, besides the config.
struct Workload<'a> {
    model: &'a Model,
    adapter: &'a Adapter,
    placement: &'a Placement,
    batch: BatchSize,
    saves_midway: bool,
    /// The tokens of the train split.
    data_tokens: usize,
}

/// Estimates the memory of a plan with its own config.
pub fn estimate(plan: &RunPlan) -> Estimate {
    estimate_with(plan, &plan.experiment.train)
}

/// Estimates the memory with no data at hand, for batches whose rows all have `max_seq_length` trained tokens.
pub fn estimate_for_full_rows(
    model: &Model,
    adapter: &Adapter,
    placement: &Placement,
    config: &TrainConfig,
) -> Estimate {
    let longest = config.max_seq_length;
    let sides = if config.objective.takes_pairs() { 2 } else { 1 };
    let tokens = longest
        .saturating_mul(sides)
        .saturating_mul(ranks::per_rank_batch_size(config.train_batch_size.get()))
        .min(1 << 30);
    let batch = BatchSize { tokens, trained: tokens, padded: tokens, longest };
    estimate_of(&Workload { model, adapter, placement, batch, saves_midway: true, data_tokens: 0 }, config)
}

fn estimate_with(plan: &RunPlan, config: &TrainConfig) -> Estimate {
    let (batch, data_tokens) = (largest_batch(plan, config), plan.corpus.train.stats.tokens);
    let RunPlan { model, adapter, placement, .. } = plan;
    estimate_of(&Workload { model, adapter, placement, batch, saves_midway: plan.saves_midway(), data_tokens }, config)
}

fn estimate_of(work: &Workload, config: &TrainConfig) -> Estimate {
    let (&Placement { backend, dtype, ordinal, .. }, model) = (work.placement, work.model);
    let weights = model.base.as_ref().map_or(0, |base| Weights::footprint(base, backend, dtype, config.quantize));
    let buffer = (trained_values(model, work.adapter) as u64).saturating_mul(F32_BYTES);
    // There are four buffers: values, two moments and gradient. On a CPU, a checkpoint's copy of the first three shares
    // that memory while training goes on.
    let snapshot = if ordinal.is_none() && work.saves_midway { 3 } else { 0 };
    let reference = u64::from(config.needs_reference() && config.init_adapter.is_some());
    let trained = buffer.saturating_mul(4 + snapshot + reference);
    // The update runs after the activations are freed. The composed backend allocates a temporary for each of its
    // terms.
    let update = if backend == BackendKind::Composed { 4 } else { 0 };
    // Replies are sampled before the passes, and their cache is freed by then. It grows by half at a time.
    let sampled =
        if config.objective == ObjectiveName::Grpo { config.rows_in_a_step().min(MAX_ROWS) as u64 } else { 0 };
    let activations =
        activations(work, config).max(model.cache_bytes(work.batch.longest).saturating_mul(sampled * 3 / 2));
    let other = if ordinal.is_some() { CUDA_OVERHEAD } else { PROCESS_OVERHEAD + work.data_tokens as u64 * F32_BYTES };
    // A table that is trained in full is copied for each step, and its gradient is made apart before it is added.
    let tables =
        work.adapter.parts.iter().filter(|part| part.module.is_embedding).filter_map(|part| part.delta.replacement());
    let activations = tables.fold(activations, |sum, table| sum.saturating_add(3 * F32_BYTES * table.count() as u64));
    let transient = activations.max(buffer.saturating_mul(update));
    let peak = [weights, trained, transient, other].into_iter().fold(0, u64::saturating_add);
    // Weights that are loaded already have been taken from what is free.
    let free = work.placement.free_memory().map(|free| free + if model.compute().is_ok() { weights } else { 0 });
    Estimate { weights, trained, activations, other, peak, free }
}

/// The bytes that the forward pass saves, plus the most that the head or one layer's backward pass needs on top.
fn activations(work: &Workload, config: &TrainConfig) -> u64 {
    let (model, backend, batch) = (work.model, work.placement.backend, work.batch);
    let value_bytes = work.placement.dtype.size_in_bytes() as u64;
    let of_tokens = |values: usize| (values as u64).saturating_mul(batch.tokens as u64 * value_bytes);
    let (kept, layer) = model.graph().saved_activations_per_token(config.gradient_checkpointing, backend);
    // An adapter on experts keeps its input too, once for each of a token's experts.
    let visits = model.graph().modules_of::<Experts>().map(|experts| experts.per_token).max().unwrap_or(1);
    let saved = |part: &Part| {
        Some(part.module.experts().map_or(part.rank?, |_| visits * (part.rank.unwrap_or(0) + part.module.widths().0)))
    };
    let lora_ranks: usize = work.adapter.parts.iter().filter_map(saved).sum();
    let kept = of_tokens(kept.saturating_add(if config.gradient_checkpointing { 0 } else { lora_ranks }));

    let logits = batch.trained.min(model.rows_of_logits(backend)) as u64 * model.vocabulary() as u64;
    let bytes_for_a_logit = match backend {
        BackendKind::Composed => value_bytes + 2 * F32_BYTES,
        // The logits pass through a padded copy.
        BackendKind::Fused if !model.vocabulary().is_multiple_of(8) => 2 * value_bytes,
        // These write the gradient over the logits.
        BackendKind::Cpu | BackendKind::Fused => value_bytes,
    };
    // The hidden states of the trained tokens, and their gradient both in chunks and concatenated.
    let head = of_tokens(3 * model.width())
        + logits * (bytes_for_a_logit + if model.caps_logits() { 2 * value_bytes } else { 0 });

    let inner = || model.base_modules.linears().filter(|module| !module.is_head);
    let largest_quantized = inner()
        .filter(|_| config.quantize != Quantize::None || model.base.as_ref().is_some_and(|base| base.is_quantized()))
        .map(|module| module.weight.count() as u64)
        .max()
        .unwrap_or(0);
    // With gradient checkpointing, a layer's backward pass first recomputes that layer's activations.
    let recomputed = if config.gradient_checkpointing { of_tokens(layer) } else { 0 };
    let backward = match backend {
        // A backward pass allocates about as much as its forward pass saved.
        BackendKind::Cpu => of_tokens(layer),
        BackendKind::Composed => {
            let modules = model.graph().modules();
            let heads = modules.iter().map(|module| match module.describe().operation {
                Operation::Attention { heads, .. } => heads.query,
                _ => 0,
            });
            let scores_each = batch.padded * heads.max().unwrap_or(0);
            let scores = (scores_each * queries_at_once(scores_each).min(batch.longest)) as u64 * 2 * F32_BYTES;
            of_tokens(layer).saturating_mul(2).saturating_add(scores.max(largest_quantized * (F32_BYTES + value_bytes)))
        }
        // The hidden states' gradient, and one linear layer's input, output and dequantised weight.
        BackendKind::Fused => {
            let widest = inner().map(|module| module.widths().0 + module.widths().1).max().unwrap_or(0);
            let linear = of_tokens(model.width() + widest).saturating_add(largest_quantized * value_bytes);
            let experts = model
                .base_modules
                .experts()
                .map(|module| of_tokens(visits * 2 * module.widths().0.max(module.widths().1)));
            let rows = batch.padded / batch.longest.max(1);
            let scan_bytes = |heads| fused_scan_bytes(heads, work.placement.dtype, batch.tokens, rows);
            let scan = model.base_modules.scan_heads.map(scan_bytes);
            experts.chain(scan).fold(linear, u64::max)
        }
    };
    kept.saturating_add(head.max(recomputed.saturating_add(backward)))
}

/// Refuses a plan that cannot fit. The error suggests settings that would fit, and names `override_hint` as the way to
/// try anyway.
pub fn ensure_fits(plan: &RunPlan, override_hint: &str) -> Result<()> {
    let Estimate { peak, free, .. } = estimate(plan);
    let Some(free) = free.filter(|&free| peak > free) else { return Ok(()) };
    let error = input_error!(
        "this job needs about {}, and {} are free on {}",
        bytes(peak),
        bytes(free),
        plan.placement.device()
    );
    let smaller_settings = match smaller_settings(plan, free) {
        Some((flags, peak)) => format!("It would fit, in about {}, with {flags}", bytes(peak)),
        None => "It would not fit with gradient checkpointing, `quantize: q4` and a batch size of 1 either: \
                 shorten the rows, or take a smaller model"
            .into(),
    };
    Err(error.note(format_args!("{smaller_settings}.\n{override_hint} tries anyway.")))
}

/// The `--set` flags of the mildest change that fits in `free` bytes, and the peak with them. It turns on gradient
/// checkpointing, then tries smaller batches with the same rows per step, then quantisation.
fn smaller_settings(plan: &RunPlan, free: u64) -> Option<(String, u64)> {
    let given = &plan.experiment.train;
    let rows = given.rows_in_a_step();
    let sizes: Vec<_> = (1..=given.train_batch_size.get().min(plan.corpus.train.len() * given.samples_of_a_row()))
        .rev()
        .filter(|size| rows.is_multiple_of(*size))
        .collect();
    let precisions =
        [Quantize::None, Quantize::Q8, Quantize::Q4].into_iter().skip_while(|&quantize| quantize != given.quantize);
    precisions.flat_map(|quantize| sizes.iter().map(move |&size| (quantize, size))).find_map(|(quantize, size)| {
        let train_batch_size = size.try_into().ok()?;
        let gradient_accumulation_steps = (rows / size).try_into().ok()?;
        let config = TrainConfig {
            gradient_checkpointing: true,
            quantize,
            train_batch_size,
            gradient_accumulation_steps,
            ..given.clone()
        };
        let peak = Some(estimate_with(plan, &config).peak).filter(|&peak| peak <= free)?;
        let mut changed = plan.experiment.clone();
        changed.train = config;
        let flags = crate::config::changes(&plan.experiment, &changed)
            .into_iter()
            .map(|change| format!("--set {}", change.setting()));
        Some((flags.collect::<Vec<_>>().join(" "), peak))
    })
}
