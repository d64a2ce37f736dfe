//! Runs a step of GRPO: it samples a group of replies for each prompt, and trains on them by the formulas in `grpo`.
//!
//! Without a KL term, a reply whose advantage is 0 adds nothing to the loss or the gradient, so it gets no pass.

use std::sync::Arc;

use super::{
    grpo::{advantages, are_all_equal, divisor, token_loss},
    interface::{Objective, Pass, Step, StepFigures},
    rollout::{GroupView, ReplyView, Rollout, SampledReply, Sampler, prompt_ids},
};
use crate::{
    data::{Batch, OwnedSequence},
    error::{Error, Result},
    eval::rewards::Rewards,
    graph::Pause,
    nn::Attached,
    random::Key,
    runs::{ObjectiveFigures, metrics::MetricsRow},
    text::clip,
    train::{plan::RunPlan, ranks, step::TokenWeights},
};

/// A text that is shown is cut to this many characters.
const MAX_SHOWN_CHARS: usize = 500;
/// The most replies of a group that are shown.
const MAX_SHOWN_REPLIES: usize = 64;

pub struct Grpo {
    rewards: Rewards,
    /// The adapters of the reference model, if there is a KL term.
    reference: Option<Arc<Attached>>,
    iterations: usize,
    rollout: Option<Rollout>,
}

/// The batch of the replies at these indices. Those of a group share their prompt.
fn batch_of(plan: &RunPlan, replies: &[SampledReply], places: &[usize]) -> Batch {
    let sequence = |&place: &usize| {
        OwnedSequence::new(&prompt_ids(&plan.corpus.train, replies[place].prompt), &replies[place].ids)
    };
    let owned: Vec<_> = places.iter().map(sequence).collect();
    let groups: Vec<_> = places.chunk_by(|&a, &b| replies[a].prompt == replies[b].prompt).map(<[_]>::len).collect();
    Batch::of_groups(
        &Vec::from_iter(owned.iter().map(OwnedSequence::as_sequence)),
        &groups,
        plan.model.rope_switch_length,
    )
}

/// The indices of the replies whose tokens count in the loss.
fn counted(Step { plan, config, .. }: &Step, replies: &[SampledReply]) -> Vec<usize> {
    let counts = |reply: &SampledReply| {
        !reply.ids.is_empty() && (!config.mask_truncated_completions || reply.has_ended(&plan.corpus.encoder))
    };
    (0..replies.len()).filter(|&place| counts(&replies[place])).collect()
}

fn log_probs(losses: &[f32]) -> Vec<f32> {
    losses.iter().map(|loss| -loss).collect()
}

impl Grpo {
    pub fn new(plan: &RunPlan) -> Result<Self> {
        let config = &plan.experiment.train;
        Ok(Self {
            rewards: Rewards::new(config)?,
            reference: plan.reference_adapters()?,
            iterations: config.num_iterations.get(),
            rollout: None,
        })
    }

    /// The group to show: the first whose rewards differ, or else the first of all.
    fn group_view(
        &self,
        Step { plan, config, done, .. }: &Step,
        replies: &[SampledReply],
        rewards: &[f64],
    ) -> Option<GroupView> {
        let first = rewards.chunks(config.num_generations).position(|group| !are_all_equal(group)).unwrap_or(0);
        let group = replies.chunks(config.num_generations).nth(first)?;
        let problem = plan.corpus.train.problems.get(plan.corpus.train.row_of(group[0].prompt))?;
        let short = |text: &str| clip(text, MAX_SHOWN_CHARS).into_owned();
        let view = |reply: &SampledReply| ReplyView {
            text: short(&reply.text(&plan.corpus.encoder)),
            rewards: reply.rewards.clone(),
            total: reply.reward(config),
        };
        Some(GroupView {
            step: done + 1,
            input: short(&problem.input),
            reference: short(&problem.reference),
            reward_names: config.rewards.iter().map(|reward| reward.name()).collect(),
            replies: group.iter().take(MAX_SHOWN_REPLIES).map(view).collect(),
        })
    }
}

impl Objective for Grpo {
    fn prepare(&mut self, step @ Step { plan, config, .. }: &Step, pause: Pause) -> Result<()> {
        let index = step.done / self.iterations;
        if self.rollout.as_ref().is_none_or(|rollout| rollout.index != index) {
            let (encoder, data) = (&plan.corpus.encoder, &plan.corpus.train);
            let sampler = Sampler { runner: &step.policy, encoder, config, data };
            let prompts: Vec<_> =
                step.rows.iter().flat_map(|&row| std::iter::repeat_n(row, config.num_generations)).collect();
            let seed = Key(config.seed).named("replies").with(index as u64);
            self.rollout =
                Some(Rollout { index, replies: sampler.sample(&prompts, Some(seed), &mut self.rewards, pause)? });
        }
        let (Some(Rollout { replies, .. }), Some(attached)) = (&mut self.rollout, self.reference.clone()) else {
            return Ok(());
        };
        let mut missing = counted(step, replies);
        missing.retain(|&place| replies[place].reference_log_probs.is_empty());
        let runner = plan.training_reference(attached)?;
        let mut found = vec![Vec::new(); replies.len()];
        let computed = ranks::share(&missing)
            .chunks(ranks::per_rank_batch_size(config.train_batch_size.get()))
            .try_for_each(|places| {
                let batch = batch_of(plan, replies, places);
                let losses = runner.token_losses(&batch, config.temperature, pause)?;
                places.iter().zip(batch.by_sequence(&losses)).for_each(|(&place, own)| found[place] = log_probs(own));
                Ok(())
            });
        let mut found = ranks::gather(computed.map(|()| found), replies.len(), f64::from, |value| value as f32)?;
        missing.into_iter().for_each(|place| replies[place].reference_log_probs = std::mem::take(&mut found[place]));
        Ok(())
    }

    fn run_passes(&mut self, step @ Step { plan, config, .. }: &Step, pass: Pass) -> Result<StepFigures> {
        let Some(Rollout { replies, .. }) = &self.rollout else {
            return Err(Error::failure("no replies were sampled"));
        };
        let rewards: Vec<_> = replies.iter().map(|reply| reply.reward(config)).collect();
        let (advantages, mut trained) = (advantages(config, &rewards), counted(step, replies));
        let trained_tokens = trained.iter().map(|&place| replies[place].ids.len()).sum();
        trained.retain(|&place| advantages[place] != 0.0 || self.reference.is_some());
        let (mut loss, mut kl, mut first) = (0.0, 0.0, vec![Vec::new(); replies.len()]);
        let passed = ranks::share(&trained)
            .chunks(ranks::per_rank_batch_size(config.train_batch_size.get()))
            .try_for_each(|places| {
                let batch = batch_of(plan, replies, places);
                let weigh = &mut |losses: &[f32]| {
                    let mut weights = Vec::with_capacity(losses.len());
                    for (&place, own) in places.iter().zip(batch.by_sequence(losses)) {
                        let (reply, now) = (&replies[place], log_probs(own));
                        let divisor = divisor(config, now.len(), replies.len(), trained_tokens);
                        for (token, &now) in now.iter().enumerate() {
                            let old = reply.first_log_probs.get(token).copied().unwrap_or(now);
                            let reference = reply.reference_log_probs.get(token).copied().map(f64::from);
                            let term = token_loss(config, advantages[place], now.into(), old.into(), reference);
                            (loss, kl) = (loss + term.loss / divisor, kl + term.kl / trained_tokens as f64);
                            weights.push(-term.gradient / divisor);
                        }
                        first[place] = now;
                    }
                    weights
                };
                pass(&batch, TokenWeights::Computed { temperature: config.temperature, weigh })
            });
        let sums = ranks::sum_or_fail(passed.map(|()| vec![loss, kl]), 2)?;
        let mean = |value: &dyn Fn(&SampledReply) -> f64| replies.iter().map(value).sum::<f64>() / replies.len() as f64;
        let groups = rewards.chunks(config.num_generations);
        let named = config
            .rewards
            .iter()
            .enumerate()
            .map(|(index, own)| (own.name(), mean(&|reply| reply.rewards[index].into())));
        let figures = StepFigures {
            loss: Some(sums[0]),
            trained_tokens,
            tokens: replies
                .iter()
                .map(|reply| prompt_ids(&plan.corpus.train, reply.prompt).len() + reply.ids.len())
                .sum(),
            figures: ObjectiveFigures {
                reward: Some(mean(&|reply| reply.reward(config))),
                completion_length: Some(mean(&|reply| reply.ids.len() as f64)),
                frac_reward_zero_std: Some(
                    groups.clone().filter(|group| are_all_equal(group)).count() as f64 / groups.len() as f64,
                ),
                kl: self.reference.as_ref().map(|_| sums[1]),
                rewards: named.collect(),
                ..ObjectiveFigures::default()
            },
            group: self.group_view(step, replies, &rewards),
        };
        if let Some(Rollout { replies, .. }) =
            self.rollout.as_mut().filter(|_| self.iterations > 1 && sums[0].is_finite())
        {
            let first = ranks::gather(Ok(first), replies.len(), f64::from, |value| value as f32)?;
            let unseen = replies.iter_mut().zip(first).filter(|(reply, _)| reply.first_log_probs.is_empty());
            unseen.for_each(|(reply, first)| reply.first_log_probs = first);
        }
        Ok(figures)
    }

    fn validate(&mut self, step @ Step { plan, config, .. }: &Step, row: &mut MetricsRow, pause: Pause) -> Result<()> {
        let Some(data) = &plan.corpus.val else { return Ok(()) };
        let sampler = Sampler { runner: &step.policy, encoder: &plan.corpus.encoder, config, data };
        let replies = sampler.sample(&Vec::from_iter(0..data.len()), None, &mut self.rewards, pause)?;
        row.eval_reward = Some(replies.iter().map(|reply| reply.reward(config)).sum::<f64>() / replies.len() as f64);
        Ok(())
    }

    fn unfinished_rollout(&self, done: usize) -> Option<Rollout> {
        // JSON cannot hold a number that is not finite, and such a rollout trains nothing.
        let is_finite = |rollout: &&Rollout| {
            rollout.replies.iter().flat_map(|reply| &reply.reference_log_probs).all(|value| value.is_finite())
        };
        self.rollout
            .as_ref()
            .filter(|rollout| !done.is_multiple_of(self.iterations) && rollout.index == done / self.iterations)
            .filter(is_finite)
            .cloned()
    }

    fn restore_rollout(&mut self, rollout: Rollout) {
        self.rollout = Some(rollout);
    }
}
