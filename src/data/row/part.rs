//! Reads a prompt or a reply, which is a text or a list of messages.
//!
//! A table can hold messages only as text, in JSON or in Python's notation. A reply may be such a text for other
//! reasons, so only one that has the keys and the roles of messages is taken for them.

use serde_json::Value;

use super::{
    cells::{Record, cell_text},
    messages::{CONTENT_KEYS, ROLE_KEYS, message, parse_messages, usual_role},
    python_literal::parse_python_start,
};
use crate::{
    error::{Result, bail},
    text::quote,
};

/// A prompt, or a reply to it.
#[derive(Clone)]
pub enum Part {
    Text(String),
    Messages(Vec<Record>),
}

impl Part {
    /// Reads a column's value. Messages are a list, one object, or a list under `messages`.
    pub fn read(value: Value, column: &str) -> Result<Self> {
        let messages = match parse_if_messages(value, column)? {
            Value::Object(mut inner) if inner.contains_key("messages") => inner["messages"].take(),
            list @ Value::Array(_) => list,
            single if role_of(&single).is_some() => Value::Array(vec![single]),
            other => return cell_text(other, column).map(Self::Text),
        };
        parse_messages(messages, column).map(Self::Messages)
    }

    pub fn is_text(&self) -> bool {
        matches!(self, Self::Text(_))
    }

    /// Whether it is messages that begin with another turn than the assistant's, and so have a prompt in them.
    pub fn is_whole_conversation(&self) -> bool {
        match self {
            Self::Text(_) => false,
            Self::Messages(messages) => messages.first().is_some_and(|first| first["role"] != "assistant"),
        }
    }

    /// Whether it is messages, of which the last is the assistant's.
    pub fn ends_with_reply(&self) -> bool {
        match self {
            Self::Text(_) => false,
            Self::Messages(messages) => messages.last().is_some_and(|last| last["role"] == "assistant"),
        }
    }

    /// Its messages. A text becomes one message with this role.
    pub fn into_messages(self, role: &str) -> Vec<Record> {
        match self {
            Self::Text(text) => vec![message(role, &text)],
            Self::Messages(messages) => messages,
        }
    }

    pub fn into_value(self) -> Value {
        match self {
            Self::Text(text) => text.into(),
            Self::Messages(messages) => messages.into(),
        }
    }
}

/// Whether two messages say the same, whatever other fields they have.
pub fn is_same_turn(a: &Record, b: &Record) -> bool {
    a["role"] == b["role"] && a["content"].as_str().map(str::trim) == b["content"].as_str().map(str::trim)
}

/// Parses a text that is wholly messages, and returns any other value as it is.
pub fn parse_if_messages(value: Value, column: &str) -> Result<Value> {
    let Some(text) = value.as_str() else { return Ok(value) };
    if !text.trim_start().starts_with(['[', '{']) {
        return Ok(value);
    }

    match parse_python_start(text) {
        Ok((parsed, rest)) if rest.trim().is_empty() && holds_messages(&parsed) => Ok(parsed),
        // A spreadsheet cuts a long cell short, and what is left must not be trained with its brackets.
        Err(cause) if begins_as_messages(text) => bail!("{} begins as a list of messages, but {cause}", quote(column)),
        _ => Ok(value),
    }
}

/// Whether a value has the keys of messages, and a known role among them.
pub fn holds_messages(value: &Value) -> bool {
    let items = match value.get("messages").unwrap_or(value) {
        Value::Array(items) => items.as_slice(),
        single => std::slice::from_ref(single),
    };
    items.iter().all(is_message) && items.iter().filter_map(role_of).any(|role| usual_role(role).is_some())
}

fn is_message(value: &Value) -> bool {
    let mut keys = CONTENT_KEYS.iter().chain(&["tool_calls", "function_call"]);
    role_of(value).is_some() && keys.any(|key| value.get(key).is_some())
}

fn role_of(value: &Value) -> Option<&str> {
    ROLE_KEYS.iter().find_map(|key| value[key].as_str())
}

/// Whether a text opens a list of objects with a message's key, and has a role in quotes somewhere.
fn begins_as_messages(text: &str) -> bool {
    // Split at its quotation marks, `[{'role': 'user'` gives the brackets, then the first key, and later the role.
    let mut pieces = text.split(['\'', '"']);
    let brackets: String = pieces.next().unwrap_or_default().split_whitespace().collect();
    let first_key = pieces.next().unwrap_or_default();

    let is_key = ROLE_KEYS.contains(&first_key) || CONTENT_KEYS.contains(&first_key);
    brackets == "[{" && is_key && pieces.any(|piece| usual_role(piece).is_some())
}
