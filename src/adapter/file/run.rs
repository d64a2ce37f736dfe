//! Where the adapters are in a run's folder.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::{
    error::{Result, input_error},
    files::{entries, file_name, read_json},
    graph::{Fingerprint, Graph},
    text::display_path,
};

pub const RECORD: &str = "run.json";
/// The best checkpoint's adapter.
pub const ADAPTER: &str = "adapter";
/// In a checkpoint: what a resume needs besides tensors.
pub const STATE: &str = "state.json";
const CHECKPOINT: &str = "checkpoint-";

pub fn checkpoint(run: &Path, step: usize) -> PathBuf {
    run.join(format!("{CHECKPOINT}{step}"))
}

/// A run's checkpoints with their steps, oldest first.
pub fn checkpoints(run: &Path) -> Result<Vec<(usize, PathBuf)>> {
    let stepped = |path: PathBuf| Some((file_name(&path).strip_prefix(CHECKPOINT)?.parse().ok()?, path));
    let mut found: Vec<_> = entries(run)?.into_iter().filter_map(stepped).collect();
    found.sort();
    Ok(found)
}

/// For a run, its `adapter/` or else its newest checkpoint. Anything else stands for itself.
pub fn in_run(path: &str) -> Result<String> {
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

/// The part of a checkpoint's state.json that says which graph it was trained on.
#[derive(Serialize, Deserialize)]
pub struct TrainedOn {
    /// The structural hash, in hexadecimal. It decides only where there is no fingerprint.
    graph_hash: String,
    /// The first release wrote none.
    fingerprint: Option<Fingerprint>,
}

impl TrainedOn {
    pub fn new(graph: &Graph) -> Self {
        Self { graph_hash: format!("{:016x}", graph.structural_hash()), fingerprint: Some(Fingerprint::of(graph)) }
    }

    /// What the newest checkpoint says, if the adapter lies in its run.
    pub fn of_adapter(adapter: &Path) -> Option<Self> {
        let run = adapter.parent().filter(|run| run.join(RECORD).exists())?;
        read_json(&checkpoints(run).ok()?.pop()?.1.join(STATE)).ok()
    }

    /// Whether that graph was `graph`, or `None` if only a newer release can tell.
    pub fn is(&self, graph: &Graph) -> Option<bool> {
        self.fingerprint.clone().unwrap_or_else(|| Fingerprint::structural(self.graph_hash.clone())).matches(graph)
    }
}
