//! Makes a reply's reasoning fit the prompt after which it is trained.
//!
//! Templates of reasoning models often remove the reasoning from every reply, since earlier replies are shown to the
//! model without it. The reply that is being trained must have it, or the model would learn to answer without thinking.
//! And a thought that the prompt has opened must be closed before the answer.

use super::dialect::{content_of, first_text};
use crate::{
    data::{
        reply::{PromptEnd, ReplyFormat, Thought},
        row::{REASONING_KEYS, Record},
    },
    error::{Error, Result, input_error},
};

/// The error for a reply with reasoning, after a prompt that has ruled reasoning out.
pub fn thinking_is_off() -> Error {
    input_error!(
        "this reply does not fit the prompt that the chat template writes for it, as happens when it has reasoning with thinking turned off"
    )
    .note("Remove the reasoning, or turn thinking on in `template_args`, as in `{enable_thinking: true}`.")
}

/// A reply's reasoning and its answer, trimmed and without the tags, if its text has reasoning in the usual tags.
pub fn split_reasoning(content: &str) -> Option<(&str, &str)> {
    split_at_thought(content, &Thought::usual())
}

fn split_at_thought<'a>(content: &'a str, Thought { open, close }: &Thought) -> Option<(&'a str, &'a str)> {
    let (reasoning, answer) = content.rsplit_once(close.trim())?;
    Some((reasoning.trim_start().trim_start_matches(open.trim()).trim(), answer.trim()))
}

/// Completes the replies to one prompt.
pub struct ReplyCompleter<'a> {
    pub format: &'a ReplyFormat,
    pub prompt_end: PromptEnd,
    /// Whether the template has been told to have the model think.
    pub is_thinking_on: bool,
}

impl ReplyCompleter<'_> {
    /// The text to train, where the template has `rendered` the message.
    pub fn complete(&self, rendered: &str, message: &Record) -> Result<String> {
        let Some(thought) = self.format.thought() else { return Ok(rendered.into()) };
        let reply = match self.reasoned_reply(message, thought) {
            Some(reasoned) => self.with_reasoning(rendered, &reasoned)?,
            None => rendered.into(),
        };
        if self.prompt_end != PromptEnd::OpenThought {
            return Ok(reply);
        }

        let reply = match reply.trim_start().strip_prefix(thought.open.trim()) {
            Some(after_second_opening) => after_second_opening.trim_start(),
            None => &reply,
        };
        if reply.contains(thought.close.trim()) {
            Ok(reply.into())
        } else {
            Ok([thought.close.trim_start(), reply].concat())
        }
    }

    /// Finds a message's reasoning in its text, or else in a field of its own.
    fn reasoned_reply<'m>(&self, message: &'m Record, thought: &Thought) -> Option<ReasonedReply<'m>> {
        let content = content_of(message);
        for inline in &self.format.thoughts {
            if let Some((reasoning, answer)) = split_at_thought(content, inline) {
                // With no answer, the white space after the thought sets it apart from a call.
                let through_answer = if answer.is_empty() { content } else { content.trim_end() };
                let before_answer = through_answer.strip_suffix(answer).map(String::from);
                return Some(ReasonedReply { reasoning, answer, thought: inline.clone(), written: before_answer });
            }
        }

        let reasoning = first_text(message, &REASONING_KEYS)?.trim();
        let is_asked_for = match self.prompt_end {
            PromptEnd::OpenThought => true,
            PromptEnd::TurnStart => self.is_thinking_on && self.format.has_thought_of_family(),
            PromptEnd::ClosedThought => false,
        };
        let written = is_asked_for.then(|| [&thought.open, reasoning, &thought.close].concat());
        Some(ReasonedReply { reasoning, answer: content.trim(), thought: thought.clone(), written })
    }

    /// The `rendered` reply, with its reasoning put back if the template has dropped that and there is a place for it.
    fn with_reasoning(&self, rendered: &str, reply: &ReasonedReply) -> Result<String> {
        let ReasonedReply { reasoning, answer, thought, written } = reply;
        if reasoning.is_empty() {
            return Ok(rendered.into());
        }

        let is_kept = rendered.contains(thought.close.trim()) && rendered.contains(reasoning);
        if self.prompt_end == PromptEnd::ClosedThought && (is_kept || written.is_some()) {
            return Err(thinking_is_off());
        }
        let Some(written) = written else { return Ok(rendered.into()) };
        let Some(answer_at) = rendered.find(answer) else { return Ok(rendered.into()) };
        let (before, from_answer) = rendered.split_at(answer_at);
        let is_kept_without_markers = before.contains(reasoning);
        if is_kept || is_kept_without_markers {
            return Ok(rendered.into());
        }

        // The written thought has its own markers, so any that the template has left are removed.
        let before = before.replace(thought.open.trim(), "").replace(thought.close.trim(), "");
        Ok([written, before.trim_start(), from_answer].concat())
    }
}

/// A reply that has reasoning. The reasoning and the answer are trimmed.
struct ReasonedReply<'a> {
    reasoning: &'a str,
    answer: &'a str,
    /// The markers that belong around the reasoning.
    thought: Thought,
    /// The reasoning with its markers, as the model should write it, if the message or the prompt shows that it should.
    written: Option<String>,
}
