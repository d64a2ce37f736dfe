//! Reads a data file for prediction: each row's prompt, with all its columns as they were.
//!
//! Every format that training reads will do, and so will the same without its completions. A conversation that ends with a
//! reply is asked for that reply again. A plain text is a user's turn.

use std::path::Path;

use super::{
    cells::Record,
    columns::{RowFormat, Wanted, same_column_name},
    encode::Encoder,
    messages::message,
    read::{Reader, Source, data_extension},
    row::{Content, Row},
};
use crate::{
    config::Columns,
    error::{Result, input_error},
};

/// The columns that are a part of a prompt in any format.
const CONTEXT_COLUMNS: [&str; 4] = ["system", "tools", "functions", "history"];

pub struct PromptRow {
    /// The row as its file has it. A line of a text file has the one column `text`.
    pub columns: Record,
    pub prompt: Vec<u32>,
}

/// The JSON reader has made a text of each number. This takes the values of the `written` object again, except for a
/// whole number that is too long to keep its digits.
pub(super) fn written_columns(mut columns: Record, file: &Path, written: &str) -> Record {
    if !matches!(data_extension(file), Some("jsonl" | "ndjson" | "json")) {
        return columns;
    }
    for (name, value) in serde_json::from_str::<Record>(written).unwrap_or_default() {
        let is_whole =
            columns.get(&name).and_then(|text| text.as_str()).is_some_and(|text| !text.contains(['.', 'e', 'E']));
        if !(value.is_f64() && is_whole) {
            columns.insert(name, value);
        }
    }
    columns
}

impl Reader {
    /// Calls `on_row` as [`Self::read`] does. A prompt of more than `limit` tokens makes its row a bad one.
    pub fn read_prompts(
        &self,
        path: &Path,
        encoder: &Encoder,
        limit: usize,
        on_row: &mut dyn FnMut(Result<PromptRow>, f64) -> Result<bool>,
    ) -> Result<()> {
        let convert = |source: Source, line, written: &str| {
            let columns = source.columns();
            let prompt = match self.content(&columns, line)? {
                Content::Text(text) | Content::Pair { system: None, prompt: text, .. } => {
                    encoder.prompt_within(&text, limit)
                }
                Content::Pair { system: Some(system), prompt, .. } => {
                    encoder.conversation_prompt(vec![message("system", &system), message("user", &prompt)], None, limit)
                }
                Content::Chat { mut messages, tools, .. } => {
                    messages.pop_if(|last| last["role"] == "assistant");
                    encoder.conversation_prompt(messages, tools.as_ref(), limit)
                }
            };
            let prompt =
                prompt?.ok_or_else(|| input_error!("the prompt is longer than the model's context, {limit} tokens"))?;
            Ok(PromptRow { columns: written_columns(columns, path, written), prompt })
        };
        self.read_as(path, true, convert, on_row)
    }

    /// Reads a record as training would, with an empty completion, and without the columns that only training looks at.
    fn content(&self, record: &Record, line: usize) -> Result<Content> {
        let names: Vec<_> = record.keys().map(String::as_str).collect();
        let filled: Vec<_> = names.iter().copied().filter(|name| !record[*name].is_null()).collect();
        let wanted = Wanted { columns: self.columns.as_ref(), only_prompts: true };
        let format = wanted.detect(&filled).or_else(|| wanted.detect(&names));
        let only = |own: &[&str]| -> Record {
            let is_read = |name: &str| own.iter().chain(&CONTEXT_COLUMNS).any(|read| same_column_name(name, read));
            record.iter().filter(|(name, _)| is_read(name)).map(|(name, value)| (name.clone(), value.clone())).collect()
        };
        let is_named = self.columns.as_ref().is_some_and(|columns| columns.prompt.as_deref() == Some("instruction"));
        let (mut own, prompt) = match format.ok_or_else(|| RowFormat::unknown_columns_error(&names, wanted.columns))? {
            RowFormat::Chat(column) => return Ok(Row::from_record(only(&[column]), line, None, false)?.content),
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
            text: None,
        });
        Ok(Row::from_record(own, line, columns.as_ref(), false)?.content)
    }
}
