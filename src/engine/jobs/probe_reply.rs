//! A greedy reply to a probe, as the Mixer and the Train view show it.

use crate::{
    data::Encoder,
    engine::protocol::Reply,
    error::Result,
    graph::Pause,
    infer::{Probe, ReplyStream, Request, Runner, Sampling, SharedDecoder},
};

/// A reply is cut off after this many tokens, or after twice its reference's length if that is more.
const MAX_REPLY_TOKENS: usize = 48;

/// A reply that is being generated. Its row is stepped alone, since the user is waiting for it.
pub struct ProbeReply {
    stream: ReplyStream,
    /// The tokens so far, with the stop token if one has ended them.
    pub ids: Vec<u32>,
    pub is_finished: bool,
}

impl ProbeReply {
    /// `draft` is a guess at the reply, which makes it faster if its beginning is right.
    pub fn begin(
        probe: &Probe,
        draft: &[u32],
        runner: &Runner,
        encoder: &Encoder,
        decoder: &mut SharedDecoder,
    ) -> Self {
        let sampling = Sampling::greedy(MAX_REPLY_TOKENS.max(2 * probe.reference.len()));
        let mut request = Request::new(probe.prompt.clone(), runner.attached.clone(), &encoder.stops, sampling);
        request.draft = draft.into();
        Self { stream: decoder.add_alone(&runner.model, request), ids: Vec::new(), is_finished: false }
    }

    /// Runs one forward pass, and adds the tokens that it gives.
    pub fn extend(&mut self, decoder: &mut SharedDecoder, pause: Pause) -> Result<()> {
        decoder.step_alone(&self.stream, pause)?;
        while let Some(update) = self.stream.next_update()? {
            self.ids.extend(update.picked.map(|picked| picked.token));
            self.is_finished = update.end.transpose()?.is_some();
        }
        Ok(())
    }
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
