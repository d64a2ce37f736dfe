//! [`Problem`], which is a row as rewards see it.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::encoder::Encoder;
use crate::data::{
    reply::{ReplyParts, ReplyReader, Tool, ToolCall},
    row::{Content, Record},
    template::split_reasoning,
};

/// A row as rewards see it. Runs store these, so a new field needs a default.
#[derive(Clone, Serialize, Deserialize)]
pub struct Problem {
    /// The user's last message.
    pub input: String,
    /// The right answer as the row writes it, or nothing if the row has none.
    pub reference: String,
    /// The calls that the row's reply has beside that text.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    reference_calls: Vec<ToolCall>,
    /// The tools that the prompt offers, or null.
    #[serde(default, skip_serializing_if = "Value::is_null")]
    tools: Value,
    /// The row as its file has it.
    pub columns: Record,
}

impl Problem {
    pub fn new(content: &Content, columns: Record) -> Self {
        let calls = content.calls_of_reply().and_then(|calls| ToolCall::all_in(calls).ok());

        Self {
            input: content.input().into(),
            reference: content.reply().into(),
            reference_calls: calls.unwrap_or_default(),
            tools: content.tools().clone(),
            columns,
        }
    }

    /// A reader for a reply to its `prompt`, which knows the tools.
    pub fn reader_after(&self, prompt: &[u32], encoder: &Encoder) -> ReplyReader {
        let mut reader = encoder.reply_reader(prompt);
        reader.set_tools(Tool::all_in(&self.tools).into());
        reader
    }

    /// The parts of the right answer. Its text may have reasoning and calls in it.
    pub fn reference_parts(&self, encoder: &Encoder) -> ReplyParts {
        let (reasoning, answer) = split_reasoning(&self.reference).unwrap_or(("", &self.reference));
        // The text follows no prompt, so it does not begin inside a thought that a template has opened.
        let mut parts = self.reader_after(&[], encoder).read_whole(answer);
        parts.reasoning.insert_str(0, reasoning);
        parts.tool_calls.extend_from_slice(&self.reference_calls);
        parts
    }
}

/// Whether a row's last reply has calls, in their own field or in its text, and no content.
pub(super) fn only_calls_tools(content: &Content, encoder: &Encoder) -> bool {
    // Most replies are ruled out without being read.
    let has_trigger =
        encoder.reply_format.calls.as_ref().is_some_and(|calls| content.reply().contains(&calls.trigger()));
    if content.calls_of_reply().is_none() && !has_trigger {
        return false;
    }

    let parts = Problem::new(content, Record::new()).reference_parts(encoder);
    !parts.tool_calls.is_empty() && parts.content.trim().is_empty()
}
