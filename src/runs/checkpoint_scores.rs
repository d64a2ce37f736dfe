//! Lists a run's checkpoints with what their evaluations gave.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
};

use super::{
    CheckpointFolder, METRICS, checkpoints,
    metrics::{MetricsRow, evaluations},
    record::Record,
};
use crate::text::figure;

pub struct ScoredCheckpoint {
    pub step: usize,
    pub path: PathBuf,
    /// The evaluation of its step, if there was one.
    pub evaluation: Option<MetricsRow>,
    pub is_best: bool,
}

/// The checkpoints that are on disk, oldest first.
pub fn scored_checkpoints(run: &Path, record: &Record) -> Vec<ScoredCheckpoint> {
    let rows = evaluations(&run.join(METRICS));
    let mut rows_by_step: HashMap<_, _> = rows.into_iter().map(|row| (row.step, row)).collect();
    let best_step = record.best.as_ref().map(|best| best.step);

    let mut scored = Vec::new();
    for CheckpointFolder { step, folder } in checkpoints(run).unwrap_or_default() {
        let evaluation = rows_by_step.remove(&step);
        scored.push(ScoredCheckpoint { step, path: folder, evaluation, is_best: best_step == Some(step) });
    }
    scored
}

impl Record {
    /// Whether the run's `adapter/` has its best checkpoint, once there is one, and not its newest.
    pub fn keeps_best(&self) -> bool {
        self.setting("load_best_model_at_end") != false
    }
}

impl ScoredCheckpoint {
    /// Its scores on one line. That of the run's `metric_for_best_model` comes first.
    pub fn summary(&self, record: &Record) -> String {
        let mut scores: Vec<_> = match &self.evaluation {
            Some(row) => row.evaluation().collect(),
            None => Vec::new(),
        };
        if scores.is_empty() {
            return "not evaluated".into();
        }

        let deciding_metric = record.metric();
        // `false` sorts first, and the other scores keep their order.
        scores.sort_by_key(|(metric, _)| *metric != deciding_metric);
        let texts: Vec<_> = scores.into_iter().map(|(metric, value)| format!("{metric} {}", figure(value))).collect();
        texts.join("  ")
    }
}
