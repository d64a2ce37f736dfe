//! Computes each of the config's `rewards` for a list of replies.

use fancy_regex::Regex;

use super::{attempt::Attempt, built_in, command::RewardCommand};
use crate::{
    config::{RewardKind, TrainConfig},
    error::{Error, Result},
    graph::Pause,
    text::quote,
};

enum Scorer {
    BuiltIn(Box<dyn Fn(&Attempt) -> f64>),
    Command(RewardCommand),
}

/// Each reward with its name. No command is started until a reply is to be scored.
pub struct Rewards(Vec<(String, Scorer)>);

impl Rewards {
    pub fn new(config: &TrainConfig) -> Result<Self> {
        let against_reference = |score: fn(&str, &str) -> f64| {
            Scorer::BuiltIn(Box::new(move |own| score(&own.text, &own.problem.reference)))
        };
        let scorers = config.rewards.iter().map(|reward| {
            let (target, most) = (reward.0.target.unwrap_or(0), config.max_completion_length.get());
            let scorer = match reward.0.kind {
                RewardKind::ExactMatch => against_reference(built_in::exact_match),
                RewardKind::FinalNumber => against_reference(built_in::final_number),
                RewardKind::Chrf => against_reference(built_in::chrf),
                RewardKind::Json => Scorer::BuiltIn(Box::new(|own| built_in::json(&own.text))),
                RewardKind::Length => Scorer::BuiltIn(Box::new(move |own| built_in::length(own.tokens, target, most))),
                RewardKind::Regex => {
                    let pattern =
                        Regex::new(reward.0.pattern.as_deref().unwrap_or_default()).map_err(Error::failure)?;
                    // A search that backtracks beyond the library's limit has found nothing.
                    Scorer::BuiltIn(Box::new(move |own| pattern.is_match(&own.text).unwrap_or(false).into()))
                }
                RewardKind::Command => Scorer::Command(RewardCommand::new(reward)),
            };
            Ok((reward.name(), scorer))
        });
        scorers.collect::<Result<_>>().map(Self)
    }

    /// All the rewards of the first attempt, then those of the second, and so on.
    pub fn score(&mut self, attempts: &[Attempt], pause: Pause) -> Result<Vec<f64>> {
        let by_reward = self.0.iter_mut().map(|(name, scorer)| match scorer {
            Scorer::BuiltIn(score) => Ok(attempts.iter().map(score).collect()),
            Scorer::Command(command) => {
                command.score(attempts, pause).map_err(|error| error.within(format_args!("the reward {}", quote(name))))
            }
        });
        let by_reward: Vec<Vec<f64>> = by_reward.collect::<Result<_>>()?;
        Ok((0..attempts.len()).flat_map(|index| by_reward.iter().map(move |scores| scores[index])).collect())
    }
}
