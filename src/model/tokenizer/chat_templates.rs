//! Reads chat templates in the forms in which transformers saves them.

use std::{collections::HashMap, path::Path};

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::{
    error::{Result, input_error},
    files::{read_json, read_text},
    text::display_path,
};

/// The two forms that `chat_template` can take in tokenizer_config.json.
#[derive(Deserialize)]
#[serde(untagged)]
enum Templates {
    One(String),
    Named(Vec<Named>),
}

#[derive(Deserialize)]
struct Named {
    name: String,
    template: String,
}

const MAX_TEMPLATE_BYTES: u64 = 1 << 20;

/// The folder of a model's further templates, each in a file that is named for its purpose.
pub const EXTRA_TEMPLATES: &str = "additional_chat_templates";

/// The templates of tokenizer_config.json's `chat_template`, by name. A single one is named `default`.
pub fn named_templates(value: Option<Value>) -> HashMap<String, String> {
    match value.and_then(|value| serde_json::from_value(value).ok()) {
        Some(Templates::One(template)) => HashMap::from([("default".into(), template)]),
        Some(Templates::Named(named)) => named.into_iter().map(|Named { name, template }| (name, template)).collect(),
        None => HashMap::new(),
    }
}

/// Reads a chat template from a Jinja file, or from a tokenizer_config.json.
pub fn read_template(file: &Path) -> Result<String> {
    if !file.ends_with("tokenizer_config.json") {
        return read_text(file, MAX_TEMPLATE_BYTES);
    }

    let mut config: Map<String, Value> = read_json(file)?;
    let mut templates = named_templates(config.remove("chat_template"));
    templates.remove("default").ok_or_else(|| input_error!("{} has no chat template", display_path(file)))
}
