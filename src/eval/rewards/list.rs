//! Computes each of the config's `rewards` for a list of replies.

use fancy_regex::Regex;

use super::{attempt::Attempt, built_in, command::RewardCommand};
use crate::{
    config::{Reward, RewardKind, TrainConfig},
    error::{Error, Result},
    eval::metrics::is_exact_match,
    graph::Pause,
    text::quote,
};

/// The config's rewards, in its order. No command is started until a reply is to be scored.
pub struct Rewards(Vec<NamedScorer>);

struct NamedScorer {
    name: String,
    scorer: Scorer,
}

enum Scorer {
    BuiltIn(BuiltIn),
    Command(Box<RewardCommand>),
}

enum BuiltIn {
    ExactMatch,
    FinalNumber,
    Chrf,
    Json,
    Length { target: usize, most: usize },
    Regex(Regex),
}

impl Rewards {
    pub fn new(config: &TrainConfig) -> Result<Self> {
        let mut scorers = Vec::new();
        for reward in config.rewards.iter() {
            let scorer = Scorer::new(reward, config.max_completion_length.get())?;
            scorers.push(NamedScorer { name: reward.name(), scorer });
        }
        Ok(Self(scorers))
    }

    /// All the rewards of the first attempt, then those of the second, and so on.
    pub fn score(&mut self, attempts: &[Attempt], pause: Pause) -> Result<Vec<f64>> {
        let mut by_reward = Vec::new();
        for NamedScorer { name, scorer } in &mut self.0 {
            let scores = scorer.score(attempts, pause);
            by_reward.push(scores.map_err(|error| within_reward(error, name))?);
        }

        let mut by_attempt = Vec::with_capacity(attempts.len() * by_reward.len());
        for index in 0..attempts.len() {
            by_attempt.extend(by_reward.iter().map(|scores| scores[index]));
        }
        Ok(by_attempt)
    }

    /// Fails if rewards that have been given out may have been those of other replies. It must be called before anything
    /// that rests on them is saved.
    pub fn ensure_were_matched(&mut self, pause: Pause) -> Result<()> {
        for NamedScorer { name, scorer } in &mut self.0 {
            if let Scorer::Command(command) = scorer {
                command.ensure_were_matched(pause).map_err(|error| within_reward(error, name))?;
            }
        }
        Ok(())
    }

    /// Ends the programs. It fails if one has failed at any time, or if its answers turn out not to be trusted.
    pub fn finish(&mut self, pause: Pause) -> Result<()> {
        for NamedScorer { name, scorer } in &mut self.0 {
            if let Scorer::Command(command) = scorer {
                command.finish(pause).map_err(|error| within_reward(error, name))?;
            }
        }
        Ok(())
    }
}

/// The reward of a reply that has these scores, one for each of the config's `rewards`.
pub fn weighted_sum(config: &TrainConfig, scores: &[f32]) -> f64 {
    scores.iter().enumerate().map(|(index, &score)| config.reward_weight(index) * f64::from(score)).sum()
}

fn within_reward(error: Error, name: &str) -> Error {
    error.within(format_args!("the reward {}", quote(name)))
}

impl Scorer {
    fn new(reward: &Reward, max_reply_tokens: usize) -> Result<Self> {
        let Reward(settings) = reward;
        let built_in = match settings.kind {
            RewardKind::Command => return Ok(Self::Command(RewardCommand::new(reward).into())),
            RewardKind::ExactMatch => BuiltIn::ExactMatch,
            RewardKind::FinalNumber => BuiltIn::FinalNumber,
            RewardKind::Chrf => BuiltIn::Chrf,
            RewardKind::Json => BuiltIn::Json,
            RewardKind::Length => BuiltIn::Length { target: settings.target.unwrap_or(0), most: max_reply_tokens },
            RewardKind::Regex => {
                let pattern = settings.pattern.as_deref().unwrap_or_default();
                BuiltIn::Regex(Regex::new(pattern).map_err(Error::failure)?)
            }
        };
        Ok(Self::BuiltIn(built_in))
    }

    /// A reward for each attempt.
    fn score(&mut self, attempts: &[Attempt], pause: Pause) -> Result<Vec<f64>> {
        match self {
            Self::BuiltIn(built_in) => Ok(attempts.iter().map(|attempt| built_in.score(attempt)).collect()),
            Self::Command(command) => command.score(attempts, pause),
        }
    }
}

impl BuiltIn {
    fn score(&self, attempt: &Attempt) -> f64 {
        let reply = &attempt.reply.parts.content;
        let reference = &attempt.reference.content;
        match self {
            Self::ExactMatch => f64::from(is_exact_match(&attempt.reply, &attempt.reference)),
            Self::FinalNumber => built_in::final_number(reply, reference),
            Self::Chrf => built_in::chrf(reply, reference),
            Self::Json => built_in::json(reply),
            Self::Length { target, most } => built_in::length(attempt.tokens, *target, *most),
            Self::Regex(pattern) => built_in::regex(pattern, attempt),
        }
    }
}
