//! Makes or checks the folder of a new run, and locks it.

use std::{
    fs,
    io::ErrorKind,
    path::{Path, PathBuf},
};

use super::lock::{RunLock, STOP};
use crate::{
    config::Experiment,
    error::{FileResult, Result, bail, input_error},
    files::{entries, file_name, is_taken, is_temporary},
    runs::{CONFIG, DATA, LOCK, LOG, RECORD, ROWS},
    text::{display_path, quote},
};

/// Locks the folder of a new run, which is `run` or else a new one under `output_dir`. If the run never begins, the
/// folders that this has made are removed again.
pub fn claim(experiment: &Experiment, run: Option<&Path>) -> Result<RunLock> {
    let missing = |path: &Path| path.ancestors().take_while(|path| !is_taken(path)).map(Into::into).collect::<Vec<_>>();
    let (run, created) = match run {
        Some(run) => {
            ensure_unused(run)?;
            let created = missing(run);
            fs::create_dir_all(run).writing(run)?;
            (run.into(), created)
        }
        None => {
            let parents = missing(&experiment.train.output_dir);
            let run = reserve(experiment)?;
            (run.clone(), [vec![run], parents].concat())
        }
    };
    let mut lock = RunLock::take(&run)?;
    lock.created = created;
    ensure_unused(&lock.folder).map(|()| lock)
}

/// Locks a new folder beside `run`, whose name is that of `run` with `ending` added.
pub fn claim_beside(run: &Path, ending: &str) -> Result<RunLock> {
    RunLock::take(&create_numbered(run.parent().unwrap_or(run), &format!("{}{ending}", file_name(run)))?)
}

/// Creates a new `<date>-<time>-<name>` folder under `output_dir`.
pub fn reserve(experiment: &Experiment) -> Result<PathBuf> {
    let stem = format!("{}-{}", crate::data::now().strftime("%Y%m%d-%H%M%S"), experiment.name());
    create_numbered(&experiment.train.output_dir, &stem)
}

/// Creates the first of `stem`, `stem-2`, … that is free in `parent`. Two processes never get the same folder.
fn create_numbered(parent: &Path, stem: &str) -> Result<PathBuf> {
    for number in 1..100_000 {
        let run = parent.join(if number == 1 { stem.into() } else { format!("{stem}-{number}") });
        fs::create_dir_all(parent).writing(parent)?;
        match fs::create_dir(&run) {
            // Another process, whose start has failed, may just have removed the parent.
            Err(error) if [ErrorKind::AlreadyExists, ErrorKind::NotFound].contains(&error.kind()) => {}
            made => return made.writing(&run).map(|()| run),
        }
    }
    bail!("cannot find an unused name for a run in {}: choose another `output_dir`", display_path(parent))
}

/// Refuses a folder that holds a run, or anything other than the leftovers of a failed start.
pub fn ensure_unused(run: &Path) -> Result<()> {
    if run.join(RECORD).exists() {
        return Err(input_error!("{} holds a run already, and a run is never trained over", display_path(run))
            .note("Add `--resume` to continue it."));
    }
    let has_started = run.join(LOCK).exists();
    let is_ours = |entry: &PathBuf| {
        let name = file_name(entry);
        name == LOG || has_started && ([LOCK, STOP, CONFIG, DATA, ROWS].contains(&&*name) || is_temporary(entry))
    };
    match run.exists().then(|| entries(run)).transpose()?.into_iter().flatten().find(|entry| !is_ours(entry)) {
        Some(other) => bail!("{} is not empty: it holds {}", display_path(run), quote(&file_name(&other))),
        None => Ok(()),
    }
}
