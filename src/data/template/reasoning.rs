//! Keeps a reply's reasoning in what is trained.
//!
//! Templates of reasoning models often remove `<think>…</think>` from every reply, since earlier replies are shown to the
//! model without it. The reply that is being trained must have it, or the model would learn to answer without thinking.

use super::{cells::Record, messages::REASONING_KEYS};
use crate::error::{Error, Result, input_error};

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
    prompt.trim_end().ends_with(OPEN) && !reply.contains(CLOSE)
}

/// The text to train after `prompt`, where the template has `rendered` the message. Reasoning that it has dropped is put
/// back, if the message or the prompt shows how it is to be written.
pub fn complete_reply(prompt: &str, rendered: &str, message: &Record) -> Result<String> {
    let is_open = prompt.trim_end().ends_with(OPEN);
    let after_prompt =
        |text: &str| text.trim_start().strip_prefix(OPEN).filter(|_| is_open).map_or(text, str::trim_start).to_owned();
    let content = message["content"].as_str().unwrap_or_default();
    let in_own_field = REASONING_KEYS.iter().find_map(|key| message.get(*key)?.as_str()).filter(|_| is_open);
    let (reasoning, answer, written) = match (content.rsplit_once(CLOSE), in_own_field) {
        (Some((reasoning, answer)), _) => (reasoning.trim_start().trim_start_matches(OPEN), answer, content.into()),
        (None, Some(reasoning)) => (reasoning, content, format!("{}\n{CLOSE}\n\n{content}", reasoning.trim())),
        (None, None) => return Ok(after_prompt(rendered)),
    };
    if rendered.contains(CLOSE) && rendered.contains(reasoning.trim()) || reasoning.trim().is_empty() && !is_open {
        return Ok(after_prompt(rendered));
    }
    let Some((before, after)) = rendered.split_once(answer.trim()) else { return Ok(after_prompt(rendered)) };
    // The template has written the reasoning in a way of its own.
    if before.contains(reasoning.trim()) && !reasoning.trim().is_empty() {
        return Ok(after_prompt(rendered));
    }
    if prompt.trim_end().ends_with(CLOSE) {
        return Err(thinking_is_off());
    }
    let before = before.replace(OPEN, "").replace(CLOSE, "");
    Ok([before.trim_start(), after_prompt(&written).trim_end(), after].concat())
}
