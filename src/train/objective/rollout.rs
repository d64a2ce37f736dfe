//! Samples replies to a step's prompts, and has them rewarded.
//!
//! Each reply's draws depend only on the seed, the step and its place in the step. Each MPI rank samples its share, and
//! only rank 0 computes rewards, so a user's command runs once.

use serde::{Deserialize, Serialize};

use crate::{
    config::TrainConfig,
    data::{Dataset, Encoder},
    error::{Error, Result},
    eval::rewards::{Attempt, Rewards},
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
    pub reference: String,
    pub reward_names: Vec<String>,
    pub replies: Vec<ReplyView>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ReplyView {
    pub text: String,
    pub rewards: Vec<f32>,
    /// The weighted sum of those.
    pub total: f64,
}

impl SampledReply {
    /// The weighted sum of its rewards.
    pub fn reward(&self, config: &TrainConfig) -> f64 {
        self.rewards.iter().enumerate().map(|(index, &reward)| config.reward_weight(index) * f64::from(reward)).sum()
    }

    pub fn has_ended(&self, encoder: &Encoder) -> bool {
        self.ids.last().is_some_and(|last| encoder.stops.contains(last))
    }

    pub fn text(&self, encoder: &Encoder) -> String {
        encoder.tokenizer.decode(&self.ids[..self.ids.len() - usize::from(self.has_ended(encoder))])
    }
}

/// The prompt of one of a dataset's sequences, which is all before its first trained token.
pub fn prompt_ids(data: &Dataset, index: usize) -> Vec<u32> {
    let sequence = data.sequence(index);
    let mut ids = sequence.ids();
    ids.truncate(sequence.trained().next().unwrap_or(ids.len()));
    ids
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
        let mut replies = self.generate(prompts, seed, pause)?;
        let attempt = |reply: &SampledReply| Attempt {
            problem: &self.data.problems[self.data.row_of(reply.prompt)],
            text: reply.text(self.encoder),
            tokens: reply.ids.len(),
        };
        let own = match ranks::rank() {
            0 => rewards.score(&Vec::from_iter(replies.iter().map(attempt)), pause),
            _ => Ok(Vec::new()),
        };
        let count = self.config.rewards.len();
        for (reply, scores) in replies.iter_mut().zip(ranks::sum_or_fail(own, prompts.len() * count)?.chunks(count)) {
            reply.rewards = scores.iter().map(|&score| score as f32).collect();
        }
        Ok(replies)
    }

    fn generate(&self, prompts: &[usize], seed: Option<Key>, pause: Pause) -> Result<Vec<SampledReply>> {
        let TrainConfig { temperature, top_p, top_k, max_completion_length, .. } = *self.config;
        let greedy = Sampling::greedy(max_completion_length.get());
        let request = |&place: &usize| {
            let sampling = seed.map_or(greedy, |seed| Sampling {
                temperature,
                top_p,
                top_k,
                seed: seed.with(place as u64).0,
                ..greedy
            });
            Ok((
                place,
                Request::new(
                    prompt_ids(self.data, prompts[place]),
                    self.runner.attached.clone(),
                    &self.encoder.stops,
                    sampling,
                ),
            ))
        };
        let (places, mut ids) = (Vec::from_iter(0..prompts.len()), vec![Vec::new(); prompts.len()]);
        let generated = generate_in_order(
            &self.runner.model,
            ranks::share(&places).iter().map(request),
            pause,
            &mut |place, reply| {
                ids[place] =
                    reply.map_err(|error| Error::failure(format!("a reply could not be sampled: {error}")))?.ids;
                Ok(())
            },
        );
        let ids = ranks::gather(generated.map(|()| ids), prompts.len(), f64::from, |id| id as u32)?;
        Ok(prompts
            .iter()
            .zip(ids)
            .map(|(&prompt, ids)| SampledReply { prompt, ids, ..SampledReply::default() })
            .collect())
    }
}
