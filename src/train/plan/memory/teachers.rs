//! The memory that a run's teachers take.

use super::{F32_BYTES, activations::Workload};
use crate::{
    infer::MAX_ROWS,
    model::{Model, Weights},
    train::{objective::WRITTEN_TOGETHER, plan::RunPlan},
};

#[derive(Clone, Copy, Default)]
pub struct TeacherBytes {
    /// Their adapters, and the weights of models other than the student's.
    pub weights: u64,
    /// The most that they need at once while they write replies and read a batch. That is freed before the student's pass.
    pub before_passes: u64,
}

impl TeacherBytes {
    pub fn of(plan: &RunPlan, work: &Workload) -> Self {
        let Workload { placement, config, .. } = *work;
        if !config.objective.has_teacher() && !config.keeps_base() {
            return Self::default();
        }

        let mut weights = plan.teacher_adapter_values as u64 * F32_BYTES;
        let mut before_passes = working_bytes(plan, &plan.model, work);
        for model in plan.teachers.other_models() {
            if let Some(base) = &model.base {
                weights += Weights::footprint(base, placement.backend, placement.dtype, config.quantize);
            }
            before_passes = before_passes.max(working_bytes(plan, model, work));
        }
        Self { weights, before_passes }
    }
}

/// The most that one model needs without a gradient: a layer's activations, or the caches of the replies that it writes.
fn working_bytes(plan: &RunPlan, model: &Model, work: &Workload) -> u64 {
    let Workload { placement, config, batch, .. } = *work;
    let data = &plan.corpus.train;
    // A teacher's own system prompt starts all its rows alike, so it is computed and cached once for each side.
    let added_tokens = data.most_added_by_teacher();

    let checkpointing = false;
    let layer_values = model.graph().saved_activations_per_token(checkpointing, placement.backend).largest_layer;
    let tokens = batch.tokens + added_tokens;
    let layer_bytes = (layer_values as u64).saturating_mul((tokens * placement.dtype.size_in_bytes()) as u64);

    if !(0..data.len()).any(|index| data.is_unanswered(index)) {
        return layer_bytes;
    }
    let sequences = if config.on_policy { config.rows_in_a_step() } else { WRITTEN_TOGETHER };
    let replies = (sequences.min(data.len()) * data.side_count()).min(MAX_ROWS) as u64;
    let of_replies = model.cache_bytes(batch.longest).saturating_mul(replies);
    let of_added_tokens = if added_tokens > 0 { model.cache_bytes(added_tokens) * data.side_count() as u64 } else { 0 };
    // The cache's pool grows by half at a time.
    layer_bytes.max(of_replies.saturating_add(of_added_tokens).saturating_mul(3) / 2)
}
