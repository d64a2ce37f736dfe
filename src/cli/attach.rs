//! `loradeck attach`: opens the workbench on a run, with that run's adapter loaded if it has saved one.

use std::path::PathBuf;

use super::{
    exit::Exit,
    output::Output,
    workbench::{ThemeArgs, open},
};
use crate::{
    error::Result,
    runs::{Prefer, find_run},
    session::Selection,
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

pub fn run(args: Args, output: &Output) -> Result<Exit> {
    let run = find_run(args.run.as_deref(), Prefer::Running, output)?;
    let theme = args.theme_args.load()?;

    let Selection { experiment, mix, .. } = Selection::of_run(&run)?;
    open(StartOptions { experiment, mix, overrides_shared_mix: false, run: Some(run), theme, offline: None })
}
