//! The defaults, and what is derived from them: each key's description, and the JSON Schema.

use std::sync::LazyLock;

use indexmap::IndexMap;
use serde_json::{Map, Value};

use super::{DataConfig, InjectConfig, Mix, Source, Step, TrainConfig};
use crate::error::{Result, bail};

const DEFAULTS: &str = include_str!("../../configs/defaults.yaml");

/// The files that have defaults. No key is in two of them, so a key alone names a setting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum File {
    Train,
    Data,
    Inject,
}

impl File {
    pub const ALL: [Self; 3] = [Self::Train, Self::Data, Self::Inject];

    pub fn name(self) -> &'static str {
        ["train.yaml", "data.yaml", "inject.yaml"][self as usize]
    }

    /// The file that a dotted key belongs in.
    pub fn of(key: &str) -> Option<Self> {
        let first = key.split('.').next();
        KEYS.iter().find(|(known, _)| known.split('.').next() == first).map(|(_, about)| about.file)
    }

    pub fn defaults(self) -> Result<Map<String, Value>> {
        let mut all: Map<_, _> = Source { path: "defaults.yaml".into(), text: DEFAULTS.into() }.parse()?;
        all.retain(|key, _| Self::of(key) == Some(self));
        Ok(all)
    }
}

pub(super) struct About {
    file: File,
    comment: &'static str,
    default: &'static str,
}

/// Every dotted key, from the layout of the defaults: `##` begins a file's section, and a comment describes the
/// key below it.
pub(super) static KEYS: LazyLock<IndexMap<String, About>> = LazyLock::new(|| {
    let mut keys = IndexMap::new();
    let mut file = File::Train;
    let mut parent = "";
    let mut comment = "";
    for line in DEFAULTS.lines() {
        if let Some(heading) = line.strip_prefix("## ") {
            file = File::ALL.into_iter().find(|file| heading.starts_with(file.name())).unwrap_or(file);
        } else if let Some(text) = line.trim_start().strip_prefix("# ") {
            comment = text;
        } else if let Some(group) = line.strip_suffix(':') {
            parent = group;
        } else if let Some((name, default)) = line.split_once(": ") {
            let key = name.strip_prefix("  ").map_or(name.into(), |name| format!("{parent}.{name}"));
            keys.insert(key, About { file, comment, default });
        }
    }
    keys
});

/// What a key, or the key around it, means.
pub fn description(key: &str) -> &'static str {
    KEYS.get(key).or_else(|| KEYS.get(key.split('.').next()?)).map_or("", |about| about.comment)
}

/// A key's default, as the defaults file writes it.
pub fn default_text(key: &str) -> &'static str {
    KEYS.get(key).map_or("null", |about| about.default)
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
        _ => bail!("there is no config file {}; there are train, data, inject, graph, mix", crate::text::quote(name)),
    };
    let mut schema = Value::from(schema);
    annotate(&mut schema, &file.defaults()?, "");
    if let Some(names) = schema.pointer_mut("/properties/metric_for_best_model/enum").and_then(Value::as_array_mut) {
        names.extend(names.clone().iter().filter_map(Value::as_str).map(|name| Value::from(format!("eval_{name}"))));
    }
    Ok(schema)
}

/// Gives each property its default and description. One that has a default is not required.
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
