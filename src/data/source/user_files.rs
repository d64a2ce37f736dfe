//! Lists and hashes the data files that a user supplies, so that a change to them can be noticed without loading them.

use std::{path::PathBuf, time::SystemTime};

use super::Layout;
use crate::{
    config::{DataDir, DataSource, Experiment},
    error::Result,
    files::digest,
};

/// The paths to watch for changes to the user's splits and sets: their files, and the folders whose modification times show that
/// a file was added or removed.
///
/// The experiment's own folder is left out, because it changes for other reasons too. So are prepared files, which
/// follow from the experiment's inputs.
pub fn own_files(experiment: &Experiment) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for DataSource { path, .. } in own_sources(experiment) {
        if path.is_dir() {
            files.extend(Layout::folders(&path).into_iter().filter(|folder| *folder != experiment.root));
            files.extend(Layout::of(&path).into_iter().flat_map(Layout::files));
        } else {
            files.push(path);
        }
    }
    files.extend(val_paths(experiment));
    files.extend(experiment.train.eval_sets.values().map(|set| set.settings().path).filter(|path| !path.is_dir()));
    files
}

/// The SHA-256 of the user's files that an experiment's tokens come from. A sweep's folder name depends on it, so what
/// it covers must not change.
pub fn fingerprint(experiment: &Experiment) -> Result<String> {
    let mut files = experiment.inputs();
    for DataSource { path, .. } in own_sources(experiment) {
        if path.is_dir() {
            let Layout { train, val, .. } = Layout::of(&path)?;
            files.extend([train].iter().chain(&val).flat_map(|shards| &shards.files).cloned());
        } else {
            files.push(path);
        }
    }
    digest(files.into_iter().chain(val_paths(experiment)))
}

fn val_paths(experiment: &Experiment) -> impl Iterator<Item = PathBuf> {
    experiment.train.data_dir.iter().flat_map(DataDir::sources).filter_map(|source| source.val_path)
}

/// The sources in `data_dir` that are on this machine, unless they are prepared from a seed file.
fn own_sources(experiment: &Experiment) -> impl Iterator<Item = DataSource> {
    let sources = experiment.train.data_dir.iter().flat_map(DataDir::sources);
    sources.filter(|source| source.hub_id().is_none() && experiment.data.seed_path.is_none())
}

/// Whether a source is a folder with a test split.
pub fn has_test_split(experiment: &Experiment) -> bool {
    let mut sources = experiment.train.data_dir.iter().flat_map(DataDir::sources);
    sources
        .any(|source| source.hub_id().is_none() && Layout::of(&source.path).is_ok_and(|layout| layout.test.is_some()))
}

/// A file as it was at some moment. The size and the time are `None` if it could not be read.
#[derive(Clone, PartialEq)]
pub(super) struct FileVersion {
    path: PathBuf,
    size: Option<u64>,
    modified: Option<SystemTime>,
}

/// The current versions of all files on which an experiment's tokenised data depends.
pub(super) fn data_file_versions(experiment: &Experiment) -> Vec<FileVersion> {
    let mut versions = Vec::new();
    for path in experiment.inputs().into_iter().chain(own_files(experiment)) {
        let metadata = path.metadata().ok();
        let size = metadata.as_ref().map(|metadata| metadata.len());
        let modified = metadata.and_then(|metadata| metadata.modified().ok());
        versions.push(FileVersion { path, size, modified });
    }
    versions
}
