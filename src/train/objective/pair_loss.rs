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

pub struct PairLoss {
    pub loss: f64,
    /// Its derivative by each side's `log_prob`.
    pub gradients: [f64; 2],
    /// The chosen side's implicit reward less the rejected one's.
    pub margin: f64,
}

/// The loss of a chosen and a rejected reply.
pub type Formula = fn(&TrainConfig, [Side; 2]) -> PairLoss;

/// −log σ(x), and its derivative −σ(−x).
pub fn logistic_loss(x: f64) -> (f64, f64) {
    ((-x).max(0.0) + (-x.abs()).exp().ln_1p(), -1.0 / (1.0 + x.exp()))
}
