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
use serde::Serialize;
use serde_json::json;

use super::{
    args::ExperimentArgs,
    exit::Exit,
    output::Output,
    runs::{Listing, list_runs},
};
use crate::{
    error::{FileResult, Result},
    queue::{Devices, Grid, GridUse, Point, Queue, QueueEvent, Unfinished, schedule},
    runs::{ListedRun, Record, Standings},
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
    /// Train every combination, even if the runs are equal or cannot be compared
    #[arg(long, conflicts_with = "halve_at")]
    unranked: bool,
    /// Submit the runs as a Slurm job array
    #[arg(long)]
    slurm: bool,
    /// Print the job array's script, or the commands, and start nothing
    #[arg(long)]
    dry_run: bool,
    /// Passed on to sbatch
    #[arg(last = true, requires = "slurm")]
    sbatch_options: Vec<String>,
}

/// A point whose run has failed.
#[derive(Serialize)]
struct Failure {
    /// The point's label.
    point: String,
    error: String,
}

pub fn run(args: Args, output: &Output) -> Result<Exit> {
    let experiment = args.experiment_args.load()?;
    let grid_use = if args.unranked { GridUse::Unranked } else { GridUse::Ranked { halve_at: &args.halve_at } };
    let mut grid = Grid::new(&experiment, &args.grid, grid_use, output)?;
    if !args.dry_run {
        grid.create_folder(&experiment)?;
    }
    let Grid { folder, points } = grid;

    let trains_here = !args.dry_run && !args.slurm;
    let _lock = if trains_here { Some(wait_for_turn(&folder, output)?) } else { None };

    let pending = Unfinished::among(&points).pending;
    let finished_count = points.iter().filter(|point| point.is_finished()).count();
    let runs = plural(points.len(), "run");
    output.note(format_args!("{runs} in {}, {finished_count} finished already", display_path(&folder)));

    if args.slurm && !pending.is_empty() {
        if args.dry_run {
            slurm::print_scripts(&pending, output)?;
        } else {
            slurm::submit(&pending, &folder, &args.sbatch_options, output)?;
        }
        return Ok(Exit::Success);
    }
    if args.dry_run {
        print_commands(&pending, output)?;
        return Ok(Exit::Success);
    }
    train_here(&points, &folder, &Devices::Given(args.devices), output)
}

fn print_commands(points: &[&Point], output: &Output) -> Result<()> {
    let mut commands = Vec::new();
    for point in points {
        commands.push(slurm::command_line(point)?);
    }
    output.exact_result(&json!({"commands": commands}), &commands.join("\n"))
}

/// Trains the unfinished points through a queue in the sweep's `folder`, and prints the result.
fn train_here(points: &[Point], folder: &Path, devices: &Devices, output: &Output) -> Result<Exit> {
    let queue = Queue::of(folder);
    // A sweep that was killed has left its queue there, which may hold the points of another grid.
    queue.remove();
    queue.add(points)?;

    let mut failures = Vec::new();
    let stop_signal = schedule(&queue, devices, &mut |point, event| {
        output.note(format_args!("{}: {event}", point.label));
        if let QueueEvent::Failed(error) = event {
            failures.push(Failure { point: point.label.clone(), error });
        }
    })?;
    queue.remove();

    print_ranking(points, folder, &failures, output)?;
    match stop_signal {
        Some(signal) => Ok(Exit::Signal(signal)),
        None if failures.is_empty() => Ok(Exit::Success),
        None => Ok(Exit::CheckFailed),
    }
}

/// Prints the runs from best to worst, the winner, and then the points that have failed or been dropped.
fn print_ranking(points: &[Point], folder: &Path, failures: &[Failure], output: &Output) -> Result<()> {
    let mut runs = Vec::new();
    for point in points {
        if let Ok(record) = Record::read(&point.run) {
            runs.push(ListedRun { folder: point.run.clone(), record });
        }
    }
    let standings = Standings::of(folder, runs);
    let criterion = standings.ranking.as_ref().ok().map(|ranking| &ranking.criterion);
    let winner = standings.winner(folder).map(|run| &run.folder);

    let Listing { json, mut text } = list_runs(&standings.runs, criterion);
    match &winner {
        Ok(run) => {
            let by = criterion.map(|criterion| format!(" by {criterion}")).unwrap_or_default();
            text += &format!("The best{by} is {}.\n", display_path(run));
        }
        Err(error) => text += &format!("{}.\n", error.headline()),
    }
    for Failure { point, error } in failures {
        text += &format!("{point} failed: {error}\n");
    }

    let dropped: Vec<_> = Unfinished::among(points).dropped.into_iter().map(|point| &point.label).collect();
    if !dropped.is_empty() {
        text += &format!("Halving has dropped {}. `loradeck resume RUN` finishes one.", list(&dropped));
    }

    let ranked_by = criterion.map(ToString::to_string);
    let result =
        json!({"runs": json, "ranked_by": ranked_by, "winner": winner.ok(), "failed": failures, "dropped": dropped});
    output.result(&result, text)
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
