//! Checks GRPO's derivatives against its loss, and its numbers against TRL's.

use super::{
    grpo,
    rollout::{Rollout, SampledReply},
};
use crate::{
    config::{Experiment, ScaleRewards, TrainConfig},
    report::Silent,
    runs::metrics::MetricsRow,
    testing::assert_is_gradient,
    train::step::{Diagnostics, TrainState},
};

fn defaults() -> TrainConfig {
    crate::testing::experiment("llama", &[]).train
}

#[test]
fn a_token_of_a_reply_has_the_gradient_that_it_reports_whether_clipped_or_not() {
    let config = TrainConfig { beta: Some(0.3), ..defaults() };
    for advantage in [-1.5, 0.8] {
        for old in [-2.0, -1.1, -1.0, -0.2] {
            let moved = |by: f64| grpo::token_loss(&config, advantage, -1.0 + by, old, Some(-1.4));
            assert_is_gradient(moved(0.0).gradient, |by| moved(by).loss);
        }
    }
    assert_eq!(grpo::token_loss(&config, 1.0, -1.0, -2.0, None).loss, -1.2);
}

#[test]
fn an_advantage_is_relative_to_its_group() {
    fn advantages(scale_rewards: ScaleRewards) -> Vec<f64> {
        let config = TrainConfig { num_generations: 3, scale_rewards, ..defaults() };
        grpo::advantages(&config, &[0.0, 2.0, 4.0, 0.1, 0.1, 0.1])
    }

    assert_eq!(advantages(ScaleRewards::None), [-2.0, 0.0, 2.0, 0.0, 0.0, 0.0]);
    assert_eq!(advantages(ScaleRewards::Group), [-2.0 / 2.0001, 0.0, 2.0 / 2.0001, 0.0, 0.0, 0.0]);
}

/// One of the cases that tests/reference/make_objectives.py writes.
#[derive(serde::Deserialize)]
struct Case {
    config: String,
    rollouts: Vec<Vec<SampledReply>>,
    steps: Vec<MetricsRow>,
}

#[test]
fn grpo_gives_trls_losses_and_gradient_norms_on_fixed_replies() {
    let folder = std::path::PathBuf::from(crate::testing::case("../objectives"));
    let cases: Vec<Case> = serde_json::from_slice(&std::fs::read(folder.join("grpo.json")).unwrap()).unwrap();
    assert_eq!(cases.len(), 4);

    for case in cases {
        let experiment = Experiment::load(folder.join(&case.config)).unwrap().with("device", "cpu").unwrap();
        let experiment = experiment.with("bf16", "false").unwrap();
        let config = &experiment.train;
        let plan = crate::testing::plan(&experiment);
        plan.bind(&Silent).unwrap();
        let mut state = TrainState::new(plan).unwrap();

        for (done, expected) in case.steps.iter().enumerate() {
            if done % config.num_iterations == 0 {
                let index = done / config.num_iterations;
                state.objective.restore_rollout(Rollout { index, replies: case.rollouts[index].clone() });
            }

            let found = state.step(config, done, Diagnostics::Skip, &mut || Ok(())).unwrap();
            for (found, expected) in [(found.loss, expected.loss), (found.grad_norm, expected.grad_norm)] {
                // A group's advantages sum to 0, and so may its loss.
                let expected = expected.unwrap();
                let is_close = (found - expected).abs() < 1e-4 * expected.abs() + 1e-6;
                assert!(is_close, "{} after {done} steps: {found} is not {expected}", case.config);
            }
        }
    }
}
