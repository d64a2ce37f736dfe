//! What the formulas of the preference objectives take and give, and the functions that they share.

use crate::config::TrainConfig;

/// One reply of a pair.
#[derive(Clone, Copy)]
pub struct Side {
    /// The sum of its tokens' log-probabilities.
    pub log_prob: f64,
    /// That sum under the reference model, or 0 if the objective has none.
    pub reference: f64,
    pub tokens: f64,
}

impl Side {
    /// The mean log-probability of its tokens.
    pub fn mean_log_prob(self) -> f64 {
        self.log_prob / self.tokens
    }
}

pub struct PairLoss {
    pub loss: f64,
    /// Its derivative by the chosen side's `log_prob`.
    pub chosen_gradient: f64,
    /// Its derivative by the rejected side's `log_prob`.
    pub rejected_gradient: f64,
    /// The chosen side's implicit reward less the rejected one's.
    pub margin: f64,
}

/// The loss of a chosen and a rejected reply.
pub type Formula = fn(config: &TrainConfig, chosen: Side, rejected: Side) -> PairLoss;

/// −log σ(x), in a form that does not overflow.
pub fn logistic_loss(x: f64) -> f64 {
    (-x).max(0.0) + (-x.abs()).exp().ln_1p()
}

/// The derivative of [`logistic_loss`], which is −σ(−x).
pub fn logistic_gradient(x: f64) -> f64 {
    -1.0 / (1.0 + x.exp())
}
