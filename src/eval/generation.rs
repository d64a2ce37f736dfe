//! [`Generation`], which follows one greedy reply in the decoder and ends it when it is long enough to be judged.
//!
//! A reply's answer has a limit that follows from its reference. The reference says nothing of how long a model will
//! think first, so reasoning has an allowance of its own. A model that does not reason never uses that.

use serde::{Deserialize, Serialize};

use crate::{
    data::{Encoder, ReplyParts, ReplyReader},
    error::{ErrorKind, Result},
    infer::{Finish, Reply, ReplyStream, Update},
};

/// By default, a reply may be longer by this many tokens of reasoning.
pub const REASONING_TOKENS: usize = 4096;

/// The most tokens of a reply to a prompt that has no reference.
pub const OPEN_REPLY_TOKENS: usize = 128;

/// A reply that a model has written.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Generated {
    pub parts: ReplyParts,
    /// Whether it came to a limit before the model had ended it.
    pub is_cut: bool,
    /// How many tokens it has, with its reasoning and without the one that ended it.
    pub tokens: usize,
}

impl Generated {
    /// The content, unless there is none because the reply was cut before it, or calls a tool in its place.
    pub fn answer(&self) -> Option<&str> {
        let has_other_end = self.is_cut || !self.parts.tool_calls.is_empty();
        if has_other_end && self.parts.content.trim().is_empty() { None } else { Some(&self.parts.content) }
    }

    pub fn is_cut_in_reasoning(&self) -> bool {
        self.is_cut && self.parts.is_only_reasoning()
    }

    /// Why it has ended, in the words of OpenAI's API.
    pub fn finish_reason(&self) -> &'static str {
        let finish = if self.is_cut { Finish::Length } else { Finish::Stop };
        finish.reason(&self.parts)
    }

    /// A copy to be shown, in which no text is longer than this.
    pub fn clipped(&self, max_chars: usize) -> Self {
        Self { parts: self.parts.clipped(max_chars), ..*self }
    }
}

/// How many tokens of a reply are needed. A limit is 0 if the reply is not used in that way.
#[derive(Clone, Copy, Default)]
pub struct ReplyLimits {
    /// For the comparison with its reference: those after its reasoning, and how many more it may have with that.
    pub answer: usize,
    pub reasoning: usize,
    /// For its rewards.
    pub rewarded: usize,
}

impl ReplyLimits {
    /// The most that a reply needs if it has no reasoning.
    pub fn without_reasoning(self) -> usize {
        self.answer.max(self.rewarded)
    }

    pub fn with_reasoning(self) -> usize {
        self.answer.saturating_add(self.reasoning).max(self.rewarded)
    }
}

/// A reply that has left the decoder.
pub struct EndedReply {
    /// All its tokens, of which rewards may need more or fewer than are compared.
    pub ids: Vec<u32>,
    /// As much of it as is compared with the reference.
    pub compared: Generated,
}

/// A reply that is in the decoder. Dropping it takes the reply out.
pub struct Generation {
    stream: ReplyStream,
    /// The reader of its request, which has read nothing.
    reader: ReplyReader,
    limits: ReplyLimits,
    ids: Vec<u32>,
    /// How many of the first `ids` lead up to the end of the reasoning so far.
    reasoning_tokens: usize,
    /// The number of tokens at which the comparison has had enough. The reply may go on for the sake of its rewards.
    cut_at: Option<usize>,
}

impl Generation {
    pub fn new(stream: ReplyStream, reader: ReplyReader, limits: ReplyLimits) -> Self {
        Self { stream, reader, limits, ids: Vec::new(), reasoning_tokens: 0, cut_at: None }
    }

    /// Takes in the new tokens, and gives the reply if no more are needed.
    pub fn poll(&mut self, encoder: &Encoder) -> Result<Option<EndedReply>> {
        while let Some(Update { picked, added, end, .. }) = self.stream.next_update()? {
            match end {
                Some(Ok(reply)) => return Ok(Some(self.ended_by_decoder(reply, encoder))),
                // That is a schema which cannot be honoured.
                Some(Err(error)) if error.kind() == ErrorKind::Input => return Err(error),
                // A reply whose logits are not finite counts as empty.
                Some(Err(_)) => return Ok(Some(EndedReply { ids: Vec::new(), compared: Generated::default() })),
                None => self.ids.extend(picked.map(|picked| picked.token)),
            }

            if !added.reasoning.is_empty() {
                self.reasoning_tokens = self.ids.len();
            }
            let allowed_reasoning = self.reasoning_tokens.min(self.limits.reasoning);
            if self.cut_at.is_none() && self.ids.len() - allowed_reasoning >= self.limits.answer {
                self.cut_at = Some(self.ids.len());
            }

            if let Some(length) = self.cut_at
                && self.ids.len() >= self.limits.rewarded
            {
                let compared = self.first_tokens(length, encoder);
                return Ok(Some(EndedReply { ids: std::mem::take(&mut self.ids), compared }));
            }
        }
        Ok(None)
    }

    fn ended_by_decoder(&self, Reply { ids, parts, finish }: Reply, encoder: &Encoder) -> EndedReply {
        let tokens = ids.len() - usize::from(encoder.ends_with_stop(&ids));
        let compared = match self.cut_at {
            Some(length) => self.first_tokens(length, encoder),
            None => Generated { parts, is_cut: finish == Finish::Length, tokens },
        };
        EndedReply { ids, compared }
    }

    /// The reply as it would be with a limit of this `length`. A greedy reply begins the same, whatever its limit.
    fn first_tokens(&self, length: usize, encoder: &Encoder) -> Generated {
        let text = encoder.text_with_markers(&self.ids[..length]);
        Generated { parts: self.reader.clone().read_whole(&text), is_cut: true, tokens: length }
    }
}
