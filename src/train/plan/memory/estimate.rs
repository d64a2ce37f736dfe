//! Adds up a run's weights, trained values, activations and overhead.

use serde::Serialize;

use super::{F32_BYTES, activations::Workload, batch_size::BatchSize, teachers::TeacherBytes};
use crate::{
    adapter::Adapter,
    config::{ObjectiveName, TrainConfig},
    infer::MAX_ROWS,
    model::{Model, Weights, device::Placement},
    ops::BackendKind,
    train::plan::{RunPlan, trained_values},
};

/// The bytes taken on a CPU by the program, its tokenizer and its scratch space.
const PROCESS_OVERHEAD: u64 = 60_000_000;
/// The bytes taken on a GPU by the CUDA context and cuBLAS.
const CUDA_OVERHEAD: u64 = 700_000_000;
/// The bytes that a token of the data takes.
const TOKEN_BYTES: u64 = 4;

/// A run's estimated memory, in bytes.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Estimate {
    pub weights: u64,
    /// The trained values, their gradients and the optimiser's state.
    pub trained: u64,
    pub activations: u64,
    /// Fixed overhead, and on a CPU the tokenized data.
    pub other: u64,
    pub peak: u64,
    /// What the device has available for the run, if that is known.
    pub free: Option<u64>,
}

/// Estimates the memory of a run with the config that its plan has.
pub fn estimate(plan: &RunPlan) -> Estimate {
    estimate_with(plan, &plan.experiment.train)
}

/// Estimates the memory of a run with another config.
pub(super) fn estimate_with(plan: &RunPlan, config: &TrainConfig) -> Estimate {
    let RunPlan { model, adapter, placement, .. } = plan;
    let work = Workload { model, adapter, placement, config, batch: BatchSize::largest(plan, config) };
    let teachers = TeacherBytes::of(plan, &work);
    RunSize { work, teachers, saves_midway: plan.saves_midway(), data_tokens: plan.corpus.train.stats.tokens }
        .estimate()
}

/// Estimates the memory with no data at hand, for batches whose rows all have `max_seq_length` trained tokens.
pub fn estimate_for_full_rows(
    model: &Model,
    adapter: &Adapter,
    placement: &Placement,
    config: &TrainConfig,
) -> Estimate {
    let work = Workload { model, adapter, placement, config, batch: BatchSize::of_full_rows(config) };
    RunSize { work, teachers: TeacherBytes::default(), saves_midway: true, data_tokens: 0 }.estimate()
}

/// All that an estimate depends on.
struct RunSize<'a> {
    work: Workload<'a>,
    teachers: TeacherBytes,
    saves_midway: bool,
    /// The tokens of the train split.
    data_tokens: usize,
}

impl RunSize<'_> {
    fn estimate(&self) -> Estimate {
        let Workload { model, adapter, placement, config, .. } = self.work;
        let base_weights = match &model.base {
            Some(base) => Weights::footprint(base, placement.backend, placement.dtype, config.quantize),
            None => 0,
        };
        let weights = base_weights.saturating_add(self.teachers.weights);
        let buffer_bytes = (trained_values(model, adapter) as u64).saturating_mul(F32_BYTES);
        let trained = buffer_bytes.saturating_mul(self.buffer_count());
        let activations = self.activation_bytes();
        let data_bytes = self.data_tokens as u64 * TOKEN_BYTES;
        let other = if self.is_on_cpu() { PROCESS_OVERHEAD + data_bytes } else { CUDA_OVERHEAD };

        // The update runs after the activations are freed. The composed backend allocates a temporary buffer for each
        // of the update's terms.
        let update = if placement.backend == BackendKind::Composed { buffer_bytes.saturating_mul(4) } else { 0 };
        let transient = activations.max(update);
        let peak = weights.saturating_add(trained).saturating_add(transient).saturating_add(other);

        // Weights that are loaded already have been taken from what is free.
        let loaded = if model.has_weights() { base_weights } else { 0 };
        let free = placement.free_memory().map(|free| free + loaded);
        Estimate { weights, trained, activations, other, peak, free }
    }

    fn is_on_cpu(&self) -> bool {
        self.work.placement.ordinal.is_none()
    }

    /// How many buffers there are that have an f32 for each trained value.
    fn buffer_count(&self) -> u64 {
        let config = self.work.config;
        // These are the values, the two moments and the gradient.
        let mut count = 4;
        // A checkpoint copies the values and the moments to the host. On a CPU, that is the memory that training uses.
        if self.is_on_cpu() && self.saves_midway {
            count += 3;
        }
        // The reference model has a frozen copy of `init_adapter`.
        if config.needs_reference() && config.reference_adapter().is_some() {
            count += 1;
        }
        count
    }

    /// The most bytes that a step needs before its update.
    fn activation_bytes(&self) -> u64 {
        let Workload { model, adapter, config, batch, .. } = self.work;
        let mut bytes = self.work.pass_bytes().max(self.teachers.before_passes);

        // Replies are sampled before the passes, and their cache is freed by then. Its pool grows by half at a time,
        // and so may be 3/2 of what is in use.
        if config.objective == ObjectiveName::Grpo {
            let replies = config.rows_in_a_step().min(MAX_ROWS) as u64;
            let cache = model.cache_bytes(batch.longest).saturating_mul(replies * 3 / 2);
            bytes = bytes.max(cache);
        }

        // A table that is trained in full is copied for each step, and its gradient is made apart before it is added.
        for part in &adapter.parts {
            if part.module.is_embedding
                && let Some(table) = part.delta.replacement()
            {
                bytes = bytes.saturating_add(3 * F32_BYTES * table.count() as u64);
            }
        }
        bytes
    }
}
