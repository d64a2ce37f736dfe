//! Rewards the replies to one set's rows, as a run does those to its validation rows.

use std::cell::RefCell;

use super::{Attempt, Rewards, weighted_sum};
use crate::{
    config::TrainConfig,
    data::{LoadedSet, Problem},
    error::Result,
    eval::Generated,
    graph::Pause,
};

/// The tokens of a reply to one of a set's sequences.
pub struct ReplyToReward<'a> {
    pub sequence: usize,
    pub ids: &'a [u32],
}

/// A reply, with the weighted sum of its rewards.
#[derive(Clone, Debug)]
pub struct Rewarded {
    pub reply: Generated,
    pub reward: f64,
}

/// Making one reads no row, and starts no program.
pub struct SetRewards {
    config: TrainConfig,
    rewards: RefCell<Rewards>,
    /// The set's rows as text, once a reply has needed them.
    problems: RefCell<Vec<Problem>>,
}

impl SetRewards {
    pub fn new(config: TrainConfig) -> Result<Self> {
        Ok(Self { rewards: Rewards::new(&config)?.into(), config, problems: RefCell::default() })
    }

    /// The most tokens of a reply that are rewarded.
    pub fn reply_limit(&self) -> usize {
        self.config.max_completion_length.get()
    }

    /// Whether a program of the user's gives any of them.
    pub fn has_program(&self) -> bool {
        self.config.rewards.iter().any(|reward| reward.0.command.is_some())
    }

    pub fn score(&self, set: &LoadedSet, replies: &[ReplyToReward], pause: Pause) -> Result<Vec<Rewarded>> {
        let mut problems = self.problems.borrow_mut();
        if problems.is_empty() {
            *problems = set.data.problems_in_files()?;
        }

        let mut attempts = Vec::with_capacity(replies.len());
        for &ReplyToReward { sequence, ids } in replies {
            let problem = &problems[set.data.row_of(sequence)];
            let tokens = set.data.sequence(sequence);
            let prompt = &tokens.ids()[..tokens.reply().start];
            let within_limit = &ids[..ids.len().min(self.reply_limit())];
            attempts.push(Attempt::new(problem, prompt, within_limit, &set.encoder));
        }
        self.score_attempts(attempts, pause)
    }

    pub fn score_attempts(&self, attempts: Vec<Attempt>, pause: Pause) -> Result<Vec<Rewarded>> {
        let scores = self.rewards.borrow_mut().score(&attempts, pause)?;

        let mut rewarded = Vec::with_capacity(attempts.len());
        for (attempt, scores) in attempts.into_iter().zip(scores.chunks(self.config.rewards.len())) {
            // A run keeps its rewards as f32.
            let rewards: Vec<_> = scores.iter().map(|&score| score as f32).collect();
            rewarded.push(Rewarded { reply: attempt.reply, reward: weighted_sum(&self.config, &rewards) });
        }
        Ok(rewarded)
    }

    pub fn finish(&self, pause: Pause) -> Result<()> {
        self.rewards.borrow_mut().finish(pause)
    }
}
