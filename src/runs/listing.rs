//! Finds the runs under an output folder. Only each run's run.json and the end of its metrics are read, so this is fast
//! enough to poll.

use std::{
    cmp::Reverse,
    path::{Path, PathBuf},
};

use super::{LOCK, METRICS, RECORD, record::Record, worker::Worker};
use crate::{
    config::{Experiment, TrainConfig},
    error::Result,
    files::{entries, file_name, is_taken},
};

/// A run whose record has been read.
#[derive(Clone, PartialEq)]
pub struct ListedRun {
    pub folder: PathBuf,
    pub record: Record,
}

/// A run's folder, with its record or why that cannot be read.
pub struct FoundRun {
    pub folder: PathBuf,
    pub record: Result<Record>,
}

/// The folders of the runs in a folder and in its sweeps.
pub fn folders(output: &Path) -> Vec<PathBuf> {
    folders_where(output, |path| is_taken(&path.join(RECORD)))
}

/// The runs in a folder and in its sweeps, newest first.
pub fn list(output: &Path) -> Vec<FoundRun> {
    let mut runs = Vec::new();
    for run in folders(output) {
        let record = Record::read(&run).map(|record| record.with_latest_step(&run));
        runs.push(FoundRun { folder: run, record });
    }

    runs.sort_by_key(|run| Reverse(run.record.as_ref().ok().map(|record| record.started)));
    runs
}

/// The runs in a folder and in its sweeps whose records can be read, newest first.
pub fn readable_runs(output: &Path) -> Vec<ListedRun> {
    let mut readable = Vec::new();
    for FoundRun { folder, record } in list(output) {
        if let Ok(record) = record {
            readable.push(ListedRun { folder, record });
        }
    }
    readable
}

/// The folders under `output` of new runs that are still loading, and so have no record yet.
pub fn starting(output: &Path) -> Vec<PathBuf> {
    let mut found = folders_where(output, |path| path.join(LOCK).exists());
    found.retain(|run| !run.join(RECORD).exists() && Worker::starting(run).is_some());
    found
}

/// The folders under `output` that have a run's metrics and have lost its record.
pub fn without_record(output: &Path) -> Vec<PathBuf> {
    let mut found = folders_where(output, |path| path.join(METRICS).exists() && path.join(LOCK).exists());
    found.retain(|run| !is_taken(&run.join(RECORD)) && Worker::starting(run).is_none());
    found
}

/// The folders in `output`, or one level further down, that are wanted.
fn folders_where(output: &Path, is_wanted: impl Fn(&Path) -> bool) -> Vec<PathBuf> {
    let mut found = Vec::new();
    for path in visible_entries(output) {
        if is_wanted(&path) {
            found.push(path);
        } else {
            found.extend(visible_entries(&path).filter(|inner| is_wanted(inner)));
        }
    }
    found
}

/// What is in a folder and is not hidden. A folder that cannot be read has nothing.
fn visible_entries(folder: &Path) -> impl Iterator<Item = PathBuf> {
    let paths = entries(folder).unwrap_or_default();
    paths.into_iter().filter(|path| !file_name(path).starts_with('.'))
}

/// The readable runs that were made from this experiment's train file, newest first. Several experiments may share one
/// `output_dir`. If there are none, it gives those that the file has made under an earlier name.
pub fn runs_of(experiment: &Experiment) -> Vec<ListedRun> {
    let mut of_this_file = Vec::new();
    let mut others = Vec::new();
    for run in readable_runs(&experiment.train.output_dir) {
        if run.record.is_of(&run.folder, experiment.train_file()) {
            of_this_file.push(run);
        } else {
            others.push(run);
        }
    }
    if !of_this_file.is_empty() {
        return of_this_file;
    }

    // A train file that has been renamed is recognised by its model and its data.
    others.retain(|run| {
        run.record.has_lost_its_config(&run.folder) && has_same_model_and_data(&run.record, &experiment.train)
    });
    others
}

fn has_same_model_and_data(record: &Record, config: &TrainConfig) -> bool {
    record.setting("base_model").as_str() == config.base_model.as_deref()
        && record.setting("data_dir") == serde_json::json!(config.data_dir)
}
