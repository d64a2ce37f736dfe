//! Checks that run a few tokens forward and backward on this rank alone, and update nothing.

use std::sync::Arc;

use candle_core::Tensor;

use super::{
    forward_backward::{PassLoss, PassRecord, forward_backward},
    optimizer::StepGradients,
    pass_setup::PassSetup,
    state::TrainState,
};
use crate::{
    config::TrainConfig,
    data::Batch,
    error::{Result, bail},
    ops::{Noise, all_finite},
    random::Key,
    text::quote,
};

/// What a trial pass has given.
struct Trial {
    gradients: StepGradients,
    record: PassRecord,
}

impl TrainState {
    /// Refuses a model with a trained parameter that does not affect the loss, by running the shortest row forward and
    /// backward. Only a graph.yaml can have such a parameter, so standard models skip this.
    pub(super) fn ensure_parameters_get_gradients(&self) -> Result<()> {
        if self.plan.model.is_standard() {
            return Ok(());
        }

        let data = &self.plan.corpus.train;
        let shortest = (0..data.len()).map(|index| data.sequence(index)).min_by_key(|sequence| sequence.len());
        let batch = Batch::new(shortest, None);
        let loss_divisor = 1;
        let mut gradients = self.trial_pass(&self.plan.experiment.train, &batch, loss_divisor)?.gradients;
        // This is called for its side effect: the gradients that came through plain candle code reach the parameters.
        self.optimizer.flat_gradient(&mut gradients)?;

        for parameter in &self.optimizer.parameters {
            let is_reached = parameter.operand().is_ok_and(|view| gradients.sums.has(&view));
            if !is_reached {
                bail!("no gradient can reach {}: nothing that it computes leads to the loss", quote(parameter.name()));
            }
        }
        Ok(())
    }

    /// Whether the weights still give a finite loss and gradient, on a few tokens that did so before the last update.
    /// Weights can be finite themselves, and yet so large that everything computed from them overflows.
    pub fn gives_finite_results(&self, config: &TrainConfig) -> Result<bool> {
        const TOKENS: usize = 16;
        let Some(index) = self.last_good_sequence else { return Ok(true) };

        let batch = Batch::of_excerpt(self.plan.corpus.train.sequence(index), TOKENS);
        let Trial { mut gradients, record } = self.trial_pass(config, &batch, TOKENS)?;
        let gradient = self.optimizer.flat_gradient(&mut gradients)?;

        let mut results = record.losses;
        results.push(self.plan.model.compute()?.backend.sum_of_squares(&gradient)?);
        Ok(all_finite(&Tensor::cat(&results, 0)?)?)
    }

    /// Runs a batch forward and backward. The sum of its tokens' losses is divided by `loss_divisor`.
    fn trial_pass(&self, config: &TrainConfig, batch: &Batch, loss_divisor: usize) -> Result<Trial> {
        let mut gradients = self.optimizer.begin_step()?;
        let mut record = PassRecord::default();

        let setup = PassSetup { plan: &self.plan, adapter: &self.adapter, scales: &self.scales };
        let loss = PassLoss::MeanOf(loss_divisor);
        let cx = setup.context(config, &Arc::new(Noise::new(Key::default())), loss.scale())?;
        let loss_scale = 1.0;
        forward_backward(setup.options(loss_scale), batch, loss, cx, &mut gradients.sums, &mut record)?;
        Ok(Trial { gradients, record })
    }
}
