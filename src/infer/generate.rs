//! Generates text for one sequence at a time, with a cache.
//!
//! A sampled token depends only on the logits, the seed and the token's index, so a reply is the same however it is
//! split into forward passes.

use std::{ops::Range, sync::Arc};

use candle_core::{D, DType, Tensor};

use super::Runner;
use crate::{
    error::{Error, Result},
    graph::{Cache, Pause},
    ops::{BatchIndices, Packing},
    random::Key,
};

/// How to choose each new token, and how many to generate at most.
#[derive(Clone, Copy)]
pub struct Sampling {
    pub max_new_tokens: usize,
    /// What the logits are divided by. At 0, the likeliest token is always chosen.
    pub temperature: f64,
    /// Draw from the likeliest tokens that together have this probability.
    pub top_p: f64,
    pub seed: u64,
}

impl Sampling {
    pub fn greedy(max_new_tokens: usize) -> Self {
        Self { max_new_tokens, temperature: 0.0, top_p: 1.0, seed: 0 }
    }

    /// Chooses a token for each row of `logits`, `[rows, vocab]`. `first_index` is the first row's index among the new
    /// tokens, which selects its random draw.
    pub(super) fn choose(&self, logits: &Tensor, first_index: usize) -> Result<Vec<u32>> {
        if self.temperature == 0.0 {
            return Ok(logits.argmax(D::Minus1)?.to_vec1()?);
        }
        let draw = |(logits, token_index): (Vec<f32>, usize)| {
            let mut ranked: Vec<_> = logits.into_iter().zip(0u32..).collect();
            ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
            let mut weights: Vec<_> =
                ranked.iter().map(|(logit, _)| (f64::from(logit - ranked[0].0) / self.temperature).exp()).collect();
            let mut remaining_mass = self.top_p * weights.iter().sum::<f64>();
            let last_kept = weights.iter().position(|weight| {
                remaining_mass -= weight;
                remaining_mass <= 0.0
            });
            weights.truncate(last_kept.map_or(usize::MAX, |last| last + 1));
            ranked[Key(self.seed).with(token_index as u64).draws().weighted(&weights).unwrap_or(0)].1
        };
        Ok(logits.to_dtype(DType::F32)?.to_vec2()?.into_iter().zip(first_index..).map(draw).collect())
    }
}

/// Runs a model with a cache that is kept between calls, so a prompt that begins like the last one costs only its
/// new tokens.
pub struct Decoder<'a> {
    runner: Runner<'a>,
    cache: Cache,
    /// The tokens that `cache` has seen.
    cached_ids: Vec<u32>,
}

impl<'a> Decoder<'a> {
    pub fn new(runner: Runner<'a>) -> Self {
        Self { runner, cache: Cache::default(), cached_ids: Vec::new() }
    }

    /// The logits that follow each of `ids[from..]`, as `[ids.len() - from, vocab]`. `pause` is called between layers.
    pub fn logits(&mut self, ids: &[u32], from: usize, pause: Pause) -> Result<Tensor> {
        let model = self.runner.model;
        let is_long = |ids: &[u32]| model.rope_switch_length.is_some_and(|length| ids.len() > length);
        let mut past = self.cached_ids.iter().zip(&ids[..from]).take_while(|(a, b)| a == b).count();
        if is_long(ids) != is_long(&self.cached_ids) {
            past = 0;
        }
        if model.is_recurrent {
            past = self.cache.rewind(past);
        }
        self.cached_ids.truncate(past);
        // A later call will want to come back to `from`, so a recurrent model's state must be marked there.
        if model.is_recurrent && past < from {
            self.run(&ids[..from], from..from, pause)?;
        }
        self.run(ids, from..ids.len(), pause)?.ok_or_else(|| Error::failure("no logits were asked for"))
    }

    /// Runs the `ids` that are not cached yet, and gives the logits that follow those at the `wanted` positions, if any.
    fn run(&mut self, ids: &[u32], wanted: Range<usize>, pause: Pause) -> Result<Option<Tensor>> {
        let (model, past) = (self.runner.model, self.cached_ids.len());
        let mut pause = || pause();
        let packing = Arc::new(Packing::single(past, ids.len() - past));
        let indices = BatchIndices::upload(&packing, &ids[past..], &[], &[], &model.compute()?.device)?;
        let mut cx = self.runner.context(packing, &mut pause)?.cached(&mut self.cache);
        let features = model.features(&indices.ids, &mut cx)?.detach();
        let logits = (!wanted.is_empty())
            .then(|| model.logits(&features.narrow(0, wanted.start - past, wanted.len())?, &mut cx));
        let logits = logits.transpose()?.map(|logits| logits.detach());
        drop(cx);
        self.cached_ids.extend(&ids[past..]);
        if model.is_recurrent {
            self.cache.mark(ids.len());
        }
        Ok(logits)
    }

    /// Returns the new tokens, including the stop token if one ended them. They also end where the model's context
    /// is full.
    ///
    /// `draft` is a guess at the new tokens. It is verified in one forward pass, as in speculative decoding, so it
    /// saves time and never changes the result. `on_progress` is called between layers with the tokens so far, and an
    /// error from it stops generation.
    pub fn generate(
        &mut self,
        prompt: &[u32],
        mut draft: &[u32],
        stops: &[u32],
        sampling: &Sampling,
        on_progress: &mut dyn FnMut(&[u32]) -> Result<()>,
    ) -> Result<Vec<u32>> {
        let mut new_tokens: Vec<u32> = Vec::new();
        let max_new_tokens = sampling.max_new_tokens.min(self.runner.model.room_after(prompt.len()));
        let is_finished = |new_tokens: &[u32]| {
            new_tokens.len() >= max_new_tokens || new_tokens.last().is_some_and(|last| stops.contains(last))
        };
        while !is_finished(&new_tokens) {
            // A draft must not take the row past a length at which all its tokens change.
            let before_switch =
                self.runner.model.rope_switch_length.and_then(|length| length.checked_sub(prompt.len()));
            let room = (max_new_tokens - new_tokens.len() - 1).min(before_switch.unwrap_or(usize::MAX));
            let draft_tokens = &draft[..draft.len().min(room)];
            let logits = self.logits(
                &[prompt, &new_tokens, draft_tokens].concat(),
                prompt.len() + new_tokens.len() - 1,
                &mut || on_progress(&new_tokens),
            )?;
            for (index, token) in sampling.choose(&logits, new_tokens.len())?.into_iter().enumerate() {
                new_tokens.push(token);
                if is_finished(&new_tokens) || draft_tokens.get(index) != Some(&token) {
                    break;
                }
            }
            draft = &[];
        }
        Ok(new_tokens)
    }
}
