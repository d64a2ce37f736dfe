//! Finds the runs under an output folder. Only each run's run.json and the end of its metrics are read, so this is fast
//! enough to poll.

use std::path::{Path, PathBuf};

use super::{layout::RECORD, record::Record};
use crate::{
    config::Experiment,
    error::Result,
    files::{entries, file_name},
};

/// The runs in a folder and in its sweeps, newest first, each with its record or why that cannot be read.
pub fn list(output: &Path) -> Vec<(PathBuf, Result<Record>)> {
    let inside = |folder: &Path| {
        entries(folder).unwrap_or_default().into_iter().filter(|path| !file_name(path).starts_with('.'))
    };
    let is_run = |path: &PathBuf| path.join(RECORD).exists();
    let found =
        inside(output).flat_map(|path| if is_run(&path) { vec![path] } else { inside(&path).filter(is_run).collect() });
    let mut runs: Vec<_> = found
        .map(|run| (Record::read(&run).map(|record| record.with_latest_step(&run)), run))
        .map(|(record, run)| (run, record))
        .collect();
    runs.sort_by_key(|(_, record)| std::cmp::Reverse(record.as_ref().ok().map(|record| record.started)));
    runs
}

/// The readable runs that were made from this experiment's train file, newest first. Several experiments may share one
/// `output_dir`.
pub fn runs_of(experiment: &Experiment) -> Vec<(PathBuf, Record)> {
    let readable = list(&experiment.train.output_dir).into_iter().filter_map(|(run, record)| Some((run, record.ok()?)));
    readable.filter(|(_, record)| record.is_of(experiment.file())).collect()
}
