//! Defines a row of training data.
//!
//! Every supported dataset format becomes one of three contents: a text, a prompt with its completion, or a
//! conversation.

use serde_json::Value;

use super::{
    cells::Record,
    messages::{function_of, is_trained_reply, message, starts_with_system_message},
};
use crate::random::Key;

/// The longest value that may be a label.
pub const MAX_LABEL_BYTES: usize = 80;

/// One example from a data file, before it is tokenized.
#[derive(Clone, Debug, PartialEq)]
pub struct DataRow {
    /// The line on which it starts, counting from 1. In a Parquet file this is the row's number.
    pub line: usize,
    /// In a preference pair, this is the chosen side.
    pub content: Content,
    pub rejected: Option<Content>,
    /// The kinds of noise from inject.yaml that made its prompt, if it comes from a prepared file.
    pub ops: Vec<String>,
    /// The names of its columns that hold a value and are not used.
    pub unread_columns: Vec<String>,
    /// For a text that was found by its column's name, the other columns that have a short value.
    pub possible_labels: Vec<PossibleLabel>,
    /// The columns that `prompt_template` names but does not require.
    pub optional_columns: Vec<OptionalColumn>,
}

/// A short value beside a text.
#[derive(Clone, Debug, PartialEq)]
pub struct PossibleLabel {
    pub column: String,
    pub value: String,
}

/// A column that a row may do without.
#[derive(Clone, Debug, PartialEq)]
pub struct OptionalColumn {
    pub name: String,
    pub is_present: bool,
}

/// What a row holds.
#[derive(Clone, Debug, PartialEq)]
pub enum Content {
    /// Plain text, all of which is trained.
    Text(String),
    /// A prompt and its completion. Only the completion is trained.
    Pair { system: Option<String>, prompt: String, completion: String },
    /// A conversation. The assistant's messages at index `first_trained` and later are trained.
    Chat { messages: Vec<Record>, tools: Option<Value>, first_trained: usize },
}

impl Content {
    /// The user's message before the last reply, or the whole of a plain text.
    pub fn input(&self) -> &str {
        match self {
            Self::Text(text) | Self::Pair { prompt: text, .. } => text,
            Self::Chat { messages, .. } => {
                // This goes backwards from the last reply.
                let mut earlier = messages.iter().rev().skip_while(|message| message["role"] != "assistant");
                let last_user_message = earlier.find(|message| message["role"] == "user");
                last_user_message.map_or("", text_of)
            }
        }
    }

    /// The last reply, or nothing for a plain text.
    pub fn reply(&self) -> &str {
        match self {
            Self::Text(_) => "",
            Self::Pair { completion, .. } => completion,
            Self::Chat { messages, .. } => {
                let last = messages.iter().rfind(|message| message["role"] == "assistant");
                last.map_or("", text_of)
            }
        }
    }

    /// The row's own system message.
    pub fn system_prompt(&self) -> Option<&str> {
        match self {
            Self::Pair { system, .. } => system.as_deref(),
            Self::Chat { messages, .. } if starts_with_system_message(messages) => Some(text_of(&messages[0])),
            Self::Chat { .. } | Self::Text(_) => None,
        }
    }

    /// The same row with another system message, or with none. A plain text can have none.
    pub fn with_system_prompt(&self, system_prompt: Option<String>) -> Option<Self> {
        let mut changed = self.clone();
        match &mut changed {
            Self::Text(_) => return None,
            Self::Pair { system, .. } => *system = system_prompt,
            Self::Chat { messages, first_trained, .. } => {
                if starts_with_system_message(messages) {
                    messages.remove(0);
                    *first_trained = first_trained.saturating_sub(1);
                }
                if let Some(system_prompt) = system_prompt {
                    messages.insert(0, message("system", &system_prompt));
                    *first_trained += 1;
                }
            }
        }
        Some(changed)
    }

    /// Changes the text of the user's first message. A plain text has none.
    pub fn edit_first_message(&mut self, edit: impl FnOnce(&str) -> String) {
        match self {
            Self::Text(_) => {}
            Self::Pair { prompt, .. } => *prompt = edit(prompt),
            Self::Chat { messages, .. } => {
                if let Some(first) = messages.iter_mut().find(|message| message["role"] == "user") {
                    let edited = edit(text_of(first));
                    first.insert("content".into(), edited.into());
                }
            }
        }
    }

    /// Whether it ends with a reply that is trained and blank.
    pub fn lacks_last_reply(&self) -> bool {
        match self {
            Self::Text(_) => false,
            Self::Pair { completion, .. } => completion.trim().is_empty(),
            Self::Chat { messages, .. } => {
                messages.last().is_some_and(|last| is_trained_reply(last) && says_nothing(last))
            }
        }
    }

    /// The tools that it offers, or null.
    pub fn tools(&self) -> &Value {
        match self {
            Self::Chat { tools: Some(tools), .. } => tools,
            _ => &Value::Null,
        }
    }

    /// The `tool_calls` of the last reply, if it has any.
    pub fn calls_of_reply(&self) -> Option<&Value> {
        let Self::Chat { messages, .. } = self else { return None };
        messages.iter().rfind(|message| message["role"] == "assistant")?.get("tool_calls")
    }

    /// Whether a mark such as `weight: 0` leaves out a reply that would be trained.
    pub fn has_marked_reply(&self) -> bool {
        let Self::Chat { messages, first_trained, .. } = self else { return false };
        messages.iter().skip(*first_trained).any(|message| message["role"] == "assistant" && !is_trained_reply(message))
    }

    /// Whether a text that would be trained is blank. A reply that only calls a tool does not count as blank.
    pub fn has_empty_reply(&self) -> bool {
        match self {
            Self::Text(reply) | Self::Pair { completion: reply, .. } => reply.trim().is_empty(),
            Self::Chat { messages, first_trained, .. } => {
                messages.iter().skip(*first_trained).any(|message| is_trained_reply(message) && says_nothing(message))
            }
        }
    }
}

fn text_of(message: &Record) -> &str {
    message["content"].as_str().unwrap_or_default()
}

/// Whether a message has a blank text and calls no tool.
fn says_nothing(message: &Record) -> bool {
    let is_blank = message["content"].as_str().is_some_and(|text| text.trim().is_empty());
    is_blank && !message.contains_key("tool_calls")
}

impl DataRow {
    /// A row with nothing but its content.
    pub fn new(content: Content, line: usize) -> Self {
        Self {
            line,
            content,
            rejected: None,
            ops: Vec::new(),
            unread_columns: Vec::new(),
            possible_labels: Vec::new(),
            optional_columns: Vec::new(),
        }
    }

    /// The same row, with only the replies after the last message of the user trained.
    pub(super) fn with_only_last_reply(mut self) -> Self {
        if let Content::Chat { messages, first_trained, .. } = &mut self.content {
            let last_user = messages.iter().rposition(|message| message["role"] == "user");
            *first_trained = (*first_trained).max(last_user.unwrap_or(0));
        }
        self
    }

    /// A hash of what the row holds, which does not depend on its place, file format or tokens. Runs store these, and
    /// they decide the validation split, so it must not change. A prompt that inject has made is no part of it.
    pub fn id(&self) -> u64 {
        let mut key = Key::default();
        match &self.content {
            Content::Text(text) => key = key.named(text),
            // The prompt is the completion with noise, or a copy of it if no op changed it.
            Content::Pair { prompt, completion, .. } if !self.ops.is_empty() || prompt == completion => {
                key = key.named(completion);
            }
            Content::Pair { system, prompt, completion } => {
                if let Some(system) = system {
                    key = key.named(system);
                }
                key = key.named(prompt).named(completion);
            }
            Content::Chat { messages, .. } => {
                for message in messages {
                    key = hash_message(key, message);
                }
            }
        }
        key.0
    }
}

/// Adds a message's text and the arguments of its tool calls to a row's id.
fn hash_message(key: Key, message: &Record) -> Key {
    let mut key = key.named(text_of(message));
    if let Some(Value::Array(calls)) = message.get("tool_calls") {
        for call in calls {
            let function = function_of(call);
            key = key.named(&function["arguments"].to_string());
        }
    }
    key
}
