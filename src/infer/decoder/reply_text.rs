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

impl ReplyText {
    /// A text that goes on after these tokens.
    pub fn after(tokens: &[u32]) -> Self {
        Self { window: tokens.into(), decoded: tokens.len(), ..Self::default() }
    }

    /// Adds a token, and returns whether the text has come to one of the `stops`. It is then cut before that. Half a
    /// character waits for the next token, unless this one `is_last`.
    pub fn push(&mut self, tokenizer: &Tokenizer, token: u32, stops: &[String], is_last: bool) -> bool {
        self.window.push(token);
        let [known, all] = [&self.window[..self.decoded], &self.window].map(|ids| tokenizer.decode(ids));
        if all == known || all.ends_with(char::REPLACEMENT_CHARACTER) && !is_last {
            return false;
        }
        match all.strip_prefix(&known) {
            Some(new) => self.text += new,
            None => self.text += &tokenizer.decode(&self.window[self.decoded..]),
        }
        self.window.drain(..self.decoded);
        self.decoded = self.window.len();
        let found =
            stops.iter().filter(|stop| !stop.is_empty()).filter_map(|stop| self.text[self.emitted..].find(stop)).min();
        found.inspect(|at| self.text.truncate(self.emitted + at)).is_some()
    }

    /// Takes the text that has not been streamed out, except for an end that may yet grow into one of the `stops`.
    pub fn take_certain(&mut self, stops: &[String]) -> String {
        let rest = &self.text[self.emitted..];
        let may_stop = |at: &usize| stops.iter().any(|stop| stop.starts_with(&rest[*at..]));
        let certain = rest.char_indices().map(|(at, _)| at).find(may_stop).unwrap_or(rest.len());
        self.emitted += certain;
        rest[..certain].into()
    }
}
