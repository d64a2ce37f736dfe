//! Defines the parts of a reply.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::data::row::Record;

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

/// A request that an application run one of its functions.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ToolCall {
    pub name: String,
    pub arguments: Record,
}

impl ToolCall {
    /// The call as a chat template takes it among a message's `tool_calls`.
    pub fn to_template_value(&self, id: &str) -> Value {
        json!({"id": id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}})
    }
}
