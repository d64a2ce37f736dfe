//! Lists and hashes the data files that a user supplies, so that a change to them can be noticed without loading them.

use std::{
    path::{Path, PathBuf},
    time::SystemTime,
};

use indexmap::IndexSet;

use super::layout::Layout;
use crate::{
    config::{DataDir, DataSource, Experiment},
    data::row::same_column_name,
    error::Result,
    files::digest,
};

/// The paths to watch for changes to the user's splits and sets: their files, and the folders whose modification times
/// show that a file was added or removed.
///
/// The experiment's own folder is left out, because it changes for other reasons too. So are prepared files, which
/// follow from the experiment's inputs.
pub fn own_files(experiment: &Experiment) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for path in local_source_paths(experiment) {
        if !path.is_dir() {
            files.push(path);
            continue;
        }
        let layout = Layout::of(&path).ok();
        let split_files: Vec<_> = layout.iter().flat_map(Layout::files).cloned().collect();

        // Documents may be in any folder below it.
        let mut folders: IndexSet<_> = Layout::folders(&path).into_iter().collect();
        folders.extend(split_files.iter().filter_map(|file| file.parent()).map(PathBuf::from));
        folders.shift_remove(&experiment.root);
        files.extend(folders);
        files.extend(split_files);
    }
    files.extend(val_paths(experiment));

    for set in experiment.train.eval_sets.values() {
        let path = set.settings().path;
        if !path.is_dir() {
            files.push(path);
        }
    }
    files
}

/// The SHA-256 of the user's files that an experiment's tokens come from. A sweep's folder name depends on it, so what
/// it covers must not change.
pub fn fingerprint(experiment: &Experiment) -> Result<String> {
    let mut files = experiment.inputs();
    for path in local_source_paths(experiment) {
        if !path.is_dir() {
            files.push(path);
            continue;
        }
        let layout = Layout::of(&path)?;
        files.extend(layout.train.files);
        if let Some(val) = layout.val {
            files.extend(val.files);
        }
    }
    files.extend(val_paths(experiment));
    digest(files)
}

/// Whether a source is a folder with a test split.
pub fn has_test_split(experiment: &Experiment) -> bool {
    for source in sources(experiment) {
        if source.hub_id().is_none() && Layout::of(&source.path).is_ok_and(|layout| layout.test.is_some()) {
            return true;
        }
    }
    false
}

/// Whether the experiment takes training rows from this file on this machine, and from this `sheet` if one is named.
pub fn is_training_file(experiment: &Experiment, file: &Path, sheet: Option<&str>) -> bool {
    if experiment.data.seed_path.is_some() {
        return false;
    }

    let has_file =
        |folder: &Path| Layout::of(folder).is_ok_and(|layout| layout.train.files.iter().any(|shard| shard == file));
    sources(experiment).iter().any(|source| {
        // Sheets' names are compared as loosely as those of columns.
        let is_other_sheet = match (sheet, &source.sheet) {
            (Some(asked), Some(trained)) => !same_column_name(asked, trained),
            _ => false,
        };
        source.hub_id().is_none() && !is_other_sheet && (source.path == file || has_file(&source.path))
    })
}

fn sources(experiment: &Experiment) -> Vec<DataSource> {
    experiment.train.data_dir.as_ref().map(DataDir::sources).unwrap_or_default()
}

fn val_paths(experiment: &Experiment) -> impl Iterator<Item = PathBuf> {
    sources(experiment).into_iter().filter_map(|source| source.val_path)
}

/// The paths of the sources in `data_dir` that are on this machine, unless they are prepared from a seed file.
fn local_source_paths(experiment: &Experiment) -> Vec<PathBuf> {
    if experiment.data.seed_path.is_some() {
        return Vec::new();
    }
    let local = sources(experiment).into_iter().filter(|source| source.hub_id().is_none());
    local.map(|source| source.path).collect()
}

/// A file as it was at some moment. The size and the time are `None` if it could not be read.
#[derive(Clone, PartialEq)]
pub struct FileVersion {
    path: PathBuf,
    size: Option<u64>,
    modified: Option<SystemTime>,
}

impl FileVersion {
    fn of(path: PathBuf) -> Self {
        match path.metadata() {
            Ok(metadata) => Self { path, size: Some(metadata.len()), modified: metadata.modified().ok() },
            Err(_) => Self { path, size: None, modified: None },
        }
    }
}

/// The current versions of all files on which an experiment's tokenised data depends.
pub fn data_file_versions(experiment: &Experiment) -> Vec<FileVersion> {
    let mut files = experiment.inputs();
    files.extend(own_files(experiment));
    files.into_iter().map(FileVersion::of).collect()
}
