//! A run's folder: what is in it, and how one is made and found.

mod record;
mod writer;

use std::{
    fs,
    io::ErrorKind,
    path::{Path, PathBuf},
};

pub(super) use record::{new_record, write_record};
pub(super) use writer::Claim;
pub use writer::{ensure_no_writer, request_stop, stop_is_requested};

#[allow(unused_imports)]
pub use crate::runs::*;
use crate::{
    config::Experiment,
    error::{FileResult, Result, bail, input_error},
    files::{entries, file_name},
    text::display_path,
};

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
