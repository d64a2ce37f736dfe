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

use detach::{FolderOrigin, detach};
pub use report::print_stopped_early;
use report::{print_progress, print_start, print_summary};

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
    files::{HeldFolder, absolute},
    report::Reporter,
    runs::{self, Prefer, Record, Status, find_run},
    session::{ChangedRewards, MemoryCheck, RunRequest, RunStart},
    text::list,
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
    /// Resume even if a reward program has changed
    #[arg(long)]
    accept_changed_rewards: bool,
    /// Save, evaluate and stop at this step, or fraction of the run; the schedule stays that of the whole run
    #[arg(long = crate::queue::STOP_AT_FLAG, value_name = "STEP")]
    stop_at: Option<StopAt>,
}

impl LaunchArgs {
    fn memory_check(&self) -> MemoryCheck {
        // The refusal names this flag as the way to start the run anyway.
        if self.ignore_memory { MemoryCheck::Ignore } else { MemoryCheck::Refuse("`--ignore-memory`") }
    }

    fn changed_rewards(&self) -> ChangedRewards {
        if self.accept_changed_rewards { ChangedRewards::Accept } else { ChangedRewards::Refuse }
    }
}

pub fn run(args: Args, output: &Output) -> Result<Exit> {
    join_mpi_job(&args.launch)?;
    if ranks::rank() > 0 {
        return follow_rank_0();
    }

    let experiment = args.sweep_point.load(&args.experiment_args)?;
    let request = run_request(&args, &experiment, output)?;

    if args.launch.detach {
        return match request {
            RunRequest::New { folder: Some(run), .. } | RunRequest::Resume { run, .. } => {
                detach(&run, FolderOrigin::CommandLine, output)
            }
            RunRequest::New { folder: None, .. } => {
                let run = folder::reserve(&experiment)?;
                detach(&run, FolderOrigin::Reserved, output)
            }
        };
    }

    let watched = if args.watch { Some(&experiment) } else { None };
    train(request, &args.launch, watched, output).map_err(|error| experiment.locate(error))
}

pub fn resume(args: ResumeArgs, output: &Output) -> Result<Exit> {
    join_mpi_job(&args.launch)?;
    if ranks::rank() > 0 {
        return follow_rank_0();
    }

    let run = find_run(args.run.as_deref(), Prefer::Unfinished, output)?;
    if args.launch.detach {
        return detach(&run, FolderOrigin::CommandLine, output);
    }

    let overrides = args.overrides.settings()?;
    let request = RunRequest::Resume { run, overrides, changed_rewards: args.launch.changed_rewards() };
    train(request, &args.launch, None, output)
}

/// Joins the MPI job, if there is one.
fn join_mpi_job(launch: &LaunchArgs) -> Result<()> {
    ranks::join()?;
    if launch.detach && ranks::count() > 1 {
        bail!("`--detach` does not work under MPI: leave it out, and put mpirun or srun in the background");
    }
    Ok(())
}

/// Computes the steps that MPI rank 0 sends, until the run ends.
fn follow_rank_0() -> Result<Exit> {
    crate::train::follow()?;
    Ok(Exit::Success)
}

/// The run that the flags of `train` ask for: a new one, or with `--resume` the one in `--run-dir`.
fn run_request(args: &Args, experiment: &Experiment, output: &Output) -> Result<RunRequest> {
    let run_dir = args.run_dir.as_ref().map(absolute);
    if let Some(run) = &run_dir {
        if args.resume && run.join(runs::RECORD).exists() {
            let overrides = changed_overrides(experiment, run, output)?;
            return Ok(RunRequest::Resume {
                run: run.clone(),
                overrides,
                changed_rewards: args.launch.changed_rewards(),
            });
        }
        folder::ensure_unused(run)?;
    }

    args.sweep_point.ensure_unchanged(experiment)?;
    Ok(RunRequest::New { experiment: experiment.clone().into(), folder: run_dir })
}

/// The settings that `train --resume` changes in `run`: the overrides that differ from those that it started with.
///
/// Repeating the command that started a run must continue it as it is. So edits made while it ran are kept, and so are
/// its own values where the config files have changed since. A note names the keys that are kept.
fn changed_overrides(experiment: &Experiment, run: &Path, output: &Output) -> Result<Vec<Setting>> {
    let stored = runs::experiment(run)?;
    let experiment = &with_stored_winner(experiment, &stored)?;

    let mut changed = Vec::new();
    let mut kept_keys = Vec::new();
    for change in changes(&stored, experiment) {
        if experiment.is_overridden(&change.key) {
            changed.push(change);
        } else {
            kept_keys.push(change.key);
        }
    }

    // The record has the run's current values. Where it differs from an override that has not changed since the start,
    // that key was edited while the run trained.
    let record = Record::read(run)?;
    for (key, value) in flatten(experiment) {
        let is_as_at_start = changed.iter().all(|change| change.key != key);
        if experiment.is_overridden(&key) && is_as_at_start && record.setting(&key) != value {
            kept_keys.push(key);
        }
    }

    if !kept_keys.is_empty() {
        output.warn(&format!("the run keeps its own {}; `loradeck resume --set` changes a run", list(kept_keys)));
    }
    Ok(changed.iter().map(|change| change.setting()).collect())
}

/// If the experiment's `init_adapter` is a sweep, replaces it by the winner from which the `stored` one has started.
/// That is a folder in the sweep's, and would otherwise count as a change.
fn with_stored_winner(experiment: &Experiment, stored: &Experiment) -> Result<Experiment> {
    if let Some(given) = &experiment.train.init_adapter
        && let Some(used) = &stored.train.init_adapter
        && Path::new(used).parent() == Some(given.as_ref())
        && runs::is_sweep(given.as_ref())
    {
        return experiment.overridden([Setting::new("init_adapter", used.as_str())]);
    }
    Ok(experiment.clone())
}

/// Trains in the foreground until the run finishes or is stopped. Edits to the files of `watched` are applied live.
fn train(request: RunRequest, launch: &LaunchArgs, watched: Option<&Experiment>, output: &Output) -> Result<Exit> {
    let worker = Worker::for_one_run()?;
    if let RunRequest::Resume { run, overrides, .. } = &request
        && overrides.is_empty()
        && Record::read(run)?.status == Status::Finished
    {
        // There is nothing left to train, and any other MPI ranks are waiting to be told so.
        crate::train::dismiss()?;
        print_summary(run, output)?;
        return Ok(Exit::Success);
    }

    let start = RunStart::claim(request, output)?;
    let run = start.lock.folder.clone();
    worker.watch_start(start.lock.clone(), on_early_stop(run.clone(), output.clone()));
    // This process has loaded no model or data yet, so the plan has none to reuse.
    let plan = start.plan(None, launch.memory_check())?;
    start.load_weights(&plan)?;

    let handle = worker.handle();
    // From here on, a request to stop lets the run save first, and `on_early_stop` is not called.
    worker.expect_run();
    let trainer = start.open(plan.clone(), Some(worker.socket()))?;
    let _watch = watched.map(|experiment| watch_config(experiment, handle.clone(), output.clone()));
    print_start(&plan, trainer.steps_done(), &run, output);

    // Another thread prints, so that a terminal that has stalled does not stall the run.
    let (sender, updates) = mpsc::channel();
    let outcome = std::thread::scope(|scope| {
        scope.spawn(|| print_progress(updates, output));
        worker.train_prepared(trainer, plan, launch.stop_at, sender)
    })?;
    print_summary(&run.location(), output)?;

    match handle.signal() {
        Some(signal) if outcome == Outcome::Stopped => Ok(Exit::Signal(signal)),
        _ => Ok(Exit::Success),
    }
}

/// What the worker calls if the run is stopped while it is loading.
fn on_early_stop(run: HeldFolder, output: Output) -> impl FnOnce() {
    move || {
        let _ = print_stopped_early(&run.location(), &output);
    }
}

/// Watches the experiment's files until the result is dropped.
fn watch_config(experiment: &Experiment, handle: WorkerHandle, output: Output) -> Watch {
    let mut last_good = experiment.clone();
    Watch::new(experiment.watched(), move |_| match last_good.reload() {
        Ok(reloaded) => {
            send_edits(&last_good, &reloaded, &handle, &output);
            last_good = reloaded;
        }
        Err(error) => output.warn(&format!("the run keeps its last good config: {error}")),
    })
}

/// Sends the run the changes to live keys. Any other change gets a note.
fn send_edits(before: &Experiment, after: &Experiment, handle: &WorkerHandle, output: &Output) {
    let mut live_settings = Vec::new();
    let mut fixed_keys = Vec::new();
    for change in changes(before, after) {
        if change.timing() == Timing::Live {
            live_settings.push(change.setting());
        } else {
            fixed_keys.push(change.key);
        }
    }

    handle.edit(live_settings);
    for key in fixed_keys {
        output.warn(&format!("`{key}` cannot change during a run, so this run keeps its own"));
    }
}
