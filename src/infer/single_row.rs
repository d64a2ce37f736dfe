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
    model::Model,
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

/// A greedy reply, which [`SingleRow::extend`] makes longer until it is finished.
#[derive(Clone)]
pub struct GreedyReply {
    prompt: Vec<u32>,
    /// A guess at the reply. It is verified in one forward pass, as in speculative decoding, so it saves time and never
    /// changes the result.
    draft: Vec<u32>,
    stops: Vec<u32>,
    max_new_tokens: usize,
    /// The new tokens so far, with the stop token if one has ended them.
    pub ids: Vec<u32>,
}

impl GreedyReply {
    /// A reply that ends at one of `stops`, after `max_new_tokens`, or where the model's context is full.
    pub fn new(model: &Model, prompt: &[u32], stops: &[u32], max_new_tokens: usize) -> Self {
        Self {
            prompt: prompt.into(),
            draft: Vec::new(),
            stops: stops.into(),
            max_new_tokens: max_new_tokens.min(model.room_after(prompt.len())),
            ids: Vec::new(),
        }
    }

    pub fn with_draft(self, draft: &[u32]) -> Self {
        Self { draft: draft.into(), ..self }
    }

    pub fn is_finished(&self) -> bool {
        self.ids.len() >= self.max_new_tokens || self.ids.last().is_some_and(|last| self.stops.contains(last))
    }
}

impl SingleRow {
    pub fn new(runner: Runner) -> Self {
        Self { runner, pool: KvPool::default(), ids: Vec::new(), states: Vec::new() }
    }

    /// The logits that follow each of `ids[from..]`, as `[ids.len() - from, vocab]`. `pause` is called between layers.
    pub fn logits(&mut self, ids: &[u32], from: usize, pause: Pause) -> Result<Tensor> {
        let mut state = self.rewind_for(ids, from);

        // A later call will want to come back to `from`, and a recurrent model can only if it has kept that state.
        let mut pass_ends = vec![ids.len()];
        if self.runner.model.is_recurrent && state.tokens() < from {
            pass_ends.insert(0, from);
        }

        let mut logits = None;
        for end in pass_ends {
            let row = Continuation { state: &state, ids, end, logits: end - from, attached: &self.runner.attached };
            let mut pass = forward(&self.runner.model, &mut self.pool, &[row], pause)?;
            state = pass.states.remove(0);
            logits = pass.logits;
            self.states.push(state.clone());
        }
        logits.ok_or_else(|| Error::failure("no logits were asked for"))
    }

    /// Goes back to the longest cached prefix of `ids[..from]`, and returns the state there.
    fn rewind_for(&mut self, ids: &[u32], from: usize) -> RowState {
        let has_same_rope = self.runner.model.has_same_rope(ids.len(), self.ids.len());
        let shared_length = if has_same_rope { common_length(&self.ids, &ids[..from]) } else { 0 };
        let best = self.states.iter().max_by_key(|state| state.reusable(shared_length));
        let state = best.map(|state| state.beginning(shared_length)).unwrap_or_default();

        self.ids = ids.into();
        self.states = vec![state.clone()];
        state
    }

    /// Adds at least one token to an unfinished reply, in one forward pass. After an error, the reply is as it was.
    pub fn extend(&mut self, reply: &mut GreedyReply, pause: Pause) -> Result<()> {
        if reply.is_finished() {
            return Ok(());
        }

        // The pass gives one token beyond the draft.
        let mut draft_room = reply.max_new_tokens - reply.ids.len() - 1;
        // A draft must not cross the length at which LongRoPE changes the frequencies for the whole row.
        if let Some(switch_length) = self.runner.model.rope_switch_length
            && switch_length >= reply.prompt.len()
        {
            draft_room = draft_room.min(switch_length - reply.prompt.len());
        }
        reply.draft.truncate(draft_room);

        let ids = [&reply.prompt[..], &reply.ids, &reply.draft].concat();
        let last_before_draft = reply.prompt.len() + reply.ids.len() - 1;
        let logits = self.logits(&ids, last_before_draft, pause)?;
        let likeliest: Vec<u32> = logits.argmax(D::Minus1)?.to_vec1()?;

        // The predictions hold up to the first that differs from the draft. Those after it follow a wrong token.
        let draft = std::mem::take(&mut reply.draft);
        for (index, token) in likeliest.into_iter().enumerate() {
            reply.ids.push(token);
            if reply.is_finished() || draft.get(index) != Some(&token) {
                break;
            }
        }
        Ok(())
    }

    /// The whole greedy reply, with no stop token.
    #[cfg(test)]
    pub fn greedy_reply(&mut self, prompt: &[u32], draft: &[u32], max_new_tokens: usize) -> Vec<u32> {
        let mut reply = GreedyReply::new(&self.runner.model, prompt, &[], max_new_tokens).with_draft(draft);
        while !reply.is_finished() {
            self.extend(&mut reply, &mut || Ok(())).unwrap();
        }
        reply.ids
    }
}
