//! Reads the tools that a chat offers, and whether the model may or must call them.

use serde_json::Value;

use super::fields::{Fields, Result};
use crate::{
    data::{Encoder, Tool},
    serve::api_error::ApiError,
    text::quote,
};

#[derive(Clone, Copy, PartialEq)]
pub enum ToolChoice {
    /// The model chooses between content and calls.
    Auto,
    /// It must call no tool, and is told of none.
    Forbidden,
    Required,
}

/// What a request says about tools.
pub struct ToolUse {
    /// The list for the chat template.
    pub listed: Option<Value>,
    /// The tools that the reply may call.
    pub callable: Vec<Tool>,
    pub choice: ToolChoice,
    pub allows_several: bool,
}

impl ToolUse {
    pub fn take(fields: &mut Fields, encoder: &Encoder) -> Result<Self> {
        let given: Vec<Value> = fields.take("tools")?.unwrap_or_default();
        let choice: Value = fields.take("tool_choice")?.unwrap_or("auto".into());
        let allows_several = fields.take("parallel_tool_calls")?.unwrap_or(true);
        let mut tool_use = Self { listed: None, callable: Vec::new(), choice: ToolChoice::Auto, allows_several };
        if choice == "none" {
            return Ok(Self { choice: ToolChoice::Forbidden, ..tool_use });
        }

        if !given.is_empty() {
            tool_use.offer(given, encoder)?;
        }
        if choice != "auto" {
            tool_use.require_call(&choice)?;
        }
        Ok(tool_use)
    }

    fn offer(&mut self, given: Vec<Value>, encoder: &Encoder) -> Result<()> {
        if encoder.reply_format.calls.is_none() {
            let message = "the chat template has no way to call `tools`; use a model or a `chat_template` that has";
            return Err(ApiError::unsupported("tools", message));
        }

        let count = given.len();
        let listed = Value::from(given);
        self.callable = Tool::all_in(&listed);
        if self.callable.len() < count {
            return Err(ApiError::invalid("tools", "each of `tools` must be a function that has a `name`"));
        }
        self.listed = Some(listed);
        Ok(())
    }

    fn require_call(&mut self, choice: &Value) -> Result<()> {
        let invalid = |message: &str| ApiError::invalid("tool_choice", message);
        self.choice = ToolChoice::Required;

        if let Some(name) = choice["function"]["name"].as_str() {
            self.callable.retain(|tool| tool.name == name);
            self.allows_several = false;
            if self.callable.is_empty() {
                return Err(invalid(&format!("`tool_choice` names {}, which is not among the `tools`", quote(name))));
            }
        } else if choice != "required" {
            return Err(invalid("`tool_choice` must be `none`, `auto`, `required` or a function with its `name`"));
        } else if self.callable.is_empty() {
            return Err(invalid("`tool_choice` requires a call, and there are no `tools`"));
        }
        Ok(())
    }
}
