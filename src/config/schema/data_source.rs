//! The value of `data_dir`: one path, or a list of sources that each have settings of their own.
//!
//! Once an experiment is loaded its paths are absolute, so a path that is not is the id of a data set on the hub. Doc
//! comments on the `JsonSchema` types are published by `loradeck schema`.

use std::{
    num::NonZeroUsize,
    path::{Path, PathBuf},
};

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};

use super::{
    columns::Columns,
    declare::HoldsPath,
    eval_set::{EvalSet, EvalSets, given},
    rules::Rules,
    shape::Shapes,
};
use crate::text::{display_path, list};

/// The most times that a source's rows may be repeated in an epoch.
const MAX_WEIGHT: f64 = 1000.0;
const MAX_SOURCES: usize = 256;

#[derive(Clone, Debug, PartialEq, Serialize, JsonSchema)]
#[serde(untagged)]
pub enum DataDir {
    Path(PathBuf),
    Sources(#[schemars(with = "Vec<Listed>")] Vec<DataSource>),
}

// An item of the list, as it may be written.
#[derive(JsonSchema)]
#[schemars(untagged)]
enum Listed {
    Path(PathBuf),
    Source(Box<DataSource>),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DataSource {
    /// A file, a folder, or a hub data set as `owner/name`.
    pub path: PathBuf,
    /// A file of validation rows, in place of those that `path` has or would set aside.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub val_path: Option<PathBuf>,
    /// Its name in reports, and in the metric `eval_NAME_loss`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// Which columns to read.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub columns: Option<Columns>,
    /// The source's own system prompt, or `null` for none.
    #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "given")]
    pub system_prompt: Option<Option<String>>,
    /// Take only the first N rows of its training files, before any are set aside for validation.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rows: Option<NonZeroUsize>,
    /// How often each of its rows is in an epoch: 2 is twice, and 0.5 takes half of them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub weight: Option<f64>,
    /// A hub data set's subset, which the datasets library calls its config.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub subset: Option<String>,
    /// The split of a hub data set to train on, in place of `train`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub split: Option<String>,
    /// The split of a hub data set to validate on, in place of `validation`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub val_split: Option<String>,
    /// Patterns for the files of a hub data set to train on, in place of a subset and a split.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub data_files: Vec<String>,
    /// A hub data set's branch, tag or commit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub revision: Option<String>,
}

impl DataSource {
    fn at(path: PathBuf) -> Self {
        Self { path, ..Self::default() }
    }

    /// Its id on the hub, with any revision after an `@`, unless it is on this machine.
    pub fn hub_id(&self) -> Option<String> {
        let given = self.path.to_str().filter(|_| self.path.is_relative())?;
        Some(match &self.revision {
            Some(revision) => format!("{}@{revision}", given.split('@').next()?),
            None => given.into(),
        })
    }
}

impl DataDir {
    /// Its sources. A lone path is one with no settings.
    pub fn sources(&self) -> Vec<DataSource> {
        match self {
            Self::Path(path) => vec![DataSource::at(path.clone())],
            Self::Sources(sources) => sources.clone(),
        }
    }

    /// The file or folder, if it is a lone path.
    pub fn path(&self) -> Option<&Path> {
        if let Self::Path(path) = self { Some(path) } else { None }
    }

    /// The name of each source, if there are several. A single source's validation rows need no name of their own.
    pub fn set_names(&self) -> Vec<String> {
        let (sources, mut names) = (self.sources(), Vec::<String>::new());
        for source in sources.iter().filter(|_| sources.len() > 1) {
            let is_taken = |name: &str| {
                names.iter().chain(sources.iter().flat_map(|other| &other.name)).any(|taken| taken == name)
            };
            let id = source.hub_id().map(|id| PathBuf::from(id.split('@').next().unwrap_or_default()));
            let name =
                source.name.clone().unwrap_or_else(|| EvalSet::name_for(id.as_ref().unwrap_or(&source.path), is_taken));
            names.push(name);
        }
        names
    }

    pub(super) fn validate(&self, eval_sets: &EvalSets, needs_replies: bool, rules: &mut Rules) {
        let Self::Sources(sources) = self else { return };
        if !(1..=MAX_SOURCES).contains(&sources.len()) {
            return rules.require(false, "data_dir", format_args!("must list from 1 to {MAX_SOURCES} sources"));
        }
        for (index, source) in sources.iter().enumerate() {
            let key = |name: &str| format!("data_dir.{index}.{name}");
            source.columns.iter().for_each(|columns| columns.validate(&key("columns"), needs_replies, rules));
            let is_in_range = source.weight.is_none_or(|weight| weight > 0.0 && weight <= MAX_WEIGHT);
            rules.require(is_in_range, &key("weight"), format_args!("must be above 0, and at most {MAX_WEIGHT}"));
            let is_free = |name: &String| !sources[..index].iter().any(|other| other.name.as_ref() == Some(name));
            rules.require(
                source.name.iter().all(|name| EvalSet::is_valid_name(name) && is_free(name)),
                &key("name"),
                "must be of letters, digits, `_` and `-`, and not train, val, test or another source's name",
            );
        }
        for name in self.set_names().into_iter().filter(|name| eval_sets.contains_key(name)) {
            rules.require(false, &format!("eval_sets.{name}"), "has the name of a source in `data_dir`");
        }
    }
}

impl std::fmt::Display for DataDir {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&list(self.sources().iter().map(|source| display_path(&source.path))))
    }
}

impl HoldsPath for DataDir {
    fn map_path(&mut self, change: &dyn Fn(&Path) -> PathBuf) {
        match self {
            Self::Path(path) => path.map_path(change),
            Self::Sources(sources) => {
                for source in sources {
                    source.path.map_path(change);
                    source.val_path.map_path(change);
                }
            }
        }
    }
}

impl Listed {
    fn into_source(self) -> DataSource {
        match self {
            Self::Path(path) => DataSource::at(path),
            Self::Source(source) => *source,
        }
    }
}

impl<'de> Deserialize<'de> for Listed {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Shapes::text_or_mapping("a path, or `{path, …}`", Self::Path, Self::Source))
    }
}

impl<'de> Deserialize<'de> for DataDir {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Shapes {
            expecting: "a path, or a list of `{path, …}`",
            text: Self::Path,
            mapping: |source| Self::Sources(vec![source]),
            list: Some(|listed: Vec<Listed>| Self::Sources(listed.into_iter().map(Listed::into_source).collect())),
        })
    }
}
