//! `loradeck sweep`: trains one run for each combination of settings in a grid, here or as a Slurm job array.
//!
//! A sweep keeps no state but a copy of its config. Each point has a fixed folder and is trained by `loradeck train --resume`, so
//! running a sweep again skips the finished points and continues the others.

mod grid;
mod local;
mod point_args;
mod slurm;

use std::{
    fs::{File, TryLockError},
    path::Path,
};

use grid::Grid;
pub use point_args::SweepPointArgs;
use serde_json::json;

use super::{args::ExperimentArgs, exit::Exit, output::Output, runs};
use crate::{
    error::{Error, FileResult, Result},
    runs::{Record, Status},
    text::{display_path, plural},
};

/// Train every point of a grid, going on past failures and skipping what is finished
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  loradeck sweep mine --grid learning_rate=1e-4,3e-4 --grid lora.r=8,32 --devices 0,1\n  \
                        loradeck sweep mine --grid seed=1,2,3 --slurm -- --gres=gpu:1 --time=2:00:00"
)]
pub struct Args {
    #[command(flatten)]
    experiment_args: ExperimentArgs,
    /// A key and its values; one with a comma in it goes in quotes or brackets
    #[arg(long, value_name = "KEY=A,B", required = true)]
    grid: Vec<String>,
    /// Keep one run on each of these GPUs
    #[arg(long, value_name = "0,1", value_delimiter = ',', conflicts_with = "slurm")]
    devices: Vec<usize>,
    /// Submit the points as a Slurm job array
    #[arg(long)]
    slurm: bool,
    /// Print the job array's script, or the commands, and start nothing
    #[arg(long)]
    dry_run: bool,
    /// Passed on to sbatch
    #[arg(last = true, requires = "slurm")]
    sbatch_options: Vec<String>,
}

pub fn run(args: Args, output: &Output) -> Result<Exit> {
    let experiment = args.experiment_args.load()?;
    let mut grid = Grid::new(&experiment, &args.grid)?;
    if !args.dry_run {
        grid.copy_config(&experiment)?;
    }
    let Grid { folder, points } = grid;
    let _lock = (!args.dry_run && !args.slurm).then(|| wait_for_turn(&folder, output)).transpose()?;
    let pending: Vec<_> = points
        .iter()
        .filter(|point| !Record::read(&point.run).is_ok_and(|record| record.status == Status::Finished))
        .collect();
    output.note(format_args!(
        "{} in {}, {} finished already",
        plural(points.len(), "point"),
        display_path(&folder),
        points.len() - pending.len()
    ));
    if args.slurm && !pending.is_empty() {
        return slurm::submit(&pending, &folder, &args.sbatch_options, args.dry_run, output).map(|()| Exit::Success);
    }
    if args.dry_run {
        let commands = pending.iter().map(|point| slurm::command_line(point)).collect::<Result<Vec<_>>>()?;
        return output.result(&json!({"commands": commands}), commands.join("\n")).map(|()| Exit::Success);
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(Error::failure)?;
    let (failed, signal) = runtime.block_on(local::train_all(pending.into(), &args.devices, output))?;

    let mut ranked: Vec<_> =
        points.iter().filter_map(|point| Some((point.run.clone(), Record::read(&point.run).ok()?))).collect();
    ranked.sort_by(|(_, a), (_, b)| a.compare(b));
    let (value, mut text) = runs::format_runs(&ranked);
    text.extend(failed.iter().map(|(label, message)| format!("{label} failed: {message}\n")));
    let failures: Vec<_> = failed.iter().map(|(point, error)| json!({"point": point, "error": error})).collect();
    output.result(&json!({"runs": value, "failed": failures}), text)?;
    Ok(signal.map_or(if failed.is_empty() { Exit::Success } else { Exit::CheckFailed }, Exit::Signal))
}

/// Locks a sweep's folder, after waiting for any equal sweep that has it. Where the file system has no locks, each
/// point's own lock still keeps a second trainer out.
fn wait_for_turn(folder: &Path, output: &Output) -> Result<File> {
    let path = folder.join(".lock");
    let lock = File::options().create(true).append(true).open(&path).writing(&path)?;
    if matches!(lock.try_lock(), Err(TryLockError::WouldBlock)) {
        output.note(format_args!("another sweep is training in {}; waiting for it to end", display_path(folder)));
        let _ = lock.lock();
    }
    Ok(lock)
}
