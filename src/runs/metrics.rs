//! The rows of a run's metrics.jsonl, and a reader that follows the file while it is being written.
//!
//! The file only grows, except that a resume truncates it to the last checkpoint. [`Tail`] notices that and starts
//! again.

use std::{
    fmt,
    fs::File,
    io::{BufRead, BufReader, Seek, SeekFrom},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::objective_figures::ObjectiveFigures;
use crate::{config::Metric, text::figure};

/// How much of the end of the file is searched for the newest step.
const LAST_STEP_BYTES: u64 = 4096;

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
    pub eval_call_accuracy: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub eval_tool_accuracy: Option<f64>,
    /// How many of the replies that those metrics are of came to their limit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub eval_cut_replies: Option<usize>,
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

/// Writes and reads the losses on evaluation sets as fields of the row itself.
mod set_losses {
    use super::*;

    pub fn serialize<S: serde::Serializer>(losses: &IndexMap<String, f64>, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(losses.iter().map(|(set, loss)| (Metric::SetLoss(set.clone()), loss)))
    }

    pub fn deserialize<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<IndexMap<String, f64>, D::Error> {
        let mut losses = IndexMap::new();
        for (key, value) in Map::deserialize(deserializer)? {
            if let Some(Metric::SetLoss(set)) = Metric::named(&key)
                && let Some(loss) = value.as_f64()
            {
                losses.insert(set, loss);
            }
        }
        Ok(losses)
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
            Metric::CallAccuracy => self.eval_call_accuracy,
            Metric::ToolAccuracy => self.eval_tool_accuracy,
            Metric::RewardAccuracy => self.eval_reward_accuracy,
            Metric::RewardMargin => self.eval_reward_margin,
            Metric::Reward => self.eval_reward,
            Metric::SetLoss(set) => self.set_losses.get(set).copied(),
        }
    }

    /// The evaluation metrics that this row has, with their values.
    pub fn evaluation(&self) -> impl Iterator<Item = (Metric, f64)> {
        let of_sets = self.set_losses.keys().cloned().map(Metric::SetLoss);
        let all = Metric::FIXED.into_iter().chain(of_sets);
        all.filter_map(|metric| self.metric(&metric).map(|value| (metric, value)))
    }

    /// The row's numbers, under the names that the Hugging Face Trainer gives them in TensorBoard.
    pub fn scalars(&self) -> impl Iterator<Item = (String, f64)> {
        let training = [
            ("train/loss", self.loss),
            ("train/grad_norm", self.grad_norm),
            ("train/learning_rate", self.learning_rate),
            ("train/epoch", self.epoch),
        ];

        let mut scalars = Vec::new();
        for (name, value) in training {
            if let Some(value) = value {
                scalars.push((name.to_owned(), value));
            }
        }
        for (name, value) in self.figures.named() {
            scalars.push((format!("train/{name}"), value));
        }
        for (metric, value) in self.evaluation() {
            scalars.push((format!("eval/{metric}"), value));
        }
        scalars.into_iter()
    }
}

impl fmt::Display for MetricsRow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "step {}", self.step)?;
        for (name, value) in self.scalars() {
            let short_name = name.trim_start_matches("train/").replace('/', "_");
            write!(f, "  {short_name} {}", figure(value))?;
        }

        if let Some(count @ 1..) = self.eval_cut_replies {
            write!(f, "  eval_cut_replies {count}")?;
        }
        if let Some(changed) = &self.changed {
            for (key, value) in changed {
                write!(f, "  {key} is now {value}")?;
            }
        }
        if let Some(reason) = &self.skipped {
            write!(f, "  not applied: {reason}")?;
        }
        Ok(())
    }
}

/// The newest row that has a training loss, if there is one in the last 4 KiB of the file.
pub fn last_step(path: &Path) -> Option<MetricsRow> {
    let length = path.metadata().ok()?.len();
    let mut tail = Tail::new(path.into());
    // This may be in the middle of a line, whose rest is no valid row and is skipped.
    tail.offset = length.saturating_sub(LAST_STEP_BYTES);

    let mut last = None;
    tail.read(|row| {
        if row.loss.is_some() {
            last = Some(row);
        }
    });
    last
}

/// The rows that hold an evaluation. Only those lines are parsed, so a long file is read quickly.
pub fn evaluations(path: &Path) -> Vec<MetricsRow> {
    let Ok(file) = File::open(path) else {
        return Vec::new();
    };

    let mut rows = Vec::new();
    for line in BufReader::new(file).lines().map_while(Result::ok) {
        if !line.contains("\"eval_") {
            continue;
        }
        let Ok(row) = serde_json::from_str::<MetricsRow>(&line) else { continue };
        if row.evaluation().next().is_some() {
            rows.push(row);
        }
    }
    rows
}

/// Follows a metrics file as `tail -f` does. An incomplete last line is left until its newline has been written.
pub struct Tail {
    path: PathBuf,
    offset: u64,
    /// The line that ends at `offset`. If the file no longer has it there, the file was truncated.
    last_line: Vec<u8>,
}

impl Tail {
    pub fn new(path: PathBuf) -> Self {
        Self { path, offset: 0, last_line: Vec::new() }
    }

    /// Makes the next read start from the beginning, as it must once a resume has truncated the file.
    pub fn rewind(&mut self) {
        self.offset = 0;
        self.last_line.clear();
    }

    /// Whether the file still has the last line that was read, in its place.
    pub fn is_intact(&self) -> bool {
        if self.offset == 0 {
            return true;
        }
        let Ok(file) = File::open(&self.path) else {
            return false;
        };

        let start = self.offset - self.last_line.len() as u64;
        let mut found = vec![0; self.last_line.len()];
        file.read_exact_at(&mut found, start).is_ok() && found == self.last_line
    }

    /// Calls `each` with every row that was added since the last read. Lines that are not valid rows are skipped.
    pub fn read(&mut self, mut each: impl FnMut(MetricsRow)) {
        let Ok(file) = File::open(&self.path) else {
            return;
        };
        let mut reader = BufReader::new(file);
        if reader.seek(SeekFrom::Start(self.offset)).is_err() {
            return;
        }

        let mut line = Vec::new();
        while reader.read_until(b'\n', &mut line).is_ok() && line.ends_with(b"\n") {
            if let Ok(row) = serde_json::from_slice(&line) {
                each(row);
            }
            self.offset += line.len() as u64;
            std::mem::swap(&mut self.last_line, &mut line);
            line.clear();
        }
    }
}
