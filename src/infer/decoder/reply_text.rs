//! Turns a reply's tokens into its parts as they come, and ends its content at a stop text.
//!
//! A token's text depends on its neighbours: it may be half a character, and some tokenizers drop the space that begins
//! a text. So new tokens are decoded together with those just before them.

use crate::{
    data::{ReplyParts, ReplyReader},
    model::Tokenizer,
};

pub struct ReplyText {
    /// The last tokens. The reader has had the text of the first `decoded`.
    window: Vec<u32>,
    decoded: usize,
    reader: ReplyReader,
    /// How many bytes of the reasoning and of the content have been streamed out.
    reasoning_taken: usize,
    content_taken: usize,
}

/// Whether the content has come to a stop text.
#[derive(Clone, Copy, PartialEq)]
pub enum TextState {
    Open,
    /// The content has been cut just before the stop text.
    Stopped,
}

impl ReplyText {
    /// A text that goes on after the tokens of `context`, which may be none.
    pub fn new(reader: ReplyReader, context: &[u32]) -> Self {
        Self { window: context.into(), decoded: context.len(), reader, reasoning_taken: 0, content_taken: 0 }
    }

    pub fn parts(&self) -> &ReplyParts {
        &self.reader.parts
    }

    /// Adds a token, and ends the content if it has come to one of the `stops`.
    pub fn push(&mut self, tokenizer: &Tokenizer, token: u32, stops: &[String]) -> TextState {
        if self.reader.skips(token, tokenizer) {
            return TextState::Open;
        }
        self.window.push(token);

        let new_text = self.undecoded_text(tokenizer);
        let awaits_rest_of_character = new_text.ends_with(char::REPLACEMENT_CHARACTER);
        if new_text.is_empty() || awaits_rest_of_character {
            return TextState::Open;
        }
        // The tokens that have just been decoded stay, as the context of the next.
        self.window.drain(..self.decoded);
        self.decoded = self.window.len();

        self.reader.push(&new_text);
        self.cut_at_stop(stops)
    }

    /// Reads all that has been waiting for more tokens, since there will be none.
    pub fn finish(&mut self, tokenizer: &Tokenizer, stops: &[String]) -> TextState {
        self.reader.push(&self.undecoded_text(tokenizer));
        self.reader.finish();
        self.cut_at_stop(stops)
    }

    fn undecoded_text(&self, tokenizer: &Tokenizer) -> String {
        let old_text = tokenizer.decode_with_special_tokens(&self.window[..self.decoded]);
        match tokenizer.decode_with_special_tokens(&self.window).strip_prefix(&old_text) {
            Some(new_text) => new_text.into(),
            // The new tokens have changed the text of the old ones, so they are decoded alone.
            None => tokenizer.decode_with_special_tokens(&self.window[self.decoded..]),
        }
    }

    fn cut_at_stop(&mut self, stops: &[String]) -> TextState {
        let content = &mut self.reader.parts.content;
        let Some(stop_at) = first_stop(&content[self.content_taken..], stops) else {
            return TextState::Open;
        };
        content.truncate(self.content_taken + stop_at);
        TextState::Stopped
    }

    /// Takes what has not been streamed out, except for an end that may yet grow into one of the `stops`. There are
    /// calls only once the reply is finished.
    pub fn take_certain(&mut self, stops: &[String]) -> ReplyParts {
        let ReplyParts { reasoning, content, tool_calls } = &self.reader.parts;
        let reasoning = &reasoning[self.reasoning_taken..];
        let content = &content[self.content_taken..];
        let content = &content[..first_possible_stop(content, stops).unwrap_or(content.len())];

        self.reasoning_taken += reasoning.len();
        self.content_taken += content.len();
        ReplyParts { reasoning: reasoning.into(), content: content.into(), tool_calls: tool_calls.clone() }
    }
}

/// Where the earliest of the `stops` begins in `text`.
fn first_stop(text: &str, stops: &[String]) -> Option<usize> {
    stops.iter().filter(|stop| !stop.is_empty()).filter_map(|stop| text.find(stop)).min()
}

/// The first place from which the rest of `text` could still grow into one of the `stops`.
fn first_possible_stop(text: &str, stops: &[String]) -> Option<usize> {
    let mut starts = text.char_indices().map(|(at, _)| at);
    starts.find(|&at| stops.iter().any(|stop| stop.starts_with(&text[at..])))
}
