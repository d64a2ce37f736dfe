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
    columns::{Columns, Replies},
    declare::HoldsPath,
    eval_set::{EvalSet, EvalSets, given},
    rules::Rules,
    shape::Shapes,
    teaching::Teacher,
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
    /// Which sheet of a workbook to read.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sheet: Option<String>,
    /// Which columns to read.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub columns: Option<Columns>,
    /// The source's own system prompt, or `null` for none.
    #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "given")]
    pub system_prompt: Option<Option<String>>,
    /// The source's own teacher, in place of the config's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub teacher: Option<Teacher>,
    /// Take only the first N rows of its training files, before any are set aside for validation.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rows: Option<NonZeroUsize>,
    /// How often each of its rows is in an epoch: 2 is twice, and 0.5 takes half of them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub weight: Option<f64>,
    /// A hub data set's subset, which the datasets library calls its config.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub subset: Option<String>,
    /// The split to train on, in place of `train`. It may be sliced and joined, as in `train[:10%]+test`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub split: Option<String>,
    /// The split to validate on, in place of `validation`. It is written as `split` is.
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
        if self.path.is_absolute() {
            return None;
        }

        let id = self.path.to_str()?;
        match &self.revision {
            Some(revision) => Some(format!("{}@{revision}", without_revision(id))),
            None => Some(id.into()),
        }
    }

    /// A name for a source that has none, made from its path or its id on the hub.
    fn default_name(&self, is_taken: impl Fn(&str) -> bool) -> String {
        match self.hub_id() {
            Some(id) => EvalSet::name_for(Path::new(without_revision(&id)), is_taken),
            None => EvalSet::name_for(&self.path, is_taken),
        }
    }

    /// Checks the source that is at `key` in a list, after the `earlier` ones.
    /// `replies` says whether its `columns` must name a reply, or may name only a prompt.
    fn validate(&self, key: &str, earlier: &[Self], replies: Replies, rules: &mut Rules) {
        if let Some(columns) = &self.columns {
            columns.validate(&format!("{key}.columns"), replies, rules);
        }

        if let Some(weight) = self.weight {
            rules.require(
                weight > 0.0 && weight <= MAX_WEIGHT,
                &format!("{key}.weight"),
                format_args!("must be above 0, and at most {MAX_WEIGHT}"),
            );
        }

        if let Some(name) = &self.name {
            rules.require(
                EvalSet::is_valid_name(name) && !has_source_named(earlier, name),
                &format!("{key}.name"),
                "must be of letters, digits, `_` and `-`, and not train, val, test or another source's name",
            );
        }
    }
}

/// A hub id without its `@` and the revision after that.
fn without_revision(id: &str) -> &str {
    id.split('@').next().unwrap_or(id)
}

fn has_source_named(sources: &[DataSource], name: &str) -> bool {
    sources.iter().any(|source| source.name.as_deref() == Some(name))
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

    /// For each source, the name of the set that its validation rows make. It is empty unless there are several
    /// sources, since a single source's rows are the whole validation split.
    pub fn source_set_names(&self) -> Vec<String> {
        let Self::Sources(sources) = self else { return Vec::new() };
        if sources.len() <= 1 {
            return Vec::new();
        }

        let mut names: Vec<String> = Vec::new();
        for source in sources {
            let is_taken = |name: &str| names.iter().any(|taken| taken == name) || has_source_named(sources, name);
            let name = match &source.name {
                Some(name) => name.clone(),
                None => source.default_name(is_taken),
            };
            names.push(name);
        }
        names
    }

    pub(super) fn validate(&self, eval_sets: &EvalSets, replies: Replies, rules: &mut Rules) {
        let Self::Sources(sources) = self else { return };
        if sources.is_empty() || sources.len() > MAX_SOURCES {
            rules.refuse("data_dir", format_args!("must list from 1 to {MAX_SOURCES} sources"));
            return;
        }

        for (index, source) in sources.iter().enumerate() {
            source.validate(&format!("data_dir.{index}"), &sources[..index], replies, rules);
        }

        for name in self.source_set_names() {
            if eval_sets.contains_key(&name) {
                rules.refuse(&format!("eval_sets.{name}"), "has the name of a source in `data_dir`");
            }
        }
    }

    fn from_listed(items: Vec<Listed>) -> Self {
        Self::Sources(items.into_iter().map(Listed::into_source).collect())
    }
}

impl std::fmt::Display for DataDir {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let sources = self.sources();
        let paths = sources.iter().map(|source| display_path(&source.path));
        f.write_str(&list(paths))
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
            list: Some(Self::from_listed),
        })
    }
}
