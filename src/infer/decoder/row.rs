//! One row of the decoder: its tokens, what has been computed of them, and its reply so far.

use std::{collections::BTreeSet, sync::Arc};

use super::{
    reply_text::ReplyText,
    request::{Finish, Reply, Request, RowId, Update},
};
use crate::{
    error::Error,
    graph::RowState,
    model::Model,
    nn::Attached,
    ops::{PickRule, Picked},
    random::Key,
};

/// Tokens under some adapters, and the model's state after a prefix of them.
#[derive(Clone)]
pub struct Sequence {
    pub ids: Vec<u32>,
    pub attached: Arc<Attached>,
    pub state: RowState,
    /// Whether the weights have changed since a part of the state was computed. No other row then reuses it.
    pub is_stale: bool,
    /// Whether it is kept as a prefix that several prompts share, and not as a finished row.
    pub is_branch: bool,
}

pub struct DecoderRow {
    pub id: RowId,
    /// The prompt and the reply so far.
    pub sequence: Sequence,
    pub request: Request,
    /// The length at which the row ends.
    pub limit: usize,
    text: ReplyText,
}

/// The length, with its prompt, at which a request's row ends if no stop comes first.
pub fn length_limit(request: &Request, model: &Model) -> usize {
    let prompt = request.prompt.len();
    prompt.saturating_add(request.sampling.max_new_tokens.min(model.room_after(prompt)))
}

impl DecoderRow {
    pub fn new(id: RowId, request: Request, model: &Model) -> Self {
        let Request { prompt, attached, .. } = &request;
        let sequence = Sequence {
            ids: prompt.clone(),
            attached: attached.clone(),
            state: RowState::default(),
            is_stale: false,
            is_branch: false,
        };
        let limit = length_limit(&request, model);
        let text =
            ReplyText::after(if request.continues_text { &prompt[prompt.len().saturating_sub(4)..] } else { &[] });
        Self { id, sequence, request, limit, text }
    }

    fn reply_ids(&self) -> &[u32] {
        &self.sequence.ids[self.request.prompt.len()..]
    }

    /// How its next token is to be picked.
    pub fn rule(&self) -> PickRule {
        let sampling = self.request.sampling;
        let seen = if sampling.repetition_penalty == 1.0 { &[] } else { &self.sequence.ids[..] };
        PickRule {
            temperature: sampling.temperature,
            top_k: sampling.top_k,
            top_p: sampling.top_p,
            min_p: sampling.min_p,
            penalty: sampling.repetition_penalty as f32,
            penalized: seen.iter().copied().collect::<BTreeSet<_>>().into_iter().collect(),
            draw: Key(sampling.seed).with(self.reply_ids().len() as u64).draws().unit(),
            alternatives: self.request.alternatives,
        }
    }

    /// Adds the token that was picked. `None` says that the logits were not finite.
    pub fn push(&mut self, picked: Option<Picked>, model: &Model) -> Update {
        let Some(token) = picked.as_ref().map(|picked| picked.token) else {
            let error = Error::failure("the logits are not finite: try smaller scales");
            return Update { row: self.id, picked: None, text: String::new(), end: Some(Err(error)) };
        };
        self.sequence.ids.push(token);
        let length = self.sequence.ids.len();
        if !model.has_same_rope(length - 1, length) {
            self.sequence.state = RowState::default();
        }
        let (is_stop, is_full) = (self.request.stop_tokens.contains(&token), length >= self.limit);
        if self.text.push(&model.tokenizer, token, &self.request.stop_texts, is_stop || is_full) || is_stop {
            return Update { picked, ..self.end(Finish::Stop) };
        }
        match is_full {
            true => Update { picked, ..self.end(Finish::Length) },
            false => Update { row: self.id, picked, text: self.text.take_certain(&self.request.stop_texts), end: None },
        }
    }

    /// The last update of a row that ends with the tokens that it has.
    pub fn end(&mut self, finish: Finish) -> Update {
        let reply = Reply { ids: self.reply_ids().into(), text: self.text.text.clone(), finish };
        Update { row: self.id, picked: None, text: self.text.take_certain(&[]), end: Some(Ok(reply)) }
    }
}
