//! Makes the names by which a config refers to things.

use serde::Serialize;
use serde_json::Value;

/// A unit variant as the config spells it. Any value that is not written as a text gives an empty one.
pub fn spelled(value: impl Serialize) -> String {
    match serde_json::to_value(value) {
        Ok(Value::String(name)) => name,
        _ => String::new(),
    }
}

/// The first of `stem`, `stem-2`, `stem-3`, … that is not taken.
pub fn first_free_name(stem: &str, is_taken: impl Fn(&str) -> bool) -> String {
    let mut name = stem.to_owned();
    let mut number = 1;
    while is_taken(&name) {
        number += 1;
        name = format!("{stem}-{number}");
    }
    name
}
