//! Reads and compares JSON values, for replies that are JSON and for the arguments of calls.

use serde_json::Value;

use crate::data::Record;

/// A text's value, if it is a JSON object or array. A bare number or string is far more likely to be plain text.
pub fn parse_json(text: &str) -> Option<Value> {
    if !text.trim_start().starts_with(['{', '[']) {
        return None;
    }
    serde_json::from_str(text).ok()
}

/// The value that these keys lead to.
pub fn field<'a>(value: &'a Value, keys: &[String]) -> Option<&'a Value> {
    let mut inner = value;
    for key in keys {
        inner = inner.get(key)?;
    }
    Some(inner)
}

/// Whether two values are equal, whatever the order of keys, and with 1 equal to 1.0.
pub fn are_equal(a: &Value, b: &Value) -> bool {
    match (a, b) {
        (Value::Number(x), Value::Number(y)) if x.is_f64() || y.is_f64() => x.as_f64() == y.as_f64(),
        (Value::Array(x), Value::Array(y)) => x.len() == y.len() && x.iter().zip(y).all(|(x, y)| are_equal(x, y)),
        (Value::Object(x), Value::Object(y)) => have_equal_fields(x, y),
        _ => a == b,
    }
}

/// Whether two objects have the same keys, with values that [`are_equal`].
pub fn have_equal_fields(a: &Record, b: &Record) -> bool {
    a.len() == b.len() && a.iter().all(|(key, x)| b.get(key).is_some_and(|y| are_equal(x, y)))
}
