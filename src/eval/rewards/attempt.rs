//! What a reward is computed from: a row of the data, and a reply that was sampled for it.

use crate::{
    data::{Encoder, Problem, ReplyFormat, ReplyParts},
    eval::Generated,
};

/// A reply to a problem.
pub struct Attempt<'a> {
    pub problem: &'a Problem,
    pub reference: ReplyParts,
    pub reply: Generated,
    /// The reply as the model has written it, with the markers of its parts.
    pub text: String,
    /// Those markers.
    pub format: &'a ReplyFormat,
    /// How many tokens it has, with the one that ended it.
    pub tokens: usize,
}

impl<'a> Attempt<'a> {
    /// Reads the tokens of the `reply` to a problem's `prompt`.
    pub fn new(problem: &'a Problem, prompt: &[u32], reply: &[u32], encoder: &'a Encoder) -> Self {
        let text = encoder.text_with_markers(reply);
        let parts = problem.reader_after(prompt, encoder).read_whole(&text);
        let has_ended = encoder.ends_with_stop(reply);

        Self {
            problem,
            reference: problem.reference_parts(encoder),
            reply: Generated { parts, is_cut: !has_ended, tokens: reply.len() - usize::from(has_ended) },
            text,
            format: &encoder.reply_format,
            tokens: reply.len(),
        }
    }
}
