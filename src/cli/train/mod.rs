//! `loradeck train` and `loradeck resume`: train in this process, without the terminal UI.
//!
//! The process also serves the worker's socket, so `loradeck attach` can watch the run. Under MPI every process runs
//! the same command, and only MPI rank 0 reads the config and prints.

mod detach;
mod report;

use std::{
    path::{Path, PathBuf},
    sync::mpsc,
};

use detach::detach;
pub use report::print_stopped_early;
use report::{print_progress, print_summary};
use serde_json::Value;

use super::{
    args::{ExperimentArgs, OverrideArgs},
    exit::Exit,
    output::Output,
    sweep::SweepPointArgs,
};
use crate::{
    config::{Experiment, Setting, Timing, Watch, changes, flatten},
    engine::{Worker, WorkerHandle},
    error::{Result, bail},
    files::absolute,
    runs::{self, Prefer, Record, Status, find_run},
    session::{MemoryCheck, RunRequest, RunStart},
    text::{self, display_path, list, plural},
    train::{Outcome, StopAt, folder, ranks},
};

/// Train without the workbench. Losing the terminal does not stop it, and Ctrl-C saves first
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  loradeck train mine --set learning_rate=1e-4 --detach\n  \
                  mpirun -n 4 loradeck train mine --run-dir runs/big --resume")]
pub struct Args {
    #[command(flatten)]
    experiment_args: ExperimentArgs,
    /// The run's folder [default: a new one under output_dir]
    #[arg(long, value_name = "DIR")]
    run_dir: Option<PathBuf>,
    /// Continue DIR if it holds a run
    #[arg(long, requires = "run_dir")]
    resume: bool,
    /// Apply edits to the config as you save them, for keys such as learning_rate that can change in a run
    #[arg(long)]
    watch: bool,
    #[command(flatten)]
    sweep_point: SweepPointArgs,
    #[command(flatten)]
    launch: LaunchArgs,
}

/// Continue a run from its last checkpoint
#[derive(clap::Args)]
pub struct ResumeArgs {
    /// A run's folder, or a part of its name [default: the one that is unfinished]
    run: Option<PathBuf>,
    #[command(flatten)]
    overrides: OverrideArgs,
    #[command(flatten)]
    launch: LaunchArgs,
}

/// The flags that `train` and `resume` share.
#[derive(clap::Args)]
struct LaunchArgs {
    /// Train in the background, and return at once
    #[arg(long)]
    detach: bool,
    /// Start even if the estimate says that there is not enough memory
    #[arg(long)]
    ignore_memory: bool,
    /// Save, evaluate and stop at this step, or fraction of the run; the schedule stays that of the whole run
    #[arg(long = crate::queue::STOP_AT_FLAG, value_name = "STEP")]
    stop_at: Option<StopAt>,
}

pub fn run(args: Args, output: &Output) -> Result<Exit> {
    if run_if_follower(&args.launch)? {
        return Ok(Exit::Success);
    }
    let experiment = args.sweep_point.load(&args.experiment_args)?;
    let run_dir = args.run_dir.as_ref().map(absolute);
    let start = match run_dir {
        Some(run) if args.resume && run.join(runs::RECORD).exists() => {
            let settings = changed_overrides(&experiment, &run, output)?;
            RunRequest::Resume { run, overrides: settings }
        }
        run_dir => {
            if let Some(run) = &run_dir {
                folder::ensure_unused(run)?;
            }
            args.sweep_point.ensure_unchanged(&experiment)?;
            RunRequest::New { experiment: experiment.clone().into(), folder: run_dir }
        }
    };
    match (args.launch.detach, start) {
        (true, RunRequest::New { folder: None, .. }) => detach(&folder::reserve(&experiment)?, true, output),
        (true, RunRequest::New { folder: Some(run), .. } | RunRequest::Resume { run, .. }) => {
            detach(&run, false, output)
        }
        (false, start) => train(start, &args.launch, args.watch.then_some(&experiment), output)
            .map_err(|error| experiment.locate(error)),
    }
}

/// The settings that `train --resume` changes in `run`: the overrides that differ from those that it started with.
///
/// Repeating the command that started a run must continue it as it is. So edits made while it ran are kept, and so are
/// its own values where the config files have changed since. A note names the keys that are kept.
fn changed_overrides(experiment: &Experiment, run: &Path, output: &Output) -> Result<Vec<Setting>> {
    let is_overridden = |key: &str| experiment.overrides().iter().any(|setting| setting.covers(key));
    let differing = changes(&runs::experiment(run)?, experiment);
    let (overridden, others): (Vec<_>, Vec<_>) = differing.into_iter().partition(|change| is_overridden(&change.key));
    let record = Record::read(run)?;
    let was_edited_live = |(key, value): &(String, Value)| {
        is_overridden(key) && record.setting(key) != *value && overridden.iter().all(|change| change.key != *key)
    };
    let edited = flatten(experiment).into_iter().filter(was_edited_live).map(|(key, _)| key);
    let kept: Vec<_> = others.into_iter().map(|change| change.key).chain(edited).collect();
    if !kept.is_empty() {
        output.note(format_args!("the run keeps its own {}; `loradeck resume --set` changes a run", list(kept)));
    }
    Ok(overridden.iter().map(|change| change.setting()).collect())
}

pub fn resume(args: ResumeArgs, output: &Output) -> Result<Exit> {
    if run_if_follower(&args.launch)? {
        return Ok(Exit::Success);
    }
    let run = find_run(args.run.as_deref(), Prefer::Unfinished, output)?;
    if args.launch.detach {
        detach(&run, false, output)
    } else {
        train(RunRequest::Resume { run, overrides: args.overrides.settings()? }, &args.launch, None, output)
    }
}

/// Joins the MPI job, if there is one. In a process other than MPI rank 0, this computes the steps that rank 0 sends
/// until the run ends, and returns true.
fn run_if_follower(launch: &LaunchArgs) -> Result<bool> {
    ranks::join()?;
    if launch.detach && ranks::count() > 1 {
        bail!("`--detach` does not work under MPI: leave it out, and put mpirun or srun in the background");
    }
    let is_follower = ranks::rank() > 0;
    if is_follower {
        crate::train::follow()?;
    }
    Ok(is_follower)
}

/// Trains in the foreground until the run finishes or is stopped. Edits to the files of `watched` are applied live.
fn train(request: RunRequest, launch: &LaunchArgs, watched: Option<&Experiment>, output: &Output) -> Result<Exit> {
    let worker = Worker::for_one_run()?;
    if let RunRequest::Resume { run, overrides } = &request
        && overrides.is_empty()
        && Record::read(run)?.status == Status::Finished
    {
        crate::train::dismiss()?;
        print_summary(run, output)?;
        return Ok(Exit::Success);
    }

    let start = RunStart::claim(request, output)?;
    let run = start.lock.folder.clone();
    worker.watch_start(start.lock.clone(), {
        let run = run.clone();
        let output = output.clone();
        move || {
            let _ = print_stopped_early(&run.location(), &output);
        }
    });

    let memory_check =
        if launch.ignore_memory { MemoryCheck::Ignore } else { MemoryCheck::Refuse("`--ignore-memory`") };
    let plan = start.plan(None, memory_check)?;
    start.load_weights(&plan)?;

    let handle = worker.handle();
    worker.expect_run();
    let trainer = start.open(plan.clone(), Some(worker.socket()))?;
    let _watch = watched.map(|experiment| watch_config(experiment, handle.clone(), output.clone()));
    let parameters = text::count(plan.trained_values());
    let rows = plural(plan.corpus.train.stats.rows, "row");
    let from = trainer.steps_done();
    let from = if from > 0 { format!(", from step {from}") } else { String::new() };
    output.note(format_args!(
        "training {parameters} parameters on {rows} on {}{from}, in {}",
        plan.device(),
        display_path(&run)
    ));
    // Another thread prints, so that a terminal that has stalled does not stall the run.
    let (sender, updates) = mpsc::channel();
    let outcome = std::thread::scope(|scope| {
        scope.spawn(|| print_progress(updates, output));
        worker.train_prepared(trainer, plan, launch.stop_at, sender)
    })?;
    print_summary(&run.location(), output)?;
    Ok(handle.signal().filter(|_| outcome == Outcome::Stopped).map_or(Exit::Success, Exit::Signal))
}

/// Watches the experiment's files until the result is dropped. Changes to live keys are sent to the run, and any other
/// change gets a note.
fn watch_config(experiment: &Experiment, handle: WorkerHandle, output: Output) -> Watch {
    let mut last = experiment.clone();
    Watch::new(experiment.watched(), move |_| match last.reload() {
        Ok(reloaded) => {
            let (live, others): (Vec<_>, Vec<_>) =
                changes(&last, &reloaded).into_iter().partition(|change| change.timing() == Timing::Live);
            handle.edit(live.iter().map(|change| change.setting()).collect());
            for change in &others {
                output.note(format_args!("`{}` cannot change during a run, so this run keeps its own", change.key))
            }
            last = reloaded;
        }
        Err(error) => output.note(format_args!("the run keeps its last good config: {error}")),
    })
}
