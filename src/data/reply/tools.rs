//! Reads the tools that an application offers, as OpenAI's API lists them.

use serde_json::Value;

use crate::data::row::function_of;

/// A function that the model may call.
#[derive(Clone, Debug, PartialEq)]
pub struct Tool {
    pub name: String,
    /// The JSON Schema of its arguments, or null if it has none.
    pub parameters: Value,
    /// Whether the application counts on arguments that satisfy the schema.
    pub is_strict: bool,
}

impl Tool {
    /// The tools in a list that have a name.
    pub fn all_in(list: &Value) -> Vec<Self> {
        let mut tools = Vec::new();
        for item in list.as_array().into_iter().flatten() {
            let function = function_of(item);
            let Some(name) = function["name"].as_str() else { continue };
            tools.push(Self {
                name: name.into(),
                parameters: function["parameters"].clone(),
                is_strict: function["strict"] == true,
            });
        }
        tools
    }

    /// The schema of one argument, or null.
    pub fn schema_of(&self, key: &str) -> &Value {
        self.resolved(&self.resolved(&self.parameters)["properties"][key])
    }

    /// The definition to which a part of its parameters refers, or else that part itself.
    pub fn resolved<'a>(&'a self, schema: &'a Value) -> &'a Value {
        let pointer = schema["$ref"].as_str().and_then(|reference| reference.strip_prefix('#'));
        pointer.and_then(|pointer| self.parameters.pointer(pointer)).unwrap_or(schema)
    }
}

/// Whether a schema names strings among the values that it allows.
pub fn may_be_string(schema: &Value) -> bool {
    let listed = |key: &str| schema[key].as_array().into_iter().flatten();
    schema["type"] == "string"
        || schema["const"].is_string()
        || listed("type").any(|name| name == "string")
        || listed("enum").any(Value::is_string)
        || listed("anyOf").chain(listed("oneOf")).any(may_be_string)
}

/// Whether a schema names null among the values that it allows.
pub fn may_be_null(schema: &Value) -> bool {
    let listed = |key: &str| schema[key].as_array().into_iter().flatten();
    schema["type"] == "null"
        || listed("type").any(|name| name == "null")
        || listed("enum").any(Value::is_null)
        || listed("anyOf").chain(listed("oneOf")).any(may_be_null)
}
