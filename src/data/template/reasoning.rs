//! Keeps a reply's reasoning in what is trained.
//!
//! Templates of reasoning models often remove `<think>…</think>` from every reply, since earlier replies are shown to
//! the model without it. The reply that is being trained must have it, or the model would learn to answer without
//! thinking.

use std::borrow::Cow;

use super::dialect::first_text;
use crate::{
    data::row::{REASONING_KEYS, Record},
    error::{Error, Result, input_error},
};

const OPEN: &str = "<think>";
const CLOSE: &str = "</think>";

/// The error for a reply with reasoning, after a prompt that has ruled reasoning out.
pub fn thinking_is_off() -> Error {
    input_error!(
        "this reply does not fit the prompt that the chat template writes for it, as happens when it has reasoning with thinking turned off"
    )
    .note("Remove the reasoning, or turn thinking on in `template_args`, as in `{enable_thinking: true}`.")
}

/// Whether a prompt ends inside `<think>`, and the reply never ends that.
pub fn is_left_open(prompt: &str, reply: &str) -> bool {
    opens_reasoning(prompt) && !reply.contains(CLOSE)
}

/// A reply's reasoning and its answer, trimmed and without the tags, if its text has reasoning.
pub fn split_reasoning(content: &str) -> Option<(&str, &str)> {
    let (reasoning, answer) = content.rsplit_once(CLOSE)?;
    Some((reasoning.trim_start().trim_start_matches(OPEN).trim(), answer.trim()))
}

fn opens_reasoning(prompt: &str) -> bool {
    prompt.trim_end().ends_with(OPEN)
}

/// The text to train after `prompt`, where the template has `rendered` the message. Reasoning that it has dropped is
/// put back, if the message or the prompt shows how it is to be written.
pub fn complete_reply(prompt: &str, rendered: &str, message: &Record) -> Result<String> {
    match restore_reasoning(prompt, rendered, message)? {
        Some(restored) => Ok(restored),
        None => Ok(without_repeated_opening(prompt, rendered).into()),
    }
}

/// The `rendered` reply with its reasoning put back, or `None` if none is missing or there is no place for it.
fn restore_reasoning(prompt: &str, rendered: &str, message: &Record) -> Result<Option<String>> {
    let Some(ReasonedReply { reasoning, answer, written }) = ReasonedReply::of(message, prompt) else {
        return Ok(None);
    };
    let has_kept_reasoning = rendered.contains(CLOSE) && rendered.contains(reasoning);
    if has_kept_reasoning {
        return Ok(None);
    }
    // Empty reasoning is worth restoring only for its `</think>`, which a prompt that ends in `<think>` needs.
    if reasoning.is_empty() && !opens_reasoning(prompt) {
        return Ok(None);
    }

    let Some((before, after)) = rendered.split_once(answer) else { return Ok(None) };
    // The template has written the reasoning in a way of its own.
    if !reasoning.is_empty() && before.contains(reasoning) {
        return Ok(None);
    }
    if prompt.trim_end().ends_with(CLOSE) {
        return Err(thinking_is_off());
    }

    // The written reply has its own tags, so any that the template has left are removed.
    let before = before.replace(OPEN, "").replace(CLOSE, "");
    let reply = without_repeated_opening(prompt, &written);
    Ok(Some([before.trim_start(), reply.trim_end(), after].concat()))
}

/// A reply without the `<think>` that it begins with, if the prompt has written that already.
fn without_repeated_opening<'a>(prompt: &str, reply: &'a str) -> &'a str {
    match reply.trim_start().strip_prefix(OPEN) {
        Some(rest) if opens_reasoning(prompt) => rest.trim_start(),
        _ => reply,
    }
}

/// A reply that has reasoning. The reasoning and the answer are trimmed.
struct ReasonedReply<'a> {
    reasoning: &'a str,
    answer: &'a str,
    /// The two as the model should write them.
    written: Cow<'a, str>,
}

impl<'a> ReasonedReply<'a> {
    /// Finds a message's reasoning in its text, or in a field of its own if the prompt opens the reasoning.
    fn of(message: &'a Record, prompt: &str) -> Option<Self> {
        let content = message["content"].as_str().unwrap_or_default();
        if let Some((reasoning, answer)) = split_reasoning(content) {
            return Some(Self { reasoning, answer, written: content.into() });
        }

        if !opens_reasoning(prompt) {
            return None;
        }
        let reasoning = first_text(message, &REASONING_KEYS)?.trim();
        let written = format!("{reasoning}\n{CLOSE}\n\n{content}");
        Some(Self { reasoning, answer: content.trim(), written: written.into() })
    }
}
