//! Samples replies to a step's prompts, and has them rewarded.
//!
//! Each reply's draws depend only on the seed, the step and its place in the step. Each MPI rank samples its share, and
//! only rank 0 computes rewards, so a user's command runs once.

use serde::{Deserialize, Serialize};

use crate::{
    config::TrainConfig,
    data::{Dataset, Encoder, ReplyParts},
    error::{Error, Result},
    eval::{
        Generated,
        rewards::{Attempt, Rewards, weighted_sum},
    },
    graph::Pause,
    infer::{Request, Runner, Sampling, generate_in_order},
    random::Key,
    train::ranks,
};

/// The replies on which `num_iterations` steps train. A checkpoint between two of those steps stores them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Rollout {
    /// How many rollouts came before it.
    pub index: usize,
    /// The replies to one prompt, which form a group, are consecutive.
    pub replies: Vec<SampledReply>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct SampledReply {
    /// The index of its prompt's sequence in the dataset.
    pub prompt: usize,
    /// Its tokens, with the one that ended it.
    pub ids: Vec<u32>,
    /// Each reward before weighting.
    pub rewards: Vec<f32>,
    /// Its tokens' log-probabilities at the first step that trained on it.
    pub first_log_probs: Vec<f32>,
    /// Its tokens' log-probabilities under the reference model.
    pub reference_log_probs: Vec<f32>,
}

/// A group of replies as a viewer shows it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GroupView {
    pub step: usize,
    pub input: String,
    pub reference: ReplyParts,
    pub reward_names: Vec<String>,
    pub replies: Vec<ReplyView>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ReplyView {
    pub generated: Generated,
    pub rewards: Vec<f32>,
    /// The weighted sum of those.
    pub total: f64,
}

impl SampledReply {
    /// The weighted sum of its rewards.
    pub fn reward(&self, config: &TrainConfig) -> f64 {
        weighted_sum(config, &self.rewards)
    }

    /// The reply as rewards see it. `data` has its prompt.
    pub fn attempt<'a>(&self, data: &'a Dataset, encoder: &'a Encoder) -> Attempt<'a> {
        let problem = &data.problems[data.row_of(self.prompt)];
        Attempt::new(problem, &prompt_ids(data, self.prompt), &self.ids, encoder)
    }
}

/// The prompt of one of a dataset's sequences, which is all before its first trained token.
pub fn prompt_ids(data: &Dataset, index: usize) -> Vec<u32> {
    data.sequence(index).first_prompt()
}

/// What replies are sampled from.
pub struct Sampler<'a> {
    pub runner: &'a Runner,
    pub encoder: &'a Encoder,
    pub config: &'a TrainConfig,
    pub data: &'a Dataset,
}

impl Sampler<'_> {
    /// A rewarded reply to each of these sequences. With no `seed`, they are greedy.
    pub fn sample(
        &self,
        prompts: &[usize],
        seed: Option<Key>,
        rewards: &mut Rewards,
        pause: Pause,
    ) -> Result<Vec<SampledReply>> {
        let local_ids = self.generate_share(prompts, seed, pause);
        // Ranks exchange floats, so the last two arguments convert a token id to one and back.
        let all_ids = ranks::gather(local_ids, prompts.len(), f64::from, |id| id as u32)?;
        let mut replies = Vec::with_capacity(prompts.len());
        for (&prompt, ids) in prompts.iter().zip(all_ids) {
            replies.push(SampledReply { prompt, ids, ..SampledReply::default() });
        }

        let reward_count = self.config.rewards.len();
        // Only rank 0 has scores, and the others add zeros, so the sum is a broadcast.
        let local_scores = if ranks::rank() == 0 { self.score(&replies, rewards, pause) } else { Ok(Vec::new()) };
        let all_scores = ranks::sum_or_fail(local_scores, prompts.len() * reward_count)?;
        for (reply, scores) in replies.iter_mut().zip(all_scores.chunks(reward_count)) {
            reply.rewards = scores.iter().map(|&score| score as f32).collect();
        }
        Ok(replies)
    }

    /// The tokens of the reply to each prompt that is in this rank's share, and no tokens for the others.
    fn generate_share(&self, prompts: &[usize], seed: Option<Key>, pause: Pause) -> Result<Vec<Vec<u32>>> {
        let places: Vec<_> = (0..prompts.len()).collect();
        let requests = ranks::share(&places).iter().map(|&place| Ok((place, self.request(prompts, place, seed))));

        let mut ids = vec![Vec::new(); prompts.len()];
        generate_in_order(&self.runner.model, requests, pause, &mut |place, reply| {
            let reply = reply.map_err(|error| Error::failure(format!("a reply could not be sampled: {error}")))?;
            ids[place] = reply.ids;
            Ok(())
        })?;
        Ok(ids)
    }

    /// The request for the reply to the prompt at `place`.
    fn request(&self, prompts: &[usize], place: usize, seed: Option<Key>) -> Request {
        let TrainConfig { temperature, top_p, top_k, max_completion_length, .. } = *self.config;
        let greedy = Sampling::greedy(max_completion_length.get());
        let sampling = match seed {
            Some(seed) => Sampling { temperature, top_p, top_k, seed: seed.with(place as u64).0, ..greedy },
            None => greedy,
        };

        let prompt = prompt_ids(self.data, prompts[place]);
        Request::new(prompt, self.runner.attached.clone(), &self.encoder.stops, sampling)
    }

    /// Each reward of the first reply, then each of the second, and so on.
    fn score(&self, replies: &[SampledReply], rewards: &mut Rewards, pause: Pause) -> Result<Vec<f64>> {
        let attempts: Vec<_> = replies.iter().map(|reply| reply.attempt(self.data, self.encoder)).collect();
        rewards.score(&attempts, pause)
    }
}
