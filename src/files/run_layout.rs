//! The names in a run's folder, and the adapters that it holds.
//!
//! A run's folder can stand wherever an adapter or a tokenizer is named, so the lower layers need this much of it. It
//! reads no file: what the files hold is defined in `runs`.

use std::path::{Path, PathBuf};

use super::{entries, file_name};
use crate::{
    error::{Result, bail},
    text::display_path,
};

/// The file that describes a run. A folder that has one is a run's folder.
pub const RECORD: &str = "run.json";
/// The folder that holds the best checkpoint's adapter.
pub const ADAPTER: &str = "adapter";
/// One JSON row for each logged step, evaluation and live edit.
pub const METRICS: &str = "metrics.jsonl";
/// The text log of every process that has trained the run.
pub const LOG: &str = "worker.log";
/// The folder that holds the experiment that the run began with.
pub const CONFIG: &str = "config";
/// The run's own copy of data that was prepared from a seed file.
pub const DATA: &str = "data";
/// The folder that holds the run's tokenised rows.
pub const ROWS: &str = "rows";
/// The run's own copy of a chat template that came from a file.
pub const TEMPLATE: &str = "config/chat_template.jinja";
/// The run's own copy of `init_adapter`.
pub const INITIAL: &str = "config/init_adapter";
/// The run's own copy of a tokenizer that is not the base model's.
pub const TOKENIZER: &str = "config/tokenizer";
/// The file that the training process keeps locked, and touches as a heartbeat. While that process is still loading,
/// the file names it.
pub const LOCK: &str = "lock";
/// The file in a checkpoint that holds what resuming needs besides tensors.
pub const STATE: &str = "state.json";

const CHECKPOINT_PREFIX: &str = "checkpoint-";

/// The path of a run's checkpoint at this step, whether or not it exists.
pub fn checkpoint(run: &Path, step: usize) -> PathBuf {
    run.join(format!("{CHECKPOINT_PREFIX}{step}"))
}

/// The step of the checkpoint at `path`, going by its name.
pub fn checkpoint_step(path: &Path) -> Option<usize> {
    file_name(path).strip_prefix(CHECKPOINT_PREFIX)?.parse().ok()
}

/// The folder around `path` if that is named as a checkpoint or as a run's `adapter/`, and otherwise `path` itself.
pub fn run_by_name(path: &Path) -> &Path {
    let is_in_run = file_name(path) == ADAPTER || checkpoint_step(path).is_some();
    if is_in_run { path.parent().unwrap_or(path) } else { path }
}

/// One of a run's checkpoints. They are ordered by their steps.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct CheckpointFolder {
    pub step: usize,
    pub folder: PathBuf,
}

/// A run's checkpoints, oldest first.
pub fn checkpoints(run: &Path) -> Result<Vec<CheckpointFolder>> {
    let mut found = Vec::new();
    for path in entries(run)? {
        if let Some(step) = checkpoint_step(&path) {
            found.push(CheckpointFolder { step, folder: path });
        }
    }
    found.sort();
    Ok(found)
}

fn is_run(folder: &Path) -> bool {
    // A relative path is a hub id here, even if the current folder has a run of that name.
    folder.is_absolute() && folder.join(RECORD).exists()
}

/// If `path` is a run's folder, returns the path of its best adapter, or else of its newest checkpoint. Any other path
/// or hub id is returned as it is.
pub fn adapter_path(path: &str) -> Result<String> {
    let run = Path::new(path);
    if !is_run(run) {
        return Ok(path.into());
    }

    let best = run.join(ADAPTER);
    if best.exists() {
        return Ok(best.to_string_lossy().into());
    }
    match checkpoints(run)?.pop() {
        Some(newest) => Ok(newest.folder.to_string_lossy().into()),
        None => bail!("the run {} has no checkpoint yet", display_path(run)),
    }
}

/// The run that `path` is, or that has it as its `adapter/` or a checkpoint, or as a file in one of those.
pub fn run_of(path: &Path) -> Option<PathBuf> {
    let folder = if path.is_file() { path.parent()? } else { path };
    if is_run(folder) {
        return Some(folder.into());
    }

    let name = file_name(folder);
    let parent = folder.parent()?;
    let is_in_run = (name == ADAPTER || name.starts_with(CHECKPOINT_PREFIX)) && is_run(parent);
    is_in_run.then(|| parent.into())
}
