//! Finds what is not the same in some runs: their settings, and the contents of the files that those name.

use std::{collections::HashMap, fmt, path::Path};

use serde_json::Value;

use super::{conditions::value_or_default, record::Record};
use crate::{
    config::{DEFAULT_SETTINGS, keys, show},
    files::file_name,
};

/// How much of a digest is shown.
const DIGEST_CHARS: usize = 6;

/// A dotted config key in which runs differ.
#[derive(Clone, Copy)]
pub enum Difference {
    Setting(&'static str),
    /// Some runs have the same value for this key, and found other contents in the files that it names.
    Contents(&'static str),
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Setting(key) => f.write_str(key),
            Self::Contents(key) => write!(f, "{key} contents"),
        }
    }
}

impl Difference {
    /// The run's value of the setting, or its digest of the files.
    pub fn value_in(self, record: &Record) -> Value {
        match self {
            Self::Setting(key) => value_or_default(&record.settings, key).clone(),
            Self::Contents(key) => digest_at(record, key).into(),
        }
    }

    /// The run's side of it as short text. An absolute path is cut to its file name.
    pub fn brief_in(self, record: &Record) -> String {
        let value = show(&self.value_in(record));
        match self {
            Self::Setting(key) if keys::holds_path(key) && Path::new(&value).is_absolute() => file_name(value.as_ref()),
            Self::Setting(_) => value,
            Self::Contents(_) => value.chars().take(DIGEST_CHARS).collect(),
        }
    }
}

/// What is not the same in all of `records`, in the manual's order of keys.
pub fn differences(records: &[&Record]) -> Vec<Difference> {
    let Some(first) = records.first() else { return Vec::new() };

    let mut found = Vec::new();
    for key in DEFAULT_SETTINGS.keys() {
        let value = value_or_default(&first.settings, key);
        if records.iter().any(|other| value_or_default(&other.settings, key) != value) {
            found.push(Difference::Setting(key));
        }
        if have_other_contents(records, key) {
            found.push(Difference::Contents(key));
        }
    }
    found
}

/// Whether two runs that have the same value for a key have different digests of the files that it names.
fn have_other_contents(records: &[&Record], key: &str) -> bool {
    let mut digests_by_value = HashMap::new();
    for record in records {
        let Some(digest) = digest_at(record, key) else { continue };
        let value = value_or_default(&record.settings, key).to_string();
        let first_digest = *digests_by_value.entry(value).or_insert(digest);
        if first_digest != digest {
            return true;
        }
    }
    false
}

/// The run's digest of what a key names, if it has one.
fn digest_at<'a>(record: &'a Record, key: &str) -> Option<&'a str> {
    match key {
        "data_dir" => Some(&record.data_hash),
        "base_model" if record.model_revision.is_some() => record.model_revision.as_deref(),
        _ => record.inputs.get(key).map(String::as_str),
    }
}
