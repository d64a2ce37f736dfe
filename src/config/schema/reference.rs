//! What is generated from the key table: the text of `configs/defaults.yaml`, the default values, and the JSON Schema.

use serde_json::{Map, Value};

use super::{
    declare::File,
    graph::Step,
    keys::{DataConfig, InjectConfig, KEYS, TrainConfig, description},
};
use crate::{
    config::{load::source::Source, mix::Mix},
    error::{Result, bail},
};

/// The text of `configs/defaults.yaml`: every key with its description and its default.
pub fn defaults_yaml() -> String {
    let mut text = "# Every key, with its default. This file is generated from src/config/keys.rs, and is not read.\n\
        # The comment above a key is its description in the manual, the schema and the workbench.\n"
        .to_owned();
    let (mut last_file, mut last_parent) = (None, None);
    for key in KEYS.values() {
        if key.section.is_some() || last_file != Some(key.file) {
            let title = key.section.map(|title| format!(": {title}")).unwrap_or_default();
            text += &format!("\n## {}{title}\n\n", key.file.name());
        }
        let (parent, name) = key.name.split_once('.').map_or((None, &*key.name), |(parent, name)| (Some(parent), name));
        if let Some(parent) = parent.filter(|_| parent != last_parent) {
            text += &format!("{parent}:\n");
        }
        let indent = if parent.is_some() { "  " } else { "" };
        text += &format!("{indent}# {}\n{indent}{name}: {}\n", key.description, key.default);
        (last_file, last_parent) = (Some(key.file), parent);
    }
    text
}

impl File {
    /// The default values of this file's keys, nested as they are in the file.
    pub fn defaults(self) -> Result<Map<String, Value>> {
        let mut all: Map<_, _> = Source { path: "defaults.yaml".into(), text: defaults_yaml() }.parse()?;
        all.retain(|key, _| Self::of(key) == Some(self));
        Ok(all)
    }
}

/// The JSON Schema of `train`, `data`, `inject`, `graph` or `mix`.
pub fn schema(name: &str) -> Result<Value> {
    let settings =
        schemars::generate::SchemaSettings::draft07().with(|settings| settings.inline_subschemas = name != "graph");
    let generator = settings.into_generator();
    let (schema, file) = match name {
        "train" => (generator.into_root_schema_for::<TrainConfig>(), File::Train),
        "data" => (generator.into_root_schema_for::<DataConfig>(), File::Data),
        "inject" => (generator.into_root_schema_for::<InjectConfig>(), File::Inject),
        "graph" => return Ok(generator.into_root_schema_for::<Vec<Step>>().into()),
        "mix" => return Ok(generator.into_root_schema_for::<Mix>().into()),
        _ => bail!(
            "there is no config file {}; the choices are train, data, inject, graph, mix",
            crate::text::quote(name)
        ),
    };
    let mut schema = Value::from(schema);
    annotate(&mut schema, &file.defaults()?, "");
    Ok(schema)
}

/// Adds the default and the description to each property of `schema`, and marks none as required. `parent` is empty, or
/// the dotted key of `schema` followed by a dot.
fn annotate(schema: &mut Value, defaults: &Map<String, Value>, parent: &str) {
    if let Some(schema) = schema.as_object_mut() {
        schema.remove("required");
    }
    for (name, default) in defaults {
        let key = format!("{parent}{name}");
        let property = &mut schema["properties"][name];
        match (KEYS.get(&key), default) {
            (None, Value::Object(inner)) => annotate(property, inner, &format!("{key}.")),
            _ => {
                property["description"] = description(&key).into();
                property["default"] = default.clone();
            }
        }
    }
}
