//! Reads single values of a record as text, as nested data or as a yes or no, however the file has spelled them.

use serde_json::{Map, Value, json};

use super::{columns::same_column_name, python_literal::parse_python};
use crate::{
    error::{Result, bail, input_error},
    text::quote,
};

/// A JSON object with its keys in order: either a row's columns as a file gives them, or one chat message.
pub type Record = Map<String, Value>;

/// The one key of the object that stands for a spreadsheet's cell with an error.
const ERROR_KEY: &str = "spreadsheet error";

/// A value that has been taken out of a record.
pub struct Cell {
    /// The name of its column.
    pub column: String,
    pub value: Value,
}

/// The record's entry for a column, unless it is missing or null.
pub fn filled_cell<'a>(record: &'a Record, wanted: &str) -> Option<(&'a String, &'a Value)> {
    record.iter().find(|(name, value)| same_column_name(name, wanted) && !value.is_null())
}

/// The value of a cell in which a spreadsheet shows an error, such as `#N/A`. It makes a row bad only if it is read.
pub fn spreadsheet_error(shown: &str) -> Value {
    json!({ERROR_KEY: shown})
}

/// What a spreadsheet shows for a cell: its text or its error.
pub fn shown_text(cell: &Value) -> &str {
    cell.get(ERROR_KEY).unwrap_or(cell).as_str().unwrap_or_default()
}

fn ensure_no_error(value: &Value, name: &str) -> Result<()> {
    if value.get(ERROR_KEY).is_none() {
        return Ok(());
    }
    let error = input_error!("{} has {} in place of a text", quote(name), shown_text(value));
    Err(error.note("Open the workbook in a spreadsheet, correct the cell if it shows an error, and save it."))
}

/// Converts a string, number or boolean to text. `name` is the column or key, for the error.
pub fn cell_text(value: Value, name: &str) -> Result<String> {
    ensure_no_error(&value, name)?;
    match value {
        Value::String(text) => Ok(text),
        Value::Number(_) | Value::Bool(_) => Ok(value.to_string()),
        Value::Null => bail!("{} is empty", quote(name)),
        Value::Array(_) | Value::Object(_) => {
            bail!("{} must be text, but is a list, an object or binary data", quote(name))
        }
    }
}

/// Parses a string as JSON or in Python's notation, and returns any other value as it is. Tables and some APIs hold
/// nested values as text.
pub fn parse_if_text(value: Value, name: &str) -> Result<Value> {
    ensure_no_error(&value, name)?;
    let Value::String(text) = value else { return Ok(value) };
    if text.trim().is_empty() {
        return Ok(Value::Null);
    }

    if let Ok(parsed) = serde_json::from_str(&text) {
        return Ok(parsed);
    }
    parse_python(&text).map_err(|cause| input_error!("{} is text that is not JSON or Python: {cause}", quote(name)))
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
