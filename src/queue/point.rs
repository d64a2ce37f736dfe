//! A run to be trained later, as the arguments of the `loradeck train` that starts or resumes it.
//!
//! It may start hours later, after the config files have been edited, so it reads copies of them.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
};

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::halving::{Halving, HalvingStop};
use crate::{
    config::{DeviceChoice, Experiment, sweep_settings},
    error::Result,
    files::file_name,
    random::short_hash,
    runs::{Record, Status},
};

/// The hidden flag by which a run refuses to start unless its settings and its data have the given [`hash_of`].
pub const HASH_FLAG: &str = "sweep-hash";
/// The hidden flag by which it refuses unless its other files have the given [`hash_of_inputs`].
pub const INPUTS_FLAG: &str = "sweep-inputs";
/// The hidden flag that makes a run read its config files from their copies in a folder.
pub const COPIES_FLAG: &str = "config-copies";
/// The hidden flag that holds a run to commits on the hub.
pub const COMMITS_FLAG: &str = "sweep-commits";
/// The flag that makes a run save and stop at its next halving.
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
    let hashed = json!([sweep_settings(experiment)?, data_hash]);
    Ok(short_hash(&hashed.to_string()))
}

/// A hash of an experiment's `input_digests`.
pub fn hash_of_inputs(inputs: &IndexMap<String, String>) -> String {
    short_hash(&json!(inputs).to_string())
}

impl Point {
    /// The point that trains an experiment, with its overrides, in the folder `run`.
    pub(super) fn new(label: String, experiment: &Experiment, run: PathBuf) -> Self {
        // An experiment without a train file is named by its folder.
        let config = experiment.train_file().unwrap_or(&experiment.root).to_string_lossy();
        let run_dir = run.to_string_lossy();
        let mut arguments = ["train", &config, "--run-dir", &run_dir, "--resume"].map(String::from).to_vec();

        // Values are passed as JSON, which is valid YAML and keeps a string such as "1" from becoming a number.
        for setting in experiment.overrides() {
            arguments.push(format!("--set={}={}", setting.key, setting.value));
        }
        Self { label, run, arguments, device: experiment.train.device, halving: None }
    }

    /// Makes it read the config files that [`Experiment::copy_files`] has put in `folder`.
    pub(super) fn use_copies(&mut self, folder: &Path) {
        self.arguments.push(format!("--{COPIES_FLAG}={}", folder.display()));
    }

    pub fn is_finished(&self) -> bool {
        Record::read(&self.run).is_ok_and(|record| record.status == Status::Finished)
    }

    /// Its grid's next halving, if there is one.
    pub(super) fn next_halving(&self) -> Option<HalvingStop> {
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
        let mut pending = Vec::new();
        let mut dropped = Vec::new();
        let mut dropped_by_file = HashMap::new();

        for point in points {
            if point.is_finished() {
                continue;
            }
            let Some(halving) = &point.halving else {
                pending.push(point);
                continue;
            };

            let dropped_runs = dropped_by_file.entry(&halving.file).or_insert_with(|| halving.dropped_runs());
            if dropped_runs.contains(&file_name(&point.run)) {
                dropped.push(point);
            } else {
                pending.push(point);
            }
        }
        Self { pending, dropped }
    }
}
