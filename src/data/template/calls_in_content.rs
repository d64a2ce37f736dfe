//! Writes tool calls into a reply's content, for a chat template that lists tools and leaves the calls to the model.

use serde_json::{Value, json};

use super::python_json::dumps;
use crate::{data::reply::ToolCall, model::Tokenizer};

/// A way to write calls as text, between two markers.
pub struct CallsInContent {
    open: String,
    close: String,
    notation: Notation,
}

#[derive(Clone, Copy)]
enum Notation {
    /// Each call has the markers around a JSON object, as in Hermes and SmolLM3.
    JsonObjects,
    /// The markers are around one list of Python's calls, as in LFM2.
    PythonList,
}

impl CallsInContent {
    /// The way that the tokenizer's `response_template` states, or else that which its tokens were made for.
    pub fn of(tokenizer: &Tokenizer) -> Option<Self> {
        if let Some(stated) = Self::stated_in(&tokenizer.response_template["fields"]["tool_calls"]) {
            return Some(stated);
        }

        for (open, close, notation) in [
            ("<tool_call>", "</tool_call>", Notation::JsonObjects),
            ("<|tool_call_start|>", "<|tool_call_end|>", Notation::PythonList),
        ] {
            if tokenizer.inner.token_to_id(open).is_some() {
                return Some(Self { open: open.into(), close: close.into(), notation });
            }
        }
        None
    }

    fn stated_in(field: &Value) -> Option<Self> {
        let notation = match field["content"].as_str()? {
            "json" => Notation::JsonObjects,
            "python-call-list" => Notation::PythonList,
            _ => return None,
        };
        Some(Self { open: field["open"].as_str()?.into(), close: field["close"].as_str()?.into(), notation })
    }

    pub fn write(&self, calls: &[ToolCall]) -> String {
        let Self { open, close, .. } = self;
        let mut written = Vec::new();
        for ToolCall { name, arguments } in calls {
            written.push(match self.notation {
                Notation::JsonObjects => {
                    format!("{open}\n{}\n{close}", dumps(&json!({"name": name, "arguments": arguments})))
                }
                Notation::PythonList => {
                    let pairs: Vec<_> =
                        arguments.iter().map(|(key, value)| format!("{key}={}", as_python(value))).collect();
                    format!("{name}({})", pairs.join(", "))
                }
            });
        }

        match self.notation {
            Notation::JsonObjects => written.join("\n"),
            Notation::PythonList => format!("{open}[{}]{close}", written.join(", ")),
        }
    }
}

/// An argument's value. Within a list or an object it is JSON, as in the templates that write such calls themselves.
fn as_python(value: &Value) -> String {
    match value {
        Value::Null => "None".into(),
        Value::Bool(true) => "True".into(),
        Value::Bool(false) => "False".into(),
        other => dumps(other),
    }
}
