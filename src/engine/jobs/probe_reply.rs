//! A greedy reply to a probe, as the Mixer and the Train view show it.

use crate::{
    data::Encoder,
    engine::protocol::Reply,
    infer::{GreedyReply, Probe},
    model::Model,
};

/// A reply is cut off after this many tokens, or after twice its reference's length if that is more.
const MAX_REPLY_TOKENS: usize = 48;

pub fn begin_reply(model: &Model, probe: &Probe, encoder: &Encoder) -> GreedyReply {
    let max_new_tokens = MAX_REPLY_TOKENS.max(2 * probe.reference.len());
    GreedyReply::new(model, &probe.prompt, &encoder.stops, max_new_tokens)
}

/// The text of some tokens, without an incomplete character at its end.
pub fn text_of(ids: &[u32], encoder: &Encoder) -> String {
    encoder.tokenizer.decode(ids).trim_end_matches(char::REPLACEMENT_CHARACTER).into()
}

pub fn unfinished_reply(ids: &[u32], encoder: &Encoder) -> Reply {
    Reply { text: text_of(ids, encoder), done: false }
}

/// A whole reply. One that was cut off ends in an ellipsis.
pub fn finished_reply(ids: &[u32], encoder: &Encoder) -> Reply {
    let mut text = text_of(ids, encoder);
    if !ids.last().is_some_and(|last| encoder.stops.contains(last)) {
        text.push('…');
    }
    Reply { text, done: true }
}
