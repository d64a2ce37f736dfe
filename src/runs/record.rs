//! The record of a run, stored as run.json: what the run is, how far it has come, and which process trains it.

use std::path::{Path, PathBuf};

use indexmap::IndexMap;
use jiff::{Timestamp, civil::DateTime};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{
    METRICS, RECORD,
    metrics::{MetricsRow, last_step},
    migrate::{self, Format1},
    reward_program::RewardProgram,
    worker::{Worker, is_alive},
};
use crate::{
    config::{Metric, ObjectiveName, TrainConfig},
    data::{Datasets, RowDigests},
    error::{Result, bail, input_error},
    files::{Commits, file_name, read_json, relative, resolve},
    model::kernel_check::KernelsUsed,
    text::{display_path, figure, plural},
};

/// The version of the run folder's layout. Every release can open all earlier versions.
pub const FORMAT: u64 = 2;

/// Whether a run is still training, and if not, how it ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Running,
    Finished,
    Stopped,
    Failed,
    /// The record says `Running`, but the training process is gone. This status is never stored.
    Interrupted,
}

impl Status {
    /// The status as it is stored and shown.
    pub fn name(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Finished => "finished",
            Self::Stopped => "stopped",
            Self::Failed => "failed",
            Self::Interrupted => "interrupted",
        }
    }
}

/// The contents of run.json.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    /// The layout version that the run was written with. See [`FORMAT`].
    pub format: u64,
    pub status: Status,
    pub name: String,
    pub started: Timestamp,
    /// The version of loradeck that started the run.
    pub version: String,
    pub device: String,
    /// Whether the run multiplies in bf16 on a CPU that can. The config's `bf16` only asks for that: it is decided on
    /// the processor where the run begins, and a resume keeps the decision.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub bf16_products: bool,
    /// The kernels that the latest training process used. Some stored runs lack this field.
    pub kernels: Option<KernelsUsed>,
    #[serde(default)]
    pub fitted: Fitted,
    /// The commit of the base model, if it came from the hub.
    pub model_revision: Option<String>,
    /// The commit of each data set that came from the hub, by its index in `data_dir`.
    #[serde(default, skip_serializing_if = "IndexMap::is_empty")]
    pub data_revisions: IndexMap<usize, String>,
    /// The commit of each name on the hub in its config, the tokenizer's too. Some stored runs lack this.
    #[serde(default, skip_serializing_if = "Commits::is_empty")]
    pub commits: Commits,
    /// A checksum of the base model's weights as they were loaded.
    pub weights_checksum: Option<String>,
    /// The SHA-256 of the data files.
    pub data_hash: String,
    /// The hashes that name the files of its rows. A run that is still in an older format has none.
    pub rows: Option<Datasets<String>>,
    /// What the figures of each dataset are measured on. Some stored runs lack this.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub row_digests: Option<Datasets<RowDigests>>,
    /// For each key that names other files than the data, a digest of them as the run began.
    #[serde(default, skip_serializing_if = "IndexMap::is_empty")]
    pub inputs: IndexMap<String, String>,
    /// Its reward programs as they were when it began, or when a resume accepted a change. Some stored runs lack this.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub reward_programs: Vec<RewardProgram>,
    /// If the run generates replies, a hash of what turns those into text: the vocabulary and the stop tokens.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reply_tokens_hash: Option<String>,
    /// The date and time that the chat template sees. It is fixed so that a resume renders the same text.
    pub template_time: DateTime,
    /// The path at which the run folder was created.
    pub origin: PathBuf,
    /// The train file that the run was made from.
    pub experiment: Option<PathBuf>,
    /// The step of the last checkpoint.
    pub step: usize,
    pub total_steps: usize,
    pub loss: Option<f64>,
    pub best: Option<Best>,
    /// The evaluation before the first step.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub baseline: Option<MetricsRow>,
    /// The evaluation of the best checkpoint, or without one the latest.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub evaluation: Option<MetricsRow>,
    /// Whether early stopping has ended the run before its last step.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub stopped_early: bool,
    /// What is kept from the record of a run that was first stored in format 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub format_1: Option<Format1>,
    pub error: Option<String>,
    pub worker: Option<Worker>,
    /// Every setting, live edits included, so that runs can be listed from this file alone.
    pub settings: IndexMap<String, Value>,
}

/// What was chosen for a run as it began, because its config leaves that open.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Fitted {
    /// The most tokens in a training row, if the config sets no limit.
    pub max_seq_length: Option<usize>,
    /// The ids of the tokens whose rows are trained because the base model has not learned them.
    pub token_rows: Vec<u32>,
}

/// The best evaluation so far.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Best {
    pub step: usize,
    pub metric: Metric,
    pub value: f64,
}

/// A run's loss on one evaluation set.
pub struct LossOnSet<'a> {
    /// The set's name.
    pub set: &'a str,
    /// The loss before the first step, if that is known.
    pub before: Option<f64>,
    /// The loss with the adapter.
    pub loss: f64,
}

impl Record {
    /// Reads a run's record. A run that is stored as running but whose process is gone is reported as `Interrupted`,
    /// and one that a process is about to resume as `Running`.
    pub fn read(run: &Path) -> Result<Self> {
        // The lock file is read first. A starting process writes the record before it empties that file, so in this
        // order one of the two always shows it.
        let starting = Worker::starting(run);
        let mut record = Self::stored(run)?;

        if let Some(starting) = starting {
            record.status = Status::Running;
            // Only the record has the socket, and a process writes that before it stops counting as starting.
            if !record.worker.as_ref().is_some_and(|worker| worker.is_same_process(&starting)) {
                record.worker = Some(starting);
            }
        } else if record.status == Status::Running && !is_alive(record.worker.as_ref(), run) {
            // The record is read again, because the writer may have ended properly since the first reading.
            record = Self::stored(run)?;
            if record.status == Status::Running {
                record.status = Status::Interrupted;
            }
        }
        Ok(record)
    }

    /// Reads a run's record as it is stored, without checking whether its process is alive.
    pub fn stored(run: &Path) -> Result<Self> {
        let path = run.join(RECORD);
        if !path.exists() {
            bail!("{} is not a run: it has no {RECORD}", display_path(run));
        }

        let mut fields: Map<String, Value> = read_json(&path)?;
        match fields.get("format").and_then(Value::as_u64) {
            Some(1) => migrate::convert_record(&mut fields),
            Some(format) if format > FORMAT => {
                bail!("{} has format {format}, and this loradeck reads up to {FORMAT}: upgrade it", display_path(run));
            }
            _ => {}
        }
        serde_json::from_value(fields.into())
            .map_err(|error| input_error!("{} is damaged: {error}", display_path(&path)))
    }

    /// The value of a dotted config key, or null if the run has no such key.
    pub fn setting(&self, key: &str) -> Value {
        self.settings.get(key).cloned().unwrap_or_default()
    }

    /// A value of the metric that picks the best checkpoint, negated if higher is better.
    fn as_cost(&self, metric: &Metric, value: f64) -> f64 {
        let greater_is_better = self.setting("greater_is_better").as_bool().unwrap_or(metric.rises());
        if greater_is_better { -value } else { value }
    }

    /// The metric that picks the best checkpoint.
    pub fn metric(&self) -> Metric {
        serde_json::from_value(self.setting("metric_for_best_model")).unwrap_or_default()
    }

    /// Whether its training loss says how well it is doing. GRPO's stays near 0 however well it goes.
    pub fn is_judged_by_loss(&self) -> bool {
        serde_json::from_value(self.setting("objective")).ok() != Some(ObjectiveName::Grpo)
    }

    /// Whether the best checkpoint is better than the model was before the first step, if both were evaluated.
    pub fn beats_baseline(&self) -> Option<bool> {
        let best = self.best.as_ref()?;
        let baseline = self.value_to_beat(&best.metric)?;
        Some(self.as_cost(&best.metric, best.value) < self.as_cost(&best.metric, baseline))
    }

    /// What a checkpoint's `metric` must beat for training to have helped, if the run was evaluated before its first step.
    fn value_to_beat(&self, metric: &Metric) -> Option<f64> {
        const ACCURACY_BY_CHANCE: f64 = 0.5;

        let baseline = self.baseline.as_ref()?.metric(metric)?;
        Some(if self.must_beat_chance(metric) { ACCURACY_BY_CHANCE } else { baseline })
    }

    /// A DPO run that begins as its own reference model prefers neither side of any pair. Its `reward_accuracy` is then 0,
    /// which any change at all would beat.
    fn must_beat_chance(&self, metric: &Metric) -> bool {
        let is_dpo = serde_json::from_value(self.setting("objective")).ok() == Some(ObjectiveName::Dpo);
        // The reference is the initial model unless it is `base`, and without an `init_adapter` those are the same.
        let begins_as_reference = self.setting("init_adapter").is_null() || self.setting("reference_model") != "base";
        *metric == Metric::RewardAccuracy && is_dpo && begins_as_reference
    }

    /// What the user must know about how the run has gone: why it ended early, and that training has not helped.
    pub fn remarks(&self) -> Vec<String> {
        let mut remarks = Vec::new();
        if let Some(remark) = self.early_stop_remark() {
            remarks.push(remark);
        }
        if let Some(remark) = self.unbeaten_baseline_remark() {
            remarks.push(remark);
        }
        remarks
    }

    fn early_stop_remark(&self) -> Option<String> {
        if !self.stopped_early {
            return None;
        }
        let patience = self.setting("early_stopping_patience").as_u64()?;

        let metric = self.metric();
        let evaluations = plural(patience as usize, "evaluation");
        let threshold = self.setting("early_stopping_threshold").as_f64().unwrap_or(0.0);
        let by = if threshold > 0.0 { format!(" by more than {threshold}") } else { String::new() };
        Some(format!("Stopped early: eval_{metric} did not improve{by} in the last {evaluations}."))
    }

    fn unbeaten_baseline_remark(&self) -> Option<String> {
        if self.beats_baseline()? {
            return None;
        }

        let metric = self.metric();
        let baseline = self.value_to_beat(&metric)?;
        let rival = if self.must_beat_chance(&metric) {
            "chance"
        } else if self.setting("init_adapter").is_null() {
            "the base model"
        } else {
            "the initial adapter"
        };
        Some(format!("No checkpoint beats {rival}, whose eval_{metric} is {}.", figure(baseline)))
    }

    /// The loss on each evaluation set.
    pub fn set_losses(&self) -> impl Iterator<Item = LossOnSet<'_>> {
        let losses = self.evaluation.iter().flat_map(|row| &row.set_losses);
        losses.map(|(set, &loss)| LossOnSet { set, before: self.baseline_loss_on(set), loss })
    }

    fn baseline_loss_on(&self, set: &str) -> Option<f64> {
        self.baseline.as_ref()?.set_losses.get(set).copied()
    }

    /// For a run in progress, replaces the checkpoint's step and loss with those of the newest metrics row.
    pub(super) fn with_latest_step(mut self, run: &Path) -> Self {
        if self.status == Status::Running
            && let Some(row) = last_step(&run.join(METRICS))
        {
            self.step = self.step.max(row.step);
            self.loss = row.loss;
        }
        self
    }

    /// Whether the train file of this run, which is in the folder `run`, has been renamed or removed.
    pub fn has_lost_its_config(&self, run: &Path) -> bool {
        self.experiment.as_ref().is_some_and(|file| !file.exists() && !self.moved_along(run, file).exists())
    }

    /// Where `path` is now, if it has been moved or copied together with the run.
    pub(super) fn moved_along(&self, run: &Path, path: &Path) -> PathBuf {
        resolve(run, relative(&self.origin, path))
    }

    /// Whether it was made from a train file that still exists, and is outside `folder`.
    pub fn is_from_outside(&self, run: &Path, folder: &Path) -> bool {
        let Some(file) = &self.experiment else {
            return false;
        };
        if is_inside(file, folder) || is_inside(&self.moved_along(run, file), folder) {
            return false;
        }
        !self.has_lost_its_config(run)
    }

    /// Whether this run, which is in the folder `run`, was made from the train file `file`. The two may have been moved
    /// or copied together since.
    pub fn is_of(&self, run: &Path, file: Option<&Path>) -> bool {
        let Some(recorded) = &self.experiment else {
            return file.is_none();
        };
        let Some(file) = file else {
            return false;
        };
        if is_same_file(recorded, file) || is_same_file(&self.moved_along(run, recorded), file) {
            return true;
        }

        // With its train file gone from both places, it belongs to the experiment whose folder it is in.
        self.has_lost_its_config(run)
            && file_name(recorded) == file_name(file)
            && run.starts_with(crate::config::root_of(file))
    }
}

/// Whether both exist and `file` is in `folder`, once links are followed.
fn is_inside(file: &Path, folder: &Path) -> bool {
    let Ok(file) = file.canonicalize() else {
        return false;
    };
    folder.canonicalize().is_ok_and(|folder| file.starts_with(folder))
}

/// Whether two paths are equal as they are written, or once links are followed.
fn is_same_file(path: &Path, other: &Path) -> bool {
    if path == other {
        return true;
    }
    let Ok(path) = path.canonicalize() else {
        return false;
    };
    other.canonicalize().is_ok_and(|other| path == other)
}

/// The number of optimiser steps in a run with this config: `max_steps` if that is set, or else enough for
/// `num_epochs`.
pub fn total_steps(config: &TrainConfig, steps_per_epoch: usize) -> usize {
    match config.max_steps {
        Some(steps) => steps.into(),
        None => (config.num_epochs * steps_per_epoch as f64).ceil() as usize,
    }
}
