//! All that one model has given on a whole set, by the rows of its file.

use super::{Evaluation, Judge, Outcome, Scope, Tally, total_loss};
use crate::{
    data::LoadedSet,
    error::{Error, Result},
    infer::Runner,
    report::Reporter,
};

pub struct SetScores {
    /// The mean cross-entropy of the trained tokens, in nats.
    pub loss: f64,
    /// The number of trained tokens.
    pub tokens: usize,
    pub tally: Tally,
    /// For each row, the loss of all its sequences and the reply to its last.
    pub rows: Vec<Outcome>,
}

impl SetScores {
    /// Evaluates the model on the whole set. Fails if its loss is not finite.
    pub fn compute(
        runner: Runner,
        set: &LoadedSet,
        scope: Scope,
        batch_size: usize,
        judge: &Judge,
        reporter: &dyn Reporter,
    ) -> Result<Self> {
        let outcomes = Evaluation::new(runner, set, scope, batch_size).run_to_end(reporter)?;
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
            row.loss.get_or_insert_default().add(outcome.loss.unwrap_or_default());
            row.rejected_loss = outcome.rejected_loss;
            row.reply = outcome.reply;
        }
        Ok(Self { loss, tokens: total.tokens, tally, rows })
    }
}
