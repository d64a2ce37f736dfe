//! A run's folder: its record, its one writer, and how others find it and ask it to stop.

use std::{
    cmp::Ordering,
    fs::{self, File, TryLockError},
    io::ErrorKind,
    path::{Path, PathBuf},
    sync::mpsc::{self, RecvTimeoutError, Sender},
    time::{Duration, SystemTime},
};

use indexmap::IndexMap;
use jiff::{Timestamp, civil::DateTime};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::metrics::last_step;
pub use crate::adapter::file::RECORD;
use crate::{
    config::{Change, Experiment, Metric, TemplateChoice, changes, show},
    error::{FileResult, Result, bad, refuse},
    files::{entries, file_name, read_json, relative, resolve, write_json},
    text::near,
};

/// The version of the folder's layout. Every later program opens every earlier one.
const FORMAT: u64 = 1;

pub const METRICS: &str = "metrics.jsonl";
pub const LOG: &str = "worker.log";
pub const CONFIG: &str = "config";
/// The run's own copies of prepared data, of a template file, and of `init_adapter`.
pub const DATA: &str = "data";
pub const TEMPLATE: &str = "config/chat_template.jinja";
pub const INITIAL: &str = "config/init_adapter";
const LOCK: &str = "lock";
const STOP: &str = "stop";

/// The writer touches its lock this often. Where hosts do not share locks, a run counts as alive for `SILENCE` after.
const HEARTBEAT: Duration = Duration::from_secs(10);
const SILENCE: Duration = Duration::from_secs(60);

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
    pub(super) fn new(job: &super::Job, run: &Path) -> Self {
        Self {
            format: FORMAT,
            status: Status::Running,
            name: job.experiment.name(),
            started: Timestamp::now(),
            version: env!("CARGO_PKG_VERSION").into(),
            device: job.placement.to_string(),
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

    fn stored(run: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct Version {
            format: u64,
        }
        let path = run.join(RECORD);
        if !path.exists() {
            refuse!("{} is not a run: it has no {RECORD}", near(run));
        }
        let record = read_json::<Self>(&path);
        match record
            .as_ref()
            .map_or_else(|_| read_json::<Version>(&path).map(|version| version.format), |record| Ok(record.format))?
        {
            ..=FORMAT => record,
            newer => refuse!("{} has format {newer}, and this loradeck reads up to {FORMAT}: upgrade it", near(run)),
        }
    }

    fn is_alive(&self, run: &Path) -> bool {
        let locked = File::open(run.join(LOCK)).map(|lock| lock.try_lock_shared());
        matches!(locked, Ok(Err(TryLockError::WouldBlock))) || self.beats(run, matches!(locked, Ok(Ok(()))))
    }

    /// Whether its writer has been heard from lately, in a case where the lock cannot say.
    fn beats(&self, run: &Path, locks_work: bool) -> bool {
        let is_fresh = |touched: SystemTime| touched.elapsed().ok().is_none_or(|silence| silence < SILENCE);
        let unseen = self.worker.as_ref().is_some_and(|worker| !worker.is_here() || !locks_work);
        self.status == Status::Running
            && unseen
            && fs::metadata(run.join(LOCK)).and_then(|lock| lock.modified()).is_ok_and(is_fresh)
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
    fn up_to_date(mut self, run: &Path) -> Self {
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

    pub(super) fn write(&self, run: &Path) -> Result<()> {
        write_json(&run.join(RECORD), self)
    }
}

/// The config that a run began with.
pub fn experiment(run: &Path) -> Result<Experiment> {
    Experiment::load(run.join(CONFIG))
}

/// The same as it can be used now: with the recorded model revision, with the run's own copies of prepared data,
/// template and first adapter, and with any other files found again if the whole project has moved.
pub fn portable_experiment(run: &Path) -> Result<Experiment> {
    let record = Record::stored(run)?;
    let mut experiment = experiment(run)?;
    experiment.map_paths(|_, path| match path.is_absolute() && !path.exists() {
        true => {
            Some(resolve(run, relative(&record.origin, path))).filter(|moved| moved.exists()).unwrap_or(path.into())
        }
        false => path.into(),
    });
    let config = &mut experiment.train;
    if let (Some(name), Some(commit)) = (&mut config.base_model, &record.model_revision) {
        *name = format!("{}@{commit}", name.split('@').next().unwrap_or_default());
    }
    if experiment.data.seed_path.take().is_some() {
        config.data_dir = Some(run.join(DATA));
        config.columns = None;
        experiment.inject.ops.clear();
    }
    if let TemplateChoice::File(path) = &mut config.chat_template {
        *path = run.join(TEMPLATE);
    }
    if let Some(source) = &mut config.init_adapter {
        *source = run.join(INITIAL).to_string_lossy().into();
    }
    let stored = self::experiment(run)?;
    stored.overridden(changes(&stored, &experiment).iter().map(Change::setting))
}

/// The keys on which some runs differ.
pub fn differing<'a>(records: impl Iterator<Item = &'a Record> + Clone) -> Vec<String> {
    let first = records.clone().next().into_iter().flat_map(|first| &first.settings);
    first
        .filter(|(key, value)| records.clone().any(|other| other.settings.get(*key) != Some(value)))
        .map(|(key, _)| key.clone())
        .collect()
}

/// The runs in a folder and in its sweeps, newest first, each with its record or why that cannot be read.
pub fn list(output: &Path) -> Vec<(PathBuf, Result<Record>)> {
    let inside = |folder: &Path| {
        entries(folder).unwrap_or_default().into_iter().filter(|path| !file_name(path).starts_with('.'))
    };
    let is_run = |path: &PathBuf| path.join(RECORD).exists();
    let found =
        inside(output).flat_map(|path| if is_run(&path) { vec![path] } else { inside(&path).filter(is_run).collect() });
    let mut runs: Vec<_> = found
        .map(|run| (Record::read(&run).map(|record| record.up_to_date(&run)), run))
        .map(|(record, run)| (run, record))
        .collect();
    runs.sort_by_key(|(_, record)| std::cmp::Reverse(record.as_ref().ok().map(|record| record.started)));
    runs
}

/// The same for the runs of one experiment, which may share its folder with others'.
pub fn runs_of(experiment: &Experiment) -> Vec<(PathBuf, Record)> {
    let readable = list(&experiment.train.output_dir).into_iter().filter_map(|(run, record)| Some((run, record.ok()?)));
    readable.filter(|(_, record)| record.is_of(experiment.file())).collect()
}

/// Makes a new `<date>-<time>-<name>` folder. Making it is what claims the name.
pub fn reserve(experiment: &Experiment) -> Result<PathBuf> {
    let output = &experiment.train.output_dir;
    fs::create_dir_all(output).writing(output)?;
    let stem = format!("{}-{}", crate::data::now().strftime("%Y%m%d-%H%M%S"), experiment.name());
    for number in 1.. {
        let run = output.join(if number == 1 { stem.clone() } else { format!("{stem}-{number}") });
        match fs::create_dir(&run) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            made => return made.writing(&run).map(|()| run),
        }
    }
    refuse!("{} has no free name left", near(output))
}

/// Refuses a folder that holds a run, or anything but what a start that failed leaves.
pub fn ensure_unused(run: &Path) -> Result<()> {
    if run.join(RECORD).exists() {
        return Err(bad!("{} holds a run already, and a run is never trained over", near(run))
            .note("Add `--resume` to continue it."));
    }
    let started = run.join(LOCK).exists();
    let ours =
        |name: &str| name == LOG || started && ([LOCK, CONFIG, DATA].contains(&name) || name.starts_with(".partial-"));
    match run.exists().then(|| entries(run)).transpose()?.into_iter().flatten().find(|entry| !ours(&file_name(entry))) {
        Some(other) => refuse!("{} is not empty: it holds {}", near(run), crate::text::quote(&file_name(&other))),
        None => Ok(()),
    }
}

/// The error that a process has printed to a run's log, after its first `earlier` bytes.
pub fn error_in_log(run: &Path, earlier: usize) -> Option<String> {
    let log = fs::read(run.join(LOG)).ok()?;
    let said = format!("\n{}", String::from_utf8_lossy(log.get(earlier..)?));
    Some(said.rsplit_once("\nerror: ")?.1.trim_end().into())
}

/// Asks a run's writer, on any host, to save and stop.
pub fn request_stop(run: &Path) -> Result<()> {
    fs::write(run.join(STOP), "").writing(&run.join(STOP))
}

pub fn stop_is_requested(run: &Path) -> bool {
    run.join(STOP).exists()
}

/// Refuses a run that is being trained, before any time is spent on loading it.
pub fn ensure_no_writer(run: &Path) -> Result<()> {
    Record::read(run)
        .ok()
        .filter(|record| record.status == Status::Running)
        .map_or(Ok(()), |record| Err(taken(run, Some(record))))
}

fn taken(run: &Path, record: Option<Record>) -> crate::Error {
    let by =
        record.and_then(|record| record.worker).map(|worker| format!(" by process {} on {}", worker.pid, worker.host));
    bad!("{} is being trained{}, and a run has one writer", near(run), by.unwrap_or_default())
        .note("`loradeck attach` shows it, and `loradeck stop` ends it.")
}

/// The right to write to a run's folder, until this is dropped or the process ends.
pub(super) struct Claim {
    run: PathBuf,
    lock: File,
    _heartbeat: Sender<()>,
}

impl Claim {
    pub fn take(run: &Path) -> Result<Self> {
        let path = run.join(LOCK);
        let lock = File::options().create(true).append(true).read(true).open(&path).writing(&path)?;
        // Someone who only looks holds the lock for an instant.
        let mut attempts = (0..20).map(|attempt| {
            std::thread::sleep(Duration::from_millis(attempt.min(1) * 25));
            lock.try_lock()
        });
        let locked = attempts.find(|attempt| !matches!(attempt, Err(TryLockError::WouldBlock)));
        let record = Record::stored(run).ok();
        if locked.is_none_or(|locked| record.as_ref().is_some_and(|record| record.beats(run, locked.is_ok()))) {
            return Err(taken(run, record));
        }
        let (_heartbeat, ended) = mpsc::channel();
        lock.set_modified(SystemTime::now()).writing(&path)?;
        let touched = lock.try_clone().writing(&path)?;
        std::thread::spawn(move || {
            while ended.recv_timeout(HEARTBEAT) == Err(RecvTimeoutError::Timeout) {
                let _ = touched.set_modified(SystemTime::now());
            }
        });
        let _ = fs::remove_file(run.join(STOP));
        Ok(Self { run: run.into(), lock, _heartbeat })
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let _ = (fs::remove_file(self.run.join(STOP)), self.lock.unlock());
    }
}
