//! What a step of GRPO reports about its replies: their means for the metrics, and one group for a viewer.

use super::{
    grpo::are_all_equal,
    interface::Step,
    rollout::{GroupView, ReplyView, SampledReply},
};
use crate::{config::TrainConfig, runs::ObjectiveFigures, text::clip};

/// A text that is shown is cut to this many characters.
const MAX_SHOWN_CHARS: usize = 500;
/// The most replies of a group that are shown.
const MAX_SHOWN_REPLIES: usize = 64;

/// The mean of `value` over the replies.
pub fn mean_of(replies: &[SampledReply], value: impl Fn(&SampledReply) -> f64) -> f64 {
    replies.iter().map(value).sum::<f64>() / replies.len() as f64
}

/// The figures that follow from the replies alone. `rewards` has each one's weighted reward.
pub fn reply_figures(config: &TrainConfig, replies: &[SampledReply], rewards: &[f64]) -> ObjectiveFigures {
    let groups = rewards.chunks(config.num_generations);
    let group_count = groups.len();
    let equal_groups = groups.filter(|group| are_all_equal(group)).count();

    let mut figures = ObjectiveFigures {
        reward: Some(mean_of(replies, |reply| reply.reward(config))),
        completion_length: Some(mean_of(replies, |reply| reply.ids.len() as f64)),
        frac_reward_zero_std: Some(equal_groups as f64 / group_count as f64),
        ..ObjectiveFigures::default()
    };
    for (index, reward) in config.rewards.iter().enumerate() {
        let mean = mean_of(replies, |reply| reply.rewards[index].into());
        figures.rewards.insert(reward.name(), mean);
    }
    figures
}

/// The group to show: the first whose rewards differ, or else the first of all.
pub fn group_view(step: &Step, replies: &[SampledReply], rewards: &[f64]) -> Option<GroupView> {
    let config = step.config;
    let corpus = &step.plan.corpus;
    let shown = rewards.chunks(config.num_generations).position(|group| !are_all_equal(group)).unwrap_or(0);
    let group = replies.chunks(config.num_generations).nth(shown)?;
    let problem = corpus.train.problems.get(corpus.train.row_of(group[0].prompt))?;

    let mut views = Vec::new();
    for reply in group.iter().take(MAX_SHOWN_REPLIES) {
        views.push(ReplyView {
            generated: reply.attempt(&corpus.train, &corpus.encoder).reply.clipped(MAX_SHOWN_CHARS),
            rewards: reply.rewards.clone(),
            total: reply.reward(config),
        });
    }

    Some(GroupView {
        step: step.done + 1,
        input: clip(&problem.input, MAX_SHOWN_CHARS).into_owned(),
        reference: problem.reference_parts(&corpus.encoder).clipped(MAX_SHOWN_CHARS),
        reward_names: config.rewards.iter().map(|reward| reward.name()).collect(),
        replies: views,
    })
}
