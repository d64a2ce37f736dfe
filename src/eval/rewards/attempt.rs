//! What a reward is computed from: a row of the data, and a reply that was sampled for it.

use crate::data::{Encoder, Problem};

/// A reply to a problem.
pub struct Attempt<'a> {
    pub problem: &'a Problem,
    pub text: String,
    /// How many tokens it has, with the one that ended it.
    pub tokens: usize,
}

impl<'a> Attempt<'a> {
    pub fn new(problem: &'a Problem, ids: &[u32], encoder: &Encoder) -> Self {
        Self { problem, text: reply_text(ids, encoder), tokens: ids.len() }
    }
}

/// The text of a reply's tokens, without the one that ended it.
pub fn reply_text(ids: &[u32], encoder: &Encoder) -> String {
    match ids.split_last() {
        Some((last, others)) if encoder.stops.contains(last) => encoder.tokenizer.decode(others),
        _ => encoder.tokenizer.decode(ids),
    }
}
