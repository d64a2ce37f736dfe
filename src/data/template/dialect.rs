//! Gives a conversation's reasoning and tool calls to a chat template in the form that it reads.
//!
//! Templates differ in the key under which they look for reasoning, and in whether they take a tool's arguments as an
//! object or as JSON text. That is found out once for each template, by rendering small examples.

use minijinja::{Value as TemplateValue, value::Serde};
use serde_json::{Value, json};

use super::{
    chat_template::{ChatTemplate, Ending},
    python_json::dumps,
};
use crate::{
    data::row::{REASONING_KEYS, Record, arguments_mut, parse_arguments},
    error::Result,
};

/// What one template reads.
pub struct Dialect {
    /// The keys whose reasoning it writes.
    reasoning_keys: Vec<&'static str>,
    /// Whether it writes arguments that are JSON text as they are.
    takes_text: bool,
    /// Whether it fails on arguments that are an object, or prints them as Python would and not as JSON.
    needs_text: bool,
}

impl Dialect {
    pub fn of(template: &ChatTemplate) -> Self {
        // `zq9` is a word that no template writes by itself. No JSON writer would put two spaces after it, so they come
        // out only if the text is written as it is.
        let text = r#"{"zq9":  1}"#;
        let takes_text = render_call(template, text.into()).contains(text);

        let from_object = render_call(template, json!({"zq9": 1}));
        // Python prints a dict's keys in single quotes.
        let writes_object_as_json = from_object.contains("zq9") && !from_object.contains("'zq9'");

        Self {
            reasoning_keys: REASONING_KEYS.into_iter().filter(|key| writes_reasoning(template, key)).collect(),
            takes_text,
            needs_text: takes_text && !writes_object_as_json,
        }
    }

    /// Puts a message in this form.
    pub fn adapt(&self, message: &mut Record) -> Result<()> {
        // Reasoning that is only under a key which the template does not read is copied to one that it does.
        if let Some(&key) = self.reasoning_keys.first()
            && first_text(message, &self.reasoning_keys).is_none()
            && let Some(reasoning) = first_text(message, &REASONING_KEYS)
        {
            message.insert(key.into(), reasoning.into());
        }

        for arguments in arguments_mut(message) {
            match arguments {
                Value::String(_) if !self.takes_text => *arguments = parse_arguments(arguments.take())?,
                Value::Object(_) if self.needs_text => *arguments = dumps(arguments).into(),
                _ => {}
            }
        }
        Ok(())
    }
}

/// The text under the first of `keys` that has one.
pub fn first_text<'a>(message: &'a Record, keys: &[&str]) -> Option<&'a str> {
    keys.iter().find_map(|key| message.get(*key)?.as_str())
}

fn writes_reasoning(template: &ChatTemplate, key: &str) -> bool {
    let reply = json!({"role": "assistant", "content": "Hi", key: "Zq9"});
    render_reply(template, reply, None).contains("Zq9")
}

/// Renders a reply that calls a tool with these arguments.
fn render_call(template: &ChatTemplate, arguments: Value) -> String {
    let tool = json!({"name": "f", "description": "F.", "parameters": {"type": "object", "properties": {}}});
    let tools = TemplateValue::from(Serde(json!([{"type": "function", "function": tool}])));

    let call = json!({"id": "call12345", "type": "function", "function": {"name": "f", "arguments": arguments}});
    let reply = json!({"role": "assistant", "content": "", "tool_calls": [call]});
    render_reply(template, reply, Some(&tools))
}

/// Renders a greeting and this reply to it, or gives no text if the template fails.
fn render_reply(template: &ChatTemplate, reply: Value, tools: Option<&TemplateValue>) -> String {
    let greeting = json!({"role": "user", "content": "Hi"});
    let turns = [TemplateValue::from(Serde(greeting)), TemplateValue::from(Serde(reply))];
    template.render(&turns, tools, Ending::LastMessage).unwrap_or_default()
}
