//! All that one model has given on a whole set, by the rows of its file.

use super::{Evaluation, Judge, Outcome, Tally, total_loss};
use crate::{
    data::LoadedSet,
    error::{Error, Result},
    report::Reporter,
};

pub struct SetScores {
    /// The mean cross-entropy of the trained tokens, in nats.
    pub loss: f64,
    /// The number of trained tokens.
    pub tokens: usize,
    pub tally: Tally,
    /// For each row, the loss and the replies of all its sequences, and all else of its last.
    pub rows: Vec<Outcome>,
}

impl SetScores {
    /// Runs an evaluation of the whole set. Fails if its loss is not finite.
    pub fn compute(evaluation: Evaluation, set: &LoadedSet, judge: &Judge, reporter: &dyn Reporter) -> Result<Self> {
        let outcomes = evaluation.run_to_end(reporter)?;
        let total = total_loss(&outcomes);
        let loss = total.mean().unwrap_or(0.0);
        if !loss.is_finite() {
            return Err(Error::failure(format!(
                "the loss is {loss}: at these scales the model's output is not finite"
            )));
        }
        let tally = judge.tally(&outcomes);

        let mut rows = vec![Outcome::default(); set.data.stats.rows];
        for (sequence, outcome) in outcomes.into_iter().enumerate() {
            let row = &mut rows[set.data.row_of(sequence)];
            let mut loss = row.loss.unwrap_or_default();
            loss.add(outcome.loss.unwrap_or_default());
            let mut replies = std::mem::take(&mut row.replies);
            replies.extend(outcome.replies);
            *row = Outcome { loss: Some(loss), replies, ..outcome };
        }
        Ok(Self { loss, tokens: total.tokens, tally, rows })
    }
}
