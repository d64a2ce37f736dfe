//! Direct preference optimisation (Rafailov et al., 2023), and its IPO loss (Azar et al., 2023).
//!
//! With h = log π(y) − log π_ref(y) for each reply y, of n tokens:
//!
//! ```text
//! sigmoid:  −log σ(β·(h_chosen − h_rejected))
//! ipo:      (h_chosen/n_chosen − h_rejected/n_rejected − 1/(2β))²
//! ```

use super::pair_loss::{PairLoss, Side, logistic_loss};
use crate::config::{LossType, TrainConfig};

pub fn loss(config: &TrainConfig, [chosen, rejected]: [Side; 2]) -> PairLoss {
    let (beta, gain) = (config.beta(), |side: Side| side.log_prob - side.reference);
    let margin = beta * (gain(chosen) - gain(rejected));
    if config.loss_type() == LossType::Ipo {
        let error = gain(chosen) / chosen.tokens - gain(rejected) / rejected.tokens - 0.5 / beta;
        return PairLoss {
            loss: error * error,
            gradients: [2.0 * error / chosen.tokens, -2.0 * error / rejected.tokens],
            margin,
        };
    }
    let (loss, gradient) = logistic_loss(margin);
    PairLoss { loss, gradients: [beta * gradient, -beta * gradient], margin }
}
