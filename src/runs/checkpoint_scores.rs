//! Lists a run's checkpoints with what their evaluations gave.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
};

use super::{
    METRICS, checkpoints,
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
    let mut rows: HashMap<_, _> = evaluations(&run.join(METRICS)).into_iter().map(|row| (row.step, row)).collect();
    let scored = |(step, path)| {
        let is_best = record.best.as_ref().is_some_and(|best| best.step == step);
        ScoredCheckpoint { step, path, evaluation: rows.remove(&step), is_best }
    };
    checkpoints(run).unwrap_or_default().into_iter().map(scored).collect()
}

impl ScoredCheckpoint {
    /// Its scores on one line. That of the run's `metric_for_best_model` comes first.
    pub fn summary(&self, record: &Record) -> String {
        let mut scores: Vec<_> = self.evaluation.iter().flat_map(MetricsRow::evaluation).collect();
        scores.sort_by_key(|(metric, _)| *metric != record.metric());
        let scores: Vec<_> = scores.into_iter().map(|(metric, value)| format!("{metric} {}", figure(value))).collect();
        if scores.is_empty() { "not evaluated".into() } else { scores.join("  ") }
    }
}
