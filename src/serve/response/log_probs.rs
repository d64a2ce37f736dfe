//! Writes the log-probabilities of tokens, in the form that each endpoint has for them.

use std::collections::VecDeque;

use serde_json::{Map, Value, json};

use crate::{model::Tokenizer, ops::Picked, serve::parameters::Echo};

/// Where each token of a choice begins in its text, in characters. It goes on from one chunk to the next.
#[derive(Default)]
pub struct TextOffsets {
    /// Those of the echoed prompt's tokens that are still to be written.
    in_prompt: VecDeque<usize>,
    /// How many characters have begun so far.
    characters: usize,
    /// The last bytes, if they are no whole character.
    unfinished: Vec<u8>,
}

impl TextOffsets {
    pub fn after(echo: &Echo) -> Self {
        Self { in_prompt: echo.offsets.clone().into(), characters: echo.text.chars().count(), unfinished: Vec::new() }
    }

    /// The offset of a token that adds these `bytes`. One that goes on with a character has that character's offset.
    fn of_next_token(&mut self, bytes: &[u8]) -> usize {
        if let Some(offset) = self.in_prompt.pop_front() {
            return offset;
        }

        let joined = [self.unfinished.as_slice(), bytes].concat();
        let added = character_count(&joined) - character_count(&self.unfinished);
        let continues_character = added < character_count(bytes);
        let offset = if continues_character { self.characters - 1 } else { self.characters };

        self.characters += added;
        self.unfinished = joined.utf8_chunks().last().map(|chunk| chunk.invalid().to_vec()).unwrap_or_default();
        offset
    }
}

fn character_count(bytes: &[u8]) -> usize {
    String::from_utf8_lossy(bytes).chars().count()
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
    json!({"token": tokenizer.token_text(token), "logprob": log_prob, "bytes": tokenizer.bytes_of_token(token)})
}

/// A text's completion has four lists, each with an item for each token.
pub fn text_log_probs(tokens: &[Picked], text_offsets: &mut TextOffsets, tokenizer: &Tokenizer) -> Value {
    let mut texts = Vec::new();
    let mut log_probs = Vec::new();
    let mut alternatives = Vec::new();
    let mut offsets = Vec::new();
    for picked in tokens {
        // A special token is left out of the completion's text.
        let bytes =
            if tokenizer.is_special(picked.token) { Vec::new() } else { tokenizer.bytes_of_token(picked.token) };
        offsets.push(text_offsets.of_next_token(&bytes));
        texts.push(tokenizer.token_text(picked.token));
        log_probs.push(picked.log_prob);
        alternatives.push(alternatives_by_text(picked, tokenizer));
    }
    json!({"tokens": texts, "token_logprobs": log_probs, "top_logprobs": alternatives, "text_offset": offsets})
}

/// An object from the texts of the likeliest tokens and of the picked one to their log-probabilities. A prompt's first
/// token has none.
fn alternatives_by_text(picked: &Picked, tokenizer: &Tokenizer) -> Value {
    let Some(log_prob_of_picked) = picked.log_prob else { return Value::Null };

    let mut by_text = Map::new();
    for (token, log_prob) in picked.alternatives.iter().copied().chain([(picked.token, log_prob_of_picked)]) {
        // Parts of characters all have the same text, which the likeliest keeps.
        by_text.entry(tokenizer.token_text(token)).or_insert(log_prob.into());
    }
    by_text.into()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::examples::CHANNELS;

    #[test]
    fn parts_of_a_character_have_their_bytes_and_its_offset_and_a_special_token_takes_no_room() {
        let tokenizer = CHANNELS.encoder(&[]).tokenizer;
        let all_bytes = tokenizer.bytes_of_tokens();
        let pieces: [&[u8]; 7] = [b"a", b"<|on|>", b"\xe6", b"\x9d", b"\xb1", b"\xb1", b"b"];
        let tokens = pieces.map(|piece| Picked {
            token: all_bytes.iter().position(|bytes| bytes == piece).unwrap() as u32,
            log_prob: Some(-2.0),
            alternatives: Vec::new(),
        });

        let lists = text_log_probs(&tokens, &mut TextOffsets::default(), &tokenizer);
        assert_eq!(lists["text_offset"], json!([0, 1, 1, 1, 1, 2, 3]));
        assert_eq!(lists["top_logprobs"][0], json!({"a": -2.0}));
        assert_eq!(chat_log_probs(&tokens, &tokenizer)["content"][2]["bytes"], json!([0xe6]));
    }
}
