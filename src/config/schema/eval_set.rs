//! The values of `eval_sets` in train.yaml and of `sets` in mix.yaml: more data on which a model is evaluated.
//!
//! Doc comments on the `JsonSchema` types are published by `loradeck schema`, so notes for readers of the code are
//! plain comments.

use std::{
    num::NonZeroUsize,
    path::{Path, PathBuf},
};

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};

use super::{
    columns::{Columns, Replies},
    declare::HoldsPath,
    names::first_free_name,
    rules::Rules,
    shape::Shapes,
};
use crate::files::file_name;

pub type EvalSets = IndexMap<String, EvalSet>;

/// A path alone, or a path with settings.
#[derive(Clone, Debug, PartialEq, Serialize, JsonSchema)]
#[serde(untagged)]
pub enum EvalSet {
    Path(PathBuf),
    Settings(Box<SetSettings>),
}

// Where a set's rows are, and how they are read.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SetSettings {
    /// A data file, or a data folder or an experiment, whose validation rows are taken.
    pub path: PathBuf,
    /// Which sheet of a workbook to read.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sheet: Option<String>,
    /// Which columns to read.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub columns: Option<Columns>,
    /// The set's own system prompt, or `null` for none.
    #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "given")]
    pub system_prompt: Option<Option<String>>,
    /// Take only the first N rows.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rows: Option<NonZeroUsize>,
}

/// Tells a key that is `null` from one that is left out.
pub(super) fn given<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Option<String>>, D::Error> {
    Option::deserialize(deserializer).map(Some)
}

impl EvalSet {
    /// The set's settings, with a lone path expanded to the full form.
    pub fn settings(&self) -> SetSettings {
        match self {
            Self::Path(path) => SetSettings { path: path.clone(), ..SetSettings::default() },
            Self::Settings(settings) => SetSettings::clone(settings),
        }
    }

    /// Whether a name can be part of a metric's name, and is not that of a split.
    pub fn is_valid_name(name: &str) -> bool {
        let is_word = !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || "_-".contains(c));
        is_word && !["train", "val", "test"].contains(&name)
    }

    /// A valid name for the set at `path`, for which `is_taken` does not hold. It comes from the last part of the path
    /// that says something, so `tickets/data/val.jsonl` gives `tickets`.
    pub fn name_for(path: &Path, is_taken: impl Fn(&str) -> bool) -> String {
        for ancestor in path.ancestors() {
            let name = file_name(ancestor);
            let stem = name.split('.').next().unwrap_or_default();
            let stem = stem.replace(|c: char| !c.is_alphanumeric() && c != '_', "-");
            let is_generic = stem == "configs" || stem == "data";
            if Self::is_valid_name(&stem) && !is_generic {
                return first_free_name(&stem, is_taken);
            }
        }
        first_free_name("set", is_taken)
    }

    /// Checks the set that is named `name` in the mapping at the key `parent`.
    pub(in crate::config) fn validate(&self, parent: &str, name: &str, rules: &mut Rules) {
        let key = format!("{parent}.{name}");
        let rule = "needs another name: letters, digits, `_` and `-`, and not train, val or test";
        rules.require(Self::is_valid_name(name), &key, rule);

        if let Some(columns) = self.settings().columns {
            columns.validate(&format!("{key}.columns"), Replies::Required, rules);
        }
    }
}

impl HoldsPath for EvalSet {
    fn map_path(&mut self, change: &dyn Fn(&Path) -> PathBuf) {
        match self {
            Self::Path(path) => path.map_path(change),
            Self::Settings(settings) => settings.path.map_path(change),
        }
    }
}

impl<'de> Deserialize<'de> for EvalSet {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let expecting = "a path, or `{path, columns, system_prompt, rows}`";
        deserializer.deserialize_any(Shapes::text_or_mapping(expecting, Self::Path, Self::Settings))
    }
}
