//! One row of the decoder: its tokens, what has been computed of them, and its reply so far.

use std::{collections::BTreeSet, sync::Arc};

use super::{
    reply_text::{ReplyText, TextState, TokenPlace},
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

/// How many of the prompt's last tokens are decoded with the first of a reply that continues its text.
const CONTEXT_TOKENS: usize = 4;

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
    let prompt_length = request.prompt.len();
    let reply_length = request.sampling.max_new_tokens.min(model.room_after(prompt_length));
    prompt_length.saturating_add(reply_length)
}

impl DecoderRow {
    pub fn new(id: RowId, request: Request, model: &Model) -> Self {
        let prompt = &request.prompt;
        let sequence = Sequence {
            ids: prompt.clone(),
            attached: request.attached.clone(),
            state: RowState::default(),
            is_stale: false,
            is_branch: false,
        };
        let text = if request.continues_text {
            ReplyText::after(&prompt[prompt.len().saturating_sub(CONTEXT_TOKENS)..])
        } else {
            ReplyText::default()
        };
        let limit = length_limit(&request, model);
        Self { id, sequence, request, limit, text }
    }

    /// Whether it has no room for another token.
    pub fn is_full(&self) -> bool {
        self.sequence.ids.len() >= self.limit
    }

    fn reply_ids(&self) -> &[u32] {
        &self.sequence.ids[self.request.prompt.len()..]
    }

    /// How its next token is to be picked.
    pub fn rule(&self) -> PickRule {
        let sampling = self.request.sampling;
        let place_in_reply = self.reply_ids().len() as u64;
        PickRule {
            temperature: sampling.temperature,
            top_k: sampling.top_k,
            top_p: sampling.top_p,
            min_p: sampling.min_p,
            penalty: sampling.repetition_penalty as f32,
            penalized: self.penalized_tokens(),
            draw: Key(sampling.seed).with(place_in_reply).draws().unit(),
            alternatives: self.request.alternatives,
        }
    }

    /// The tokens to which the repetition penalty applies, sorted and each once.
    fn penalized_tokens(&self) -> Vec<u32> {
        if self.request.sampling.repetition_penalty == 1.0 {
            return Vec::new();
        }
        let seen: BTreeSet<u32> = self.sequence.ids.iter().copied().collect();
        seen.into_iter().collect()
    }

    /// Adds the token that was picked. `None` says that the logits were not finite.
    pub fn push(&mut self, picked: Option<Picked>, model: &Model) -> Update {
        let Some(picked) = picked else {
            let error = Error::failure("the logits are not finite: try smaller scales");
            return Update { row: self.id, picked: None, text: String::new(), end: Some(Err(error)) };
        };

        self.sequence.ids.push(picked.token);
        let length = self.sequence.ids.len();
        if !model.has_same_rope(length - 1, length) {
            // LongRoPE has other frequencies from this length on, so the whole row is computed again.
            self.sequence.state = RowState::default();
        }

        let is_stop_token = self.request.stop_tokens.contains(&picked.token);
        let place = if is_stop_token || self.is_full() { TokenPlace::Last } else { TokenPlace::Within };
        let text_state = self.text.push(&model.tokenizer, picked.token, &self.request.stop_texts, place);

        if is_stop_token || text_state == TextState::Stopped {
            return Update { picked: Some(picked), ..self.end(Finish::Stop) };
        }
        if self.is_full() {
            return Update { picked: Some(picked), ..self.end(Finish::Length) };
        }
        let text = self.text.take_certain(&self.request.stop_texts);
        Update { row: self.id, picked: Some(picked), text, end: None }
    }

    /// The last update of a row that ends with the tokens that it has.
    pub fn end(&mut self, finish: Finish) -> Update {
        let reply = Reply { ids: self.reply_ids().into(), text: self.text.text.clone(), finish };
        // No stop text can follow now, so nothing is held back.
        let rest_of_text = self.text.take_certain(&[]);
        Update { row: self.id, picked: None, text: rest_of_text, end: Some(Ok(reply)) }
    }
}
