//! The rows of a run's metrics.jsonl, and a reader that follows the file while it is being written.
//!
//! The file only grows, except that a resume truncates it to the last checkpoint. [`Tail`] notices that and starts
//! again.

use std::{
    fs::File,
    io::{BufRead, BufReader, Seek, SeekFrom},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::objective_figures::ObjectiveFigures;
use crate::config::Metric;

/// One line of metrics.jsonl. It describes a training step, an evaluation, a live edit or a skipped step, and only the
/// fields of that kind are set. No number is ever NaN.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct MetricsRow {
    pub step: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub epoch: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub loss: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub grad_norm: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub learning_rate: Option<f64>,
    /// The number of tokens trained on since the previous row that has this field.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tokens: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub eval_loss: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub eval_exact_match: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub eval_chrf: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub eval_wer: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub eval_reward_accuracy: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub eval_reward_margin: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub eval_reward: Option<f64>,
    #[serde(flatten)]
    pub figures: ObjectiveFigures,
    /// The loss on each evaluation set by its name, which is written as `eval_NAME_loss`.
    #[serde(flatten, with = "set_losses")]
    pub set_losses: IndexMap<String, f64>,
    /// The config keys that a live edit changed, with their new values.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub changed: Option<Map<String, Value>>,
    /// Why this step's update was not applied.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub skipped: Option<String>,
}

mod set_losses {
    use super::*;

    pub fn serialize<S: serde::Serializer>(losses: &IndexMap<String, f64>, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(losses.iter().map(|(set, loss)| (Metric::SetLoss(set.clone()), loss)))
    }

    pub fn deserialize<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<IndexMap<String, f64>, D::Error> {
        let loss = |(key, value): (String, Value)| match Metric::named(&key)? {
            Metric::SetLoss(set) => Some((set, value.as_f64()?)),
            _ => None,
        };
        Ok(Map::deserialize(deserializer)?.into_iter().filter_map(loss).collect())
    }
}

impl MetricsRow {
    /// The value of an evaluation metric, if this row has it.
    pub fn metric(&self, metric: &Metric) -> Option<f64> {
        match metric {
            Metric::Loss => self.eval_loss,
            Metric::ExactMatch => self.eval_exact_match,
            Metric::Chrf => self.eval_chrf,
            Metric::Wer => self.eval_wer,
            Metric::RewardAccuracy => self.eval_reward_accuracy,
            Metric::RewardMargin => self.eval_reward_margin,
            Metric::Reward => self.eval_reward,
            Metric::SetLoss(set) => self.set_losses.get(set).copied(),
        }
    }

    /// The evaluation metrics that this row has, with their values.
    pub fn evaluation(&self) -> impl Iterator<Item = (Metric, f64)> {
        let all = Metric::FIXED.into_iter().chain(self.set_losses.keys().cloned().map(Metric::SetLoss));
        all.filter_map(|metric| self.metric(&metric).map(|value| (metric, value)))
    }

    /// The row's numbers, under the names that the Hugging Face Trainer gives them in TensorBoard.
    pub fn scalars(&self) -> impl Iterator<Item = (String, f64)> {
        let all = [
            ("train/loss", self.loss),
            ("train/grad_norm", self.grad_norm),
            ("train/learning_rate", self.learning_rate),
            ("train/epoch", self.epoch),
        ];
        let training = all.into_iter().filter_map(|(name, value)| Some((name.into(), value?)));
        training
            .chain(self.figures.named().map(|(name, value)| (format!("train/{name}"), value)))
            .chain(self.evaluation().map(|(metric, value)| (format!("eval/{metric}"), value)))
    }
}

impl std::fmt::Display for MetricsRow {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "step {}", self.step)?;
        for (name, value) in self.scalars() {
            write!(f, "  {} {}", name.trim_start_matches("train/").replace('/', "_"), crate::text::figure(value))?;
        }
        for (key, value) in self.changed.iter().flatten() {
            write!(f, "  {key} is now {value}")?;
        }
        self.skipped.iter().try_for_each(|why| write!(f, "  not applied: {why}"))
    }
}

/// The newest row that has a training loss, if there is one in the last 4 KiB of the file.
pub fn last_step(path: &Path) -> Option<MetricsRow> {
    let offset = path.metadata().ok()?.len().saturating_sub(4096);
    let mut last = None;
    Tail { offset, ..Tail::new(path.into()) }
        .read(|row| last = Some(row).filter(|row| row.loss.is_some()).or(last.take()));
    last
}

/// The rows that hold an evaluation. Only those lines are parsed, so a long file is read quickly.
pub fn evaluations(path: &Path) -> Vec<MetricsRow> {
    let lines = File::open(path).into_iter().flat_map(|file| BufReader::new(file).lines().map_while(Result::ok));
    let rows = lines.filter(|line| line.contains("\"eval_")).filter_map(|line| serde_json::from_str(&line).ok());
    rows.filter(|row: &MetricsRow| row.evaluation().next().is_some()).collect()
}

/// Follows a metrics file as `tail -f` does. An incomplete last line is left until its newline has been written.
pub struct Tail {
    path: PathBuf,
    offset: u64,
    /// The line that ends at `offset`. If the file no longer has it there, the file was truncated.
    last: Vec<u8>,
}

impl Tail {
    pub fn new(path: PathBuf) -> Self {
        Self { path, offset: 0, last: Vec::new() }
    }

    /// Whether a resume has truncated the file since the last read. If so, the next read starts from the beginning.
    pub fn rewound(&mut self) -> bool {
        let mut found = vec![0; self.last.len()];
        let start = self.offset - self.last.len() as u64;
        let intact = self.offset == 0
            || File::open(&self.path).and_then(|file| file.read_exact_at(&mut found, start)).is_ok()
                && found == self.last;
        if !intact {
            *self = Self::new(std::mem::take(&mut self.path));
        }
        !intact
    }

    /// Calls `each` with every row that was added since the last read. Lines that are not valid rows are skipped.
    pub fn read(&mut self, mut each: impl FnMut(MetricsRow)) {
        let Ok(mut file) = File::open(&self.path).map(BufReader::new) else { return };
        let mut line = Vec::new();
        let placed = file.seek(SeekFrom::Start(self.offset)).is_ok();
        while placed && file.read_until(b'\n', &mut line).is_ok() && line.ends_with(b"\n") {
            if let Ok(row) = serde_json::from_slice(&line) {
                each(row);
            }
            self.offset += line.len() as u64;
            std::mem::swap(&mut self.last, &mut line);
            line.clear();
        }
    }
}
