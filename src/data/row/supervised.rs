//! Builds a row for supervised training from the columns of a record.
//!
//! Rows that are made for another kind of training are refused, since they would train the wrong replies.

use serde_json::Value;

use super::{
    cells::{Cell, Record, cell_text, filled_cell, is_null_or_empty_list, lower_case_text, parse_if_text},
    columns::{CHAT_COLUMNS, RowFormat, is_one_of, same_column_name},
    data_row::{Content, DataRow, MAX_LABEL_BYTES, PossibleLabel},
    messages::{message, pair_as_messages, parse_messages, starts_with_system_message, wrap_functions},
    part::{Part, parse_if_messages},
    prompt_and_reply::PromptAndReply,
    unknown_columns::preference_error,
};
use crate::{
    config::Columns,
    error::{Result, bail, input_error},
    text::quote,
};

/// The columns in which other tools mark a reply as good or bad.
const VOTE_COLUMNS: [&str; 3] = ["label", "kto_tag", "weight"];
/// The words that mark a reply as bad.
const BAD_VOTES: [&str; 5] = ["false", "thumbs_down", "thumbs-down", "thumbs down", "👎"];

impl DataRow {
    /// Builds a row from the columns that the config's `columns` names, or without it from the usual column names.
    pub fn from_record(record: Record, line: usize, columns: Option<&Columns>) -> Result<Self> {
        let format = format_of(&record, columns)?;
        ensure_good_reply(&record, format, columns)?;
        if columns.is_none() {
            ensure_no_preference_pair(&record, format)?;
        }

        let mut cells = Cells { record };
        let content = cells.take_content(format)?;
        let content = cells.prepend_history(content)?;
        let mut row = Self::new(content, line);

        let mut unread = cells.record;
        // A prepared file names in this column the noise that made the row's prompt.
        if let Some(ops) = unread.swap_remove("injected") {
            row.ops = serde_json::from_value(ops).unwrap_or_default();
        }
        unread.retain(|_, value| !value.is_null());
        row.unread_columns = unread.keys().map(|name| name.trim().into()).collect();

        // A text that was found only by its column's name may come with a label, which the user may mean to train.
        if matches!(row.content, Content::Text(_)) && columns.is_none() {
            row.possible_labels = possible_labels(unread);
        }
        Ok(row)
    }
}

fn format_of<'a>(record: &Record, columns: Option<&'a Columns>) -> Result<RowFormat<'a>> {
    // A table that mixes conversations and pairs has every column in every row. So the format is first looked for
    // without the columns of conversations that are empty in this row.
    let mut present = Vec::new();
    for (name, value) in record {
        let is_absent_chat = value.is_null() && is_one_of(name, &CHAT_COLUMNS);
        if !is_absent_chat {
            present.push(name.as_str());
        }
    }
    if let Some(format) = RowFormat::detect(&present, columns) {
        return Ok(format);
    }

    let names: Vec<_> = record.keys().map(String::as_str).collect();
    RowFormat::detect(&names, columns).ok_or_else(|| RowFormat::unknown_record_error(record, columns))
}

/// Refuses a row whose reply is marked as bad.
fn ensure_good_reply(record: &Record, format: RowFormat, columns: Option<&Columns>) -> Result<()> {
    if matches!(format, RowFormat::Text(_)) {
        return Ok(());
    }
    // A number may be a class as well as a vote, so it counts only in a format that votes come in.
    let takes_numbers =
        columns.is_none() && matches!(format, RowFormat::Chat(_) | RowFormat::Pair { prompt: "prompt", .. });

    for name in VOTE_COLUMNS {
        let Some((_, value)) = filled_cell(record, name) else { continue };
        // A column that is read as the prompt or the completion is no vote.
        if let RowFormat::Pair { prompt, completion } = format
            && (same_column_name(prompt, name) || same_column_name(completion, name))
        {
            continue;
        }

        let vote = lower_case_text(value);
        let is_bad_number = takes_numbers && vote.parse::<f64>().is_ok_and(|number| number <= 0.0);
        if is_bad_number || BAD_VOTES.contains(&vote.as_str()) {
            let error = input_error!(
                "its `{name}` is {value}, which marks its reply as a bad one, and training on it would teach that reply"
            );
            return Err(error.note(
                "Remove such rows, or leave them out with `bad_rows: skip`. If it means something else, rename that column.",
            ));
        }
    }
    Ok(())
}

/// Refuses a row that has the rejected side of a preference pair.
fn ensure_no_preference_pair(record: &Record, format: RowFormat) -> Result<()> {
    // Some sets of pairs repeat the chosen side as `messages`, for supervised training.
    if let RowFormat::Chat(column) = format
        && let Some((_, messages)) = filled_cell(record, column)
        && let Some((_, chosen)) = filled_cell(record, "chosen")
        && messages == chosen
    {
        return Ok(());
    }

    let filled = record.iter().filter(|(_, value)| !value.is_null());
    let names: Vec<_> = filled.map(|(name, _)| name.as_str()).collect();
    match preference_error(&names) {
        Some(error) => Err(error),
        None => Ok(()),
    }
}

/// The unread columns whose values are short enough to be labels.
fn possible_labels(unread: Record) -> Vec<PossibleLabel> {
    let mut labels = Vec::new();
    for (name, value) in unread {
        // `cell_text` needs the column's name only for its error, which is not shown.
        if let Ok(value) = cell_text(value, "")
            && value.len() <= MAX_LABEL_BYTES
        {
            labels.push(PossibleLabel { column: name.trim().into(), value });
        }
    }
    labels
}

/// A record whose values are taken out as they are used, so that those left over are the unread columns.
struct Cells {
    record: Record,
}

impl Cells {
    /// Takes a column's value, which is null if there is no such column. Two columns of that name are an error.
    fn take(&mut self, name: &str) -> Result<Value> {
        let mut found = self.record.iter_mut().filter(|(key, _)| same_column_name(key, name));
        let Some((first, value)) = found.next() else { return Ok(Value::Null) };
        let Some((second, _)) = found.next() else { return Ok(value.take()) };

        // A reader keeps a repeated name by adding a space to it.
        if first == second.trim() {
            bail!("two columns are named {}", quote(first));
        }
        bail!("{} and {} are the same column twice", quote(first), quote(second))
    }

    /// Takes a column's text, which must be there.
    fn take_text(&mut self, name: &str) -> Result<String> {
        cell_text(self.take(name)?, name)
    }

    /// Takes a column's text, unless it is missing or empty.
    fn take_optional_text(&mut self, name: &str) -> Result<Option<String>> {
        let value = self.take(name)?;
        if value.is_null() || value == "" {
            return Ok(None);
        }
        cell_text(value, name).map(Some)
    }

    fn take_content(&mut self, format: RowFormat) -> Result<Content> {
        match format {
            RowFormat::Text(column) => self.take_plain_text(column),
            RowFormat::Chat(column) => self.take_chat(column),
            RowFormat::Alpaca => self.take_alpaca(),
            RowFormat::Pair { prompt, completion } => self.take_pair(prompt, completion),
        }
    }

    /// Takes a text. A whole conversation is read as one, whatever its column is called.
    fn take_plain_text(&mut self, column: &str) -> Result<Content> {
        let value = self.take(column)?;
        if let Ok(listed @ Value::Array(_)) = parse_if_messages(value.clone(), column)
            && let Ok(part) = Part::read(listed, column)
            && part.is_whole_conversation()
            && part.ends_with_reply()
        {
            // The role is for a part that is a text, which this is not. With 0, every reply is trained.
            return self.conversation(part.into_messages("user"), 0);
        }
        cell_text(value, column).map(Content::Text)
    }

    fn take_chat(&mut self, column: &str) -> Result<Content> {
        let messages = parse_messages(self.take(column)?, column)?;
        self.conversation(messages, 0)
    }

    /// Takes the system prompt and the tools that go with these messages. The replies are trained from the message with
    /// the index `first_trained` on.
    fn conversation(&mut self, mut messages: Vec<Record>, mut first_trained: usize) -> Result<Content> {
        if let Some(system) = self.take_optional_text("system")?
            && !starts_with_system_message(&messages)
        {
            messages.insert(0, message("system", &system));
            // The index moves with its message. A 0 means that every reply is trained, and stays.
            if first_trained > 0 {
                first_trained += 1;
            }
        }
        Ok(Content::Chat { messages, tools: self.take_tools()?, first_trained })
    }

    fn take_alpaca(&mut self) -> Result<Content> {
        let mut prompt = self.take_text("instruction")?;
        if let Some(input) = self.take_optional_text("input")? {
            prompt = format!("{prompt}\n\n{input}");
        }

        let system = self.take_optional_text("system")?;
        let completion = self.take_text("output")?;
        Ok(Content::Pair { system, prompt, completion })
    }

    /// Takes a prompt and its completion, which are a conversation if either is a list of messages.
    fn take_pair(&mut self, prompt_column: &str, completion_column: &str) -> Result<Content> {
        let prompt = Cell { column: prompt_column.into(), value: self.take(prompt_column)? };
        let completion = Cell { column: completion_column.into(), value: self.take(completion_column)? };

        match PromptAndReply::read(prompt, completion)? {
            PromptAndReply::Texts { prompt, completion } => {
                Ok(Content::Pair { system: self.take_optional_text("system")?, prompt, completion })
            }
            PromptAndReply::Messages { mut prompt, reply } => {
                let first_trained = prompt.len();
                prompt.extend(reply);
                self.conversation(prompt, first_trained)
            }
        }
    }

    /// Takes the tool definitions, unless there are none.
    fn take_tools(&mut self) -> Result<Option<Value>> {
        let tools = match self.take_bare_functions()? {
            Some(functions) => wrap_functions(functions),
            None => match parse_if_text(self.take("tools")?, "tools")? {
                Value::Array(tools) => tools.into_iter().map(parse_tool).collect(),
                other => other,
            },
        };
        Ok(if is_null_or_empty_list(&tools) { None } else { Some(tools) })
    }

    /// Takes the list of bare functions that OpenAI's older form has in place of `tools`.
    fn take_bare_functions(&mut self) -> Result<Option<Value>> {
        if filled_cell(&self.record, "tools").is_some() {
            return Ok(None);
        }
        let functions = parse_if_text(self.take("functions")?, "functions")?;
        Ok(functions.is_array().then_some(functions))
    }

    /// Takes the turns of a `history` column, and puts them before a pair.
    fn prepend_history(&mut self, content: Content) -> Result<Content> {
        let Content::Pair { system, prompt, completion } = &content else { return Ok(content) };
        let Some((_, history)) = filled_cell(&self.record, "history") else { return Ok(content) };
        // A column of that name with anything else in it stays unread, and gets a warning.
        let Ok(Value::Array(turns)) = parse_if_text(history.clone(), "") else { return Ok(content) };

        // Taking the column marks it as read.
        self.take("history")?;
        if turns.is_empty() {
            return Ok(content);
        }

        let mut messages = Vec::new();
        if let Some(system) = system {
            messages.push(message("system", system));
        }
        messages.extend(history_messages(turns)?);
        messages.extend(pair_as_messages(prompt, completion));
        Ok(Content::Chat { messages, tools: self.take_tools()?, first_trained: 0 })
    }
}

/// Parses a tool's definition if it is JSON text, and otherwise leaves it as it is.
fn parse_tool(tool: Value) -> Value {
    parse_if_text(tool.clone(), "").unwrap_or(tool)
}

/// Reads the items of a `history` column, which are messages or, as in Alpaca's format, `[prompt, reply]` pairs.
fn history_messages(turns: Vec<Value>) -> Result<Vec<Record>> {
    if turns.iter().all(Value::is_object) {
        return parse_messages(turns.into(), "history");
    }

    let mut messages = Vec::new();
    for turn in turns {
        let Some([prompt, reply]) = turn.as_array().map(Vec::as_slice) else {
            bail!("`history` must be a list of [prompt, reply] pairs");
        };
        let prompt = cell_text(prompt.clone(), "history")?;
        let reply = cell_text(reply.clone(), "history")?;
        messages.extend(pair_as_messages(&prompt, &reply));
    }
    Ok(messages)
}
