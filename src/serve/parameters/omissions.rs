//! Refuses a conversation of which the chat template would leave a message, a call or a tool out.
//!
//! It renders a copy in which each of those is a numbered placeholder. Looking for the texts themselves would find a
//! short one, such as a result of `4`, by chance, and could miss one that the template has escaped.

use std::collections::HashSet;

use serde_json::Value;

use super::fields::Result;
use crate::{
    data::{Encoder, Record, TemplateInput},
    serve::api_error::ApiError,
    text::quote,
};

/// What stands on both sides of a placeholder's number.
const MARK: &str = "zq9x";

/// What a placeholder stands for.
struct Original {
    field: &'static str,
    description: String,
}

#[derive(Default)]
struct Placeholders(Vec<Original>);

impl Placeholders {
    fn replace(&mut self, text: &mut Value, field: &'static str, description: String) {
        *text = format!("{MARK}{}{MARK}", self.0.len()).into();
        self.0.push(Original { field, description });
    }

    /// Replaces the name of each function in a list of tools or of calls.
    fn replace_names(&mut self, list: Option<&mut Value>, field: &'static str, what: &str) {
        for item in list.and_then(Value::as_array_mut).into_iter().flatten() {
            let place = if item.get("function").is_some() { "/function/name" } else { "/name" };
            if let Some(name) = item.pointer_mut(place) {
                let description = format!("{what} {}", quote(name.as_str().unwrap_or_default()));
                self.replace(name, field, description);
            }
        }
    }

    fn first_missing_from(&self, text: &str) -> Option<&Original> {
        let found: HashSet<usize> = text.split(MARK).filter_map(|number| number.parse().ok()).collect();
        (0..self.0.len()).find(|number| !found.contains(number)).map(|number| &self.0[number])
    }
}

/// A model's earlier reasoning may be left out, and so may its words beside a call, which some families take for that.
pub fn ensure_nothing_is_omitted(mut messages: Vec<Record>, mut input: TemplateInput, encoder: &Encoder) -> Result<()> {
    let mut placeholders = Placeholders::default();
    if encoder.supports_tools() {
        placeholders.replace_names(input.tools.as_mut(), "tools", "the tool");
    }

    for (index, message) in messages.iter_mut().enumerate() {
        let has_text = message["content"].as_str().is_some_and(|text| !text.trim().is_empty());
        if has_text && !message.contains_key("tool_calls") {
            let role = quote(message["role"].as_str().unwrap_or_default());
            let description = format!("message {}, whose role is {role}", index + 1);
            placeholders.replace(&mut message["content"], "messages", description);
        }
        placeholders.replace_names(message.get_mut("tool_calls"), "messages", "the call of");
    }

    // A template that insists on certain texts cannot be tried in this way.
    let Ok(text) = encoder.conversation_text(messages, &input) else { return Ok(()) };
    match placeholders.first_missing_from(&text) {
        Some(Original { field, description }) => {
            Err(ApiError::invalid(field, format!("the chat template leaves out {description}")))
        }
        None => Ok(()),
    }
}
