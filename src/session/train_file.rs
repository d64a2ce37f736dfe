//! The parts of a train file that is made from other experiments.

use std::path::Path;

use indexmap::IndexMap;
use serde_json::Value;

use crate::{
    config::{self, Experiment},
    error::{Error, Result},
    files::relative,
};

/// A train file's values, by key.
pub type Settings = IndexMap<&'static str, Value>;

/// The experiment's value of each of these keys that differs from its default. Paths are absolute.
pub fn changed_settings(experiment: &Experiment, keys: &[&'static str]) -> Settings {
    let mut values = config::flatten(experiment);
    let mut settings = Settings::new();
    for &key in keys {
        let default = serde_yaml::from_str::<Value>(config::default_text(key)).ok();
        if let Some(value) = values.swap_remove(key)
            && Some(&value) != default.as_ref()
        {
            settings.insert(key, value);
        }
    }
    settings
}

/// A path as a train file in `folder` has it. One inside `project` is relative, so that the whole project can be moved.
pub(super) fn as_written(path: &Path, folder: &Path, project: &Path) -> String {
    if !path.starts_with(project) {
        return path.to_string_lossy().into();
    }
    let from_folder = relative(folder, path);
    // Without the `./`, a path such as `runs/one` could be read as a hub id.
    let start = if from_folder.starts_with("..") { "" } else { "./" };
    format!("{start}{}", from_folder.display())
}

/// The text of a train file.
pub(super) fn to_yaml(settings: &Settings) -> Result<String> {
    serde_yaml::to_string(settings).map_err(Error::failure)
}
