//! Defines a row of training data, and builds one from the columns of a record.
//!
//! Every supported dataset format becomes one of three contents: a text, a prompt with its completion, or a
//! conversation. Messages in the OpenAI and ShareGPT styles are normalized here to the form that chat templates expect.

use serde_json::{Map, Value, json};

use super::columns::{CHAT_COLUMNS, RowFormat, same_column_name};
use crate::{
    config::Columns,
    error::{Result, bail, input_error},
    text::quote,
};

/// A JSON object with its keys in order: either a row's columns as a file gives them, or one chat message.
pub type Record = Map<String, Value>;

/// The keys that may hold a message's text: OpenAI's, then ShareGPT's.
pub const CONTENT_KEYS: [&str; 2] = ["content", "value"];

/// One example from a data file, before it is tokenized.
#[derive(Clone, Debug, PartialEq)]
pub struct Row {
    /// The line on which it starts, counting from 1. In a Parquet file this is the row's number.
    pub line: usize,
    pub content: Content,
    /// The inject ops that made its prompt, if it comes from a prepared file.
    pub ops: Vec<String>,
    /// The names of its columns that hold a value and are not used.
    pub unread_columns: Vec<String>,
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
    /// Whether a text that would be trained is blank. A reply that only calls a tool does not count as blank.
    pub fn has_empty_reply(&self) -> bool {
        let is_empty = |reply: &Record| {
            reply["content"].as_str().is_some_and(|text| text.trim().is_empty()) && !reply.contains_key("tool_calls")
        };
        match self {
            Self::Text(reply) | Self::Pair { completion: reply, .. } => reply.trim().is_empty(),
            Self::Chat { messages, .. } => {
                messages.iter().any(|message| is_trained_reply(message) && is_empty(message))
            }
        }
    }
}

/// Whether a message is the assistant's and has not been excluded from the loss by OpenAI's `weight: 0`.
pub fn is_trained_reply(message: &Record) -> bool {
    message["role"] == "assistant" && message.get("weight").and_then(Value::as_f64) != Some(0.0)
}

impl Row {
    /// Builds a row from the columns that the config's `columns` names, or without it from the usual column names.
    pub fn from_record(record: Record, line: usize, columns: Option<&Columns>) -> Result<Self> {
        let names: Vec<_> = record.keys().map(String::as_str).collect();
        // A table that mixes conversations and pairs has every column in every row.
        let is_absent =
            |name: &&str| record[*name].is_null() && CHAT_COLUMNS.iter().any(|chat| same_column_name(name, chat));
        let present: Vec<_> = names.iter().copied().filter(|name| !is_absent(name)).collect();
        let format = RowFormat::detect(&present, columns).or_else(|| RowFormat::detect(&names, columns));
        let format = format.ok_or_else(|| RowFormat::unknown_columns_error(&names, columns))?;
        let mut cells = Cells(record);
        let content = match format {
            RowFormat::Text(column) => Content::Text(cells.required(column)?),
            RowFormat::Chat(column) => {
                let system_message = cells.optional("system")?.map(|system| message("system", &system));
                let mut messages = parse_messages(cells.take(column)?, column)?;
                messages.splice(
                    0..0,
                    system_message.filter(|_| messages.first().is_none_or(|first| first["role"] != "system")),
                );
                Content::Chat { messages, tools: cells.tools()?, first_trained: 0 }
            }
            RowFormat::Alpaca => {
                let parts = [Some(cells.required("instruction")?), cells.optional("input")?];
                let prompt = parts.into_iter().flatten().collect::<Vec<_>>().join("\n\n");
                Content::Pair { system: cells.optional("system")?, prompt, completion: cells.required("output")? }
            }
            RowFormat::Pair(prompt, completion) => match (cells.take(prompt)?, cells.take(completion)?) {
                (prompt_value @ Value::Array(_), completion_value) => {
                    let prompt_value = parse_messages(prompt_value, prompt)?;
                    let completion_value = match completion_value {
                        Value::String(reply) => vec![message("assistant", &reply)],
                        other => parse_messages(other, completion)?,
                    };
                    Content::Chat {
                        first_trained: prompt_value.len(),
                        messages: [prompt_value, completion_value].concat(),
                        tools: cells.tools()?,
                    }
                }
                (prompt_value, completion_value) => Content::Pair {
                    system: cells.optional("system")?,
                    prompt: cell_text(prompt_value, prompt)?,
                    completion: cell_text(completion_value, completion)?,
                },
            },
        };
        let ops = cells.0.swap_remove("injected").and_then(|ops| serde_json::from_value(ops).ok()).unwrap_or_default();
        let unread_columns =
            cells.0.into_iter().filter(|(_, value)| !value.is_null()).map(|(name, _)| name.trim().into()).collect();
        Ok(Self { line, content, ops, unread_columns })
    }
}

/// A record whose values are taken out as they are used, so that those left over are the unread columns.
struct Cells(Record);

impl Cells {
    /// Takes a column's value, which is null if there is no such column. Two columns of that name are an error.
    fn take(&mut self, name: &str) -> Result<Value> {
        let mut found = self.0.iter_mut().filter(|(key, _)| same_column_name(key, name));
        match (found.next(), found.next()) {
            (Some((first, _)), Some((second, _))) if first == second.trim() => {
                bail!("two columns are named {}", quote(first))
            }
            (Some((first, _)), Some((second, _))) => {
                bail!("{} and {} are the same column twice", quote(first), quote(second))
            }
            (found, _) => Ok(found.map(|(_, value)| value.take()).unwrap_or_default()),
        }
    }

    /// Takes a column's text, which must be there.
    fn required(&mut self, name: &str) -> Result<String> {
        cell_text(self.take(name)?, name)
    }

    /// Takes a column's text, unless it is missing or empty.
    fn optional(&mut self, name: &str) -> Result<Option<String>> {
        let value = Some(self.take(name)?).filter(|value| !value.is_null() && value != "");
        value.map(|value| cell_text(value, name)).transpose()
    }

    /// Takes the tool definitions, unless there are none.
    fn tools(&mut self) -> Result<Option<Value>> {
        let tools = without_nulls(parse_if_text(self.take("tools")?, "tools")?);
        Ok(Some(tools).filter(|tools| !tools.is_null() && *tools != json!([])))
    }
}

/// Converts a string, number or boolean to text. `name` is the column or key, for the error.
fn cell_text(value: Value, name: &str) -> Result<String> {
    match value {
        Value::String(text) => Ok(text),
        Value::Number(_) | Value::Bool(_) => Ok(value.to_string()),
        Value::Null => bail!("{} is empty", quote(name)),
        Value::Array(_) | Value::Object(_) => {
            bail!("{} must be text, but is a list, an object or binary data", quote(name))
        }
    }
}

/// Parses a string as JSON, and returns any other value as it is. Tables and some APIs hold nested values as JSON text.
fn parse_if_text(value: Value, name: &str) -> Result<Value> {
    match value {
        Value::String(text) if text.trim().is_empty() => Ok(Value::Null),
        Value::String(text) => serde_json::from_str(&text)
            .map_err(|error| input_error!("{} is text that is not JSON: {error}", quote(name))),
        other => Ok(other),
    }
}

/// Removes null fields at every depth. Parquet gives every row every field, and a chat template treats a null field
/// differently from a missing one.
fn without_nulls(value: Value) -> Value {
    match value {
        Value::Object(fields) => fields
            .into_iter()
            .filter(|(_, value)| !value.is_null())
            .map(|(key, value)| (key, without_nulls(value)))
            .collect(),
        Value::Array(items) => items.into_iter().map(without_nulls).collect(),
        other => other,
    }
}

/// A chat message with only a role and a text.
pub fn message(role: &str, content: &str) -> Record {
    Record::from_iter([("role".into(), role.into()), ("content".into(), content.into())])
}

/// Reads a column's value as a list of chat messages.
fn parse_messages(value: Value, column: &str) -> Result<Vec<Record>> {
    let Value::Array(turns) = without_nulls(parse_if_text(value, column)?) else {
        bail!("{} must be a list of messages", quote(column))
    };
    turns
        .into_iter()
        .zip(1..)
        .map(|(given, number)| normalize_message(given).map_err(|error| error.within(format_args!("message {number}"))))
        .collect()
}

/// Converts a message to the form that chat templates expect: a known role, text content, and tool calls whose
/// arguments are parsed. Its other fields are kept.
fn normalize_message(given: Value) -> Result<Record> {
    let Value::Object(mut fields) = given else { bail!("it must be an object with `role` and `content`") };
    let mut take = |names: [&str; 2]| names.iter().find_map(|name| fields.shift_remove(*name));
    let role = cell_text(take(["role", "from"]).unwrap_or_default(), "role")?;
    let content = take(CONTENT_KEYS);
    // OpenAI's older form of a tool call.
    if let Some(call) = fields.shift_remove("function_call") {
        fields.insert("tool_calls".into(), json!([{"type": "function", "function": call}]));
    }
    let role = match role.trim().to_lowercase().as_str() {
        "user" | "human" => "user",
        "assistant" | "gpt" | "model" => "assistant",
        "system" => "system",
        "developer" => "developer",
        "tool" | "function" | "ipython" | "observation" => "tool",
        _ => bail!("unknown role {}; there are system, user, assistant, tool", quote(&role)),
    };
    let content = match content {
        Some(Value::Array(parts)) => {
            let part = |part: &Value| {
                part.as_str()
                    .or(part["text"].as_str())
                    .map(String::from)
                    .ok_or_else(|| input_error!("it has a part that is not text"))
            };
            parts.iter().map(part).collect::<Result<String>>()?
        }
        None if fields.contains_key("tool_calls") => String::new(),
        other => cell_text(other.unwrap_or_default(), "content")?,
    };
    if fields.get("tool_calls") == Some(&json!([])) {
        fields.shift_remove("tool_calls");
    }
    for call in fields.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten() {
        let place = if call.get("function").is_some() { "/function/arguments" } else { "/arguments" };
        if let Some(arguments) = call.pointer_mut(place) {
            *arguments = Some(parse_if_text(arguments.take(), "arguments")?)
                .filter(|value| !value.is_null())
                .unwrap_or(json!({}));
        }
    }
    Ok(message(role, &content).into_iter().chain(fields).collect())
}
