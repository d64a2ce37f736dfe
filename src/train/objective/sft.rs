//! Supervised training. The loss is the cross-entropy of a trained token, on average over the whole step.

use super::{
    interface::{Objective, Pass, Step, StepFigures},
    validation::mean_loss,
};
use crate::{
    data::{Batch, Split},
    error::Result,
    graph::Pause,
    runs::metrics::MetricsRow,
    train::{ranks, step::PassLoss},
};

pub struct Supervised;

impl Objective for Supervised {
    fn run_passes(&mut self, step: &Step, pass: Pass) -> Result<StepFigures> {
        let data = &step.plan.corpus.train;
        // The counts are over the rows of all ranks, though this rank runs only its share. Each rank divides by the
        // same total, so the sum of their gradients is the mean over the whole step.
        let trained_tokens = step.rows.iter().map(|&index| data.sequence(index).trained().count()).sum();
        let tokens = step.rows.iter().map(|&index| data.sequence(index).len()).sum();

        let batch_size = ranks::per_rank_batch_size(step.config.train_batch_size.get());
        for rows in ranks::share(step.rows).chunks(batch_size) {
            let sequences = rows.iter().map(|&index| data.sequence(index));
            let batch = Batch::new(sequences, step.plan.model.rope_switch_length);
            pass(&batch, PassLoss::MeanOf(trained_tokens))?;
        }
        Ok(StepFigures { trained_tokens, tokens, ..StepFigures::default() })
    }

    fn validate(&mut self, step: &Step, row: &mut MetricsRow, pause: Pause) -> Result<()> {
        if let Some(val) = step.plan.corpus.split(Split::Val) {
            row.eval_loss = Some(mean_loss(&step.policy, &val, step.config.eval_batch_size.get(), pause)?);
        }
        Ok(())
    }
}
