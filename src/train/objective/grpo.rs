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

/// What TRL adds to a standard deviation that it divides by.
const DEVIATION_EPSILON: f64 = 1e-4;

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

/// The sample standard deviation.
fn standard_deviation(values: &[f64]) -> f64 {
    let mean = mean(values);
    let sum_of_squares: f64 = values.iter().map(|value| (value - mean).powi(2)).sum();
    (sum_of_squares / (values.len() - 1) as f64).sqrt()
}

/// Whether a group's rewards are all the same.
pub fn are_all_equal(rewards: &[f64]) -> bool {
    rewards.iter().all(|reward| *reward == rewards[0])
}

/// Each reply's advantage. The replies of a group are neighbours.
pub fn advantages(config: &TrainConfig, rewards: &[f64]) -> Vec<f64> {
    let batch_deviation = standard_deviation(rewards);

    let mut advantages = Vec::with_capacity(rewards.len());
    for group in rewards.chunks(config.num_generations) {
        // Rounding may set the mean of equal rewards apart from them, and their advantage must be exactly 0.
        if are_all_equal(group) {
            advantages.extend(std::iter::repeat_n(0.0, group.len()));
            continue;
        }

        let mean = mean(group);
        let divisor = match config.scale_rewards {
            ScaleRewards::Group => standard_deviation(group) + DEVIATION_EPSILON,
            ScaleRewards::Batch => batch_deviation + DEVIATION_EPSILON,
            ScaleRewards::None => 1.0,
        };
        advantages.extend(group.iter().map(|reward| (reward - mean) / divisor));
    }
    advantages
}

/// What each token's loss is divided by, in a reply of `reply_tokens` among `replies` that have `all_tokens`.
pub fn divisor(config: &TrainConfig, reply_tokens: usize, replies: usize, all_tokens: usize) -> f64 {
    match config.loss_type() {
        LossType::Grpo => reply_tokens as f64 * replies as f64,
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
    let lowest_ratio = 1.0 - config.epsilon;
    let highest_ratio = 1.0 + config.epsilon_high.unwrap_or(config.epsilon);
    let unclipped = ratio * advantage;
    let clipped = ratio.clamp(lowest_ratio, highest_ratio) * advantage;
    // The derivative of ρ by log π is ρ itself. Where the clipped term is the smaller, it is constant.
    let policy_gradient = if unclipped <= clipped { -unclipped } else { 0.0 };

    let beta = config.beta();
    let d = reference.map_or(0.0, |reference| reference - now);
    let kl = ratio * (d.exp_m1() - d);

    // The derivative of `kl` by log π comes to −ρ·d.
    let gradient = policy_gradient - beta * ratio * d;
    TokenLoss { loss: beta * kl - unclipped.min(clipped), gradient, kl }
}
