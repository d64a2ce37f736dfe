//! A training run's progress, as it is sent to viewers.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::{
    config::Metric,
    model::gpu::Gpu,
    runs::{Best, Record, Status, checkpoints},
};

/// What a run is doing at the moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    Training,
    Evaluating,
    Paused,
    Stopping,
    Ended(Status),
}

/// A snapshot of a run's progress.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RunView {
    pub folder: PathBuf,
    pub phase: Phase,
    /// Why the run failed.
    pub error: Option<String>,
    /// The number of steps that are done.
    pub step: usize,
    /// The number of steps in the whole run.
    pub total: usize,
    pub loss: Option<f64>,
    /// The mean reward of the latest step, if the run is trained on rewards.
    pub reward: Option<f64>,
    pub tokens_per_second: Option<f64>,
    pub seconds_left: Option<f64>,
    /// The bytes of memory in use on the device.
    pub memory: Option<u64>,
    pub gpu: Option<Gpu>,
    /// The steps of the checkpoints that are on disk.
    pub checkpoints: Vec<usize>,
    /// The metric that picks the best checkpoint.
    pub metric: Metric,
    pub best: Option<Best>,
    /// Why it ended early, and whether training has not helped.
    pub remarks: Vec<String>,
    /// The hash of the run's data, by which a viewer notices that the data files have changed since.
    pub data_hash: Option<String>,
}

/// Lists the steps of the checkpoints in a run's folder. A folder that cannot be read has none.
pub fn checkpoint_steps(run: &Path) -> Vec<usize> {
    let found = checkpoints(run).unwrap_or_default();
    found.into_iter().map(|checkpoint| checkpoint.step).collect()
}

impl RunView {
    /// A view with nothing measured yet.
    pub fn new(folder: PathBuf, phase: Phase, step: usize, total: usize) -> Self {
        Self {
            folder,
            phase,
            error: None,
            step,
            total,
            loss: None,
            reward: None,
            tokens_per_second: None,
            seconds_left: None,
            memory: None,
            gpu: None,
            checkpoints: Vec::new(),
            metric: Metric::Loss,
            best: None,
            remarks: Vec::new(),
            data_hash: None,
        }
    }

    /// Updates the checkpoints and what is known of them from the run's folder.
    pub fn read_folder(&mut self) {
        self.checkpoints = checkpoint_steps(&self.folder);
        if let Ok(record) = Record::stored(&self.folder) {
            self.take_scores(&record);
        }
    }

    /// Updates what is known of the checkpoints from the run's record.
    pub fn take_scores(&mut self, record: &Record) {
        self.metric = record.metric();
        self.best = record.best.clone();
        self.remarks = record.remarks();
    }

    /// Whether the run has not ended. A paused run is active.
    pub fn is_active(&self) -> bool {
        !matches!(self.phase, Phase::Ended(_))
    }
}
