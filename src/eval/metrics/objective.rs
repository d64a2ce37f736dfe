//! The counts from which the figures of preference training, reward training and distillation are computed, under the names that a run logs.

use super::{counts::Measured, summary::Measure};
use crate::eval::Outcome;

#[derive(Clone, Copy, Default)]
pub struct ObjectiveCounts {
    /// The number of pairs that an objective has judged.
    pairs: f64,
    /// How many of them have a margin above 0.
    preferred: f64,
    /// How many have a margin of exactly 0.
    tied: f64,
    margin_sum: f64,
    pair_loss_sum: f64,
    nll_sum: f64,
    nll_tokens: f64,
    /// The number of rewarded replies.
    replies: f64,
    reward_sum: f64,
    /// The number of tokens that have been compared with a teacher.
    taught_tokens: f64,
    divergence_sum: f64,
}

impl ObjectiveCounts {
    pub fn count(&mut self, outcome: &Outcome) {
        if let Some(verdict) = outcome.verdict {
            self.pairs += 1.0;
            self.preferred += f64::from(verdict.margin > 0.0);
            self.tied += f64::from(verdict.margin == 0.0);
            self.margin_sum += verdict.margin;
            self.pair_loss_sum += verdict.loss;
            self.nll_sum += verdict.nll.sum;
            self.nll_tokens += verdict.nll.tokens as f64;
        }
        if let Some(divergence) = outcome.divergence {
            self.taught_tokens += divergence.tokens as f64;
            self.divergence_sum += divergence.sum;
        }
        if let Some(rewarded) = &outcome.rewarded {
            self.replies += 1.0;
            self.reward_sum += rewarded.reward;
        }
    }

    /// Adds `factor` times the other counts to these.
    pub fn add(&mut self, other: &Self, factor: f64) {
        self.pairs += factor * other.pairs;
        self.preferred += factor * other.preferred;
        self.tied += factor * other.tied;
        self.margin_sum += factor * other.margin_sum;
        self.pair_loss_sum += factor * other.pair_loss_sum;
        self.nll_sum += factor * other.nll_sum;
        self.nll_tokens += factor * other.nll_tokens;
        self.replies += factor * other.replies;
        self.reward_sum += factor * other.reward_sum;
        self.taught_tokens += factor * other.taught_tokens;
        self.divergence_sum += factor * other.divergence_sum;
    }

    /// Whether these are the counts of DPO's reference model itself, which prefers neither side of any pair.
    pub fn ties_every_pair(&self) -> bool {
        self.tied == self.pairs
    }

    /// What the objective lowers: its loss on the pairs, the negative of the mean reward, or the divergence.
    pub fn loss(&self) -> Option<f64> {
        if self.pairs > 0.0 {
            return Some(self.loss_on_pairs());
        }
        if self.replies > 0.0 {
            return Some(-self.reward_sum / self.replies);
        }
        if self.taught_tokens > 0.0 {
            return Some(self.divergence_sum / self.taught_tokens);
        }
        None
    }

    fn loss_on_pairs(&self) -> f64 {
        let nll = if self.nll_tokens > 0.0 { self.nll_sum / self.nll_tokens } else { 0.0 };
        self.pair_loss_sum / self.pairs + nll
    }

    /// The value of each measure that applies to a set with the counts `total`.
    pub fn measures(&self, total: &Self) -> Vec<Measured> {
        let mut measures = Vec::new();
        if total.pairs > 0.0 {
            measures.push(Measured { measure: Measure::RewardAccuracy, value: self.preferred / self.pairs });
            measures.push(Measured { measure: Measure::RewardMargin, value: self.margin_sum / self.pairs });
            measures.push(Measured { measure: Measure::ObjectiveLoss, value: self.loss_on_pairs() });
        }
        if total.replies > 0.0 {
            measures.push(Measured { measure: Measure::Reward, value: self.reward_sum / self.replies });
        }
        if total.taught_tokens > 0.0 {
            measures
                .push(Measured { measure: Measure::ObjectiveLoss, value: self.divergence_sum / self.taught_tokens });
        }
        measures
    }
}
