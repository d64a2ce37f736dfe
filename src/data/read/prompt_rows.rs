//! Reads a data file for prediction: each row's prompt, with all its columns as they were.
//!
//! Every format that training reads will do, and so will the same without its completions. A conversation that ends with a
//! reply is asked for that reply again. A plain text is a user's turn.

use std::path::Path;

use super::{
    cells::Record,
    encode::Encoder,
    messages::message,
    preference_row::{is_pair, read_pair},
    prompt_content::prompt_content,
    prompt_template::with_built_columns,
    read::{RawRow, Reader, data_extension},
    row::Content,
};
use crate::error::{Result, input_error};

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
        let convert = |raw: RawRow, line, written: &str| {
            let columns = raw.columns();
            let built = match raw {
                RawRow::Record(record) => with_built_columns(record, self.columns.as_ref())?,
                RawRow::Line(_) => columns.clone(),
            };
            let content = match self.objective.takes_pairs() && is_pair(&built, self.columns.as_ref()) {
                true => read_pair(built, line, self.columns.as_ref())?.content,
                false => prompt_content(&built, line, self.columns.as_ref())?,
            };
            let prompt = match content {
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
}
