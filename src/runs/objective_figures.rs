//! The figures that a step logs besides its loss.

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use crate::text::figure;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ObjectiveFigures {
    /// The chosen reply's implicit reward less the rejected one's, on average.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reward_margin: Option<f64>,
    /// The share of pairs in which that is above 0.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reward_accuracy: Option<f64>,
    /// The mean weighted reward of the sampled replies.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reward: Option<f64>,
    /// Their mean number of tokens.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub completion_length: Option<f64>,
    /// The share of groups whose replies all have the same reward, and so teach nothing.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub frac_reward_zero_std: Option<f64>,
    /// The mean KL divergence of a token from the reference model.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kl: Option<f64>,
    /// The mean KL divergence from the base on the latest general rows of `keep`. It is no part of the logged loss.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub drift: Option<f64>,
    /// The mean of each reward before weighting, by its name.
    #[serde(skip_serializing_if = "IndexMap::is_empty")]
    pub rewards: IndexMap<String, f64>,
}

impl ObjectiveFigures {
    /// The figures that there are, with their names.
    pub fn named(&self) -> Vec<(String, f64)> {
        let fixed = [
            ("reward_margin", self.reward_margin),
            ("reward_accuracy", self.reward_accuracy),
            ("reward", self.reward),
            ("completion_length", self.completion_length),
            ("frac_reward_zero_std", self.frac_reward_zero_std),
            ("kl", self.kl),
            ("drift", self.drift),
        ];

        let mut figures = Vec::new();
        for (name, value) in fixed {
            if let Some(value) = value {
                figures.push((name.to_owned(), value));
            }
        }
        for (name, value) in &self.rewards {
            figures.push((format!("rewards/{name}"), *value));
        }
        figures
    }

    /// Adds `factor` times another's figures to these. One that is not finite is left out, since JSON cannot hold it.
    pub fn add(&mut self, other: Self, factor: f64) {
        add_if_finite(&mut self.reward_margin, other.reward_margin, factor);
        add_if_finite(&mut self.reward_accuracy, other.reward_accuracy, factor);
        add_if_finite(&mut self.reward, other.reward, factor);
        add_if_finite(&mut self.completion_length, other.completion_length, factor);
        add_if_finite(&mut self.frac_reward_zero_std, other.frac_reward_zero_std, factor);
        add_if_finite(&mut self.kl, other.kl, factor);
        // Not every step has a drift, so it is the latest that is kept, and no mean.
        if other.drift.is_some_and(f64::is_finite) {
            self.drift = other.drift;
        }

        for (name, term) in other.rewards {
            if term.is_finite() {
                *self.rewards.entry(name).or_default() += factor * term;
            }
        }
    }
}

fn add_if_finite(sum: &mut Option<f64>, term: Option<f64>, factor: f64) {
    if let Some(term) = term
        && term.is_finite()
    {
        *sum = Some(sum.unwrap_or(0.0) + factor * term);
    }
}

/// The figure that says how a step went, with its name. GRPO's loss stays near 0 however well it goes, so the reward
/// is shown if there is one.
pub fn step_figure(loss: Option<f64>, reward: Option<f64>) -> Option<String> {
    if let Some(reward) = reward {
        return Some(format!("reward {}", figure(reward)));
    }
    loss.map(|loss| format!("loss {}", figure(loss)))
}
