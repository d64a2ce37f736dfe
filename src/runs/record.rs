//! The record of a run, stored as run.json: what the run is, how far it has come, and which process trains it.
//!
//! A process that is killed cannot update its record, so the stored status is not trusted alone. A run counts as
//! running only while its lock file is held or, across hosts that do not share locks, was touched recently.

use std::{
    cmp::Ordering,
    fs::{self, File, TryLockError},
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use indexmap::IndexMap;
use jiff::{Timestamp, civil::DateTime};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    layout::{LOCK, METRICS, RECORD},
    metrics::last_step,
};
use crate::{
    config::{Metric, TrainConfig, show},
    error::{Result, bail},
    files::{file_name, read_json},
    model::kernel_check::KernelsUsed,
    text::display_path,
};

/// The version of the run folder's layout. Every release can open all earlier versions.
pub const FORMAT: u64 = 1;

/// Where hosts do not share file locks, a run counts as alive for this long after its lock file was last touched.
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(60);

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
        ["running", "finished", "stopped", "failed", "interrupted"][self as usize]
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
    /// The kernels that the latest training process used. Some stored runs lack this field.
    pub kernels: Option<KernelsUsed>,
    /// The commit of the base model, if it came from the hub.
    pub model_revision: Option<String>,
    /// A hash of the data, by which a resume notices that the data has changed.
    pub data_hash: String,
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
    pub error: Option<String>,
    pub worker: Option<Worker>,
    /// Every setting, live edits included, so that runs can be listed from this file alone.
    pub settings: IndexMap<String, Value>,
}

/// The best evaluation so far.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Best {
    pub step: usize,
    pub metric: Metric,
    pub value: f64,
}

/// The process that trains a run, and the socket on which a viewer can attach to it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Worker {
    pub host: String,
    pub pid: u32,
    pub socket: Option<PathBuf>,
}

impl Worker {
    /// Describes the current process.
    pub fn this(socket: Option<&Path>) -> Self {
        Self {
            host: rustix::system::uname().nodename().to_string_lossy().into(),
            pid: std::process::id(),
            socket: socket.map(Into::into),
        }
    }

    /// Whether the process runs on this host.
    pub fn is_here(&self) -> bool {
        self.host == Self::this(None).host
    }
}

impl Record {
    /// Reads a run's record. A run that is stored as running but whose process is gone is reported as `Interrupted`.
    pub fn read(run: &Path) -> Result<Self> {
        let mut record = Self::stored(run)?;
        if record.status == Status::Running && !record.is_alive(run) {
            // The writer may have finished just now.
            record = Self::stored(run)?;
            record.status = if record.status == Status::Running { Status::Interrupted } else { record.status };
        }
        Ok(record)
    }

    /// Reads a run's record as it is stored, without checking whether its process is alive.
    pub fn stored(run: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct Version {
            format: u64,
        }
        let path = run.join(RECORD);
        if !path.exists() {
            bail!("{} is not a run: it has no {RECORD}", display_path(run));
        }
        let record = read_json::<Self>(&path);
        match record
            .as_ref()
            .map_or_else(|_| read_json::<Version>(&path).map(|version| version.format), |record| Ok(record.format))?
        {
            ..=FORMAT => record,
            newer => {
                bail!("{} has format {newer}, and this loradeck reads up to {FORMAT}: upgrade it", display_path(run))
            }
        }
    }

    /// The value of a dotted config key, or null if the run has no such key.
    pub fn setting(&self, key: &str) -> Value {
        self.settings.get(key).cloned().unwrap_or_default()
    }

    /// Orders runs from best to worst. Failed runs come last, and runs are grouped by the metric that judges them.
    pub fn compare(&self, other: &Self) -> Ordering {
        let metric = |record: &Self| record.best.map_or(usize::MAX, |best| best.metric as usize);
        let order = |record: &Self| (record.status == Status::Failed, metric(record));
        order(self).cmp(&order(other)).then(self.sort_value().total_cmp(&other.sort_value()))
    }

    /// A number for which lower is better: the best metric, or without one the last loss, or else infinity.
    fn sort_value(&self) -> f64 {
        let rises = |best: Best| self.setting("greater_is_better").as_bool().unwrap_or(best.metric.rises());
        self.best.map(|best| if rises(best) { -best.value } else { best.value }).or(self.loss).unwrap_or(f64::INFINITY)
    }

    /// A setting as short text: an absolute path is cut to its file name.
    pub fn brief(&self, key: &str) -> String {
        let value = show(&self.setting(key));
        if value.starts_with('/') { file_name(value.as_ref()) } else { value }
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

    /// Whether the run was made from a train file with this file name. Folders are ignored, as they may have moved.
    pub fn is_of(&self, file: Option<&Path>) -> bool {
        self.experiment.as_deref().map(file_name) == file.map(file_name)
    }

    /// Whether a process is training the run: it holds the lock, or has touched the lock file recently.
    fn is_alive(&self, run: &Path) -> bool {
        let locked = File::open(run.join(LOCK)).map(|lock| lock.try_lock_shared());
        matches!(locked, Ok(Err(TryLockError::WouldBlock)))
            || self.has_recent_heartbeat(run, matches!(locked, Ok(Ok(()))))
    }

    /// Whether the lock file was touched recently by a process whose lock cannot be seen from here, either because it
    /// is on another host or because the file system has no locks (`locks_work` is false).
    pub fn has_recent_heartbeat(&self, run: &Path, locks_work: bool) -> bool {
        let is_fresh = |touched: SystemTime| touched.elapsed().ok().is_none_or(|age| age < HEARTBEAT_TIMEOUT);
        let lock_is_invisible = self.worker.as_ref().is_some_and(|worker| !worker.is_here() || !locks_work);
        self.status == Status::Running
            && lock_is_invisible
            && fs::metadata(run.join(LOCK)).and_then(|lock| lock.modified()).is_ok_and(is_fresh)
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
