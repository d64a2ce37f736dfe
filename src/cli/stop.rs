//! `loradeck stop`: asks a run to save and stop, and waits until it has.
//!
//! The request is a file in the run's folder, so it works from any host that shares that folder.

use std::{path::PathBuf, time::Duration};

use serde_json::json;

use super::{output::Output, train::print_stopped_early};
use crate::{
    error::Result,
    files::HeldFolder,
    runs::{Record, Status, Worker, find_run_to_stop, has_trainer},
    text::{display_path, shell_word},
    train::folder,
};

/// Save a run and stop it, from any host that shares its folder
#[derive(clap::Args)]
pub struct Args {
    /// A run's folder, or a part of its name [default: the one that is running]
    run: Option<PathBuf>,
}

pub fn run(args: Args, output: &Output) -> Result<()> {
    // The folder is held open, so that this stays with the same run even if folders are renamed meanwhile.
    let held = HeldFolder::open(&find_run_to_stop(args.run.as_deref(), output)?)?;
    let was_starting = Worker::starting(&held).is_some();
    let record_before = Record::stored(&held).ok();

    if has_trainer(&held) {
        folder::request_stop(&held)?;
        output.note(format_args!("asked {} to save and stop", display_path(&held)));
    }
    while has_trainer(&held) {
        std::thread::sleep(Duration::from_millis(50));
    }

    let run = held.location();
    // A run that is stopped while it loads leaves its record as it was, or has none.
    let never_began = was_starting && Record::stored(&held).ok() == record_before;
    if never_began {
        return print_stopped_early(&run, output);
    }

    let record = Record::read(&held)?;
    let shown = display_path(&run);
    let mut text = format!("{shown} is {} at step {} of {}", record.status.name(), record.step, record.total_steps);
    if record.status != Status::Finished {
        text += &format!("\nTo go on: loradeck resume {}", shell_word(&shown));
    }
    output.result(&json!({"run_dir": run, "status": record.status, "step": record.step}), text)
}
