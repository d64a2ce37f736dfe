//! Finds what a chat template has left out of a conversation, and names it for a warning.

use serde_json::Value;

use super::reasoning::split_reasoning;
use crate::data::row::{REASONING_KEYS, Record, function_of};

/// Whether the rendered `text` lacks the name of one of these tools or tool calls.
pub fn lacks_a_function(list: &Value, text: &str) -> bool {
    for item in list.as_array().into_iter().flatten() {
        let function = function_of(item);
        if function["name"].as_str().is_some_and(|name| !text.contains(name)) {
            return true;
        }
    }
    false
}

/// Names what a `prompt` lacks of one of its messages, if anything.
pub fn omitted_from_prompt(message: &Record, prompt: &str) -> Option<&'static str> {
    if message.get("tool_calls").is_some_and(|calls| lacks_a_function(calls, prompt)) {
        return Some("a tool call");
    }
    if lacks_reasoning_field(message, prompt) {
        return Some("reasoning");
    }

    let mut content = message["content"].as_str()?;
    // Many models are meant to see their earlier replies without the reasoning.
    if message["role"] == "assistant"
        && let Some((_, answer)) = split_reasoning(content)
    {
        content = answer;
    }
    omitted_content(message, content, prompt)
}

/// Names what the `rendered` reply lacks of its message's texts, if anything. A lost tool call is an error elsewhere.
pub fn omitted_from_reply(message: &Record, rendered: &str) -> Option<&'static str> {
    let content = message["content"].as_str()?;
    let (reasoning, answer) = split_reasoning(content).unwrap_or(("", content));
    if lacks_reasoning_field(message, rendered) || !has_all_of(reasoning, rendered) {
        return Some("reasoning");
    }
    omitted_content(message, answer, rendered)
}

fn lacks_reasoning_field(message: &Record, text: &str) -> bool {
    let mut fields = REASONING_KEYS.iter().filter_map(|key| message.get(*key)?.as_str());
    fields.any(|reasoning| !has_all_of(reasoning, text))
}

/// Names a message, or a part of it, if the rendered `text` does not have all of its `content`.
fn omitted_content(message: &Record, content: &str, text: &str) -> Option<&'static str> {
    if has_all_of(content, text) {
        return None;
    }

    let [whole, part] = match message["role"].as_str() {
        Some("user") => ["a user message", "a part of a user message"],
        Some("assistant") => ["an assistant message", "a part of an assistant message"],
        Some("tool") => ["a tool's result", "a part of a tool's result"],
        _ => ["the system message", "a part of the system message"],
    };
    // The message counts as partly there if its first or its last piece is.
    let ends = [pieces(content).next(), pieces(content).last()];
    let has_an_end = ends.into_iter().flatten().any(|piece| text.contains(piece));
    Some(if has_an_end { part } else { whole })
}

/// Whether the rendered `text` has all the pieces of `given`, in order. Templates trim, indent and escape, so anything
/// may stand between two pieces.
fn has_all_of(given: &str, mut text: &str) -> bool {
    if text.contains(given.trim()) {
        return true;
    }

    for piece in pieces(given) {
        let Some((_, after)) = text.split_once(piece) else { return false };
        text = after;
    }
    true
}

/// A text's words, and each of its other characters that can be seen.
fn pieces(text: &str) -> impl Iterator<Item = &str> {
    let mut rest = text;
    std::iter::from_fn(move || {
        rest = rest.trim_start_matches(|letter: char| letter.is_whitespace() || letter.is_control());
        let first = rest.chars().next()?;
        let end_of_word = rest.find(|letter: char| !letter.is_alphanumeric()).unwrap_or(rest.len());
        // If `first` is not part of a word, `end_of_word` is 0, and the piece is that one character.
        let (piece, after) = rest.split_at(end_of_word.max(first.len_utf8()));
        rest = after;
        Some(piece)
    })
}
