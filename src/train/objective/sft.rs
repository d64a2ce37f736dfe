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
    train::{ranks, step::TokenWeights},
};

pub struct Supervised;

impl Objective for Supervised {
    fn run_passes(&mut self, step: &Step, pass: Pass) -> Result<StepFigures> {
        let sequences =
            |rows: &[usize]| Vec::from_iter(rows.iter().map(|&index| step.plan.corpus.train.sequence(index)));
        let trained_tokens = sequences(step.rows).iter().map(|sequence| sequence.trained().count()).sum();
        for rows in ranks::share(step.rows).chunks(ranks::per_rank_batch_size(step.config.train_batch_size.get())) {
            pass(
                &Batch::new(sequences(rows), step.plan.model.rope_switch_length),
                TokenWeights::MeanOf(trained_tokens),
            )?;
        }
        let tokens = sequences(step.rows).iter().map(|sequence| sequence.len()).sum();
        Ok(StepFigures { trained_tokens, tokens, ..StepFigures::default() })
    }

    fn validate(&mut self, step: &Step, row: &mut MetricsRow, pause: Pause) -> Result<()> {
        if let Some(val) = step.plan.corpus.split(Split::Val) {
            row.eval_loss = Some(mean_loss(&step.policy, &val, step.config.eval_batch_size.get(), pause)?);
        }
        Ok(())
    }
}
