//! Reads a record's prompt, where the record need not have a reply.

use super::{
    cells::{Record, filled_cell},
    columns::{RowFormat, Wanted, is_one_of, same_column_name},
    data_row::{Content, DataRow},
    messages::message,
    part::Part,
};
use crate::{config::Columns, error::Result};

/// The columns that are a part of a prompt in any format.
const CONTEXT_COLUMNS: [&str; 4] = ["system", "tools", "functions", "history"];
/// The usual names of a column that holds the right answer.
const REFERENCE_COLUMNS: [&str; 7] =
    ["completion", "answer", "solution", "ground_truth", "reference", "output", "clean"];

/// Reads a record as training would, with an empty completion, and without the columns that only training looks at.
pub fn prompt_content(record: &Record, line: usize, columns: Option<&Columns>) -> Result<Content> {
    // An `instruction` that the config names is the whole prompt. Otherwise an `input` may follow it.
    let names_instruction = columns.is_some_and(|columns| columns.prompt_column() == Some("instruction"));
    let row = match format_of(record, columns)? {
        RowFormat::Chat(column) => read_conversation(record, line, column)?,
        RowFormat::Alpaca | RowFormat::Text("instruction") if !names_instruction => read_instruction(record, line)?,
        RowFormat::Alpaca => read_prompt_column(record, line, "instruction")?,
        RowFormat::Pair { prompt, .. } | RowFormat::Text(prompt) => read_prompt_column(record, line, prompt)?,
    };
    Ok(row.content)
}

/// The format of the columns that have values, or failing that of all the columns.
fn format_of<'a>(record: &Record, columns: Option<&'a Columns>) -> Result<RowFormat<'a>> {
    let wanted = Wanted { columns, are_prompts_enough: true };
    let names: Vec<_> = record.keys().map(String::as_str).collect();
    let filled: Vec<_> = names.iter().copied().filter(|name| !record[*name].is_null()).collect();

    let format = wanted.detect(&filled).or_else(|| wanted.detect(&names));
    format.ok_or_else(|| RowFormat::unknown_record_error(record, columns))
}

fn read_conversation(record: &Record, line: usize, column: &str) -> Result<DataRow> {
    let columns = Columns { messages: Some(column.into()), ..Columns::default() };
    DataRow::from_record(with_only_prompt(record, &[column]), line, Some(&columns))
}

/// Reads the prompt of Alpaca's format.
fn read_instruction(record: &Record, line: usize) -> Result<DataRow> {
    let mut record = with_only_prompt(record, &["instruction", "input"]);
    record.insert("output".into(), "".into());
    DataRow::from_record(record, line, None)
}

/// Reads the column `prompt` as the prompt of a pair whose completion is empty.
fn read_prompt_column(record: &Record, line: usize, prompt: &str) -> Result<DataRow> {
    // The empty completion may go in any column but the prompt's.
    let completion = if same_column_name(prompt, "output") { "completion" } else { "output" };
    let mut record = with_only_prompt(record, &[prompt]);
    record.insert(completion.into(), "".into());

    let columns = Columns { prompt: Some(prompt.into()), completion: Some(completion.into()), ..Columns::default() };
    DataRow::from_record(record, line, Some(&columns))
}

/// A copy of a record with only these columns and the [`CONTEXT_COLUMNS`].
fn with_only_prompt(record: &Record, prompt_columns: &[&str]) -> Record {
    let mut kept = Record::new();
    for (name, value) in record {
        if is_one_of(name, prompt_columns) || is_one_of(name, &CONTEXT_COLUMNS) {
            kept.insert(name.clone(), value.clone());
        }
    }
    kept
}

/// Reads a row for reward training: its prompt, with its reference as the reply if it has one. No column counts as
/// unread, since a reward may use any.
pub fn prompt_with_reference(record: &Record, line: usize, columns: Option<&Columns>) -> Result<DataRow> {
    let mut content = prompt_content(record, line, columns)?;
    let reference = reference_of(record, columns);

    // Only a conversation can hold a call.
    let is_call = reference.as_ref().is_some_and(|reply| reply.contains_key("tool_calls"));
    if is_call && let Content::Pair { system, prompt, .. } = &content {
        let mut messages: Vec<_> = system.iter().map(|system| message("system", system)).collect();
        messages.push(message("user", prompt));
        content = Content::Chat { messages, tools: None, first_trained: 0 };
    }

    match &mut content {
        Content::Text(_) => {}
        Content::Pair { completion, .. } => {
            let text = reference.as_ref().and_then(|reply| reply["content"].as_str());
            *completion = text.unwrap_or_default().into();
        }
        Content::Chat { messages, first_trained, .. } => {
            // The conversation ends in exactly one trained reply: the reference, or else its own last reply, or an
            // empty one.
            let last_reply = messages.pop_if(|last| last["role"] == "assistant");
            *first_trained = messages.len();
            messages.push(reference.or(last_reply).unwrap_or_else(|| message("assistant", "")));
        }
    }
    Ok(DataRow::new(content, line))
}

/// Reads a row for a teacher. One that has only a prompt gets a blank reply, in whose place a model writes one.
///
/// A lone text is taken for a prompt, unless the config's `columns` names it as a text.
pub fn row_with_optional_reply(record: Record, line: usize, columns: Option<&Columns>) -> Result<DataRow> {
    let is_whole_row = match format_of(&record, columns)? {
        RowFormat::Chat(_) => true,
        RowFormat::Alpaca => filled_cell(&record, "output").is_some(),
        RowFormat::Pair { completion, .. } => filled_cell(&record, completion).is_some(),
        RowFormat::Text(_) => columns.is_some_and(|columns| columns.text.is_some()),
    };
    let mut row = if is_whole_row {
        DataRow::from_record(record, line, columns)?
    } else {
        DataRow::new(prompt_content(&record, line, columns)?, line)
    };

    if let Content::Chat { messages, .. } = &mut row.content
        && messages.last().is_some_and(|last| last["role"] != "assistant")
    {
        messages.push(message("assistant", ""));
    }
    Ok(row)
}

/// The right reply, from the config's completion column or else from the first of the usual ones that has a value.
fn reference_of(record: &Record, columns: Option<&Columns>) -> Option<Record> {
    let named = columns.and_then(|columns| columns.completion.as_deref());
    let (name, value) = match named.and_then(|named| filled_cell(record, named)) {
        Some(cell) => cell,
        None => REFERENCE_COLUMNS.iter().find_map(|usual| filled_cell(record, usual))?,
    };

    // Of a list of messages, the last is the answer. Any other value that is not a text, such as a list of test cases,
    // is left to the user's own reward.
    let mut last = Part::read(value.clone(), name).ok()?.into_messages("assistant").pop()?;
    let mut reply = message("assistant", last["content"].as_str()?);
    if let Some(calls) = last.shift_remove("tool_calls") {
        reply.insert("tool_calls".into(), calls);
    }
    Some(reply)
}
