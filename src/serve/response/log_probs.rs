//! Writes the log-probabilities of tokens, in the form that each endpoint has for them.

use std::collections::VecDeque;

use serde_json::{Map, Value, json};

use crate::{model::Tokenizer, ops::Picked, serve::parameters::Echo};

/// Where each token of a choice begins in its text, in characters. It goes on from one chunk to the next.
#[derive(Default)]
pub struct TextOffsets {
    /// Those of the echoed prompt's tokens that are still to be written.
    in_prompt: VecDeque<usize>,
    next_in_reply: usize,
}

impl TextOffsets {
    pub fn after(echo: &Echo) -> Self {
        Self { in_prompt: echo.offsets.clone().into(), next_in_reply: echo.text.chars().count() }
    }

    fn of_next_token(&mut self, text: &str) -> usize {
        if let Some(offset) = self.in_prompt.pop_front() {
            return offset;
        }
        let offset = self.next_in_reply;
        self.next_in_reply += text.chars().count();
        offset
    }
}

/// A chat has an object for each token.
pub fn chat_log_probs(tokens: &[Picked], tokenizer: &Tokenizer) -> Value {
    let mut entries = Vec::with_capacity(tokens.len());
    for picked in tokens {
        let alternatives = picked.alternatives.iter();
        let mut entry = chat_entry(picked.token, picked.log_prob, tokenizer);
        entry["top_logprobs"] =
            alternatives.map(|&(token, log_prob)| chat_entry(token, Some(log_prob), tokenizer)).collect();
        entries.push(entry);
    }
    json!({"content": entries, "refusal": null})
}

fn chat_entry(token: u32, log_prob: Option<f32>, tokenizer: &Tokenizer) -> Value {
    let text = tokenizer.token_text(token);
    // A token that is a part of a character has no text from which to take its bytes.
    let bytes = if text.contains(char::REPLACEMENT_CHARACTER) { None } else { Some(text.as_bytes()) };
    json!({"token": text, "logprob": log_prob, "bytes": bytes})
}

/// A text's completion has four lists, each with an item for each token.
pub fn text_log_probs(tokens: &[Picked], text_offsets: &mut TextOffsets, tokenizer: &Tokenizer) -> Value {
    let mut texts = Vec::new();
    let mut log_probs = Vec::new();
    let mut alternatives = Vec::new();
    let mut offsets = Vec::new();
    for picked in tokens {
        let text = tokenizer.token_text(picked.token);
        offsets.push(text_offsets.of_next_token(&text));
        texts.push(text);
        log_probs.push(picked.log_prob);
        alternatives.push(alternatives_by_text(picked, tokenizer));
    }
    json!({"tokens": texts, "token_logprobs": log_probs, "top_logprobs": alternatives, "text_offset": offsets})
}

/// An object from the text of each of the likeliest tokens to its log-probability. A prompt's first token has none.
fn alternatives_by_text(picked: &Picked, tokenizer: &Tokenizer) -> Value {
    if picked.log_prob.is_none() {
        return Value::Null;
    }

    let mut by_text = Map::new();
    for &(token, log_prob) in &picked.alternatives {
        // Parts of characters all have the same text, which the likeliest keeps.
        by_text.entry(tokenizer.token_text(token)).or_insert(log_prob.into());
    }
    by_text.into()
}
