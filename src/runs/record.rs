//! The record of a run, stored as run.json: what the run is, how far it has come, and which process trains it.

use std::{
    cmp::Ordering,
    path::{Path, PathBuf},
};

use indexmap::IndexMap;
use jiff::{Timestamp, civil::DateTime};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{
    METRICS, RECORD,
    metrics::{MetricsRow, last_step},
    migrate::{self, Format1},
    worker::{Worker, is_alive},
};
use crate::{
    config::{Metric, ObjectiveName, TrainConfig, show},
    data::Datasets,
    error::{Result, bail, input_error},
    files::{file_name, read_json, relative, resolve},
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
    /// Whether the run multiplies in bf16 on a CPU that can. The config's `bf16` does not say, since a run keeps what
    /// its first processor made of that.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub bf16_products: bool,
    /// The kernels that the latest training process used. Some stored runs lack this field.
    pub kernels: Option<KernelsUsed>,
    /// The commit of the base model, if it came from the hub.
    pub model_revision: Option<String>,
    /// The commit of each data set that came from the hub, by its index in `data_dir`.
    #[serde(default, skip_serializing_if = "IndexMap::is_empty")]
    pub data_revisions: IndexMap<usize, String>,
    /// A checksum of the base model's weights as they were loaded.
    pub weights_checksum: Option<String>,
    /// The SHA-256 of the data files.
    pub data_hash: String,
    /// The hashes that name the files of its rows. A run that is still in an older format has none.
    pub rows: Option<Datasets<String>>,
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
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub format_1: Option<Format1>,
    pub error: Option<String>,
    pub worker: Option<Worker>,
    /// Every setting, live edits included, so that runs can be listed from this file alone.
    pub settings: IndexMap<String, Value>,
}

/// The best evaluation so far.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Best {
    pub step: usize,
    pub metric: Metric,
    pub value: f64,
}

impl Record {
    /// Reads a run's record. A run that is stored as running but whose process is gone is reported as `Interrupted`,
    /// and one that a process is about to resume as `Running`.
    pub fn read(run: &Path) -> Result<Self> {
        // A starting process writes the record before it stops naming itself in the lock file.
        let starting = Worker::starting(run);
        let mut record = Self::stored(run)?;
        if starting.is_some() {
            (record.status, record.worker) = (Status::Running, starting);
        } else if record.status == Status::Running && !is_alive(record.worker.as_ref(), run) {
            // The writer may have finished just now.
            record = Self::stored(run)?;
            record.status = if record.status == Status::Running { Status::Interrupted } else { record.status };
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

    /// Orders runs from best to worst. Failed runs come last, and runs are grouped by the metric that judges them.
    pub fn compare(&self, other: &Self) -> Ordering {
        let metric = |record: &Self| record.best.as_ref().map(|best| best.metric.clone());
        let order = |record: &Self| (record.status == Status::Failed, record.best.is_none(), metric(record));
        order(self).cmp(&order(other)).then(self.sort_value().total_cmp(&other.sort_value()))
    }

    /// A number for which lower is better: the best metric, or without one the last loss, or else infinity.
    fn sort_value(&self) -> f64 {
        let best = self.best.as_ref().map(|best| self.as_cost(&best.metric, best.value));
        best.or(self.loss).unwrap_or(f64::INFINITY)
    }

    /// A value of the metric that picks the best checkpoint, negated if higher is better.
    fn as_cost(&self, metric: &Metric, value: f64) -> f64 {
        if self.setting("greater_is_better").as_bool().unwrap_or(metric.rises()) { -value } else { value }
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
        let Best { metric, value, .. } = self.best.as_ref()?;
        Some(self.as_cost(metric, *value) < self.as_cost(metric, self.baseline.as_ref()?.metric(metric)?))
    }

    /// What the user must know about how the run has gone: why it ended early, and that training has not helped.
    pub fn remarks(&self) -> Vec<String> {
        let metric = self.metric();
        let patience = self.setting("early_stopping_patience").as_u64().filter(|_| self.stopped_early);
        let early = patience.map(|count| {
            let threshold = self.setting("early_stopping_threshold").as_f64().filter(|threshold| *threshold > 0.0);
            let by = threshold.map(|threshold| format!(" by more than {threshold}")).unwrap_or_default();
            let evaluations = plural(count as usize, "evaluation");
            format!("Stopped early: eval_{metric} did not improve{by} in the last {evaluations}.")
        });
        let start = self.baseline.as_ref().and_then(|row| row.metric(&metric));
        let unbeaten = start.filter(|_| self.beats_baseline() == Some(false)).map(|start| {
            let model = if self.setting("init_adapter").is_null() { "the base model" } else { "the initial adapter" };
            format!("No checkpoint beats {model}, whose eval_{metric} is {}.", figure(start))
        });
        early.into_iter().chain(unbeaten).collect()
    }

    /// Each evaluation set's name, its loss before the first step if that is known, and its loss with the adapter.
    pub fn set_losses(&self) -> impl Iterator<Item = (&str, Option<f64>, f64)> {
        let before = |set: &String| self.baseline.as_ref()?.set_losses.get(set).copied();
        self.evaluation.iter().flat_map(|row| &row.set_losses).map(move |(set, &loss)| (&**set, before(set), loss))
    }

    /// A setting as short text: an absolute path is cut to its file name.
    pub fn brief(&self, key: &str) -> String {
        let value = show(&self.setting(key));
        if crate::config::keys::holds_path(key) && Path::new(&value).is_absolute() {
            file_name(value.as_ref())
        } else {
            value
        }
    }

    /// For a run in progress, replaces the checkpoint's step and loss with those of the newest metrics row.
    pub(super) fn with_latest_step(mut self, run: &Path) -> Self {
        if self.status == Status::Running
            && let Some(row) = last_step(&run.join(METRICS))
        {
            (self.step, self.loss) = (self.step.max(row.step), row.loss);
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
        let is_inside = |file: &Path| {
            file.canonicalize().is_ok_and(|file| folder.canonicalize().is_ok_and(|folder| file.starts_with(folder)))
        };
        let is_outside = |file: &PathBuf| !is_inside(file) && !is_inside(&self.moved_along(run, file));
        self.experiment.as_ref().is_some_and(is_outside) && !self.has_lost_its_config(run)
    }

    /// Whether this run, which is in the folder `run`, was made from the train file `file`. The two may have been moved
    /// or copied together since.
    pub fn is_of(&self, run: &Path, file: Option<&Path>) -> bool {
        let (Some(recorded), Some(file)) = (&self.experiment, file) else {
            return self.experiment.is_none() && file.is_none();
        };
        let is_file =
            |path: &Path| path == file || path.canonicalize().is_ok_and(|a| file.canonicalize().is_ok_and(|b| a == b));

        // With its train file gone from both places, it belongs to the experiment whose folder it is in.
        let is_inside = || {
            self.has_lost_its_config(run)
                && file_name(recorded) == file_name(file)
                && run.starts_with(crate::config::root_of(file))
        };
        is_file(recorded) || is_file(&self.moved_along(run, recorded)) || is_inside()
    }
}

/// The config keys whose values are not the same in all of `records`.
pub fn differing<'a>(records: impl Iterator<Item = &'a Record> + Clone) -> Vec<String> {
    let first = records.clone().next().into_iter().flat_map(|first| &first.settings);
    first
        .filter(|(key, value)| records.clone().any(|other| other.settings.get(*key) != Some(value)))
        .map(|(key, _)| key.clone())
        .collect()
}

/// The number of optimiser steps in a run with this config: `max_steps` if that is set, or else enough for
/// `num_epochs`.
pub fn total_steps(config: &TrainConfig, steps_per_epoch: usize) -> usize {
    config.max_steps.map_or((config.num_epochs * steps_per_epoch as f64).ceil() as usize, usize::from)
}
