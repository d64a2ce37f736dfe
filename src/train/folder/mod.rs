//! A run's folder: what is in it, and how one is made and found.

mod record;
mod writer;

use std::{
    fs,
    io::ErrorKind,
    path::{Path, PathBuf},
};

pub use record::{Best, Record, Status, Worker, differing};
pub(super) use writer::Claim;
pub use writer::{ensure_no_writer, request_stop, stop_is_requested};

pub use crate::adapter::file::RECORD;
use crate::{
    config::{Change, Experiment, TemplateChoice, changes},
    error::{FileResult, Result, bail, input_error},
    files::{entries, file_name, relative, resolve},
    text::display_path,
};

pub const METRICS: &str = "metrics.jsonl";
pub const LOG: &str = "worker.log";
pub const CONFIG: &str = "config";
/// The run's own copies of prepared data, of a template file, and of `init_adapter`.
pub const DATA: &str = "data";
pub const TEMPLATE: &str = "config/chat_template.jinja";
pub const INITIAL: &str = "config/init_adapter";
const LOCK: &str = "lock";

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
    bail!("{} has no free name left", display_path(output))
}

/// Refuses a folder that holds a run, or anything but what a start that failed leaves.
pub fn ensure_unused(run: &Path) -> Result<()> {
    if run.join(RECORD).exists() {
        return Err(input_error!("{} holds a run already, and a run is never trained over", display_path(run))
            .note("Add `--resume` to continue it."));
    }
    let started = run.join(LOCK).exists();
    let ours =
        |name: &str| name == LOG || started && ([LOCK, CONFIG, DATA].contains(&name) || name.starts_with(".partial-"));
    match run.exists().then(|| entries(run)).transpose()?.into_iter().flatten().find(|entry| !ours(&file_name(entry))) {
        Some(other) => bail!("{} is not empty: it holds {}", display_path(run), crate::text::quote(&file_name(&other))),
        None => Ok(()),
    }
}

/// The error that a process has printed to a run's log, after its first `earlier` bytes.
pub fn error_in_log(run: &Path, earlier: usize) -> Option<String> {
    let log = fs::read(run.join(LOG)).ok()?;
    let said = format!("\n{}", String::from_utf8_lossy(log.get(earlier..)?));
    Some(said.rsplit_once("\nerror: ")?.1.trim_end().into())
}
