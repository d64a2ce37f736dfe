//! Direct preference optimisation (Rafailov et al., 2023), and its IPO loss (Azar et al., 2023).
//!
//! With h = log π(y) − log π_ref(y) for each reply y, of n tokens:
//!
//! ```text
//! sigmoid:  −log σ(β·(h_chosen − h_rejected))
//! ipo:      (h_chosen/n_chosen − h_rejected/n_rejected − 1/(2β))²
//! ```

use super::pair_loss::{PairLoss, Side, logistic_gradient, logistic_loss};
use crate::config::{LossType, TrainConfig};

pub fn loss(config: &TrainConfig, chosen: Side, rejected: Side) -> PairLoss {
    let beta = config.beta();
    let chosen_gain = chosen.log_prob - chosen.reference;
    let rejected_gain = rejected.log_prob - rejected.reference;
    let margin = beta * (chosen_gain - rejected_gain);

    if config.loss_type() == LossType::Ipo {
        let error = chosen_gain / chosen.tokens - rejected_gain / rejected.tokens - 0.5 / beta;
        return PairLoss {
            loss: error * error,
            chosen_gradient: 2.0 * error / chosen.tokens,
            rejected_gradient: -2.0 * error / rejected.tokens,
            margin,
        };
    }

    let gradient = logistic_gradient(margin);
    PairLoss {
        loss: logistic_loss(margin),
        chosen_gradient: beta * gradient,
        rejected_gradient: -beta * gradient,
        margin,
    }
}
