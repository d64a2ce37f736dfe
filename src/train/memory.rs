//! The peak memory of a job, estimated from shapes and from its longest batch.

use std::collections::BTreeSet;

use candle_core::DType;
use serde::Serialize;

use super::{Job, ranks};
use crate::{
    config::{Quantize, TrainConfig},
    error::{Result, bad},
    graph::Node,
    model::Weights,
    ops::{Form, Packing},
    text::bytes,
};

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
    let size = config.train_batch_size.get();
    let longest = order
        .iter()
        .enumerate()
        .max_by_key(|(_, index)| data.sequence(**index).len())
        .map_or(0, |(place, _)| place / size);
    let measured: BTreeSet<_> = (0..order.len().div_ceil(size).min(STEPS_MEASURED)).chain([longest]).collect();
    measured.into_iter().filter_map(|index| order.chunks(size).nth(index)).fold(Load::default(), |most, rows| {
        let rows = &rows[..rows.len().div_ceil(ranks::count())];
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
    let model = &job.model;
    let compute = job.placement.kernels();
    let load = heaviest(job, config);
    let on_gpu = job.placement.ordinal.is_some();
    let value = compute.dtype.size_in_bytes() as u64;
    let wide = DType::F32.size_in_bytes() as u64;
    let weights = model.base.as_ref().map_or(0, |base| Weights::footprint(base, &compute, config.quantize));
    // Values in the modules and in the flat buffer, two moments, and the gradients loose and flat. A CPU also holds a
    // checkpoint's copy of three buffers while it is written, and the portable update makes about as many.
    let trained = job.trained_values() as u64 * wide * 9;
    let (kept, layer) = model.graph().kept(config.gradient_checkpointing);
    let ranks: usize = job.planned.parts.iter().filter_map(|part| part.rank).sum();
    // One layer's backward pass makes about as much as its forward pass kept; with checkpointing it needs both.
    let per_token = kept as u64
        + layer as u64 * (1 + u64::from(config.gradient_checkpointing))
        + if config.gradient_checkpointing { 0 } else { ranks as u64 };
    let logits = (load.trained as u64).min((crate::ops::logits_at_once(on_gpu) / model.vocabulary()).max(64) as u64)
        * model.vocabulary() as u64;
    let transient = if compute.form == Form::Tuned {
        2 * logits * wide
    } else {
        let scores = (load.padded / load.longest.max(1) * load.longest.min(256) * load.longest) as u64
            * most_heads(&model.graph().tree());
        let widened = model
            .host
            .linears()
            .filter(|module| !module.is_head)
            .map(|module| module.weight.count() as u64)
            .max()
            .unwrap_or(0);
        let widened = if config.quantize == Quantize::None { 0 } else { widened * (wide + value) };
        (logits * (3 * wide + 2 * value)).max(scores * (4 * wide + value)) + widened
    };
    let activations = (load.tokens as u64).saturating_mul(per_token).saturating_mul(value).saturating_add(transient);
    let other = if on_gpu { CUDA } else { PROCESS + job.corpus.train.stats.tokens as u64 * wide };
    let peak = [weights, trained, activations, other].into_iter().fold(0, u64::saturating_add);
    // Weights that are loaded already have been taken from what is free.
    let free = job.placement.free_memory().map(|free| free + if model.compute().is_ok() { weights } else { 0 });
    Estimate { weights, trained, activations, other, peak, free }
}

fn most_heads(node: &Node) -> u64 {
    let own = node.detail.split_once(" heads").and_then(|(count, _)| count.parse().ok());
    node.children.iter().map(most_heads).chain(own).max().unwrap_or(0)
}

/// Refuses a job that cannot fit, with the mildest settings under which it would, and the way to `insist`.
pub fn ensure_fits(job: &Job, insist: &str) -> Result<()> {
    let Estimate { peak, free, .. } = estimate(job);
    let Some(free) = free.filter(|&free| peak > free) else { return Ok(()) };
    let error =
        bad!("this job needs about {}, and {} are free on {}", bytes(peak), bytes(free), job.placement.device());
    let remedy = match remedy(job, free) {
        Some((flags, peak)) => format!("It would fit, in about {}, with {flags}", bytes(peak)),
        None => "It would not fit with checkpointing, q4 and one row at a time either: shorten the rows, or take a smaller model".into(),
    };
    Err(error.note(format_args!("{remedy}.\n{insist} tries anyway.")))
}

fn remedy(job: &Job, free: u64) -> Option<(String, u64)> {
    let given = &job.experiment.train;
    let rows = given.train_batch_size.saturating_mul(given.gradient_accumulation_steps).get();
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
