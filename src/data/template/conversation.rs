//! [`Conversation`], which holds messages in the form that a template reads, and renders any beginning of them.

use minijinja::{Value, value::Serde};

use super::{
    chat_template::{ChatTemplate, Ending},
    dialect::{Dialect, content_of},
};
use crate::{
    data::row::{Record, message},
    error::{Result, bail},
};

/// Rendered in place of a reply, to find where a template puts replies and what it writes after them.
pub const REPLY_PLACEHOLDER: &str = "Zq9ReplyStandsHere7";

/// What a template is given for one conversation, beside its messages.
#[derive(Clone, Default)]
pub struct TemplateInput {
    /// The list of tools that the model may call.
    pub tools: Option<serde_json::Value>,
    /// Arguments that take the place of the config's `template_args` of their names.
    pub arguments: Record,
}

impl TemplateInput {
    pub fn of_tools(tools: Option<&serde_json::Value>) -> Self {
        Self { tools: tools.cloned(), ..Self::default() }
    }
}

pub struct Conversation<'a> {
    template: &'a ChatTemplate,
    dialect: &'a Dialect,
    pub input: &'a TemplateInput,
    /// The messages, which the dialect has adapted.
    pub messages: Vec<Record>,
    /// The same messages, as the template's values.
    turns: Vec<Value>,
    /// The tools, as the template's value.
    tools: Option<Value>,
    /// Whether a blank reply is rendered even by a template that refuses one, since only its prompt is needed.
    pub allows_blank_reply: bool,
}

impl<'a> Conversation<'a> {
    pub fn new(
        template: &'a ChatTemplate,
        dialect: &'a Dialect,
        messages: Vec<Record>,
        input: &'a TemplateInput,
    ) -> Self {
        let turns = messages.iter().map(|message| dialect.template_value(message)).collect();
        let tools = input.tools.as_ref().map(|tools| Value::from(Serde(tools)));
        Self { template, dialect, input, messages, turns, tools, allows_blank_reply: false }
    }

    fn render(&self, turns: &[Value], ending: Ending) -> Result<String> {
        self.template.render_with(turns, self.tools.as_ref(), &self.input.arguments, ending)
    }

    /// The text that asks for the message at `index`.
    pub fn prompt_for(&self, index: usize) -> Result<String> {
        self.render(&self.turns[..index], Ending::GenerationPrompt)
    }

    /// The text that ends with the message at `index`.
    pub fn through(&self, index: usize) -> Result<String> {
        let rendered = self.render(&self.turns[..=index], Ending::LastMessage);
        if rendered.is_err() && self.allows_blank_reply && content_of(&self.messages[index]).trim().is_empty() {
            return Ok(self.with_placeholder(index, index)?.replace(REPLY_PLACEHOLDER, ""));
        }
        rendered
    }

    /// The text that ends with the message at `last`, with [`REPLY_PLACEHOLDER`] as the reply at `index`.
    pub fn with_placeholder(&self, index: usize, last: usize) -> Result<String> {
        self.with_other_reply(index, last, &message("assistant", REPLY_PLACEHOLDER))
    }

    /// The text that ends with the message at `last`, with `reply` in place of the one at `index`.
    pub fn with_other_reply(&self, index: usize, last: usize, reply: &Record) -> Result<String> {
        // The reply may be the one that is still to come.
        let mut turns = self.turns[..index].to_vec();
        turns.push(self.dialect.template_value(reply));
        turns.extend(self.turns.iter().take(last + 1).skip(index + 1).cloned());
        self.render(&turns, Ending::LastMessage)
    }

    /// Fails if the template drops a tool call from the reply at `index`.
    pub fn ensure_calls_are_written(&self, index: usize) -> Result<()> {
        let Some(shorter) = without_last_call(&self.messages[index]) else { return Ok(()) };
        let with_reply = self.through(index)?;

        // A template that writes the same without the last call has dropped it, and perhaps all the others.
        if self.with_other_reply(index, index, &shorter).is_ok_and(|text| text == with_reply) {
            bail!(
                "the chat template leaves a tool call out of a reply, which would be trained without it; use a template that writes tool calls"
            );
        }
        Ok(())
    }
}

/// A message without its last tool call, if it has any.
fn without_last_call(message: &Record) -> Option<Record> {
    let (_, others) = message.get("tool_calls")?.as_array()?.split_last()?;
    let mut shorter = message.clone();
    if others.is_empty() {
        shorter.shift_remove("tool_calls");
    } else {
        shorter.insert("tool_calls".into(), others.into());
    }
    Some(shorter)
}
