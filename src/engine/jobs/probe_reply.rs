//! A greedy reply to a probe, as the Mixer and the Train view show it.
//!
//! Its content is kept short. Reasoning and calls may be much longer, since a part of them would show no answer.

use crate::{
    data::{Encoder, ReplyParts},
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
pub struct ReplySoFar {
    /// Its tokens, with the stop token if one has ended them.
    pub ids: Vec<u32>,
    pub reply: Reply,
}

/// Decides when a reply has enough content to be shown.
struct ContentLimit {
    max_tokens: usize,
    /// How many tokens there were when the reasoning last grew.
    reasoning_tokens: usize,
    /// Whether tokens that add to no part may be a call, which is read only at the end.
    may_call: bool,
}

impl ContentLimit {
    /// Takes note of what the last of a reply's `tokens` has `added`, and says whether to cut the reply there.
    fn is_reached(&mut self, tokens: usize, added: &ReplyParts) -> bool {
        if !added.reasoning.is_empty() {
            self.reasoning_tokens = tokens;
        }
        let may_be_in_call = self.may_call && added.content.is_empty();
        tokens - self.reasoning_tokens >= self.max_tokens && !may_be_in_call
    }
}

/// A reply that is being generated. A preview's row is stepped alone, since the user is waiting for it.
pub struct ProbeReply {
    stream: ReplyStream,
    pub so_far: ReplySoFar,
    limit: ContentLimit,
    /// For how many tokens it is urgent.
    urgent_tokens: usize,
}

fn greedy_request(prompt: Vec<u32>, max_content_tokens: usize, runner: &Runner, encoder: &Encoder) -> Request {
    let request = Request::reply(prompt, runner.attached.clone(), encoder, Sampling::greedy(MAX_REPLY_TOKENS));
    Request { expected_tokens: Some(max_content_tokens), ..request }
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
        let mut request = greedy_request(probe.prompt.clone(), max_content_tokens, runner, encoder);
        // One pass verifies the draft, and must stay short.
        request.draft = draft.iter().copied().take(max_content_tokens).collect();

        Self::of_stream(decoder.add_alone(&runner.model, request), max_content_tokens, encoder)
    }

    /// Begins a reply that is one of a batch. The caller steps the decoder, and then calls [`Self::read_updates`].
    pub fn begin_in_batch(
        prompt: Vec<u32>,
        max_content_tokens: usize,
        runner: &Runner,
        encoder: &Encoder,
        decoder: &mut SharedDecoder,
    ) -> Self {
        let request = greedy_request(prompt, max_content_tokens, runner, encoder);
        Self::of_stream(decoder.add_interactive(&runner.model, request), max_content_tokens, encoder)
    }

    fn of_stream(stream: ReplyStream, max_content_tokens: usize, encoder: &Encoder) -> Self {
        Self {
            stream,
            so_far: ReplySoFar::default(),
            limit: ContentLimit {
                max_tokens: max_content_tokens,
                reasoning_tokens: 0,
                may_call: encoder.reply_format.calls.is_some(),
            },
            urgent_tokens: max_content_tokens,
        }
    }

    /// Lets the content have at least so many tokens.
    pub fn with_room_for(mut self, tokens: usize) -> Self {
        self.limit.max_tokens = self.limit.max_tokens.max(tokens);
        self
    }

    /// A reply is urgent only for as long as a short one without reasoning would take. Further content still comes
    /// before all idle work, and long reasoning does not.
    pub fn priority(&self) -> Priority {
        let ReplySoFar { ids, reply } = &self.so_far;
        if reply.done || ids.len() <= self.urgent_tokens {
            Priority::Urgent
        } else if ids.len() <= self.limit.max_tokens {
            Priority::Shared
        } else {
            Priority::Lengthy
        }
    }

    /// Runs one forward pass, and adds the tokens that it gives.
    pub fn extend(&mut self, decoder: &mut SharedDecoder, pause: Pause) -> Result<()> {
        decoder.step_alone(&self.stream, pause)?;
        self.read_updates()
    }

    /// Adds the tokens that have arrived.
    pub fn read_updates(&mut self) -> Result<()> {
        let ReplySoFar { ids, reply } = &mut self.so_far;
        while !reply.done
            && let Some(update) = self.stream.next_update()?
        {
            ids.extend(update.picked.map(|picked| picked.token));
            let has_enough_content = self.limit.is_reached(ids.len(), &update.added);
            reply.parts.extend(update.added);

            if let Some(whole) = update.end.transpose()? {
                reply.done = true;
                reply.is_cut = whole.finish == Finish::Length;
            } else if has_enough_content {
                reply.done = true;
                reply.is_cut = true;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::examples::JSON_IN_TAGS;

    /// After how many tokens a reply is cut at a limit of 10, if each of its characters is one.
    fn cut_at(text: &str) -> Option<usize> {
        let mut limit = ContentLimit { max_tokens: 10, reasoning_tokens: 0, may_call: true };
        let mut reader = JSON_IN_TAGS.encoder(&[]).reply_reader(&[]);
        for (index, character) in text.chars().enumerate() {
            let known_bytes = reader.parts.content.len();
            reader.push(&character.to_string());
            let added = ReplyParts { content: reader.parts.content[known_bytes..].into(), ..ReplyParts::default() };
            if limit.is_reached(index + 1, &added) {
                return Some(index + 1);
            }
        }
        None
    }

    #[test]
    fn content_is_cut_and_a_call_that_follows_some_is_not() {
        assert_eq!(cut_at("Certainly, and at once."), Some(10));
        assert_eq!(cut_at("Yes.\n<tool_call>\n{\"name\": \"note\", \"arguments\": {}}\n</tool_call>"), None);
    }
}
