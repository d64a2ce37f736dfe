//! Odds ratio preference optimisation (Hong et al., 2024), which needs no reference model.
//!
//! With m the mean log-probability of a reply's tokens, and its log-odds o = m − log(1 − eᵐ):
//!
//! ```text
//! NLL − β·log σ(o_chosen − o_rejected)
//! ```
//!
//! As in TRL, NLL is the mean cross-entropy of a batch's chosen sequences, with their prompts. Whoever sums
//! over the pairs adds that term.

use super::pair_loss::{PairLoss, Side, logistic_gradient, logistic_loss};
use crate::config::TrainConfig;

pub fn loss(config: &TrainConfig, chosen: Side, rejected: Side) -> PairLoss {
    let beta = config.beta();
    let chosen_mean = mean_below_zero(chosen);
    let rejected_mean = mean_below_zero(rejected);

    // These are 1 − eᵐ.
    let chosen_rest = -chosen_mean.exp_m1();
    let rejected_rest = -rejected_mean.exp_m1();
    let log_odds_ratio = chosen_mean - chosen_rest.ln() - rejected_mean + rejected_rest.ln();

    let gradient = logistic_gradient(log_odds_ratio);
    PairLoss {
        loss: beta * logistic_loss(log_odds_ratio),
        chosen_gradient: beta * gradient / (chosen_rest * chosen.tokens),
        rejected_gradient: -beta * gradient / (rejected_rest * rejected.tokens),
        margin: beta * (chosen_mean - rejected_mean),
    }
}

/// A reply's mean log-probability, kept below 0. A reply that is certain in f32 would have infinite odds.
fn mean_below_zero(side: Side) -> f64 {
    side.mean_log_prob().clamp(f64::NEG_INFINITY, -1e-9)
}
