//! Odds ratio preference optimisation (Hong et al., 2024), which needs no reference model.
//!
//! With m the mean log-probability of a reply's tokens, and its log-odds o = m − log(1 − eᵐ):
//!
//! ```text
//! NLL − β·log σ(o_chosen − o_rejected)
//! ```
//!
//! As in TRL, NLL is the mean cross-entropy of a batch's chosen sequences, with their prompts. `pairs` adds that term.

use super::pair_loss::{PairLoss, Side, logistic_loss};
use crate::config::TrainConfig;

pub fn loss(config: &TrainConfig, sides: [Side; 2]) -> PairLoss {
    // A reply that is certain in f32 would have infinite odds.
    let means = sides.map(|side| (side.log_prob / side.tokens).clamp(f64::NEG_INFINITY, -1e-9));
    let rests = means.map(|mean| -mean.exp_m1());
    let (beta, (loss, gradient)) = (config.beta(), logistic_loss(means[0] - rests[0].ln() - means[1] + rests[1].ln()));
    let gradients = [beta * gradient / (rests[0] * sides[0].tokens), -beta * gradient / (rests[1] * sides[1].tokens)];
    PairLoss { loss: beta * loss, gradients, margin: beta * (means[0] - means[1]) }
}
