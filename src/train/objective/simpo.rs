//! Simple preference optimisation (Meng et al., 2024), which needs no reference model.
//!
//! With m the mean log-probability of a reply's tokens:
//!
//! ```text
//! −log σ(β·(m_chosen − m_rejected) − γ)
//! ```

use super::pair_loss::{PairLoss, Side, logistic_loss};
use crate::config::TrainConfig;

pub fn loss(config: &TrainConfig, [chosen, rejected]: [Side; 2]) -> PairLoss {
    let beta = config.beta();
    let margin = beta * (chosen.log_prob / chosen.tokens - rejected.log_prob / rejected.tokens);
    let (loss, gradient) = logistic_loss(margin - config.simpo_gamma);
    PairLoss { loss, gradients: [beta * gradient / chosen.tokens, -beta * gradient / rejected.tokens], margin }
}
