//! What a model has given for each sequence of a set.

use super::{metrics::ObjectiveCounts, preference::PairVerdict, rewards::Rewarded};
use crate::infer::LossSum;

/// What a model has given for one sequence so far.
#[derive(Clone, Debug, Default)]
pub struct Outcome {
    pub loss: Option<LossSum>,
    /// For a preference pair, whose `loss` is the chosen side's, that of the rejected side.
    pub rejected_loss: Option<LossSum>,
    /// What a preference objective makes of that pair.
    pub verdict: Option<PairVerdict>,
    /// The reply that is compared with the reference.
    pub reply: Option<String>,
    /// Its reply is the same one, but cut at `max_completion_length` and not by the reference's length.
    pub rewarded: Option<Rewarded>,
}

impl Outcome {
    /// For a pair, the rejected reply's loss per token minus the chosen one's.
    pub fn margin(&self) -> Option<f64> {
        Some(self.rejected_loss?.mean()? - self.loss?.mean()?)
    }

    /// Whether a pair is ranked correctly: by its objective, or without one by its losses.
    pub fn prefers_chosen(&self) -> Option<bool> {
        let margin = self.verdict.map(|verdict| verdict.margin).or(self.margin())?;
        Some(margin > 0.0)
    }

    pub fn reward(&self) -> Option<f64> {
        self.rewarded.as_ref().map(|rewarded| rewarded.reward)
    }

    /// The reply for the user to read, which is the one that a reward is for.
    pub fn shown_reply(&self) -> Option<&str> {
        match &self.rewarded {
            Some(rewarded) => Some(&rewarded.reply),
            None => self.reply.as_deref(),
        }
    }
}

/// The loss of all the outcomes' tokens together.
pub fn total_loss(outcomes: &[Outcome]) -> LossSum {
    let mut total = LossSum::default();
    for outcome in outcomes {
        total.add(outcome.loss.unwrap_or_default());
    }
    total
}

/// The loss by which models are compared: that of the outcomes' objective, or without one their loss per token.
///
/// Preference and reward training often raise the loss per token, so by that their adapters would only be turned down.
pub fn judged_loss(outcomes: &[Outcome]) -> f64 {
    let mut counts = ObjectiveCounts::default();
    for outcome in outcomes {
        counts.count(outcome);
    }
    counts.loss().or(total_loss(outcomes).mean()).unwrap_or(0.0)
}
