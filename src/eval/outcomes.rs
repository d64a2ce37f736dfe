//! Scores a batch of a set's rows.

use super::tally::Outcome;
use crate::{data::Dataset, error::Result, graph::Pause, infer::Runner};

/// The losses of the sequences at these indices, which for preference pairs are those of both sides.
pub fn score_batch(runner: &Runner, data: &Dataset, sequences: &[usize], pause: Pause) -> Result<Vec<Outcome>> {
    let outcome = |loss, rejected_loss| Outcome { loss: Some(loss), rejected_loss, reply: None };
    Ok(match data.rejected(0) {
        Some(_) => runner
            .pair_losses(data, sequences, pause)?
            .into_iter()
            .map(|[chosen, rejected]| outcome(chosen, Some(rejected)))
            .collect(),
        None => runner
            .sequence_losses(data, sequences, sequences.len(), pause)?
            .into_iter()
            .map(|loss| outcome(loss, None))
            .collect(),
    })
}
