//! Finds a subset among the `configs` on a data set's card.

use indexmap::IndexMap;
use serde_json::Value;

use crate::{
    error::{Result, bail},
    text::{list, quote},
};

const DEFAULT: &str = "default";

/// What a card says of one subset. Either part is null if the card lacks it.
pub struct Subset<'a> {
    /// Its entry in `configs`, which names its files and how they are read.
    pub config: &'a Value,
    /// Its entry in `dataset_info`, which describes its columns.
    pub info: &'a Value,
}

/// The text of a name, which YAML may have taken for a number.
pub fn as_name(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}

/// The items of a list. Any other value is the only item, and null is none.
pub fn items(value: &Value) -> &[Value] {
    match value {
        Value::Null => &[],
        Value::Array(several) => several,
        one => std::slice::from_ref(one),
    }
}

/// The entries of `configs` or `dataset_info` by their subsets' names.
fn by_subset(entries: &Value) -> IndexMap<String, &Value> {
    let mut named = IndexMap::new();
    for entry in items(entries) {
        let name = entry.get("config_name").map_or(DEFAULT.into(), as_name);
        named.insert(name, entry);
    }
    named
}

/// Whether the card lists its subsets.
pub fn has_configs(card: &Value) -> bool {
    !items(&card["configs"]).is_empty()
}

impl<'a> Subset<'a> {
    /// One of which the card says nothing.
    pub const UNLISTED: Self = Self { config: &Value::Null, info: &Value::Null };

    /// The subset with this name, or else the card's default one.
    pub fn find(card: &'a Value, name: Option<&str>) -> Result<Self> {
        let configs = by_subset(&card["configs"]);
        let infos = by_subset(&card["dataset_info"]);
        let name = match name {
            Some(name) => name.to_owned(),
            None => default_name(&configs, &infos)?,
        };

        let info = infos.get(&name).copied().unwrap_or(&Value::Null);
        match configs.get(&name) {
            Some(config) => Ok(Self { config, info }),
            None if configs.is_empty() => Ok(Self { config: &Value::Null, info }),
            None => bail!("set `subset` to one of {}", list(configs.keys())),
        }
    }

    /// The folder from which its patterns start. It is empty for the top of the repository.
    pub fn folder(&self) -> &'a str {
        self.config["data_dir"].as_str().unwrap_or_default()
    }

    /// The patterns of each split, or `None` if the card leaves the splits to be found by the files' paths.
    pub fn patterns(&self) -> Result<Option<IndexMap<String, Vec<String>>>> {
        let entries = items(&self.config["data_files"]);
        if entries.is_empty() {
            return Ok(None);
        }

        let mut patterns = IndexMap::new();
        if entries.iter().all(Value::is_string) {
            patterns.insert("train".into(), entries.iter().map(as_name).collect());
            return Ok(Some(patterns));
        }

        for entry in entries {
            let (Some(split), Some(paths)) = (entry.get("split"), entry.get("path")) else {
                bail!("an entry of its card's `data_files` is not a `split` with a `path`: {entry}");
            };
            let split = as_name(split);
            if patterns.contains_key(&split) {
                bail!("its card's `data_files` lists the split {} twice", quote(&split));
            }
            patterns.insert(split, items(paths).iter().map(as_name).collect());
        }
        Ok(Some(patterns))
    }
}

/// The subset that is meant when none is named: the only one, or the one that is called or marked `default`.
fn default_name(configs: &IndexMap<String, &Value>, infos: &IndexMap<String, &Value>) -> Result<String> {
    let mut defaults = Vec::new();
    for (name, config) in configs {
        if configs.len() == 1 || name == DEFAULT || config["default"] == true {
            defaults.push(name);
        }
    }
    if defaults.is_empty() && infos.len() == 1 {
        defaults.extend(infos.keys());
    }

    match defaults[..] {
        [] => Ok(DEFAULT.into()),
        [only] => Ok(only.clone()),
        _ => bail!("its card has several default subsets; set `subset` to one of {}", list(configs.keys())),
    }
}
