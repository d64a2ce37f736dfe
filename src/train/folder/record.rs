//! run.json: what a run is, and how far it has come.

use std::{
    cmp::Ordering,
    path::{Path, PathBuf},
};

use indexmap::IndexMap;
use jiff::{Timestamp, civil::DateTime};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{METRICS, RECORD};
use crate::{
    config::{Metric, show},
    error::{Result, bail},
    files::{file_name, read_json, write_json},
    model::kernel_check::KernelsUsed,
    text::display_path,
    train::{Job, metrics::last_step},
};

/// The version of the folder's layout. Every later program opens every earlier one.
const FORMAT: u64 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Running,
    Finished,
    Stopped,
    Failed,
    /// Recorded as running, but its writer is gone. It is never stored.
    Interrupted,
}

impl Status {
    pub fn name(self) -> &'static str {
        ["running", "finished", "stopped", "failed", "interrupted"][self as usize]
    }
}

/// run.json.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub format: u64,
    pub status: Status,
    pub name: String,
    pub started: Timestamp,
    pub version: String,
    pub device: String,
    /// The kernels that its latest writer used. The first release did not record them.
    pub kernels: Option<KernelsUsed>,
    pub model_revision: Option<String>,
    pub data_hash: String,
    pub template_time: DateTime,
    /// Where the folder was made, and the train file that it was made from.
    pub origin: PathBuf,
    pub experiment: Option<PathBuf>,
    /// As of the last checkpoint.
    pub step: usize,
    pub total_steps: usize,
    pub loss: Option<f64>,
    pub best: Option<Best>,
    pub error: Option<String>,
    pub worker: Option<Worker>,
    /// Every setting, live edits included, so that runs can be listed from this file alone.
    pub settings: IndexMap<String, Value>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Best {
    pub step: usize,
    pub metric: Metric,
    pub value: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Worker {
    pub host: String,
    pub pid: u32,
    pub socket: Option<PathBuf>,
}

impl Worker {
    pub fn this(socket: Option<&Path>) -> Self {
        Self {
            host: rustix::system::uname().nodename().to_string_lossy().into(),
            pid: std::process::id(),
            socket: socket.map(Into::into),
        }
    }

    pub fn is_here(&self) -> bool {
        self.host == Self::this(None).host
    }
}

impl Record {
    pub(in crate::train) fn new(job: &Job, run: &Path) -> Self {
        Self {
            format: FORMAT,
            status: Status::Running,
            name: job.experiment.name(),
            started: Timestamp::now(),
            version: env!("CARGO_PKG_VERSION").into(),
            device: job.placement.to_string(),
            kernels: job.model.compute().ok().map(KernelsUsed::of),
            model_revision: job.model.base.as_ref().and_then(|base| base.repo.revision()),
            data_hash: job.corpus.hash.clone(),
            template_time: job.corpus.now,
            origin: run.into(),
            experiment: job.experiment.file().map(Into::into),
            step: 0,
            total_steps: job.schedule().total,
            loss: None,
            best: None,
            error: None,
            worker: None,
            settings: crate::config::flatten(&job.experiment),
        }
    }

    /// The record, with the status as it really is.
    pub fn read(run: &Path) -> Result<Self> {
        let mut record = Self::stored(run)?;
        if record.status == Status::Running && !record.is_alive(run) {
            // The writer may have finished just now.
            record = Self::stored(run)?;
            record.status = if record.status == Status::Running { Status::Interrupted } else { record.status };
        }
        Ok(record)
    }

    pub(super) fn stored(run: &Path) -> Result<Self> {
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

    pub fn setting(&self, key: &str) -> Value {
        self.settings.get(key).cloned().unwrap_or_default()
    }

    /// The better first, among runs that are judged by the same metric.
    pub fn compare(&self, other: &Self) -> Ordering {
        let metric = |record: &Self| record.best.map_or(usize::MAX, |best| best.metric as usize);
        let order = |record: &Self| (record.status == Status::Failed, metric(record));
        order(self).cmp(&order(other)).then(self.rank().total_cmp(&other.rank()))
    }

    /// Lower is better: its best metric, or without one its last loss. A run that has neither comes last.
    fn rank(&self) -> f64 {
        let rises = |best: Best| self.setting("greater_is_better").as_bool().unwrap_or(best.metric.rises());
        self.best.map(|best| if rises(best) { -best.value } else { best.value }).or(self.loss).unwrap_or(f64::INFINITY)
    }

    /// A setting as text, with only the last part of a path.
    pub fn brief(&self, key: &str) -> String {
        let value = show(&self.setting(key));
        if value.starts_with('/') { file_name(value.as_ref()) } else { value }
    }

    /// The same, for a run in progress with the step and loss of its newest row.
    pub(super) fn up_to_date(mut self, run: &Path) -> Self {
        if self.status == Status::Running
            && let Some(row) = last_step(&run.join(METRICS))
        {
            (self.step, self.loss) = (self.step.max(row.step), row.loss);
        }
        self
    }

    /// Whether it was made from a train file of that name. The folder may have moved since.
    pub fn is_of(&self, file: Option<&Path>) -> bool {
        self.experiment.as_deref().map(file_name) == file.map(file_name)
    }

    pub(in crate::train) fn write(&self, run: &Path) -> Result<()> {
        write_json(&run.join(RECORD), self)
    }
}

/// The keys on which some runs differ.
pub fn differing<'a>(records: impl Iterator<Item = &'a Record> + Clone) -> Vec<String> {
    let first = records.clone().next().into_iter().flat_map(|first| &first.settings);
    first
        .filter(|(key, value)| records.clone().any(|other| other.settings.get(*key) != Some(value)))
        .map(|(key, _)| key.clone())
        .collect()
}
