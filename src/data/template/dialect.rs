//! Gives a conversation's reasoning and tool calls to a chat template in the form that it reads.
//!
//! Templates differ in the key under which they look for reasoning, and in whether they take a tool's arguments as an
//! object or as JSON text. That is found out once for each template, by rendering small examples.

use minijinja::{Value as TemplateValue, value::Serde};
use serde_json::{Value, json};

use super::{
    cells::Record,
    messages::{REASONING_KEYS, arguments_mut, parse_arguments},
    python_json::dumps,
    template::ChatTemplate,
};
use crate::error::Result;

/// What one template reads. The default changes nothing but parses arguments.
#[derive(Default)]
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
        let tool = json!({"name": "f", "description": "F.", "parameters": {"type": "object", "properties": {}}});
        let tools = TemplateValue::from(Serde(json!([{"type": "function", "function": tool}])));
        let render = |reply: Value, tools| {
            let turns = [json!({"role": "user", "content": "Hi"}), reply].map(|turn| TemplateValue::from(Serde(turn)));
            template.render(&turns, tools, false).unwrap_or_default()
        };
        let with_arguments = |arguments: Value| {
            let call =
                json!({"id": "call12345", "type": "function", "function": {"name": "f", "arguments": arguments}});
            render(json!({"role": "assistant", "content": "", "tool_calls": [call]}), Some(&tools))
        };
        let writes =
            |key: &&str| render(json!({"role": "assistant", "content": "Hi", *key: "Zq9"}), None).contains("Zq9");
        // No way to write JSON would put two spaces there.
        let text = r#"{"zq9":  1}"#;
        let takes_text = with_arguments(text.into()).contains(text);
        let from_object = with_arguments(json!({"zq9": 1}));
        Self {
            reasoning_keys: REASONING_KEYS.into_iter().filter(writes).collect(),
            takes_text,
            needs_text: takes_text && (!from_object.contains("zq9") || from_object.contains("'zq9'")),
        }
    }

    /// Puts a message in this form.
    pub fn adapt(&self, message: &mut Record) -> Result<()> {
        let given =
            |keys: &[&str]| keys.iter().find_map(|key| message.get(*key).filter(|text| text.is_string())).cloned();
        if let (Some(key), None, Some(reasoning)) =
            (self.reasoning_keys.first(), given(&self.reasoning_keys), given(&REASONING_KEYS))
        {
            message.insert((*key).into(), reasoning);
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
