//! The config's `eval_rewards`, which judge the replies on supervised sets and to general prompts, and train nothing.

use std::ops::Range;

use super::{SetList, objective::is_stored_in_a_run};
use crate::{
    config::{Reward, TrainConfig},
    data::Dataset,
    error::{Result, bail},
    eval::{
        Criterion, GeneralPrompts, MeasuredSet,
        rewards::{SetRewards, programs_version},
    },
    infer::Runner,
    random::Key,
    report::Reporter,
};

impl SetList {
    /// The criterion of a set whose rows are `data`, with `eval_rewards` if it has only a loss and its rows suit them.
    pub fn with_eval_rewards(&self, criterion: Criterion, data: &Dataset, reporter: &dyn Reporter) -> Criterion {
        let Some(config) = self.config_with_eval_rewards() else { return criterion };
        match rewards_for(config, &criterion, data) {
            Ok(rewards) => Criterion::Rewards(rewards.into()),
            Err(error) => {
                reporter.warn(&format!("`eval_rewards` are left out: {}", error.headline()));
                criterion
            }
        }
    }

    /// What the general prompts are called. The user's own set may have their usual name.
    pub fn name_of_general_prompts(&self) -> &'static str {
        if self.named("general").is_some() { "built-in" } else { "general" }
    }

    /// The general prompts that have these indices. They have no references, so they are rewarded only if no reward needs one.
    pub fn general_set(&self, base: Runner, indices: Range<usize>) -> Result<MeasuredSet> {
        let mut rewards = None;
        if let Some(config) = self.config_with_eval_rewards()
            && !config.rewards.iter().any(Reward::needs_reference)
        {
            rewards = Some(SetRewards::new(config)?.into());
        }

        let prompts = GeneralPrompts::new(base, &self.experiment.train, indices)?;
        Ok(MeasuredSet::General(prompts.rewarded_by(rewards).into()))
    }

    /// A hash that changes whenever those rewards may.
    pub fn eval_rewards_version(&self) -> Key {
        let Some(config) = self.config_with_eval_rewards() else {
            return Key::default();
        };
        programs_version(&config).named(&format!("{:?} {}", config.rewards, config.max_completion_length))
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

/// The config's rewards for a set. They are one weighted sum, so each of them must suit its rows.
fn rewards_for(config: TrainConfig, criterion: &Criterion, data: &Dataset) -> Result<SetRewards> {
    if !matches!(criterion, Criterion::Loss) {
        bail!("these rows are judged by their own objective");
    }
    if config.rewards.iter().any(|reward| data.line_without_reference(reward).is_some()) {
        bail!("some rows lack the reference that a reward needs");
    }
    SetRewards::new(config)
}
