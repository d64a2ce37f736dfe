//! Lists and hashes the data files that a user supplies, so that a change to them can be noticed without loading them.

use std::path::PathBuf;

use super::Layout;
use crate::{config::Experiment, error::Result, files::digest};

/// The paths to watch for changes to the user's splits and sets: their files, and the folders whose modification times show that
/// a file was added or removed.
///
/// The experiment's own folder is left out, because it changes for other reasons too. So are prepared files, which
/// follow from the experiment's inputs.
pub fn own_files(experiment: &Experiment) -> Vec<PathBuf> {
    let mut files: Vec<_> = match experiment.train.data_dir.as_ref().filter(|_| experiment.data.seed_path.is_none()) {
        Some(data_dir) if data_dir.is_dir() => {
            let folders = Layout::folders(data_dir).into_iter().filter(|folder| *folder != experiment.root);
            folders.chain(Layout::of(data_dir).into_iter().flat_map(Layout::files)).collect()
        }
        file => file.cloned().into_iter().collect(),
    };
    files.extend(experiment.train.eval_sets.values().map(|set| set.settings().path).filter(|path| !path.is_dir()));
    files
}

/// The SHA-256 of the user's files that an experiment's tokens come from. A sweep's folder name depends on it, so what
/// it covers must not change.
pub fn fingerprint(experiment: &Experiment) -> Result<String> {
    let mut files = experiment.inputs();
    match experiment.data_dir()? {
        _ if experiment.data.seed_path.is_some() => {}
        folder if folder.is_dir() => {
            let Layout { train, val, .. } = Layout::of(folder)?;
            files.extend([train].iter().chain(&val).flat_map(|shards| &shards.files).cloned());
        }
        file => files.push(file.into()),
    }
    digest(files)
}
