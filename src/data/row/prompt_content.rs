//! Reads a record's prompt, where the record need not have a reply.

use super::{
    cells::{Record, cell_text},
    columns::{RowFormat, Wanted, same_column_name},
    messages::message,
    row::{Content, DataRow},
};
use crate::{config::Columns, error::Result};

/// The columns that are a part of a prompt in any format.
const CONTEXT_COLUMNS: [&str; 4] = ["system", "tools", "functions", "history"];
/// The usual names of a column that holds the right answer.
const REFERENCE_COLUMNS: [&str; 7] =
    ["completion", "answer", "solution", "ground_truth", "reference", "output", "clean"];

/// Reads a record as training would, with an empty completion, and without the columns that only training looks at.
pub fn prompt_content(record: &Record, line: usize, columns: Option<&Columns>) -> Result<Content> {
    let names: Vec<_> = record.keys().map(String::as_str).collect();
    let filled: Vec<_> = names.iter().copied().filter(|name| !record[*name].is_null()).collect();
    let wanted = Wanted { columns, only_prompts: true };
    let format = wanted.detect(&filled).or_else(|| wanted.detect(&names));
    let only = |own: &[&str]| -> Record {
        let is_read = |name: &str| own.iter().chain(&CONTEXT_COLUMNS).any(|read| same_column_name(name, read));
        record.iter().filter(|(name, _)| is_read(name)).map(|(name, value)| (name.clone(), value.clone())).collect()
    };
    let is_named = columns.is_some_and(|columns| columns.prompt_column() == Some("instruction"));
    let (mut own, prompt) = match format.ok_or_else(|| RowFormat::unknown_columns_error(&names, wanted.columns))? {
        RowFormat::Chat(column) => {
            let named = Columns { messages: Some(column.into()), ..Columns::default() };
            return Ok(DataRow::from_record(only(&[column]), line, Some(&named))?.content);
        }
        RowFormat::Alpaca | RowFormat::Text("instruction") if !is_named => (only(&["instruction", "input"]), None),
        RowFormat::Alpaca => (only(&["instruction"]), Some("instruction")),
        RowFormat::Pair(prompt, _) | RowFormat::Text(prompt) => (only(&[prompt]), Some(prompt)),
    };
    let completion =
        if prompt.is_some_and(|prompt| same_column_name(prompt, "output")) { "completion" } else { "output" };
    own.insert(completion.into(), "".into());
    let columns = prompt.map(|prompt| Columns {
        prompt: Some(prompt.into()),
        completion: Some(completion.into()),
        ..Columns::default()
    });
    Ok(DataRow::from_record(own, line, columns.as_ref())?.content)
}

/// Reads a row for reward training: its prompt, with its reference as the reply if it has one. No column counts as unread,
/// since a reward may use any.
pub fn prompt_with_reference(record: Record, line: usize, columns: Option<&Columns>) -> Result<DataRow> {
    let mut content = prompt_content(&record, line, columns)?;
    let named = columns.and_then(|columns| columns.completion.as_deref());
    let value_of = |wanted| record.iter().find(|(name, value)| same_column_name(name, wanted) && !value.is_null());
    // A value that is not a text, such as a list of test cases, is left to the user's own reward.
    let reference =
        named.into_iter().chain(REFERENCE_COLUMNS).find_map(value_of).and_then(|(name, value)| match value {
            serde_json::Value::Array(messages) => messages.last()?["content"].as_str().map(String::from),
            other => cell_text(other.clone(), name).ok(),
        });
    match &mut content {
        Content::Text(_) => {}
        Content::Pair { completion, .. } => *completion = reference.unwrap_or_default(),
        Content::Chat { messages, first_trained, .. } => {
            let own = messages.pop_if(|last| last["role"] == "assistant");
            *first_trained = messages.len();
            messages
                .extend(reference.map(|text| message("assistant", &text)).or(own).or(Some(message("assistant", ""))));
        }
    }
    Ok(DataRow { content, ..DataRow::of_text("", line) })
}
