//! Reads a data file for prediction: each row's prompt, with all its columns as they were.
//!
//! Every format that training reads will do, and so will the same without its completions. A conversation that ends
//! with a reply is asked for that reply again. A plain text is a user's message, and so is a prompt that is not in the
//! columns of the `prompt_template`.

use std::{ops::ControlFlow, path::Path};

use super::{
    reader::{RawRow, Reader, Replies},
    written::written_columns,
};
use crate::{
    data::{
        reply::Tool,
        row::{Content, Record, has_template_columns, is_pair, message, prompt_content, read_pair, with_built_columns},
        template::TemplateInput,
        tokens::Encoder,
    },
    error::{Result, bail},
};

pub struct PromptRow {
    /// The row as its file has it. A line of a text file has the one column `text`.
    pub columns: Record,
    pub prompt: Vec<u32>,
    /// The tools that the row offers.
    pub tools: Vec<Tool>,
}

impl Reader {
    /// Calls `on_row` as [`Self::read`] does. A prompt of more than `limit` tokens makes its row a bad one.
    pub fn read_prompts(
        &self,
        path: &Path,
        encoder: &Encoder,
        limit: usize,
        on_row: &mut dyn FnMut(Result<PromptRow>, f64) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        self.read_as(
            path,
            Replies::Optional,
            |raw, line, source_text| {
                let columns = written_columns(raw.columns(), path, source_text);
                let content = self.content_to_predict(raw, line, encoder)?;
                let tools = match &content {
                    Content::Chat { tools: Some(tools), .. } => Tool::all_in(tools),
                    _ => Vec::new(),
                };
                let prompt = encode_prompt(content, encoder, limit)?;
                Ok(PromptRow { columns, prompt, tools })
            },
            on_row,
        )
    }

    /// What a row asks of the model.
    fn content_to_predict(&self, raw: RawRow, line: usize, encoder: &Encoder) -> Result<Content> {
        let columns = self.columns.as_ref();
        let record = match raw {
            RawRow::Record(record) => record,
            RawRow::Line(text) => return Ok(Content::Text(encoder.form.fill(&text, &Record::new())?)),
        };

        // A row with none of the template's columns may have a prompt under a usual name. That is a user's message, and
        // is put into the template's form.
        if let Some(templates) = columns.and_then(|columns| columns.prompt_template.as_ref())
            && !has_template_columns(&record, templates)
            && let Ok(mut content) = prompt_content(&record, line, None)
        {
            if let Content::Text(text) | Content::Pair { prompt: text, .. } = &mut content {
                *text = encoder.form.fill(text, &Record::new())?;
            }
            return Ok(content);
        }

        let record = with_built_columns(record, columns)?;
        if self.objective.takes_pairs() && is_pair(&record, columns) {
            return Ok(read_pair(record, line, columns)?.content);
        }
        prompt_content(&record, line, columns)
    }
}

/// The token ids that ask for a row's reply. It is an error if there are more than `limit`.
fn encode_prompt(content: Content, encoder: &Encoder, limit: usize) -> Result<Vec<u32>> {
    // A prompt such as `Human: … Assistant:` is asked as its turns, if the model has a chat template.
    let content = encoder.conversation_of_transcript(&content).unwrap_or(content);
    let prompt = match content {
        Content::Text(text) | Content::Pair { system: None, prompt: text, .. } => {
            encoder.prompt_within(&text, limit)?
        }
        Content::Pair { system: Some(system), prompt, .. } => {
            let messages = vec![message("system", &system), message("user", &prompt)];
            encoder.conversation_prompt(messages, &TemplateInput::default(), limit)?
        }
        Content::Chat { mut messages, tools, .. } => {
            messages.pop_if(|last| last["role"] == "assistant");
            encoder.conversation_prompt(messages, &TemplateInput::of_tools(tools.as_ref()), limit)?
        }
    };

    let Some(prompt) = prompt else { bail!("the prompt is longer than the model's context, {limit} tokens") };
    Ok(prompt)
}
