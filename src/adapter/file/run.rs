//! Finds the adapters in a training run's folder, and tells which graph they were trained on. This is below `train`, so
//! that inference can load from a run without depending on the trainer.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::{
    error::{Result, input_error},
    files::{entries, file_name, read_json},
    graph::{Fingerprint, Graph},
    text::display_path,
};

/// The file that describes a run. A folder that has one is a run's folder.
pub const RECORD: &str = "run.json";
/// The folder in a run that holds the best checkpoint's adapter.
pub const ADAPTER: &str = "adapter";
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

/// The folder around `path` if that is named as a checkpoint or as a run's `adapter/`, and otherwise `path` itself. This
/// reads nothing.
pub fn run_by_name(path: &Path) -> &Path {
    path.parent().filter(|_| file_name(path) == ADAPTER || checkpoint_step(path).is_some()).unwrap_or(path)
}

/// A run's checkpoints with their steps, oldest first.
pub fn checkpoints(run: &Path) -> Result<Vec<(usize, PathBuf)>> {
    let with_step = |path: PathBuf| Some((checkpoint_step(&path)?, path));
    let mut found: Vec<_> = entries(run)?.into_iter().filter_map(with_step).collect();
    found.sort();
    Ok(found)
}

/// If `path` is a run's folder, returns the path of its best adapter, or else of its newest checkpoint. Any other path
/// or hub id is returned as it is.
pub fn adapter_path(path: &str) -> Result<String> {
    let run = Path::new(path);
    if !run.is_absolute() || !run.join(RECORD).exists() {
        return Ok(path.into());
    }
    let found =
        Some(run.join(ADAPTER)).filter(|best| best.exists()).or(checkpoints(run)?.pop().map(|(_, newest)| newest));
    Ok(found
        .ok_or_else(|| input_error!("the run {} has no checkpoint yet", display_path(run)))?
        .to_string_lossy()
        .into())
}

/// The run that `path` is, or that has it as its `adapter/` or a checkpoint, or as a file in one of those.
pub fn run_of(path: &Path) -> Option<PathBuf> {
    let folder = if path.is_file() { path.parent()? } else { path };
    let is_in_run = file_name(folder) == ADAPTER || file_name(folder).starts_with(CHECKPOINT_PREFIX);
    folder
        .ancestors()
        .take(if is_in_run { 2 } else { 1 })
        .find(|run| run.is_absolute() && run.join(RECORD).exists())
        .map(Into::into)
}

/// The part of a checkpoint's state.json that says which graph it was trained on.
#[derive(Clone, Serialize, Deserialize)]
pub struct TrainedOn {
    /// The structural hash, in hexadecimal. It decides only where there is no fingerprint.
    graph_hash: String,
    /// Missing from checkpoints that the first release wrote.
    fingerprint: Option<Fingerprint>,
}

impl TrainedOn {
    pub fn new(graph: &Graph) -> Self {
        Self { graph_hash: format!("{:016x}", graph.structural_hash()), fingerprint: Some(Fingerprint::of(graph)) }
    }

    /// Reads it from the newest checkpoint of the run that contains this adapter folder, if there is such a run.
    pub fn of_adapter(adapter: &Path) -> Option<Self> {
        let run = adapter.parent().filter(|run| run.join(RECORD).exists())?;
        read_json(&checkpoints(run).ok()?.pop()?.1.join(STATE)).ok()
    }

    /// Whether the checkpoint was trained on `graph`, or `None` if its fingerprint is of a version too new to compare.
    pub fn is(&self, graph: &Graph) -> Option<bool> {
        self.fingerprint.clone().unwrap_or_else(|| Fingerprint::structural(self.graph_hash.clone())).matches(graph)
    }
}
