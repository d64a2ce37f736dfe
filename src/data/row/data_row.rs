//! Defines a row of training data, and builds one from the columns of a record.
//!
//! Every supported dataset format becomes one of three contents: a text, a prompt with its completion, or a
//! conversation. Rows that are made for another kind of training are refused, since they would train the wrong replies.

use serde_json::{Value, json};

use super::{
    cells::{Record, cell_text, parse_if_text},
    columns::{CHAT_COLUMNS, RowFormat, preference_error, same_column_name},
    messages::{is_trained_reply, message, parse_messages, wrap_functions},
};
use crate::{
    config::Columns,
    error::{Result, bail, input_error},
    random::Key,
    text::quote,
};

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
    /// For a text that was found by its column's name, the other columns that have a short value, with that value.
    pub possible_labels: Vec<(String, String)>,
    /// The columns that `prompt_template` names but does not require, each with whether the row has it.
    pub optional_columns: Vec<(String, bool)>,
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
                let mut earlier = messages.iter().rev().skip_while(|message| message["role"] != "assistant");
                let last_user_message = earlier.find(|message| message["role"] == "user");
                last_user_message.and_then(|message| message["content"].as_str()).unwrap_or_default()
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
                last.and_then(|message| message["content"].as_str()).unwrap_or_default()
            }
        }
    }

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

impl DataRow {
    /// A line of a text file.
    pub fn of_text(text: &str, line: usize) -> Self {
        Self {
            line,
            content: Content::Text(text.into()),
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
        let key = Key::default();
        let with_message = |key: Key, message: &Record| {
            let key = key.named(message["content"].as_str().unwrap_or_default());
            let calls = message.get("tool_calls").and_then(Value::as_array).into_iter().flatten();
            calls.fold(key, |key, call| key.named(&call.get("function").unwrap_or(call)["arguments"].to_string()))
        };
        match &self.content {
            Content::Text(text) => key.named(text),
            Content::Pair { prompt, completion, .. } if !self.ops.is_empty() || prompt == completion => {
                key.named(completion)
            }
            Content::Pair { system, prompt, completion } => {
                system.iter().chain([prompt, completion]).fold(key, |key, text| key.named(text))
            }
            Content::Chat { messages, .. } => messages.iter().fold(key, with_message),
        }
        .0
    }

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
        cells.ensure_supervised(format, columns.is_some())?;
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
        let content = cells.with_history(content)?;
        let ops = cells.0.swap_remove("injected").and_then(|ops| serde_json::from_value(ops).ok()).unwrap_or_default();
        cells.0.retain(|_, value| !value.is_null());
        let unread_columns = cells.0.keys().map(|name| name.trim().into()).collect();
        let short_text = |(name, value): (String, Value)| {
            Some((name.trim().into(), cell_text(value, "").ok().filter(|text| text.len() <= MAX_LABEL_BYTES)?))
        };
        let may_have_labels = matches!(content, Content::Text(_)) && columns.is_none();
        let possible_labels = cells.0.into_iter().filter(|_| may_have_labels).filter_map(short_text).collect();
        Ok(Self { line, content, rejected: None, ops, unread_columns, possible_labels, optional_columns: Vec::new() })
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
        // OpenAI's older form lists bare functions.
        let functions = if self.get("tools").is_some() { Value::Null } else { self.take("functions")? };
        if let functions @ Value::Array(_) = parse_if_text(functions, "functions")? {
            return Ok(Some(wrap_functions(functions)).filter(|tools| *tools != json!([])));
        }
        let tools = match parse_if_text(self.take("tools")?, "tools")? {
            Value::Array(tools) => {
                tools.into_iter().map(|tool| parse_if_text(tool.clone(), "").unwrap_or(tool)).collect()
            }
            other => other,
        };
        Ok(Some(tools).filter(|tools| !tools.is_null() && *tools != json!([])))
    }

    /// Puts the turns of a `history` column, which Alpaca's format has as `[prompt, reply]` pairs, before a pair.
    fn with_history(&mut self, content: Content) -> Result<Content> {
        let Content::Pair { system, prompt, completion } = &content else { return Ok(content) };
        // A column of that name with anything else in it stays unread, and gets a warning.
        let Some(Ok(Value::Array(turns))) = self.get("history").map(|value| parse_if_text(value.clone(), "")) else {
            return Ok(content);
        };
        self.take("history")?;
        if turns.is_empty() {
            return Ok(content);
        }
        let mut messages: Vec<_> = system.iter().map(|system| message("system", system)).collect();
        if turns.iter().all(Value::is_object) {
            messages.extend(parse_messages(turns.into(), "history")?);
        } else {
            for turn in turns {
                let Some([prompt, reply]) = turn.as_array().map(Vec::as_slice) else {
                    bail!("`history` must be a list of [prompt, reply] pairs")
                };
                let [prompt, reply] = [prompt, reply].map(|text| cell_text(text.clone(), "history"));
                messages.extend([message("user", &prompt?), message("assistant", &reply?)]);
            }
        }
        messages.extend([message("user", prompt), message("assistant", completion)]);
        Ok(Content::Chat { messages, tools: self.tools()?, first_trained: 0 })
    }

    /// A column's value, unless it is missing or null.
    fn get(&self, name: &str) -> Option<&Value> {
        self.0.iter().find(|(key, value)| same_column_name(key, name) && !value.is_null()).map(|(_, value)| value)
    }

    /// Refuses a row whose reply is marked as bad, and a preference pair unless `columns` has chosen one side of it.
    fn ensure_supervised(&self, format: RowFormat, has_columns: bool) -> Result<()> {
        let is_read = |name: &str| matches!(format, RowFormat::Pair(a, b) if same_column_name(a, name) || same_column_name(b, name));
        // A number may be a class as well as a vote, so it counts only in a format that votes come in.
        let takes_votes = !has_columns && matches!(format, RowFormat::Chat(_) | RowFormat::Pair("prompt", _));
        let is_bad = |value: &Value| {
            let text = value.as_str().map_or_else(|| value.to_string(), |text| text.trim().to_lowercase());
            ["false", "thumbs_down", "thumbs-down", "thumbs down", "👎"].contains(&text.as_str())
                || takes_votes && text.parse::<f64>().is_ok_and(|number| number <= 0.0)
        };
        let vote = |name| Some((name, self.get(name).filter(|value| !is_read(name) && is_bad(value))?));
        if let Some((name, value)) =
            ["label", "kto_tag", "weight"].into_iter().find_map(vote).filter(|_| !matches!(format, RowFormat::Text(_)))
        {
            let error = input_error!(
                "its `{name}` is {value}, which marks its reply as a bad one, and training on it would teach that reply"
            );
            return Err(error.note(
                "Remove such rows, or leave them out with `bad_rows: skip`. If it means something else, rename that column.",
            ));
        }
        // Some sets of pairs repeat the chosen side as `messages`, for supervised training.
        let has_chosen_as_chat = matches!(format, RowFormat::Chat(column) if self.get(column).is_some() && self.get(column) == self.get("chosen"));
        let present: Vec<_> =
            self.0.iter().filter(|(_, value)| !value.is_null()).map(|(name, _)| name.as_str()).collect();
        preference_error(&present).filter(|_| !has_columns && !has_chosen_as_chat).map_or(Ok(()), Err)
    }
}
