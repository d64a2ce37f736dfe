//! The peak memory of a job, estimated from shapes and from its longest batch.

use std::collections::BTreeSet;

use serde::Serialize;

use super::{Job, ranks};
use crate::{
    config::{Quantize, TrainConfig},
    error::{Result, input_error},
    graph::Operation,
    model::{Weights, device::Placement},
    ops::{BackendKind, Packing, queries_at_once},
    text::bytes,
};

/// The bytes in an f32.
const WIDE: u64 = 4;
/// The program, its tokenizer and its scratch space; on a GPU, the CUDA context and cuBLAS.
const PROCESS: u64 = 60_000_000;
const CUDA: u64 = 700_000_000;
/// Steps whose batches are measured. The longest row's batch is always among them.
const STEPS_MEASURED: usize = 2000;

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Estimate {
    pub weights: u64,
    /// The trained values, their gradients and the optimiser's state.
    pub trained: u64,
    pub activations: u64,
    pub other: u64,
    pub peak: u64,
    pub free: Option<u64>,
}

/// A batch's size as the kernels see it.
#[derive(Clone, Copy, Default)]
struct Load {
    tokens: usize,
    trained: usize,
    /// Rows times the longest of them.
    padded: usize,
    longest: usize,
}

fn heaviest(job: &Job, config: &TrainConfig) -> Load {
    let data = &job.corpus.train;
    let plan = job.schedule();
    let order = plan.order(config, 0);
    let size = ranks::part_of(config.train_batch_size.get());
    let longest = order
        .iter()
        .enumerate()
        .max_by_key(|(_, index)| data.sequence(**index).len())
        .map_or(0, |(place, _)| place / size);
    let measured: BTreeSet<_> = (0..order.len().div_ceil(size).min(STEPS_MEASURED)).chain([longest]).collect();
    measured.into_iter().filter_map(|index| order.chunks(size).nth(index)).fold(Load::default(), |most, rows| {
        let ids: Vec<_> = rows.iter().map(|&index| data.sequence(index).ids()).collect();
        let tokens = Packing::of(&ids.iter().map(Vec::as_slice).collect::<Vec<_>>()).1.len();
        let longest = ids.iter().map(Vec::len).max().unwrap_or(0);
        let trained = rows.iter().map(|&index| data.sequence(index).trained().count()).sum();
        let padded = rows.len() * longest;
        Load {
            tokens: most.tokens.max(tokens),
            trained: most.trained.max(trained),
            padded: most.padded.max(padded),
            longest: most.longest.max(longest),
        }
    })
}

pub fn estimate(job: &Job) -> Estimate {
    estimate_with(job, &job.experiment.train)
}

fn estimate_with(job: &Job, config: &TrainConfig) -> Estimate {
    let Placement { backend, dtype, ordinal, .. } = job.placement;
    let model = &job.model;
    let load = heaviest(job, config);
    let weights = model.base.as_ref().map_or(0, |base| Weights::footprint(base, backend, dtype, config.quantize));
    let buffer = (job.trained_values() as u64).saturating_mul(WIDE);
    // The values, two moments and the gradient. A CPU also holds a checkpoint's copy of three, while the steps go on.
    let snapshot = if ordinal.is_none() && job.saves_midway() { 3 } else { 0 };
    let trained = buffer.saturating_mul(4 + snapshot);
    // The update comes when the activations are gone. The composed form makes a tensor for each of its terms.
    let update = if backend == BackendKind::Composed { 4 } else { 0 };
    let activations = activations(job, config, load);
    let other = if ordinal.is_some() { CUDA } else { PROCESS + job.corpus.train.stats.tokens as u64 * WIDE };
    let passing = activations.max(buffer.saturating_mul(update));
    let peak = [weights, trained, passing, other].into_iter().fold(0, u64::saturating_add);
    // Weights that are loaded already have been taken from what is free.
    let free = job.placement.free_memory().map(|free| free + if model.compute().is_ok() { weights } else { 0 });
    Estimate { weights, trained, activations, other, peak, free }
}

/// What the forward pass keeps, and the most that the head or one layer's backward pass needs on top of that.
fn activations(job: &Job, config: &TrainConfig, load: Load) -> u64 {
    let (model, backend) = (&job.model, job.placement.backend);
    let value = job.placement.dtype.size_in_bytes() as u64;
    let of_tokens = |values: usize| (values as u64).saturating_mul(load.tokens as u64 * value);
    let (kept, layer) = model.graph().kept(config.gradient_checkpointing, backend);
    let ranks: usize = job.planned.parts.iter().filter_map(|part| part.rank).sum();
    let kept = of_tokens(kept.saturating_add(if config.gradient_checkpointing { 0 } else { ranks }));

    let logits = load.trained.min(model.rows_of_logits(backend)) as u64 * model.vocabulary() as u64;
    let bytes_for_a_logit = match backend {
        BackendKind::Cpu => 2 * WIDE,
        BackendKind::Composed => value + 2 * WIDE,
        BackendKind::Fused => value,
    };
    // The stream's trained tokens, and their gradient in parts and joined.
    let head = of_tokens(3 * model.width()) + logits * bytes_for_a_logit;

    let inner = || model.host.linears().filter(|module| !module.is_head);
    let largest_quantized = inner()
        .filter(|_| config.quantize != Quantize::None)
        .map(|module| module.weight.count() as u64)
        .max()
        .unwrap_or(0);
    // With checkpointing, a layer's backward pass first makes again what its forward pass would have kept.
    let again = if config.gradient_checkpointing { of_tokens(layer) } else { 0 };
    let backward = match backend {
        // A backward pass makes about as much as its forward pass kept.
        BackendKind::Cpu => of_tokens(layer),
        BackendKind::Composed => {
            let modules = model.graph().modules();
            let heads = modules.iter().map(|module| match module.describe().operation {
                Operation::Attention { heads, .. } => heads.query,
                _ => 0,
            });
            let scores_each = load.padded * heads.max().unwrap_or(0);
            let scores = (scores_each * queries_at_once(scores_each).min(load.longest)) as u64 * 2 * WIDE;
            of_tokens(layer).saturating_mul(2).saturating_add(scores.max(largest_quantized * (WIDE + value)))
        }
        // The stream's gradient, and one linear layer's input, output and dequantised weight.
        BackendKind::Fused => {
            let widest = inner().map(|module| module.widths().0 + module.widths().1).max().unwrap_or(0);
            of_tokens(model.width() + widest).saturating_add(largest_quantized * value)
        }
    };
    kept.saturating_add(head.max(again.saturating_add(backward)))
}

/// Refuses a job that cannot fit, with the mildest settings under which it would, and the way to `insist`.
pub fn ensure_fits(job: &Job, insist: &str) -> Result<()> {
    let Estimate { peak, free, .. } = estimate(job);
    let Some(free) = free.filter(|&free| peak > free) else { return Ok(()) };
    let error = input_error!(
        "this job needs about {}, and {} are free on {}",
        bytes(peak),
        bytes(free),
        job.placement.device()
    );
    let remedy = match remedy(job, free) {
        Some((flags, peak)) => format!("It would fit, in about {}, with {flags}", bytes(peak)),
        None => "It would not fit with checkpointing, q4 and one row at a time either: shorten the rows, or take a smaller model".into(),
    };
    Err(error.note(format_args!("{remedy}.\n{insist} tries anyway.")))
}

fn remedy(job: &Job, free: u64) -> Option<(String, u64)> {
    let given = &job.experiment.train;
    let rows = given.rows_in_a_step();
    let sizes: Vec<_> = (1..=given.train_batch_size.get().min(job.corpus.train.len()))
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
        let peak = Some(estimate_with(job, &config).peak).filter(|&peak| peak <= free)?;
        let mut changed = job.experiment.clone();
        changed.train = config;
        let flags = crate::config::changes(&job.experiment, &changed)
            .into_iter()
            .map(|change| format!("--set {}", change.setting()));
        Some((flags.collect::<Vec<_>>().join(" "), peak))
    })
}
