//! Defines the parts of a reply.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::format::Thought;
use crate::{
    data::row::{Record, function_of, message, parse_arguments},
    error::{Result, bail},
    text::clip,
};

/// A reply without its markers.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ReplyParts {
    /// What the model has thought before its answer. A reply that ends within this has no content.
    pub reasoning: String,
    /// The answer. A tool call that is malformed stays here, with its markers.
    pub content: String,
    pub tool_calls: Vec<ToolCall>,
}

impl ReplyParts {
    /// Whether it has reasoning, and has not come to an answer.
    pub fn is_only_reasoning(&self) -> bool {
        !self.reasoning.is_empty() && self.content.is_empty() && self.tool_calls.is_empty()
    }

    /// A copy to be shown, in which the reasoning, the content and each argument that is a text are at most this long.
    pub fn clipped(&self, max_chars: usize) -> Self {
        let mut tool_calls = self.tool_calls.clone();
        for value in tool_calls.iter_mut().flat_map(|call| call.arguments.values_mut()) {
            if let Value::String(text) = value {
                *text = clip(text, max_chars).into_owned();
            }
        }
        Self {
            reasoning: clip(&self.reasoning, max_chars).into_owned(),
            content: clip(&self.content, max_chars).into_owned(),
            tool_calls,
        }
    }

    /// Adds the next piece of a reply that is being streamed.
    pub fn extend(&mut self, added: Self) {
        self.reasoning += &added.reasoning;
        self.content += &added.content;
        self.tool_calls.extend(added.tool_calls);
    }

    /// The reply as a message of a conversation. With an `inline_thought`, the reasoning stands before the content in
    /// those markers, and not in a field of its own.
    pub fn to_chat_message(&self, inline_thought: Option<&Thought>) -> Record {
        let mut reply = message("assistant", &self.content);
        if let Some(Thought { open, close }) = inline_thought {
            reply["content"] = format!("{open}{}{close}{}", self.reasoning, self.content).into();
        } else if !self.reasoning.is_empty() {
            reply.insert("reasoning_content".into(), self.reasoning.as_str().into());
        }

        let mut calls = Vec::new();
        for (index, call) in self.tool_calls.iter().enumerate() {
            // Mistral's templates want an id of nine letters and digits.
            calls.push(call.to_template_value(&format!("call{index:05}")));
        }
        if !calls.is_empty() {
            reply.insert("tool_calls".into(), calls.into());
        }
        reply
    }
}

/// A request that an application run one of its functions.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ToolCall {
    pub name: String,
    pub arguments: Record,
}

impl ToolCall {
    /// Reads a message's `tool_calls`.
    pub fn all_in(list: &Value) -> Result<Vec<Self>> {
        let Some(list) = list.as_array() else { bail!("`tool_calls` must be a list") };

        let mut calls = Vec::new();
        for item in list {
            let function = function_of(item);
            let Some(name) = function["name"].as_str() else { bail!("a tool call has no `name`") };
            let Value::Object(arguments) = parse_arguments(function["arguments"].clone())? else {
                bail!("a tool call's `arguments` must be an object");
            };
            calls.push(Self { name: name.into(), arguments });
        }
        Ok(calls)
    }

    /// The call as a chat template takes it among a message's `tool_calls`.
    pub fn to_template_value(&self, id: &str) -> Value {
        json!({"id": id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}})
    }
}
