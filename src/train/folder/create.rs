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
    match run {
        Some(run) => {
            ensure_unused(run)?;
            let created = missing_folders(run);
            fs::create_dir_all(run).writing(run)?;
            lock_unused(run, created)
        }
        None => {
            let mut created = missing_folders(&experiment.train.output_dir);
            let run = reserve(experiment)?;
            created.insert(0, run.clone());
            lock_unused(&run, created)
        }
    }
}

/// Those of `path` and its parents that do not exist yet, innermost first.
fn missing_folders(path: &Path) -> Vec<PathBuf> {
    path.ancestors().take_while(|folder| !is_taken(folder)).map(Path::to_owned).collect()
}

/// Locks `run`, for which the folders `created` have been made, and checks under the lock that it is unused.
fn lock_unused(run: &Path, created: Vec<PathBuf>) -> Result<RunLock> {
    let mut lock = RunLock::take(run)?;
    lock.created = created;
    ensure_unused(&lock.folder)?;
    Ok(lock)
}

/// Locks a new folder beside `run`, whose name is that of `run` with `ending` added.
pub fn claim_beside(run: &Path, ending: &str) -> Result<RunLock> {
    let parent = run.parent().unwrap_or(run);
    let beside = create_numbered(parent, &format!("{}{ending}", file_name(run)))?;
    RunLock::take(&beside)
}

/// Creates a new `<date>-<time>-<name>` folder under `output_dir`.
pub fn reserve(experiment: &Experiment) -> Result<PathBuf> {
    let stem = format!("{}-{}", crate::data::now().strftime("%Y%m%d-%H%M%S"), experiment.name());
    create_numbered(&experiment.train.output_dir, &stem)
}

/// Creates the first of `stem`, `stem-2`, … that is free in `parent`. Two processes never get the same folder.
fn create_numbered(parent: &Path, stem: &str) -> Result<PathBuf> {
    for number in 1..100_000 {
        let name = if number == 1 { stem.to_owned() } else { format!("{stem}-{number}") };
        let run = parent.join(name);
        fs::create_dir_all(parent).writing(parent)?;
        match fs::create_dir(&run) {
            Ok(()) => return Ok(run),
            // Another process, whose start has failed, may just have removed the parent.
            Err(error) if matches!(error.kind(), ErrorKind::AlreadyExists | ErrorKind::NotFound) => {}
            Err(error) => return Err(error).writing(&run),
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

    if !run.exists() {
        return Ok(());
    }

    // Without a lock file to show that a start was tried here, files with these names are the user's own.
    let has_started = run.join(LOCK).exists();
    for entry in entries(run)? {
        let name = file_name(&entry);
        let is_written_at_start = [LOCK, STOP, CONFIG, DATA, ROWS].contains(&name.as_str()) || is_temporary(&entry);
        let is_leftover = name == LOG || (has_started && is_written_at_start);
        if !is_leftover {
            bail!("{} is not empty: it holds {}", display_path(run), quote(&name));
        }
    }
    Ok(())
}
