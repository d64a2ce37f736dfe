//! One override of a config key, as `--set KEY=VALUE` gives it.

use std::str::FromStr;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::yaml;
use crate::{
    config::schema::keys::{takes_free_text, takes_list_of_paths},
    error::{Error, Result, bail, input_error},
    text::quote,
};

/// One `--set KEY=VALUE`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Setting {
    pub key: String,
    pub value: Value,
}

impl FromStr for Setting {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let Some((key, value)) = text.split_once('=') else { bail!("{} is not KEY=VALUE", quote(text)) };
        let key = key.trim();
        if is_taken_as_typed(key, value) {
            return Ok(Self::new(key, value));
        }

        let parsed =
            yaml::parse(value).map_err(|syntax| input_error!("{} is not YAML: {}", quote(value), syntax.message))?;
        Ok(Self { key: key.into(), value: yaml::to_json(parsed, key)? })
    }
}

/// Whether this value of `key` is plain text, and not YAML.
fn is_taken_as_typed(key: &str, value: &str) -> bool {
    let is_list = takes_list_of_paths(key) && value.starts_with('[') && value.ends_with(']');
    let is_null = value == "null" || value.is_empty();
    let is_quoted = value.starts_with(['"', '\'']);
    takes_free_text(key) && !is_list && !is_null && !is_quoted
}

impl std::fmt::Display for Setting {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}={}", self.key, show(&self.value))
    }
}

impl Setting {
    pub fn new(key: &str, value: impl Into<Value>) -> Self {
        Self { key: key.into(), value: value.into() }
    }

    /// Whether this setting is for `key`, for a key inside `key`, or for a key that contains `key`.
    pub fn covers(&self, key: &str) -> bool {
        // The final dots keep `seed` from covering `seed_path`.
        let this = format!("{}.", self.key);
        let other = format!("{key}.");
        this.starts_with(&other) || other.starts_with(&this)
    }

    /// Whether this setting gives the path of `key`, whose value is either a path or a mapping with a `path` in it.
    pub(in crate::config) fn gives_path_at(&self, key: &str) -> bool {
        // A mapping without one, such as `eval_sets.a={rows: 5}`, is merged with what the file has, whose path stays.
        let gives_only_other_settings = self.key == key && self.value.is_object() && self.value.get("path").is_none();
        self.covers(&format!("{key}.path")) && !gives_only_other_settings
    }

    /// Whether it gives `teacher` this model or adapter. The file may give it others.
    pub(in crate::config) fn gives_teacher(&self, path: &std::path::Path) -> bool {
        self.covers("teacher") && path.to_str().is_some_and(|path| holds_text(&self.value, path))
    }
}

/// Whether a value is this text, or a mapping that has it at any depth.
fn holds_text(value: &Value, text: &str) -> bool {
    match value {
        Value::Object(entries) => entries.values().any(|entry| holds_text(entry, text)),
        _ => value == text,
    }
}

/// Formats a setting's value as a user would type it: text without quotes, and a small number as `2e-4`.
pub fn show(value: &Value) -> String {
    if let Value::String(text) = value {
        return text.clone();
    }

    if value.is_f64()
        && let Some(float) = value.as_f64()
    {
        let is_small = float != 0.0 && float.abs() < 0.01;
        return if is_small { format!("{float:e}") } else { float.to_string() };
    }
    value.to_string()
}
