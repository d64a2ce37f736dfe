//! Finds the runs under an output folder. Only each run's run.json and the end of its metrics are read, so this is fast
//! enough to poll.

use std::path::{Path, PathBuf};

use super::{LOCK, METRICS, RECORD, record::Record, worker::Worker};
use crate::{
    config::Experiment,
    error::Result,
    files::{entries, file_name, is_taken},
};

/// The folders of the runs in a folder and in its sweeps.
pub fn folders(output: &Path) -> Vec<PathBuf> {
    folders_where(output, |path| is_taken(&path.join(RECORD)))
}

/// The runs in a folder and in its sweeps, newest first, each with its record or why that cannot be read.
pub fn list(output: &Path) -> Vec<(PathBuf, Result<Record>)> {
    let found = folders(output).into_iter();
    let with_record = |run: PathBuf| {
        let record = Record::read(&run).map(|record| record.with_latest_step(&run));
        (run, record)
    };
    let mut runs: Vec<_> = found.map(with_record).collect();
    runs.sort_by_key(|(_, record)| std::cmp::Reverse(record.as_ref().ok().map(|record| record.started)));
    runs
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
fn folders_where(output: &Path, is_wanted: impl Fn(&PathBuf) -> bool) -> Vec<PathBuf> {
    let inside = |folder: &Path| {
        entries(folder).unwrap_or_default().into_iter().filter(|path| !file_name(path).starts_with('.'))
    };
    let wanted_at = |path| if is_wanted(&path) { vec![path] } else { inside(&path).filter(&is_wanted).collect() };
    inside(output).flat_map(wanted_at).collect()
}

/// The readable runs that were made from this experiment's train file, newest first. Several experiments may share one
/// `output_dir`.
pub fn runs_of(experiment: &Experiment) -> Vec<(PathBuf, Record)> {
    let readable = list(&experiment.train.output_dir).into_iter().filter_map(|(run, record)| Some((run, record.ok()?)));
    let (own, others): (Vec<_>, Vec<_>) = readable.partition(|(run, record)| record.is_of(run, experiment.file()));
    // A train file that has been renamed is recognised by its model and its data.
    let config = &experiment.train;
    let was_renamed = |(run, record): &(PathBuf, Record)| {
        record.has_lost_its_config(run)
            && record.setting("base_model").as_str() == config.base_model.as_deref()
            && record.setting("data_dir") == serde_json::json!(config.data_dir)
    };
    if own.is_empty() { others.into_iter().filter(was_renamed).collect() } else { own }
}
