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
    let recipe = file_name(recipe);
    let tool = report.tool.name();
    let mut header = comment(&format!("Made from {recipe}, a recipe for {tool}. Paths are relative to this folder."));

    for line in &report.not_supported {
        let given = match &line.value {
            Some(value) => format!("{}: {}", line.key, clip(&show(value), 48)),
            None => line.key.clone(),
        };
        header += &comment(&format!("Not supported: {given}; {}", line.note));
    }

    // Any JSON value can be written as YAML, so this does not fail.
    let yaml = serde_yaml::to_string(&nested(settings)).unwrap_or_default();
    format!("{header}\n{yaml}")
}

fn comment(text: &str) -> String {
    format!("# {}\n", one_line(text))
}

/// The settings in the manual's order, nested as their dotted keys say.
fn nested(settings: &IndexMap<&'static str, Value>) -> Value {
    let mut root = Value::Object(Map::new());
    for key in keys::names() {
        let Some(value) = settings.get(key) else {
            continue;
        };

        let mut slot = &mut root;
        for name in key.split('.') {
            slot = &mut slot[name];
        }
        *slot = value.clone();
    }
    root
}
