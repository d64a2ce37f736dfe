//! Runs one row with a KV cache on tokens that are known or drafted, as previews do.
//!
//! It gives the logits at every position that is asked for, and can rewind. So it scores a reference, and checks a draft
//! of a greedy reply in one pass, which makes a reply follow a slider quickly. All other generation is the decoder's.

use candle_core::{D, Tensor};

use super::{
    Runner,
    cached_forward::{Continuation, common_length, forward},
};
use crate::{
    error::{Error, Result},
    graph::{KvPool, Pause, RowState},
};

/// A model with one cached row, so that tokens that begin like the last ones cost only what is new.
pub struct SingleRow {
    runner: Runner,
    pool: KvPool,
    /// The tokens of the last call.
    ids: Vec<u32>,
    /// The states after some prefixes of `ids`. A recurrent model can go back only to one of these.
    states: Vec<RowState>,
}

impl SingleRow {
    pub fn new(runner: Runner) -> Self {
        Self { runner, pool: KvPool::default(), ids: Vec::new(), states: Vec::new() }
    }

    /// The logits that follow each of `ids[from..]`, as `[ids.len() - from, vocab]`. `pause` is called between layers.
    pub fn logits(&mut self, ids: &[u32], from: usize, pause: Pause) -> Result<Tensor> {
        let model = &self.runner.model;
        let known =
            if model.has_same_rope(ids.len(), self.ids.len()) { common_length(&self.ids, &ids[..from]) } else { 0 };
        let best = self.states.iter().max_by_key(|state| state.reusable(known));
        let mut state = best.map(|state| state.beginning(known)).unwrap_or_default();
        (self.ids, self.states) = (ids.into(), vec![state.clone()]);
        let mut logits = None;
        // A later call will want to come back to `from`.
        let pause_at = (model.is_recurrent && state.tokens() < from).then_some(from);
        for end in pause_at.into_iter().chain([ids.len()]) {
            let row = Continuation { state: &state, ids, end, logits: end - from, attached: &self.runner.attached };
            let (mut states, found) = forward(model, &mut self.pool, &[row], pause)?;
            (state, logits) = (states.remove(0), found);
            self.states.push(state.clone());
        }
        logits.ok_or_else(|| Error::failure("no logits were asked for"))
    }

    /// Returns the greedy reply's tokens, including the stop token if one ended them. They also end where the model's
    /// context is full.
    ///
    /// `draft` is a guess at them. It is verified in one forward pass, as in speculative decoding, so it saves time and
    /// never changes the result. `on_progress` is called between layers with the tokens so far, and an error from it stops
    /// generation.
    pub fn greedy_reply(
        &mut self,
        prompt: &[u32],
        mut draft: &[u32],
        stops: &[u32],
        max_new_tokens: usize,
        on_progress: &mut dyn FnMut(&[u32]) -> Result<()>,
    ) -> Result<Vec<u32>> {
        let mut new_tokens: Vec<u32> = Vec::new();
        let max_new_tokens = max_new_tokens.min(self.runner.model.room_after(prompt.len()));
        let is_finished = |new_tokens: &[u32]| {
            new_tokens.len() >= max_new_tokens || new_tokens.last().is_some_and(|last| stops.contains(last))
        };
        while !is_finished(&new_tokens) {
            // A draft must not cross the length at which LongRoPE changes the frequencies for the whole row.
            let before_switch =
                self.runner.model.rope_switch_length.and_then(|length| length.checked_sub(prompt.len()));
            let room = (max_new_tokens - new_tokens.len() - 1).min(before_switch.unwrap_or(usize::MAX));
            let draft_tokens = &draft[..draft.len().min(room)];
            let logits = self.logits(
                &[prompt, &new_tokens, draft_tokens].concat(),
                prompt.len() + new_tokens.len() - 1,
                &mut || on_progress(&new_tokens),
            )?;
            for (index, token) in logits.argmax(D::Minus1)?.to_vec1::<u32>()?.into_iter().enumerate() {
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
