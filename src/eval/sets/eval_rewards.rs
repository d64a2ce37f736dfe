//! The config's `eval_rewards`, which judge replies whatever the objective, and train nothing.

use std::rc::Rc;

use super::{SetList, objective::is_stored_in_a_run};
use crate::{
    config::{Reward, TrainConfig},
    data::Dataset,
    error::Result,
    eval::{
        Criterion,
        rewards::{SetRewards, programs_version},
    },
    random::Key,
};

impl SetList {
    /// The criterion of a set whose rows are `data`, with `eval_rewards` if it has only a loss and its rows suit them.
    pub fn with_eval_rewards(&self, criterion: Criterion, data: &Dataset) -> Criterion {
        let has_references = |reward: &Reward| data.line_without_reference(reward).is_none();
        match (&criterion, self.eval_rewards(has_references)) {
            (Criterion::Loss, Ok(Some(rewards))) => Criterion::Rewards(rewards),
            _ => criterion,
        }
    }

    /// The rewards of the general prompts, which have no references.
    pub fn general_rewards(&self) -> Result<Option<Rc<SetRewards>>> {
        self.eval_rewards(|reward| !reward.needs_reference())
    }

    /// A hash that changes whenever those rewards may.
    pub fn eval_rewards_version(&self) -> Key {
        let Some(config) = self.config_with_eval_rewards() else {
            return Key::default();
        };
        programs_version(&config).named(&format!("{:?} {}", config.rewards, config.max_completion_length))
    }

    /// They are one weighted sum, so there are none unless each of them `suits`.
    fn eval_rewards(&self, suits: impl Fn(&Reward) -> bool) -> Result<Option<Rc<SetRewards>>> {
        match self.config_with_eval_rewards() {
            Some(config) if config.rewards.iter().all(suits) => Ok(Some(SetRewards::new(config)?.into())),
            _ => Ok(None),
        }
    }

    /// The config with `eval_rewards` as its `rewards`. A run's folder may come from anybody, so its config has none.
    fn config_with_eval_rewards(&self) -> Option<TrainConfig> {
        let train = &self.experiment.train;
        if train.eval_rewards.is_empty() || is_stored_in_a_run(&self.experiment) {
            return None;
        }

        let rewards = train.eval_rewards.clone();
        let reward_weights = rewards.iter().map(|Reward(settings)| settings.weight.unwrap_or(1.0)).collect();
        Some(TrainConfig { rewards, reward_weights, ..train.clone() })
    }
}
