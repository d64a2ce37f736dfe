//! One row of the decoder: its tokens, what has been computed of them, and its reply so far.
//!
//! A draft is a guess at the reply, which one pass verifies, as in speculative decoding. A scored row is one whose
//! request has `scored_tokens`: it generates nothing, and gives the logits at that many of its prompt's last tokens.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    sync::Arc,
};

use candle_core::Tensor;

use super::{
    reply_text::{ReplyText, TextState},
    request::{Finish, Reply, Request, RowId, Sampling, Update},
    turns::Demand,
};
use crate::{
    error::Error,
    graph::RowState,
    model::Model,
    nn::Attached,
    ops::{PickRule, Picked, TokenSet},
    random::Key,
};

/// How many of the prompt's last tokens are decoded with the first of a reply that continues its text.
/// Decoded by itself, that token could lose the space at its start.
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

/// When a row is computed.
#[derive(Clone, Copy, PartialEq)]
pub enum Pace {
    /// It is one of a job's many rows, and has waited for room before it joined.
    InOrder,
    /// A user is waiting for it. It has joined whether or not there was room, so all the rows take turns.
    Interactive,
    /// It is computed only when it is asked for, and then with no other row.
    Alone,
}

pub struct DecoderRow {
    pub id: RowId,
    /// The prompt, and then the reply so far or the draft that is still to be verified.
    pub sequence: Sequence,
    pub request: Request,
    /// The length at which the row ends.
    limit: usize,
    /// The length for which memory has been set aside.
    reserved: usize,
    pub pace: Pace,
    /// How many tokens at the end of `sequence` are the draft.
    drafted_tokens: usize,
    /// The positions whose logits are still needed, for the log-probabilities of the prompt's tokens that follow them.
    pub unread_prompt_logits: Range<usize>,
    text: ReplyText,
}

/// The length, with its prompt, at which a request's row ends if no stop comes first.
fn length_limit(request: &Request, model: &Model) -> usize {
    let prompt_length = request.prompt.len();
    let reply_length = request.sampling.max_new_tokens.min(model.room_after(prompt_length));
    prompt_length.saturating_add(reply_length)
}

/// The length, with its prompt, for which memory is set aside when a request's row joins.
pub fn reserved_length(request: &Request, model: &Model) -> usize {
    let limit = length_limit(request, model);
    match request.expected_tokens {
        Some(expected) => limit.min(request.prompt.len() + expected),
        None => limit,
    }
}

/// As much of a request's draft as one pass can verify, for a row that ends at the length `limit`.
fn usable_draft<'a>(request: &'a Request, limit: usize, model: &Model) -> &'a [u32] {
    let prompt_length = request.prompt.len();
    // The pass gives one token beyond the draft.
    let mut room = limit.saturating_sub(prompt_length + 1);
    // A draft must not cross the length at which LongRoPE changes the frequencies for the whole row.
    if let Some(switch_length) = model.rope_switch_length
        && switch_length >= prompt_length
    {
        room = room.min(switch_length - prompt_length);
    }
    &request.draft[..room.min(request.draft.len())]
}

fn logits_not_finite() -> Error {
    Error::failure("the logits are not finite: try smaller scales")
}

impl DecoderRow {
    pub fn new(id: RowId, request: Request, pace: Pace, model: &Model) -> Self {
        let prompt = &request.prompt;
        let limit = length_limit(&request, model);
        let reserved = reserved_length(&request, model);
        let draft = usable_draft(&request, limit, model);
        let drafted_tokens = draft.len();
        let sequence = Sequence {
            ids: [prompt, draft].concat(),
            attached: request.attached.clone(),
            state: RowState::default(),
            is_stale: false,
            is_branch: false,
        };
        let context_tokens = if request.continues_text { CONTEXT_TOKENS.min(prompt.len()) } else { 0 };
        let text = ReplyText::new(request.reader.clone(), &prompt[prompt.len() - context_tokens..]);
        let unread_prompt_logits = if request.wants_prompt_log_probs { 0..prompt.len() - 1 } else { 0..0 };
        Self { id, sequence, request, limit, reserved, pace, drafted_tokens, unread_prompt_logits, text }
    }

    /// How many of its tokens the model has not seen. Once its prompt is done, that is one.
    pub fn tokens_to_compute(&self) -> usize {
        self.sequence.ids.len() - self.sequence.state.tokens()
    }

    /// The length for which it has memory set aside, or has taken it.
    pub fn claimed_length(&self) -> usize {
        self.reserved.max(self.sequence.ids.len())
    }

    /// Whether it may need memory that has not been set aside for it, so that the rows must take turns.
    pub fn needs_turns(&self) -> bool {
        self.pace == Pace::Interactive || self.sequence.ids.len() > self.reserved
    }

    /// What the row, which is at `index` in the decoder, asks of a step.
    pub fn demand(&self, index: usize, model: &Model) -> Demand {
        let Sequence { ids, state, .. } = &self.sequence;
        Demand {
            row: index,
            generated_tokens: ids.len() - self.request.prompt.len(),
            tokens_left: self.limit.saturating_sub(state.tokens()),
            bytes: model.cache_bytes(ids.len()),
            has_cache: state.tokens() > 0,
        }
    }

    /// Whether it has no room for another token.
    fn is_full(&self) -> bool {
        self.sequence.ids.len() >= self.limit
    }

    /// Whether it has nothing to compute: no room for a token, and none to score.
    pub fn is_idle(&self) -> bool {
        self.is_full() && self.request.scored_tokens.is_none() && !self.is_scoring_prompt()
    }

    /// Whether it has yet to give some of its prompt's log-probabilities. Its reply begins after that.
    pub fn is_scoring_prompt(&self) -> bool {
        !self.unread_prompt_logits.is_empty()
    }

    /// How many of its last tokens need their logits. They are computed in one pass, and never taken from another row.
    pub fn logit_count(&self) -> usize {
        self.request.scored_tokens.unwrap_or(self.drafted_tokens + 1)
    }

    /// The position of the first token that needs its logits.
    pub fn first_logit(&self) -> usize {
        if self.is_scoring_prompt() {
            return self.unread_prompt_logits.start;
        }
        self.sequence.ids.len() - self.logit_count()
    }

    /// How many logits it needs of a pass that computes it up to `end`.
    pub fn logits_up_to(&self, end: usize) -> usize {
        end.saturating_sub(self.first_logit())
    }

    /// How the token after each of those that need their logits, up to `end`, is to be picked.
    pub fn rules(&self, end: usize) -> Vec<PickRule> {
        let ids = &self.sequence.ids;
        let positions = self.first_logit()..end;
        if self.is_scoring_prompt() {
            return positions.map(|last| self.rule_that_picks(ids[last + 1])).collect();
        }
        positions.map(|last| self.rule_after(&ids[..=last])).collect()
    }

    /// A rule that allows only this token, and so gives its log-probability.
    fn rule_that_picks(&self, token: u32) -> PickRule {
        // A set of tokens has one bit for each, in words of 32 bits.
        let mut words = vec![0; token as usize / 32];
        words.push(1 << (token % 32));

        PickRule {
            temperature: 0.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            penalty: 1.0,
            penalized: Vec::new(),
            biases: Vec::new(),
            allowed: Some(TokenSet::from_words(words).into()),
            draw: 0.0,
            alternatives: Some(self.request.alternatives.unwrap_or(0)),
        }
    }

    fn rule_after(&self, ids: &[u32]) -> PickRule {
        let sampling = self.request.sampling;
        let reply = &ids[self.request.prompt.len()..];
        let constraint = self.request.constraint.as_ref();
        let mut alternatives = self.request.alternatives;
        if constraint.is_some_and(|constraint| constraint.thought_starts.is_some()) {
            // The likeliest token of all shows whether the model wants to reason.
            alternatives = alternatives.max(Some(1));
        }

        PickRule {
            temperature: sampling.temperature,
            top_k: sampling.top_k,
            top_p: sampling.top_p,
            min_p: sampling.min_p,
            penalty: sampling.repetition_penalty as f32,
            penalized: self.penalized_among(ids),
            biases: self.biases_after(reply).into_iter().collect(),
            allowed: constraint.map(|constraint| constraint.allowed.clone()),
            draw: Key(sampling.seed).with(reply.len() as u64).draws().unit(),
            alternatives,
        }
    }

    /// The request's biases, less the presence and frequency penalties for the tokens of the `reply` so far.
    fn biases_after(&self, reply: &[u32]) -> BTreeMap<u32, f32> {
        let Sampling { presence_penalty, frequency_penalty, .. } = self.request.sampling;
        let mut biases = self.request.logit_bias.clone();
        if presence_penalty == 0.0 && frequency_penalty == 0.0 {
            return biases;
        }

        let mut seen = BTreeSet::new();
        for &token in reply {
            let bias = biases.entry(token).or_default();
            *bias -= frequency_penalty as f32;
            if seen.insert(token) {
                *bias -= presence_penalty as f32;
            }
        }
        biases
    }

    /// The tokens to which the repetition penalty applies, sorted and each once.
    fn penalized_among(&self, ids: &[u32]) -> Vec<u32> {
        if self.request.sampling.repetition_penalty == 1.0 {
            return Vec::new();
        }
        let seen: BTreeSet<u32> = ids.iter().copied().collect();
        seen.into_iter().collect()
    }

    /// Takes the state after a pass, and what was picked by each of its [`rules`](Self::rules).
    pub fn accept(&mut self, state: RowState, mut picks: Vec<Option<Picked>>, model: &Model) -> Vec<Update> {
        if self.is_scoring_prompt() {
            return vec![self.accept_prompt_tokens(state, picks)];
        }

        if let Some(constraint) = &mut self.request.constraint
            && let Some(thought_starts) = constraint.thought_starts.take()
        {
            picks = thought_starts.choose(picks);
        }

        let draft = self.sequence.ids.split_off(self.first_logit() + 1);
        self.drafted_tokens = 0;
        let state_before = std::mem::replace(&mut self.sequence.state, state);

        // The picks hold up to the first that differs from the draft. Those after it follow a wrong token.
        let mut updates = Vec::new();
        for (index, picked) in picks.into_iter().enumerate() {
            let update = self.push(picked, model);
            let goes_on = update.end.is_none() && self.sequence.ids.last() == draft.get(index);
            updates.push(update);
            if !goes_on {
                break;
            }
        }

        // The state must forget the rest of the draft. A recurrent one cannot, and gives way to the one before the pass.
        let valid_tokens = self.sequence.ids.len() - 1;
        if self.sequence.state.tokens() > valid_tokens {
            // A state that cannot go back gives an empty beginning.
            let rewound = self.sequence.state.beginning(valid_tokens);
            self.sequence.state = if rewound.tokens() > 0 { rewound } else { state_before };
        }
        updates
    }

    fn accept_prompt_tokens(&mut self, state: RowState, picks: Vec<Option<Picked>>) -> Update {
        self.sequence.state = state;
        self.unread_prompt_logits.start += picks.len();

        match picks.into_iter().collect() {
            Some(prompt_tokens) => Update { prompt_tokens, ..Update::empty(self.id) },
            None => self.fail(logits_not_finite()),
        }
    }

    /// The one update of a scored row, which takes the state after all its tokens.
    pub fn end_with_logits(&mut self, state: RowState, logits: Tensor) -> Update {
        self.sequence.state = state;
        Update { logits: Some(logits), ..self.end(Finish::Length) }
    }

    /// Adds the token that was picked. `None` says that the logits were not finite.
    fn push(&mut self, picked: Option<Picked>, model: &Model) -> Update {
        let Some(mut picked) = picked else {
            return self.fail(logits_not_finite());
        };
        // A constraint may have needed more than the request asks for.
        picked.alternatives.truncate(self.request.alternatives.unwrap_or(0));

        self.sequence.ids.push(picked.token);
        let length = self.sequence.ids.len();
        if !model.has_same_rope(length - 1, length) {
            // LongRoPE has other frequencies from this length on, so the whole row is computed again.
            self.sequence.state = RowState::default();
        }

        let tokenizer = &model.tokenizer;
        let stop_texts = &self.request.stop_texts;
        if self.request.stop_tokens.contains(&picked.token) {
            self.text.finish(tokenizer, stop_texts);
            return Update { picked: Some(picked), ..self.end(Finish::Stop) };
        }
        if self.text.push(tokenizer, picked.token, stop_texts) == TextState::Stopped {
            return Update { picked: Some(picked), ..self.end(Finish::Stop) };
        }
        if self.is_full() {
            let has_stopped = self.text.finish(tokenizer, stop_texts) == TextState::Stopped;
            return Update {
                picked: Some(picked),
                ..self.end(if has_stopped { Finish::Stop } else { Finish::Length })
            };
        }

        if let Some(constraint) = &mut self.request.constraint
            && let Err(error) = constraint.advance(picked.token)
        {
            return self.fail(error);
        }
        let added = self.text.take_certain(stop_texts);
        Update { picked: Some(picked), added, ..Update::empty(self.id) }
    }

    /// The last update of a row that ends with the tokens that it has.
    pub fn end(&mut self, finish: Finish) -> Update {
        let ids = self.sequence.ids[self.request.prompt.len()..].into();
        let reply = Reply { ids, parts: self.text.parts().clone(), finish };
        // No stop text can follow now, so nothing is held back.
        let added = self.text.take_certain(&[]);
        Update { added, end: Some(Ok(reply)), ..Update::empty(self.id) }
    }

    fn fail(&self, error: Error) -> Update {
        Update { end: Some(Err(error)), ..Update::empty(self.id) }
    }
}
