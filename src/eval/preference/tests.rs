//! Checks each formula's derivatives against its loss.

use super::{
    dpo, orpo,
    pair_loss::{Formula, Side},
    simpo,
};
use crate::{
    config::{LossType, TrainConfig},
    testing::{assert_is_gradient, experiment},
};

#[test]
fn each_pair_loss_has_the_gradients_that_it_reports() {
    let formulas: [(Formula, _); 4] =
        [(dpo::loss, None), (dpo::loss, Some(LossType::Ipo)), (orpo::loss, None), (simpo::loss, None)];
    let chosen = Side { log_prob: -4.0, reference: -5.0, tokens: 3.0 };
    let rejected = Side { log_prob: -2.5, reference: -3.0, tokens: 7.0 };
    let moved = |side: Side, by: f64| Side { log_prob: side.log_prob + by, ..side };

    for (formula, loss_type) in formulas {
        let config = TrainConfig { beta: Some(0.7), loss_type, ..experiment("llama", &[]).train };
        let reported = formula(&config, chosen, rejected);
        assert_is_gradient(reported.chosen_gradient, |by| formula(&config, moved(chosen, by), rejected).loss);
        assert_is_gradient(reported.rejected_gradient, |by| formula(&config, chosen, moved(rejected, by)).loss);
    }
}
