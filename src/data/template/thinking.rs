//! Finds out whether a chat template leaves thinking off unless it is asked for it.

use jiff::civil::DateTime;
use minijinja::{Value, value::Serde};
use serde_json::Map;

use super::chat_template::{ChatTemplate, Ending};
use crate::data::row::message;

/// The argument by which a template is told whether the model is to think before it replies.
pub const ENABLE_THINKING: &str = "enable_thinking";

/// Whether a template that has these `variables` takes a missing [`ENABLE_THINKING`] for false, and not for true.
pub fn is_thinking_off_by_default(source: &str, variables: &Map<String, serde_json::Value>) -> bool {
    let prompt_with = |thinking: Option<bool>| {
        let mut variables = variables.clone();
        if let Some(thinking) = thinking {
            variables.insert(ENABLE_THINKING.into(), thinking.into());
        }

        // The time does not matter, as long as each prompt has the same.
        let template = ChatTemplate::new(source, None, variables, DateTime::default()).ok()?;
        let question = Value::from(Serde(message("user", "Why?")));
        template.render(&[question], None, Ending::GenerationPrompt).ok()
    };

    let by_default = prompt_with(None);
    by_default == prompt_with(Some(false)) && by_default != prompt_with(Some(true))
}
