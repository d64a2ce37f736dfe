//! Writes the train.yaml of an imported recipe.

use std::path::Path;

use indexmap::IndexMap;
use serde_json::{Map, Value};

use super::report::Report;
use crate::{
    config::{keys, show},
    files::file_name,
    text::{clip, one_line},
};

/// The file's text: the settings in the manual's order, after a comment that lists what is not supported.
pub fn render(settings: &IndexMap<&'static str, Value>, report: &Report, recipe: &Path) -> String {
    let comment = |text: String| format!("# {}\n", one_line(&text));
    let mut text = comment(format!(
        "Made from {}, a recipe for {}. Paths are relative to this folder.",
        file_name(recipe),
        report.tool.name()
    ));
    for line in &report.not_supported {
        let value = line.value.as_ref().map(|value| format!(": {}", clip(&show(value), 48))).unwrap_or_default();
        text += &comment(format!("Not supported: {}{value}; {}", line.key, line.note));
    }
    let mut nested = Value::from(Map::new());
    for (key, value) in keys::names().filter_map(|key| settings.get_key_value(key)) {
        *key.split('.').fold(&mut nested, |parent, name| &mut parent[name]) = value.clone();
    }
    format!("{text}\n{}", serde_yaml::to_string(&nested).unwrap_or_default())
}
