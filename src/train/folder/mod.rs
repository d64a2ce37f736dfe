//! Creates run folders, and controls who may write to one. A run has a single writer, and is never trained over.
//!
//! The folder's layout and everything that only reads it are in [`crate::runs`].

mod lock;
mod record;

use std::{
    fs,
    io::ErrorKind,
    path::{Path, PathBuf},
};

pub(super) use lock::RunLock;
pub use lock::{ensure_no_writer, request_stop, stop_is_requested};
pub(super) use record::{new_record, write_record};

use crate::{
    config::Experiment,
    error::{FileResult, Result, bail, input_error},
    files::{entries, file_name},
    runs::{CONFIG, DATA, LOCK, LOG, RECORD},
    text::display_path,
};

/// Creates a new `<date>-<time>-<name>` folder under `output_dir`. Creation is atomic, so two processes never get the
/// same one.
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

/// Refuses a folder that holds a run, or anything other than the leftovers of a failed start.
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
