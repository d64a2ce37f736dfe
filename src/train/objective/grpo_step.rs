//! Runs a step of GRPO: it samples a group of replies for each prompt, and trains on them by the formulas in `grpo`.
//!
//! Without a KL term, a reply whose advantage is 0 adds nothing to the loss or the gradient, so it gets no pass.
//!
//! A *rollout* is the replies that are sampled for one step's rows. A reply's *place* is its index in the rollout.

use std::sync::Arc;

use super::{
    grpo::{advantages, divisor, token_loss},
    grpo_figures::{group_view, mean_of, reply_figures},
    interface::{Objective, Pass, Step, StepFigures},
    rollout::{Rollout, SampledReply, Sampler, prompt_ids},
};
use crate::{
    config::TrainConfig,
    data::{Batch, OwnedSequence},
    error::{Error, Result},
    eval::{preference::reference_adapters, rewards::Rewards},
    graph::Pause,
    infer::Runner,
    nn::Attached,
    random::Key,
    runs::metrics::MetricsRow,
    train::{plan::RunPlan, ranks, step::PassLoss},
};

pub struct Grpo {
    rewards: Rewards,
    /// The adapters of the reference model, if there is a KL term.
    reference: Option<Arc<Attached>>,
    /// How many steps in a row train on each rollout.
    iterations: usize,
    rollout: Option<Rollout>,
}

impl Grpo {
    pub fn new(plan: &RunPlan) -> Result<Self> {
        let config = &plan.experiment.train;
        Ok(Self {
            rewards: Rewards::new(config)?,
            reference: reference_adapters(&plan.experiment.train_at_commits(), &plan.model)?,
            iterations: config.num_iterations.get(),
            rollout: None,
        })
    }

    /// Samples and rewards a group of replies to each of the step's rows. `index` rollouts came before this one.
    fn sample_rollout(&mut self, step: &Step, index: usize, pause: Pause) -> Result<Rollout> {
        let config = step.config;
        let corpus = &step.plan.corpus;
        let sampler = Sampler { runner: &step.policy, encoder: &corpus.encoder, config, data: &corpus.train };

        let prompts: Vec<_> =
            step.rows.iter().flat_map(|&row| std::iter::repeat_n(row, config.num_generations)).collect();
        let seed = Key(config.seed).named("replies").with(index as u64);
        let replies = sampler.sample(&prompts, Some(seed), &mut self.rewards, pause)?;
        Ok(Rollout { index, replies })
    }
}

impl Objective for Grpo {
    fn prepare(&mut self, step: &Step, pause: Pause) -> Result<()> {
        let index = step.done / self.iterations;
        if self.rollout.as_ref().is_none_or(|rollout| rollout.index != index) {
            self.rollout = Some(self.sample_rollout(step, index, pause)?);
        }

        if let Some(rollout) = &mut self.rollout
            && let Some(attached) = self.reference.clone()
        {
            let reference = step.plan.training_reference(attached)?;
            add_reference_log_probs(step, &reference, &mut rollout.replies, pause)?;
        }
        Ok(())
    }

    fn run_passes(&mut self, step: &Step, pass: Pass) -> Result<StepFigures> {
        let Step { plan, config, .. } = *step;
        let Some(Rollout { replies, .. }) = &mut self.rollout else {
            return Err(Error::failure("no replies were sampled"));
        };
        let has_kl_term = self.reference.is_some();
        let rewards: Vec<_> = replies.iter().map(|reply| reply.reward(config)).collect();
        let advantages = advantages(config, &rewards);

        // The tokens are counted before any reply is left out, so that leaving it out does not change the loss.
        let mut places_to_run = counted_replies(step, replies);
        let trained_tokens = places_to_run.iter().map(|&place| replies[place].ids.len()).sum();
        if !has_kl_term {
            places_to_run.retain(|&place| advantages[place] != 0.0);
        }

        let mut scoring = Scoring {
            config,
            replies,
            advantages,
            trained_tokens,
            sums: LossSums::default(),
            log_probs: vec![Vec::new(); replies.len()],
        };
        let local = scoring.train_share(plan, &places_to_run, pass);
        let LossSums { loss, kl } = LossSums::sum_over_ranks(local)?;
        let log_probs = scoring.log_probs;

        let data = &plan.corpus.train;
        let tokens = replies.iter().map(|reply| prompt_ids(data, reply.prompt).len() + reply.ids.len()).sum();
        let group = group_view(step, replies, &rewards);
        let mut figures = reply_figures(config, replies, &rewards);
        if has_kl_term {
            figures.kl = Some(kl);
        }

        if self.iterations > 1 && loss.is_finite() {
            keep_first_log_probs(replies, log_probs)?;
        }
        Ok(StepFigures { loss: Some(loss), trained_tokens, tokens, figures, group })
    }

    fn validate(&mut self, step: &Step, row: &mut MetricsRow, pause: Pause) -> Result<()> {
        let Step { plan, config, .. } = *step;
        let Some(data) = &plan.corpus.val else { return Ok(()) };

        let sampler = Sampler { runner: &step.policy, encoder: &plan.corpus.encoder, config, data };
        let prompts: Vec<_> = (0..data.len()).collect();
        // Without a seed, the replies are greedy.
        let replies = sampler.sample(&prompts, None, &mut self.rewards, pause)?;
        // These rewards may make a checkpoint the best.
        ranks::agree(self.rewards.ensure_were_matched(pause))?;
        row.eval_reward = Some(mean_of(&replies, |reply| reply.reward(config)));
        Ok(())
    }

    fn ensure_steps_were_sound(&mut self, pause: Pause) -> Result<()> {
        self.rewards.ensure_were_matched(pause)
    }

    fn finish(&mut self) -> Result<()> {
        self.rewards.finish(&mut || Ok(()))
    }

    fn unfinished_rollout(&self, done: usize) -> Option<Rollout> {
        let rollout = self.rollout.as_ref()?;
        let is_trained_on_again = !done.is_multiple_of(self.iterations) && rollout.index == done / self.iterations;
        if !is_trained_on_again {
            return None;
        }

        // JSON cannot hold a number that is not finite, and such a rollout trains nothing.
        let mut reference_log_probs = rollout.replies.iter().flat_map(|reply| &reply.reference_log_probs);
        if reference_log_probs.any(|value| !value.is_finite()) {
            return None;
        }
        Some(rollout.clone())
    }

    fn restore_rollout(&mut self, rollout: Rollout) {
        self.rollout = Some(rollout);
    }
}

/// A step's loss and its mean KL divergence. Until the ranks are summed, it holds one rank's terms.
#[derive(Clone, Copy, Default)]
struct LossSums {
    loss: f64,
    kl: f64,
}

impl LossSums {
    /// Adds up the terms of all ranks. A rank that has failed must call it too.
    fn sum_over_ranks(local: Result<Self>) -> Result<Self> {
        // The number of terms is given apart, since a rank that has failed has no list to count.
        let sums = ranks::sum_or_fail(local.map(|sums| vec![sums.loss, sums.kl]), 2)?;
        Ok(Self { loss: sums[0], kl: sums[1] })
    }
}

/// A step's replies, and what this rank's passes over them have given so far.
struct Scoring<'a> {
    config: &'a TrainConfig,
    replies: &'a [SampledReply],
    advantages: Vec<f64>,
    /// The tokens that count in the loss, over all ranks.
    trained_tokens: usize,
    sums: LossSums,
    /// For each reply, its tokens' log-probabilities under the current policy. It is empty if this rank has not run it.
    log_probs: Vec<Vec<f32>>,
}

impl Scoring<'_> {
    /// Runs this rank's share of the replies at `trained` forward and backward, and returns its terms of the sums.
    fn train_share(&mut self, plan: &RunPlan, trained: &[usize], pass: Pass) -> Result<LossSums> {
        let temperature = self.config.temperature;
        for places in batches_of_this_rank(self.config, trained) {
            let batch = batch_of(plan, self.replies, places);
            let mut weigh = |losses: &[f32]| self.add_batch(&batch, places, losses);
            pass(&batch, PassLoss::Computed { temperature, weigh: &mut weigh })?;
        }
        Ok(self.sums)
    }

    /// Counts a batch of replies whose tokens have these cross-entropies, and returns each token's weight.
    fn add_batch(&mut self, batch: &Batch, places: &[usize], losses: &[f32]) -> Vec<f64> {
        let mut weights = Vec::with_capacity(losses.len());
        for (&place, reply_losses) in places.iter().zip(batch.by_sequence(losses)) {
            let reply = &self.replies[place];
            let advantage = self.advantages[place];
            let log_probs = log_probs_of(reply_losses);
            let divisor = divisor(self.config, log_probs.len(), self.replies.len(), self.trained_tokens);

            for (token, &now) in log_probs.iter().enumerate() {
                // At a rollout's first step nothing is stored yet, and the current policy is the one that sampled it.
                let old = reply.first_log_probs.get(token).copied().unwrap_or(now);
                let reference = reply.reference_log_probs.get(token).copied().map(f64::from);
                let term = token_loss(self.config, advantage, now.into(), old.into(), reference);
                self.sums.loss += term.loss / divisor;
                self.sums.kl += term.kl / self.trained_tokens as f64;
                // A cross-entropy is the negative of a log-probability, so the gradient changes its sign.
                weights.push(-term.gradient / divisor);
            }
            self.log_probs[place] = log_probs;
        }
        weights
    }
}

/// Gives each reply that counts its log-probabilities under the reference model, unless it has them already.
fn add_reference_log_probs(step: &Step, reference: &Runner, replies: &mut [SampledReply], pause: Pause) -> Result<()> {
    let mut missing = counted_replies(step, replies);
    missing.retain(|&place| replies[place].reference_log_probs.is_empty());

    let local = score_share(step, reference, replies, &missing, pause);
    let mut log_probs = gather_log_probs(local, replies.len())?;
    for place in missing {
        replies[place].reference_log_probs = std::mem::take(&mut log_probs[place]);
    }
    Ok(())
}

/// Each reply's log-probabilities under `runner` if it is in this rank's share of `wanted`, or else none.
fn score_share(
    step: &Step,
    runner: &Runner,
    replies: &[SampledReply],
    wanted: &[usize],
    pause: Pause,
) -> Result<Vec<Vec<f32>>> {
    let mut log_probs = vec![Vec::new(); replies.len()];
    for places in batches_of_this_rank(step.config, wanted) {
        let batch = batch_of(step.plan, replies, places);
        let losses = runner.token_losses(&batch, step.config.temperature, pause)?;
        for (&place, reply_losses) in places.iter().zip(batch.by_sequence(&losses)) {
            log_probs[place] = log_probs_of(reply_losses);
        }
    }
    Ok(log_probs)
}

/// Stores each reply's log-probabilities from the first step that trains on it, for the later ones to compare with.
/// `local` has those that this rank has just computed.
fn keep_first_log_probs(replies: &mut [SampledReply], local: Vec<Vec<f32>>) -> Result<()> {
    let all = gather_log_probs(Ok(local), replies.len())?;
    for (reply, log_probs) in replies.iter_mut().zip(all) {
        if reply.first_log_probs.is_empty() {
            reply.first_log_probs = log_probs;
        }
    }
    Ok(())
}

fn gather_log_probs(local: Result<Vec<Vec<f32>>>, reply_count: usize) -> Result<Vec<Vec<f32>>> {
    ranks::gather(local, reply_count, f64::from, |value| value as f32)
}

/// This rank's share of the replies at `places`, cut into batches.
fn batches_of_this_rank<'a>(config: &TrainConfig, places: &'a [usize]) -> std::slice::Chunks<'a, usize> {
    ranks::share(places).chunks(ranks::per_rank_batch_size(config.train_batch_size.get()))
}

/// The batch of the replies at these indices. Those of a group share their prompt.
fn batch_of(plan: &RunPlan, replies: &[SampledReply], places: &[usize]) -> Batch {
    let mut owned = Vec::with_capacity(places.len());
    for &place in places {
        let reply = &replies[place];
        owned.push(OwnedSequence::new(&prompt_ids(&plan.corpus.train, reply.prompt), &reply.ids));
    }
    let sequences: Vec<_> = owned.iter().map(OwnedSequence::as_sequence).collect();

    let groups = places.chunk_by(|&a, &b| replies[a].prompt == replies[b].prompt);
    let group_sizes: Vec<_> = groups.map(|group| group.len()).collect();
    Batch::of_groups(&sequences, &group_sizes, plan.model.rope_switch_length)
}

/// The indices of the replies whose tokens count in the loss.
fn counted_replies(step: &Step, replies: &[SampledReply]) -> Vec<usize> {
    let mut counted = Vec::new();
    for (place, reply) in replies.iter().enumerate() {
        let is_masked = step.config.mask_truncated_completions && !step.plan.corpus.encoder.ends_with_stop(&reply.ids);
        if !reply.ids.is_empty() && !is_masked {
            counted.push(place);
        }
    }
    counted
}

fn log_probs_of(losses: &[f32]) -> Vec<f32> {
    losses.iter().map(|loss| -loss).collect()
}
