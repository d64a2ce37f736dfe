//! The figures that a step of preference or reward training logs besides its loss.

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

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
    /// The mean of each reward before weighting, by its name.
    #[serde(skip_serializing_if = "IndexMap::is_empty")]
    pub rewards: IndexMap<String, f64>,
}

impl ObjectiveFigures {
    fn fixed(&mut self) -> [(&'static str, &mut Option<f64>); 6] {
        [
            ("reward_margin", &mut self.reward_margin),
            ("reward_accuracy", &mut self.reward_accuracy),
            ("reward", &mut self.reward),
            ("completion_length", &mut self.completion_length),
            ("frac_reward_zero_std", &mut self.frac_reward_zero_std),
            ("kl", &mut self.kl),
        ]
    }

    /// The figures that there are, with their names.
    pub fn named(&self) -> impl Iterator<Item = (String, f64)> {
        let fixed = self.clone().fixed().map(|(name, value)| Some((name.to_owned(), (*value)?)));
        fixed.into_iter().flatten().chain(self.rewards.iter().map(|(name, value)| (format!("rewards/{name}"), *value)))
    }

    /// Adds `factor` times another's figures to these. One that is not finite is left out, since JSON cannot hold it.
    pub fn add(&mut self, mut other: Self, factor: f64) {
        for ((_, sum), (_, term)) in self.fixed().into_iter().zip(other.fixed()) {
            *sum = term.filter(|term| term.is_finite()).map(|term| sum.unwrap_or(0.0) + factor * term).or(*sum);
        }
        other.rewards.into_iter().for_each(|(name, term)| *self.rewards.entry(name).or_default() += factor * term);
    }
}

/// The figure that says how a step went, with its name. GRPO's loss stays near 0 however well it goes, so the reward
/// is shown if there is one.
pub fn step_figure(loss: Option<f64>, reward: Option<f64>) -> Option<String> {
    let (name, value) = reward.map(|reward| ("reward", reward)).or(loss.map(|loss| ("loss", loss)))?;
    Some(format!("{name} {}", crate::text::figure(value)))
}
