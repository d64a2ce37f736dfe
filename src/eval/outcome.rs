//! What a model has given for each sequence of a set.

use super::{Generated, metrics::ObjectiveCounts, preference::PairVerdict, rewards::Rewarded};
use crate::infer::LossSum;

/// What a model has given for one sequence so far.
#[derive(Clone, Debug, Default)]
pub struct Outcome {
    pub loss: Option<LossSum>,
    /// For a preference pair, whose `loss` is the chosen side's, that of the rejected side.
    pub rejected_loss: Option<LossSum>,
    /// What a preference objective makes of that pair.
    pub verdict: Option<PairVerdict>,
    /// Its divergence from its teacher.
    pub divergence: Option<LossSum>,
    /// A reply for each of the sequence's references. There is none until there are all.
    pub replies: Vec<Generated>,
    /// Its reply is the last of those, but cut at `max_completion_length` and not by the reference's length.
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

    /// The replies for the user to read. Where there is a reward, the last is the one that it is for.
    pub fn shown_replies(&self) -> Vec<&Generated> {
        let mut shown: Vec<_> = self.replies.iter().collect();
        if let Some(rewarded) = &self.rewarded {
            shown.pop();
            shown.push(&rewarded.reply);
        }
        shown
    }

    /// The replies that have been cut, for their comparison or for their reward.
    pub fn cut_replies(&self) -> Vec<&Generated> {
        let mut cut: Vec<_> = self.replies.iter().filter(|reply| reply.is_cut).collect();
        let has_last_reply = self.replies.last().is_some_and(|last| last.is_cut);
        if let Some(rewarded) = &self.rewarded
            && rewarded.reply.is_cut
            && !has_last_reply
        {
            cut.push(&rewarded.reply);
        }
        cut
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
