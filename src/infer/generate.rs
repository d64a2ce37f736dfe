//! Decoding one row, with a cache of keys and values.

use std::sync::Arc;

use candle_core::{D, DType, Tensor};

use super::Runner;
use crate::{
    error::Result,
    graph::{Cache, Pause},
    ops::{BatchIndices, Packing},
    random::Key,
};

#[derive(Clone, Copy)]
pub struct Sampling {
    pub max_new_tokens: usize,
    /// 0 is greedy.
    pub temperature: f64,
    /// Draw from the likeliest tokens that together have this probability.
    pub top_p: f64,
    pub seed: u64,
}

impl Sampling {
    pub fn greedy(max_new_tokens: usize) -> Self {
        Self { max_new_tokens, temperature: 0.0, top_p: 1.0, seed: 0 }
    }

    /// The token that each row of logits chooses, the first of them as new token number `first`.
    pub(super) fn choose(&self, logits: &Tensor, first: usize) -> Result<Vec<u32>> {
        if self.temperature == 0.0 {
            return Ok(logits.argmax(D::Minus1)?.to_vec1()?);
        }
        let draw = |(logits, number): (Vec<f32>, usize)| {
            let mut ranked: Vec<_> = logits.into_iter().zip(0u32..).collect();
            ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
            let mut weights: Vec<_> =
                ranked.iter().map(|(logit, _)| (f64::from(logit - ranked[0].0) / self.temperature).exp()).collect();
            let mut left = self.top_p * weights.iter().sum::<f64>();
            let enough = weights.iter().position(|weight| {
                left -= weight;
                left <= 0.0
            });
            weights.truncate(enough.map_or(usize::MAX, |last| last + 1));
            ranked[Key(self.seed).with(number as u64).draws().weighted(&weights).unwrap_or(0)].1
        };
        Ok(logits.to_dtype(DType::F32)?.to_vec2()?.into_iter().zip(first..).map(draw).collect())
    }
}

/// Remembers what it has been through, so a prompt that begins like the last one costs only its new tokens.
pub struct Decoder<'a> {
    runner: Runner<'a>,
    cache: Cache,
    cached: Vec<u32>,
}

impl<'a> Decoder<'a> {
    pub fn new(runner: Runner<'a>) -> Self {
        Self { runner, cache: Cache::default(), cached: Vec::new() }
    }

    /// The logits after each of `ids[from..]`.
    pub fn logits(&mut self, ids: &[u32], from: usize, pause: Pause) -> Result<Tensor> {
        let past = self.cached.iter().zip(&ids[..from]).take_while(|(a, b)| a == b).count();
        self.cached.truncate(past);
        let mut pause = || pause();
        let packing = Arc::new(Packing::single(past, ids.len() - past));
        let indices = BatchIndices::upload(&packing, &ids[past..], &[], &[], &self.runner.model.compute()?.device)?;
        let mut cx = self.runner.context(packing, &mut pause)?.cached(&mut self.cache);
        let features = self.runner.model.features(&indices.ids, &mut cx)?.detach();
        let logits = self.runner.model.logits(&features.narrow(0, from - past, ids.len() - from)?, &mut cx)?;
        self.cached.extend(&ids[past..]);
        Ok(logits.detach())
    }

    /// The new tokens, with the stop that ended them if one did.
    ///
    /// `draft` is a guess at them, checked in one pass, and it changes no result. `watch` is shown them as they
    /// come, and between layers; an error from it abandons the work.
    pub fn generate(
        &mut self,
        prompt: &[u32],
        mut draft: &[u32],
        stops: &[u32],
        sampling: &Sampling,
        watch: &mut dyn FnMut(&[u32]) -> Result<()>,
    ) -> Result<Vec<u32>> {
        let mut new: Vec<u32> = Vec::new();
        let ended =
            |new: &[u32]| new.len() >= sampling.max_new_tokens || new.last().is_some_and(|last| stops.contains(last));
        while !ended(&new) {
            let guessed = &draft[..draft.len().min(sampling.max_new_tokens - new.len() - 1)];
            let logits =
                self.logits(&[prompt, &new, guessed].concat(), prompt.len() + new.len() - 1, &mut || watch(&new))?;
            for (index, token) in sampling.choose(&logits, new.len())?.into_iter().enumerate() {
                new.push(token);
                if ended(&new) || guessed.get(index) != Some(&token) {
                    break;
                }
            }
            draft = &[];
        }
        Ok(new)
    }
}
