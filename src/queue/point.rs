//! A run to be trained later, as the arguments of the `loradeck train` that starts or resumes it.
//!
//! It may start hours later, after the config files have been edited, so it reads copies of them.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::halving::Halving;
use crate::{
    config::{DeviceChoice, Experiment, sweep_settings},
    error::Result,
    random::short_hash,
    runs::{Record, Status},
};

/// The hidden flag by which a run refuses to start unless its settings and its data have a [`hash_of`].
pub const HASH_FLAG: &str = "sweep-hash";
/// The hidden flag that makes a run read its config files from their copies in a folder.
pub const COPIES_FLAG: &str = "config-copies";
pub const STOP_AT_FLAG: &str = "stop-at";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Point {
    /// Its name for the user. In a grid, that is its settings, such as `lora.r=8,seed=1`.
    pub label: String,
    /// The folder of its run.
    pub run: PathBuf,
    /// The arguments to `loradeck` that start the run or resume it.
    pub arguments: Vec<String>,
    pub(super) device: DeviceChoice,
    pub(super) halving: Option<Halving>,
}

/// A hash of an experiment's settings, and of `data_hash`, which is the fingerprint of its data.
pub fn hash_of(experiment: &Experiment, data_hash: &str) -> Result<String> {
    Ok(short_hash(&json!([sweep_settings(experiment)?, data_hash]).to_string()))
}

impl Point {
    /// The point that trains an experiment, with its overrides, in the folder `run`.
    pub(super) fn new(label: String, experiment: &Experiment, run: PathBuf) -> Self {
        let paths = [experiment.file().unwrap_or(&experiment.root), &run].map(|path| path.to_string_lossy());
        let mut arguments = ["train", &paths[0], "--run-dir", &paths[1], "--resume"].map(String::from).to_vec();
        // Values are passed as JSON, which is valid YAML and keeps a string such as "1" from becoming a number.
        arguments
            .extend(experiment.overrides().iter().map(|setting| format!("--set={}={}", setting.key, setting.value)));
        Self { label, run, arguments, device: experiment.train.device, halving: None }
    }

    /// Makes it read the config files that [`Experiment::copy_files`] has put in `folder`.
    pub(super) fn use_copies(&mut self, folder: &Path) {
        self.arguments.push(format!("--{COPIES_FLAG}={}", folder.display()));
    }

    pub fn is_finished(&self) -> bool {
        Record::read(&self.run).is_ok_and(|record| record.status == Status::Finished)
    }

    /// Whether successive halving has dropped it.
    pub fn is_dropped(&self) -> bool {
        self.halving.as_ref().is_some_and(|halving| halving.has_dropped(&self.run))
    }
}
