//! A run to be trained later, as the arguments of the `loradeck train` that starts or resumes it.
//!
//! It may start hours later, after the config files have been edited, so it reads copies of them.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::halving::Halving;
use crate::{
    config::{DeviceChoice, Experiment, sweep_settings},
    error::Result,
    files::file_name,
    random::short_hash,
    runs::{Record, Status},
    train::StopAt,
};

/// The hidden flag by which a run refuses to start unless its settings and its data have the given [`hash_of`].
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

    /// The index of its grid's next halving, and where it stops for that.
    pub(super) fn next_halving(&self) -> Option<(usize, StopAt)> {
        self.halving.as_ref()?.next_stop()
    }
}

/// The points whose runs have not finished.
pub struct Unfinished<'a> {
    /// Those that are still to be trained.
    pub pending: Vec<&'a Point>,
    /// Those that successive halving has dropped.
    pub dropped: Vec<&'a Point>,
}

impl<'a> Unfinished<'a> {
    /// Sorts out `points`, and keeps their order. Each grid's halving decisions are read once.
    pub fn among(points: &'a [Point]) -> Self {
        let mut dropped_runs = HashMap::new();
        let (dropped, pending) = points.iter().filter(|point| !point.is_finished()).partition(|point| {
            point.halving.as_ref().is_some_and(|halving| {
                let names = dropped_runs.entry(halving.file.clone()).or_insert_with(|| halving.dropped_runs());
                names.contains(&file_name(&point.run))
            })
        });
        Self { pending, dropped }
    }
}
