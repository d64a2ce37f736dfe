//! What the decoder is asked for, and what it gives back.

use std::{collections::BTreeMap, sync::Arc};

use candle_core::Tensor;

use crate::{
    data::{Encoder, ReplyParts, ReplyReader},
    error::{Result, input_error},
    infer::constraint::{Constraint, RowConstraint},
    nn::Attached,
    ops::Picked,
};

/// How to choose each new token, and how many to generate at most. The names and their meanings are transformers',
/// or else OpenAI's.
#[derive(Clone, Copy, Debug)]
pub struct Sampling {
    pub max_new_tokens: usize,
    /// What the logits are divided by. At 0, the likeliest token is always chosen.
    pub temperature: f64,
    /// Draw from this many of the likeliest tokens, or with 0 from all.
    pub top_k: usize,
    /// Draw from the likeliest tokens that together have this probability.
    pub top_p: f64,
    /// Leave out the tokens that are less likely than this share of the likeliest.
    pub min_p: f64,
    /// Above 1, this makes the tokens of the prompt and of the reply so far less likely.
    pub repetition_penalty: f64,
    /// What is taken from the logit of each token that the reply has so far.
    pub presence_penalty: f64,
    /// What is taken from it for each time that the reply has it.
    pub frequency_penalty: f64,
    /// A draw depends only on this and on the token's place in the reply.
    pub seed: u64,
}

impl Sampling {
    pub fn greedy(max_new_tokens: usize) -> Self {
        Self {
            max_new_tokens,
            temperature: 0.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            repetition_penalty: 1.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            seed: 0,
        }
    }

    /// Refuses a setting that is out of its range. The error's key is the field, which `spell` names as the user did.
    pub fn validate(&self, spell: impl Fn(&str) -> String) -> Result<()> {
        let out_of_range = |name: &str, range: &str| input_error!("`{}` must be {range}", spell(name)).at_key(name);

        if !(0.0..f64::INFINITY).contains(&self.temperature) {
            return Err(out_of_range("temperature", "0 or more"));
        }
        if !(0.0..=1.0).contains(&self.top_p) || self.top_p == 0.0 {
            return Err(out_of_range("top_p", "above 0 and at most 1"));
        }
        if !(0.0..=1.0).contains(&self.min_p) {
            return Err(out_of_range("min_p", "from 0 to 1"));
        }
        if !(0.01..=100.0).contains(&self.repetition_penalty) {
            return Err(out_of_range("repetition_penalty", "from 0.01 to 100"));
        }
        if !(-2.0..=2.0).contains(&self.presence_penalty) {
            return Err(out_of_range("presence_penalty", "from -2 to 2"));
        }
        if !(-2.0..=2.0).contains(&self.frequency_penalty) {
            return Err(out_of_range("frequency_penalty", "from -2 to 2"));
        }
        Ok(())
    }
}

/// One row to generate for.
#[derive(Clone)]
pub struct Request {
    /// It must not be empty.
    pub prompt: Vec<u32>,
    /// The row's adapters at their scales.
    pub attached: Arc<Attached>,
    pub sampling: Sampling,
    /// If this is set, memory is set aside for only this many new tokens. Rows that grow longer take turns.
    pub expected_tokens: Option<usize>,
    /// The tokens that end the reply.
    pub stop_tokens: Vec<u32>,
    /// The reply's content ends just before the first of these that it comes to.
    pub stop_texts: Vec<String>,
    /// What sorts the reply's text into its parts.
    pub reader: ReplyReader,
    /// What is added to the logits of some tokens.
    pub logit_bias: BTreeMap<u32, f32>,
    /// [`Self::constrain`] sets this.
    pub constraint: Option<RowConstraint>,
    /// If this is set, each picked token comes with its log-probability, and with those of this many likeliest tokens.
    pub alternatives: Option<usize>,
    /// Whether each of the prompt's tokens but the first gets those too, in the updates before the reply's.
    pub wants_prompt_log_probs: bool,
    /// Whether the reply's text goes on from the prompt's, and so keeps a space at its start.
    pub continues_text: bool,
    /// A guess at the reply. It is verified in the pass that ends the prompt, as in speculative decoding, so it saves
    /// time and never changes the result.
    pub draft: Vec<u32>,
    /// If this is set, the row generates nothing. Its one update has the logits at this many of the prompt's last tokens.
    pub scored_tokens: Option<usize>,
}

impl Request {
    /// A request for a text that has no parts, and so is all content.
    pub fn new(prompt: Vec<u32>, attached: Arc<Attached>, stop_tokens: &[u32], sampling: Sampling) -> Self {
        Self {
            prompt,
            attached,
            sampling,
            expected_tokens: None,
            stop_tokens: stop_tokens.into(),
            stop_texts: Vec::new(),
            reader: ReplyReader::default(),
            logit_bias: BTreeMap::new(),
            constraint: None,
            alternatives: None,
            wants_prompt_log_probs: false,
            continues_text: false,
            draft: Vec::new(),
            scored_tokens: None,
        }
    }

    /// A request for the reply to a prompt that `encoder` has made.
    pub fn reply(prompt: Vec<u32>, attached: Arc<Attached>, encoder: &Encoder, sampling: Sampling) -> Self {
        let reader = encoder.reply_reader(&prompt);
        Self { reader, ..Self::new(prompt, attached, &encoder.stops, sampling) }
    }

    /// Holds the reply to a constraint, which must be for the format that its reader has.
    pub fn constrain(&mut self, constraint: &Constraint) -> Result<()> {
        let constraint = constraint.begin(&mut self.reader, &self.stop_tokens)?;
        // If the model may choose to reason, the draft is the tokens that open its reasoning, to see whether it would.
        // No other draft can be verified, since a constraint gives the tokens for only one place at a time.
        self.draft = constraint.thought_starts.as_ref().map(|starts| starts.draft().to_vec()).unwrap_or_default();
        self.constraint = Some(constraint);
        // The content must have every byte that the constraint has seen, even a space at its start.
        self.continues_text = true;
        Ok(())
    }

    /// A request for the logits that follow each of `ids[from..]`, which must not be empty.
    pub fn scoring(ids: &[u32], from: usize, attached: Arc<Attached>) -> Self {
        let no_stop_tokens = &[];
        let request = Self::new(ids.into(), attached, no_stop_tokens, Sampling::greedy(0));
        Self { scored_tokens: Some(ids.len() - from), ..request }
    }
}

/// Identifies a row in its decoder. No two rows ever have the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RowId(pub(super) u64);

/// What one step has added to one row.
pub struct Update {
    pub row: RowId,
    /// The new token, if there is one.
    pub picked: Option<Picked>,
    /// The next of the prompt's tokens with their log-probabilities, if the request wants those.
    pub prompt_tokens: Vec<Picked>,
    /// What has become certain of each part. The updates' parts together are the reply's.
    pub added: ReplyParts,
    /// The logits that the request's `scored_tokens` asked for, as `[scored_tokens, vocab]`.
    pub logits: Option<Tensor>,
    /// If the row has ended and left the decoder, its whole reply, or why it has none.
    pub end: Option<Result<Reply>>,
}

impl Update {
    /// An update that adds nothing.
    pub(super) fn empty(row: RowId) -> Self {
        Self { row, picked: None, prompt_tokens: Vec::new(), added: ReplyParts::default(), logits: None, end: None }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Reply {
    /// The new tokens, with the one that ended them.
    pub ids: Vec<u32>,
    pub parts: ReplyParts,
    pub finish: Finish,
}

/// Why a reply has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finish {
    /// It came to a stop token or a stop text.
    Stop,
    /// It has `max_new_tokens`, or the model's context is full.
    Length,
}

impl Finish {
    /// Its name in OpenAI's API, for a reply that has ended with these parts.
    pub fn reason(self, parts: &ReplyParts) -> &'static str {
        match self {
            Self::Length => "length",
            Self::Stop if parts.tool_calls.is_empty() => "stop",
            Self::Stop => "tool_calls",
        }
    }
}
