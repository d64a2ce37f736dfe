//! Simple preference optimisation (Meng et al., 2024), which needs no reference model.
//!
//! With m the mean log-probability of a reply's tokens:
//!
//! ```text
//! −log σ(β·(m_chosen − m_rejected) − γ)
//! ```

use super::pair_loss::{PairLoss, Side, logistic_gradient, logistic_loss};
use crate::config::TrainConfig;

pub fn loss(config: &TrainConfig, chosen: Side, rejected: Side) -> PairLoss {
    let beta = config.beta();
    let margin = beta * (chosen.mean_log_prob() - rejected.mean_log_prob());

    let logit = margin - config.simpo_gamma;
    let gradient = logistic_gradient(logit);
    PairLoss {
        loss: logistic_loss(logit),
        chosen_gradient: beta * gradient / chosen.tokens,
        rejected_gradient: -beta * gradient / rejected.tokens,
        margin,
    }
}
