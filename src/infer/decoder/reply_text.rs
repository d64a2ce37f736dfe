//! Turns a reply's tokens into text as they come, and ends it at a stop text.
//!
//! A token's text depends on its neighbours: it may be half a character, and some tokenizers drop the space that begins
//! a text. So new tokens are decoded together with those just before them.

use crate::model::Tokenizer;

#[derive(Default)]
pub struct ReplyText {
    /// The last tokens. The text of the first `decoded` is already in `text`.
    window: Vec<u32>,
    decoded: usize,
    pub text: String,
    /// How many bytes of `text` have been streamed out.
    emitted: usize,
}

/// Where a token is in its reply.
#[derive(Clone, Copy, PartialEq)]
pub enum TokenPlace {
    /// More tokens may follow, so half a character waits for them.
    Within,
    Last,
}

/// Whether the text has come to a stop text.
#[derive(Clone, Copy, PartialEq)]
pub enum TextState {
    Open,
    /// The text has been cut just before the stop text.
    Stopped,
}

impl ReplyText {
    /// A text that goes on after these tokens.
    pub fn after(tokens: &[u32]) -> Self {
        Self { window: tokens.into(), decoded: tokens.len(), ..Self::default() }
    }

    /// Adds a token, and ends the text if it has come to one of the `stops`.
    pub fn push(&mut self, tokenizer: &Tokenizer, token: u32, stops: &[String], place: TokenPlace) -> TextState {
        self.window.push(token);
        let old_text = tokenizer.decode(&self.window[..self.decoded]);
        let window_text = tokenizer.decode(&self.window);
        let awaits_rest_of_character =
            place == TokenPlace::Within && window_text.ends_with(char::REPLACEMENT_CHARACTER);
        if window_text == old_text || awaits_rest_of_character {
            return TextState::Open;
        }

        match window_text.strip_prefix(&old_text) {
            Some(new) => self.text += new,
            // The new tokens have changed the text of the old ones, so they are decoded alone.
            None => self.text += &tokenizer.decode(&self.window[self.decoded..]),
        }
        // The tokens that have just been decoded stay, as the context of the next.
        self.window.drain(..self.decoded);
        self.decoded = self.window.len();

        let Some(stop_at) = first_stop(&self.text[self.emitted..], stops) else {
            return TextState::Open;
        };
        self.text.truncate(self.emitted + stop_at);
        TextState::Stopped
    }

    /// Takes the text that has not been streamed out, except for an end that may yet grow into one of the `stops`.
    pub fn take_certain(&mut self, stops: &[String]) -> String {
        let rest = &self.text[self.emitted..];
        let certain_bytes = first_possible_stop(rest, stops).unwrap_or(rest.len());
        self.emitted += certain_bytes;
        rest[..certain_bytes].into()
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
