//! `loradeck stop`: asks a run to save and stop, and waits until it has.
//!
//! The request is a file in the run's folder, so it works from any host that shares that folder.

use std::{path::PathBuf, time::Duration};

use serde_json::json;

use super::{
    find_run::{find_run, list_runs},
    output::Output,
};
use crate::{
    error::{Result, bail},
    runs::{Record, Status},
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
    let is_running = |record: &Record| record.status == Status::Running;
    if args.run.is_none() && !list_runs(None)?.1.iter().any(|(_, record)| is_running(record)) {
        bail!("no run is running here");
    }
    let run = find_run(args.run.as_deref(), is_running)?;
    let mut record = Record::read(&run)?;
    if record.status == Status::Running {
        folder::request_stop(&run)?;
        output.note(format_args!("asked {} to save and stop", display_path(&run)));
    }
    while record.status == Status::Running {
        std::thread::sleep(Duration::from_millis(100));
        record = Record::read(&run)?;
    }
    let mut text =
        format!("{} is {} at step {} of {}", display_path(&run), record.status.name(), record.step, record.total_steps);
    if record.status != Status::Finished {
        text.push_str(&format!("\nTo go on: loradeck resume {}", shell_word(&display_path(&run))));
    }
    output.result(&json!({"run_dir": run, "status": record.status, "step": record.step}), text)
}
