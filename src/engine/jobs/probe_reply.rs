//! A greedy reply to a probe, as the Mixer and the Train view show it.
//!
//! Its content is kept short. Reasoning and calls may be much longer, since a part of them would show no answer.

use crate::{
    data::Encoder,
    engine::{protocol::Reply, scheduler::Priority},
    error::Result,
    graph::Pause,
    infer::{Finish, Probe, ReplyStream, Request, Runner, Sampling, SharedDecoder},
};

/// Content is cut off after this many tokens, or after twice the length of the scored reference if that is more.
pub const MAX_CONTENT_TOKENS: usize = 48;
/// The most tokens in all of a reply's parts.
const MAX_REPLY_TOKENS: usize = 2048;

/// What has been generated of a reply.
#[derive(Clone, Default)]
pub struct Generated {
    /// Its tokens, with the stop token if one has ended them.
    pub ids: Vec<u32>,
    pub reply: Reply,
}

/// A reply that is being generated. Its row is stepped alone, since the user is waiting for it.
pub struct ProbeReply {
    stream: ReplyStream,
    pub so_far: Generated,
    max_content_tokens: usize,
    /// How many tokens there were when the reasoning last grew.
    reasoning_tokens: usize,
    /// Whether tokens that have added to no part may be a call, which is read only at the end.
    may_call: bool,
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
        let max_content_tokens = MAX_CONTENT_TOKENS.max(2 * probe.reference.len());
        let sampling = Sampling::greedy(MAX_REPLY_TOKENS);
        let mut request = Request::reply(probe.prompt.clone(), runner.attached.clone(), encoder, sampling);
        request.expected_tokens = Some(max_content_tokens);
        // One pass verifies the draft, and must stay short.
        request.draft = draft.iter().copied().take(max_content_tokens).collect();

        Self {
            stream: decoder.add_alone(&runner.model, request),
            so_far: Generated::default(),
            max_content_tokens,
            reasoning_tokens: 0,
            may_call: encoder.reply_format.calls.is_some(),
        }
    }

    /// A reply is urgent only for as long as one without reasoning would take.
    pub fn priority(&self) -> Priority {
        let Generated { ids, reply } = &self.so_far;
        if ids.len() > self.max_content_tokens && !reply.done { Priority::Lengthy } else { Priority::Urgent }
    }

    /// Runs one forward pass, and adds the tokens that it gives.
    pub fn extend(&mut self, decoder: &mut SharedDecoder, pause: Pause) -> Result<()> {
        decoder.step_alone(&self.stream, pause)?;

        let Generated { ids, reply } = &mut self.so_far;
        while !reply.done
            && let Some(update) = self.stream.next_update()?
        {
            ids.extend(update.picked.map(|picked| picked.token));
            if !update.added.reasoning.is_empty() {
                self.reasoning_tokens = ids.len();
            }
            reply.parts.extend(update.added);

            let may_be_in_call = self.may_call && reply.parts.content.is_empty();
            if let Some(whole) = update.end.transpose()? {
                reply.done = true;
                reply.is_cut = whole.finish == Finish::Length;
            } else if ids.len() - self.reasoning_tokens >= self.max_content_tokens && !may_be_in_call {
                reply.done = true;
                reply.is_cut = true;
            }
        }
        Ok(())
    }
}
