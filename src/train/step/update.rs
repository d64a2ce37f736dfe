//! One optimiser step: it picks its rows, accumulates their gradient, and applies that if it is finite.

use super::{
    accumulate::Accumulated,
    diagnostics::{Diagnostics, StepDiagnostics},
    schedule::{Schedule, StepRows},
    state::{EpochOrder, TrainState},
};
use crate::{
    config::TrainConfig,
    error::Result,
    graph::Pause,
    runs::ObjectiveFigures,
    train::{
        distributed::{RankCommand, ranks, start_work},
        objective::GroupView,
    },
};

/// The figures of one optimiser step, over all ranks.
pub struct StepResult {
    /// The objective's loss.
    pub loss: f64,
    /// The L2 norm of the gradient before clipping.
    pub grad_norm: f64,
    pub learning_rate: f64,
    /// The dataset indices of the step's rows.
    pub sequences: Vec<usize>,
    pub trained_tokens: usize,
    /// The tokens of its sequences, with their prompts.
    pub tokens: usize,
    pub figures: ObjectiveFigures,
    pub group: Option<GroupView>,
    pub diagnostics: Option<StepDiagnostics>,
}

impl StepResult {
    /// Whether the loss and the gradient norm are finite. If not, the update was skipped.
    pub fn is_finite(&self) -> bool {
        self.loss.is_finite() && self.grad_norm.is_finite()
    }
}

impl TrainState {
    /// Runs the optimiser step that follows `done` finished steps, accumulating gradients over its batches.
    ///
    /// `pause` is called between layers. If it returns an error, the step is abandoned and no parameter has changed.
    pub fn step(
        &mut self,
        config: &TrainConfig,
        done: usize,
        diagnostics: Diagnostics,
        pause: Pause,
    ) -> Result<StepResult> {
        if ranks::rank() == 0 {
            start_work(&RankCommand::Step { config: config.clone().into(), done })?;
        }

        let compute = self.plan.model.compute()?.clone();
        let schedule = Schedule::new(config, self.plan.corpus.train.len());
        let sequences = self.pick_sequences(config, schedule, done);
        let Accumulated { gradient, scale, loss, grad_norm, record, figures } =
            self.accumulate(config, done, &sequences, diagnostics, pause)?;

        let mut result = StepResult {
            loss,
            grad_norm,
            learning_rate: schedule.learning_rate(config, done),
            sequences,
            trained_tokens: figures.trained_tokens,
            tokens: figures.tokens,
            figures: figures.figures,
            group: figures.group,
            diagnostics: None,
        };
        if !result.is_finite() {
            return Ok(result);
        }

        // The flag stays set if the update fails, so that those weights are never saved.
        self.is_half_updated = true;
        // This raises the weights' version, which is in the key of whatever is cached from them.
        self.plan.model.count_weights_change();
        self.optimizer.update(&gradient, scale.recip(), grad_norm, result.learning_rate, config)?;
        self.is_half_updated = false;

        self.loss_scale.count_good_step();
        let data = &self.plan.corpus.train;
        self.last_good_sequence = result.sequences.iter().copied().min_by_key(|&index| data.sequence(index).len());

        if diagnostics == Diagnostics::Collect {
            // The step has been applied, so nothing may fail it now.
            let collected =
                StepDiagnostics::collect(&self.optimizer, &self.adapter, record, &gradient, scale, &compute);
            result.diagnostics = collected.ok();
        }
        Ok(result)
    }

    /// The dataset indices of the step after `done` finished ones. An epoch's order is drawn once, and kept.
    fn pick_sequences(&mut self, config: &TrainConfig, schedule: Schedule, done: usize) -> Vec<usize> {
        let StepRows { epoch, places } = schedule.rows_of_step(done);
        if self.order.as_ref().is_some_and(|order| order.epoch != epoch) {
            self.order = None;
        }

        let order = self.order.get_or_insert_with(|| EpochOrder { epoch, sequences: schedule.order(config, epoch) });
        order.sequences[places].to_vec()
    }
}
