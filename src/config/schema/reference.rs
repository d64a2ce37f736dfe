//! What is generated from the key table: the text of `configs/defaults.yaml`, the default values, and the JSON Schema.

use schemars::generate::SchemaSettings;
use serde_json::{Map, Value};

use super::{
    declare::File,
    graph::Step,
    keys::{DataConfig, InjectConfig, KEYS, TrainConfig, description},
};
use crate::{
    config::{load::source::Source, mix::Mix},
    error::{Result, bail},
    text::quote,
};

/// The text of `configs/defaults.yaml`: every key with its description and its default.
pub fn defaults_yaml() -> String {
    let mut text =
        "# Every key, with its default. This file is generated from src/config/schema/keys.rs, and is not read.\n\
        # The comment above a key is its description in the manual, the schema and the workbench.\n"
            .to_owned();
    let mut last_file = None;
    let mut open_parent = None;

    for key in KEYS.values() {
        if let Some(title) = key.section {
            text += &format!("\n## {}: {title}\n\n", key.file.name());
        } else if last_file != Some(key.file) {
            text += &format!("\n## {}\n\n", key.file.name());
        }
        last_file = Some(key.file);

        if let Some((parent, name)) = key.name.split_once('.') {
            if open_parent != Some(parent) {
                text += &format!("{parent}:\n");
            }
            text += &format!("  # {}\n  {name}: {}\n", key.description, key.default);
            open_parent = Some(parent);
        } else {
            text += &format!("# {}\n{}: {}\n", key.description, key.name, key.default);
            open_parent = None;
        }
    }
    text
}

impl File {
    /// The default values of this file's keys, nested as they are in the file.
    pub fn defaults(self) -> Result<Map<String, Value>> {
        let source = Source { path: "defaults.yaml".into(), text: defaults_yaml() };
        let mut defaults: Map<_, _> = source.parse()?;
        defaults.retain(|key, _| Self::of(key) == Some(self));
        Ok(defaults)
    }
}

/// The JSON Schema of `train`, `data`, `inject`, `graph` or `mix`.
pub fn schema(name: &str) -> Result<Value> {
    let mut settings = SchemaSettings::draft07();
    // A graph's steps contain steps, so its types are referred to by name and not written out in place.
    settings.inline_subschemas = name != "graph";
    let generator = settings.into_generator();

    match name {
        "train" => annotated(generator.into_root_schema_for::<TrainConfig>().into(), File::Train),
        "data" => annotated(generator.into_root_schema_for::<DataConfig>().into(), File::Data),
        "inject" => annotated(generator.into_root_schema_for::<InjectConfig>().into(), File::Inject),
        "graph" => Ok(generator.into_root_schema_for::<Vec<Step>>().into()),
        "mix" => Ok(generator.into_root_schema_for::<Mix>().into()),
        _ => bail!("there is no config file {}; the choices are train, data, inject, graph, mix", quote(name)),
    }
}

/// The schema of `file`, with the default and the description of each of its keys.
fn annotated(mut schema: Value, file: File) -> Result<Value> {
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
        // A mapping that is no key itself, such as `lora`, only groups the keys inside it.
        if let Value::Object(inner) = default
            && !KEYS.contains_key(&key)
        {
            annotate(property, inner, &format!("{key}."));
        } else {
            property["description"] = description(&key).into();
            property["default"] = default.clone();
        }
    }
}
