//! Reads single values of a record as text, as nested data or as a yes or no, however the file has spelled them.

use serde_json::{Map, Value};

use super::columns::same_column_name;
use crate::{
    error::{Result, bail, input_error},
    text::quote,
};

/// A JSON object with its keys in order: either a row's columns as a file gives them, or one chat message.
pub type Record = Map<String, Value>;

/// The record's entry for a column, unless it is missing or null.
pub fn filled_cell<'a>(record: &'a Record, wanted: &str) -> Option<(&'a String, &'a Value)> {
    record.iter().find(|(name, value)| same_column_name(name, wanted) && !value.is_null())
}

/// Converts a string, number or boolean to text. `name` is the column or key, for the error.
pub fn cell_text(value: Value, name: &str) -> Result<String> {
    match value {
        Value::String(text) => Ok(text),
        Value::Number(_) | Value::Bool(_) => Ok(value.to_string()),
        Value::Null => bail!("{} is empty", quote(name)),
        Value::Array(_) | Value::Object(_) => {
            bail!("{} must be text, but is a list, an object or binary data", quote(name))
        }
    }
}

/// Parses a string as JSON, and returns any other value as it is. Tables and some APIs hold nested values as JSON text.
pub fn parse_if_text(value: Value, name: &str) -> Result<Value> {
    match value {
        Value::String(text) if text.trim().is_empty() => Ok(Value::Null),
        Value::String(text) => serde_json::from_str(&text)
            .map_err(|error| input_error!("{} is text that is not JSON: {error}", quote(name))),
        other => Ok(other),
    }
}

pub fn is_null_or_empty_list(value: &Value) -> bool {
    value.is_null() || value.as_array().is_some_and(Vec::is_empty)
}

/// A string trimmed and in lower case, or any other value as JSON.
pub fn lower_case_text(value: &Value) -> String {
    match value {
        Value::String(text) => text.trim().to_lowercase(),
        other => other.to_string(),
    }
}

/// Reads true, false, 1 or 0, also as text in any case.
pub fn as_flag(value: &Value) -> Option<bool> {
    let text = lower_case_text(value);
    if let Ok(flag) = text.parse() {
        return Some(flag);
    }

    let number: f64 = text.parse().ok()?;
    if number == 1.0 {
        Some(true)
    } else if number == 0.0 {
        Some(false)
    } else {
        None
    }
}
