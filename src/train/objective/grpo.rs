//! Group relative policy optimisation (Shao et al., 2024), with the losses of Dr. GRPO and DAPO, as TRL computes them.
//!
//! A reply's advantage is A = (reward − the mean of its group) / (standard deviation + 10⁻⁴). With ρ = π/π_old the
//! ratio of a token's probability to that when it was sampled, and d = log π_ref − log π, a token's loss is
//!
//! ```text
//! −min(ρ·A, clamp(ρ, 1 − ε, 1 + ε_high)·A) + β·ρ·(eᵈ − d − 1)
//! ```
//!
//! The step's loss is the sum of those, each divided by: its reply's tokens times the replies (`grpo`), the replies
//! times `max_completion_length` (`dr_grpo`), or all the replies' tokens (`dapo`).

use crate::config::{LossType, ScaleRewards, TrainConfig};

/// The mean, and the sample standard deviation.
fn mean_and_std(values: &[f64]) -> (f64, f64) {
    let mean = values.iter().sum::<f64>() / values.len() as f64;
    (mean, (values.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / (values.len() - 1) as f64).sqrt())
}

/// Whether a group's rewards are all the same.
pub fn are_all_equal(rewards: &[f64]) -> bool {
    rewards.iter().all(|reward| *reward == rewards[0])
}

/// Each reply's advantage. The replies of a group are neighbours.
pub fn advantages(config: &TrainConfig, rewards: &[f64]) -> Vec<f64> {
    let in_batch = mean_and_std(rewards).1;
    let of_group = |group: &[f64]| {
        let (mean, in_group) = mean_and_std(group);
        let divisor = match config.scale_rewards {
            ScaleRewards::Group => in_group + 1e-4,
            ScaleRewards::Batch => in_batch + 1e-4,
            ScaleRewards::None => 1.0,
        };
        group
            .iter()
            .map(|reward| if are_all_equal(group) { 0.0 } else { (reward - mean) / divisor })
            .collect::<Vec<_>>()
    };
    rewards.chunks(config.num_generations).flat_map(of_group).collect()
}

/// What each token's loss is divided by, in a reply of `own_tokens` among `replies` that have `all_tokens`.
pub fn divisor(config: &TrainConfig, own_tokens: usize, replies: usize, all_tokens: usize) -> f64 {
    match config.loss_type() {
        LossType::Grpo => own_tokens as f64 * replies as f64,
        LossType::DrGrpo => replies as f64 * config.max_completion_length.get() as f64,
        _ => all_tokens as f64,
    }
}

pub struct TokenLoss {
    pub loss: f64,
    /// Its derivative by the token's log-probability.
    pub gradient: f64,
    pub kl: f64,
}

/// The loss of one token. `now`, `old` and `reference` are its log-probabilities under the current policy, under the
/// policy that sampled it, and under the reference model.
pub fn token_loss(config: &TrainConfig, advantage: f64, now: f64, old: f64, reference: Option<f64>) -> TokenLoss {
    let ratio = (now - old).exp();
    let unclipped = ratio * advantage;
    let clipped = ratio.clamp(1.0 - config.epsilon, 1.0 + config.epsilon_high.unwrap_or(config.epsilon)) * advantage;
    let d = reference.map_or(0.0, |reference| reference - now);
    let kl = ratio * (d.exp_m1() - d);
    let gradient = if unclipped <= clipped { -unclipped } else { 0.0 } - config.beta() * ratio * d;
    TokenLoss { loss: config.beta() * kl - unclipped.min(clipped), gradient, kl }
}
