//! `loradeck sweep`: trains one run for each combination of settings in a grid, here or as a Slurm job array.
//!
//! Here, it schedules a queue of its own in the foreground. Each point has a fixed folder, so running a sweep again skips
//! the finished points and continues the others.

mod point_args;
mod slurm;

use std::{
    fs::{File, TryLockError},
    path::Path,
};

pub use point_args::SweepPointArgs;
use serde_json::json;

use super::{args::ExperimentArgs, exit::Exit, output::Output, runs};
use crate::{
    error::{FileResult, Result},
    queue::{Devices, Grid, Queue, QueueEvent, Unfinished, schedule},
    runs::Record,
    text::{display_path, list, plural},
    train::StopAt,
};

/// Train once for each combination of some settings, skipping those that are finished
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
    /// Drop the worse half of the runs at each of these steps, or fractions of the run
    #[arg(long, value_name = "0.25,0.5", value_delimiter = ',', conflicts_with_all = ["slurm", "dry_run"])]
    halve_at: Vec<StopAt>,
    /// Submit the runs as a Slurm job array
    #[arg(long)]
    slurm: bool,
    /// Print the plan array's script, or the commands, and start nothing
    #[arg(long)]
    dry_run: bool,
    /// Passed on to sbatch
    #[arg(last = true, requires = "slurm")]
    sbatch_options: Vec<String>,
}

pub fn run(args: Args, output: &Output) -> Result<Exit> {
    let experiment = args.experiment_args.load()?;
    let mut grid = Grid::new(&experiment, &args.grid, &args.halve_at)?;
    if !args.dry_run {
        grid.create_folder(&experiment)?;
    }
    let Grid { folder, points } = grid;
    let _lock = (!args.dry_run && !args.slurm).then(|| wait_for_turn(&folder, output)).transpose()?;
    let pending = Unfinished::among(&points).pending;
    let finished = points.iter().filter(|point| point.is_finished()).count();
    output.note(format_args!(
        "{} in {}, {finished} finished already",
        plural(points.len(), "run"),
        display_path(&folder)
    ));
    if args.slurm && !pending.is_empty() {
        return slurm::submit(&pending, &folder, &args.sbatch_options, args.dry_run, output).map(|()| Exit::Success);
    }
    if args.dry_run {
        let commands = pending.iter().map(|point| slurm::command_line(point)).collect::<Result<Vec<_>>>()?;
        return output.result(&json!({"commands": commands}), commands.join("\n")).map(|()| Exit::Success);
    }
    let (queue, mut failed) = (Queue::of(&folder), Vec::new());
    // What a killed sweep has left there may be of another grid.
    queue.remove();
    queue.add(&points)?;
    let signal = schedule(&queue, &Devices::Given(args.devices), &mut |point, event| {
        output.note(format_args!("{}: {event}", point.label));
        if let QueueEvent::Failed(error) = event {
            failed.push((point.label.clone(), error));
        }
    })?;
    queue.remove();

    let mut ranked: Vec<_> =
        points.iter().filter_map(|point| Some((point.run.clone(), Record::read(&point.run).ok()?))).collect();
    ranked.sort_by(|(_, a), (_, b)| a.compare(b));
    let (value, mut text) = runs::format_runs(&ranked);
    text.extend(failed.iter().map(|(label, message)| format!("{label} failed: {message}\n")));
    let failures: Vec<_> = failed.iter().map(|(point, error)| json!({"point": point, "error": error})).collect();
    let dropped: Vec<_> = Unfinished::among(&points).dropped.into_iter().map(|point| &point.label).collect();
    if !dropped.is_empty() {
        text += &format!("Halving has dropped {}. `loradeck resume RUN` finishes one.", list(&dropped));
    }
    output.result(&json!({"runs": value, "failed": failures, "dropped": dropped}), text)?;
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
