//! `loradeck attach`: opens the workbench on a run, with that run's adapter loaded if it has saved one.

use std::path::PathBuf;

use super::{
    exit::Exit,
    find_run::find_run,
    workbench::{ThemeArgs, open},
};
use crate::{
    config::{Experiment, Mix, MixEntry},
    error::Result,
    runs::{self, Record, Status},
    tui::StartOptions,
};

/// Open the workbench on a run
#[derive(clap::Args)]
pub struct Args {
    /// A run's folder, or a part of its name [default: the one that is running]
    run: Option<PathBuf>,
    #[command(flatten)]
    theme_args: ThemeArgs,
}

pub fn run(args: Args) -> Result<Exit> {
    let run = find_run(args.run.as_deref(), |record| record.status == Status::Running)?;
    let record = Record::read(&run)?;
    let theme = args.theme_args.load()?;
    // The run's original config files may be gone or broken. Then the copy in the run's folder is used.
    let experiment = record
        .experiment
        .and_then(|file| Experiment::load(file).ok())
        .map_or_else(|| runs::portable_experiment(&run), Ok)?;
    let mut mix = Mix::default();
    let path = run.to_string_lossy();
    if crate::runs::adapter_path(&path).is_ok() {
        mix.adapters.insert(mix.name_for(&path), MixEntry::new(path));
    }
    open(StartOptions { experiment, mix, overrides_shared_mix: false, run: Some(run), theme, offline: None })
}
