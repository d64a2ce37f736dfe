//! The trait that each objective implements. Every MPI rank has one, and all make the same calls in the same order.

use super::rollout::{GroupView, Rollout};
use crate::{
    config::TrainConfig,
    data::Batch,
    error::Result,
    graph::Pause,
    infer::Runner,
    runs::{ObjectiveFigures, metrics::MetricsRow},
    train::{plan::RunPlan, step::PassLoss},
};

/// The step that is being trained.
pub struct Step<'a> {
    pub plan: &'a RunPlan,
    /// The config with any live edits.
    pub config: &'a TrainConfig,
    /// How many steps have finished before it.
    pub done: usize,
    /// The indices of its sequences in the train split, over all ranks.
    pub rows: &'a [usize],
    /// The model with the adapter as it is now, for inference.
    pub policy: Runner,
}

/// Runs a batch forward and backward, and adds to the step's gradient.
pub type Pass<'a> = &'a mut dyn FnMut(&Batch, PassLoss) -> Result<()>;

/// What a step's passes have given, over all ranks.
#[derive(Default)]
pub struct StepFigures {
    /// `None` if it is the mean cross-entropy of the trained tokens, which stays on the device until the step's end.
    pub loss: Option<f64>,
    pub trained_tokens: usize,
    /// The tokens of its sequences, with their prompts.
    pub tokens: usize,
    pub figures: ObjectiveFigures,
    /// One group of sampled replies, to be shown.
    pub group: Option<GroupView>,
}

pub trait Objective {
    /// Computes what the step's passes need and that takes no gradient, such as sampled replies.
    fn prepare(&mut self, _: &Step, _: Pause) -> Result<()> {
        Ok(())
    }

    /// Runs this rank's share of the step's batches. It is called again if the gradient has overflowed.
    fn run_passes(&mut self, step: &Step, pass: Pass) -> Result<StepFigures>;

    /// Fills in the row's figures for the validation split. The step has no `rows`.
    fn validate(&mut self, step: &Step, row: &mut MetricsRow, pause: Pause) -> Result<()>;

    /// On rank 0, fails if the latest steps may have been trained on wrong rewards, and so must not be saved.
    fn ensure_steps_were_sound(&mut self, _: Pause) -> Result<()> {
        Ok(())
    }

    /// On rank 0, ends what the objective has started. It fails if a reward program has, even if only in an evaluation.
    fn finish(&mut self) -> Result<()> {
        Ok(())
    }

    /// The replies that the step after `done` finished ones trains on again, for a checkpoint to store.
    fn unfinished_rollout(&self, _done: usize) -> Option<Rollout> {
        None
    }

    fn restore_rollout(&mut self, _: Rollout) {}
}
