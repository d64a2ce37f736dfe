use std::path::PathBuf;

use super::{
    Exit,
    find::find_run,
    workbench::{Look, open},
};
use crate::{
    config::{Channel, Experiment, Mix},
    error::Result,
    train::folder::{self, Record, Status},
    tui::StartOptions,
};

/// Open the workbench on a run
#[derive(clap::Args)]
pub struct Args {
    /// A run's folder, or a part of its name [default: the one that is running]
    run: Option<PathBuf>,
    #[command(flatten)]
    look: Look,
}

pub fn run(args: Args) -> Result<Exit> {
    let run = find_run(args.run.as_deref(), |record| record.status == Status::Running)?;
    let record = Record::read(&run)?;
    let theme = args.look.load()?;
    // The files that it came from may be gone or broken, and the run must open all the same.
    let experiment = record
        .experiment
        .and_then(|file| Experiment::load(file).ok())
        .map_or_else(|| folder::portable_experiment(&run), Ok)?;
    let mut mix = Mix::default();
    let path = run.to_string_lossy();
    if crate::adapter::file::in_run(&path).is_ok() {
        mix.adapters.insert(mix.name_for(&path), Channel::new(path));
    }
    open(StartOptions { experiment, mix, insists: false, run: Some(run), theme, offline: None })
}
