//! `loradeck train` and `loradeck resume`: train in this process, without the terminal UI.
//!
//! The process also serves the worker's socket, so `loradeck attach` can watch the run. Under MPI every process runs
//! the same command, and only MPI rank 0 reads the config and prints.

use std::{
    path::{Path, PathBuf},
    sync::{Arc, mpsc},
};

use serde_json::Value;

use super::{
    args::{ExperimentArgs, OverrideArgs},
    detach::detach,
    exit::Exit,
    find_run::find_run,
    output::Output,
    sweep::SweepPointArgs,
    train_report::{print_progress, print_stopped_early, print_summary},
};
use crate::{
    config::{Experiment, Setting, Timing, Watch, changes, flatten},
    engine::{Worker, WorkerHandle},
    error::{Result, bail},
    files::absolute,
    runs::{self, Record, Status},
    text::{self, display_path, list, plural},
    train::{Job, Outcome, StopAt, Trainer, folder, job_to_resume, memory, ranks, single_core_notice},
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

/// Whether training begins a new run or continues one.
enum Start {
    /// A new run of this experiment, in this folder or else in a new one under `output_dir`.
    New(Box<Experiment>, Option<PathBuf>),
    /// The run in this folder, with these settings changed.
    Resume(PathBuf, Vec<Setting>),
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
            Start::Resume(run, settings)
        }
        run_dir => {
            if let Some(run) = &run_dir {
                folder::ensure_unused(run)?;
            }
            args.sweep_point.ensure_unchanged(&experiment)?;
            Start::New(experiment.clone().into(), run_dir)
        }
    };
    match (args.launch.detach, start) {
        (true, Start::New(_, None)) => detach(&folder::reserve(&experiment)?, true, output),
        (true, Start::New(_, Some(run)) | Start::Resume(run, _)) => detach(&run, false, output),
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
    let run = find_run(args.run.as_deref(), |record| !matches!(record.status, Status::Finished | Status::Running))?;
    if args.launch.detach {
        detach(&run, false, output)
    } else {
        train(Start::Resume(run, args.overrides.settings()?), &args.launch, None, output)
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
fn train(start: Start, launch: &LaunchArgs, watched: Option<&Experiment>, output: &Output) -> Result<Exit> {
    let worker = Worker::for_one_run()?;
    let progress = &mut output.progress();
    let lock = Arc::new(match &start {
        Start::New(experiment, run) => folder::claim(experiment, run.as_deref())?,
        Start::Resume(run, settings) if settings.is_empty() && Record::read(run)?.status == Status::Finished => {
            crate::train::dismiss()?;
            return print_summary(run, output).map(|()| Exit::Success);
        }
        Start::Resume(run, _) => folder::RunLock::take(run)?,
    });
    let run = lock.folder.clone();
    worker.watch_start(lock.clone(), {
        let (run, output) = (run.clone(), output.clone());
        move || drop(print_stopped_early(&run.location(), &output))
    });
    let job = match &start {
        Start::New(experiment, _) => Job::plan(experiment, None, progress)?,
        Start::Resume(run, settings) => job_to_resume(run, settings, progress)?,
    };
    single_core_notice().filter(|_| job.placement.ordinal.is_none()).into_iter().for_each(|notice| output.note(notice));
    for notice in &job.notices {
        output.note(notice);
    }
    if !launch.ignore_memory {
        memory::ensure_fits(&job, "`--ignore-memory`")?;
    }
    job.bind(progress)?;
    output.warn_of_faulty_kernels(job.model.compute()?);
    let handle = worker.handle();
    worker.expect_run();
    let trainer = match &start {
        Start::New(..) => Trainer::start(job.clone(), lock, Some(worker.socket()))?,
        Start::Resume(_, settings) => Trainer::resume(job.clone(), lock, settings, Some(worker.socket()))?,
    };
    let _watch = watched.map(|experiment| watch_config(experiment, handle.clone(), output.clone()));
    let parameters = text::count(job.trained_values());
    let rows = plural(job.corpus.train.stats.rows, "row");
    let from = trainer.steps_done();
    let from = if from > 0 { format!(", from step {from}") } else { String::new() };
    output.note(format_args!(
        "training {parameters} parameters on {rows} on {}{from}, in {}",
        job.device(),
        display_path(&run)
    ));
    // Another thread prints, so that a terminal that has stalled does not stall the run.
    let (sender, updates) = mpsc::channel();
    let outcome = std::thread::scope(|scope| {
        scope.spawn(|| print_progress(updates, output));
        worker.train_prepared(trainer, job, launch.stop_at, &mut move |event| drop(sender.send(event.clone())))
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
