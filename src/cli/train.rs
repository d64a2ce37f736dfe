use std::{
    path::{Path, PathBuf},
    sync::mpsc,
};

use serde_json::Value;

use super::{
    Exit, Output,
    detach::detach,
    find::find_run,
    report::{report, summarise},
    subject::{Config, Settings},
};
use crate::{
    config::{Experiment, Setting, Timing, Watch, changes, flatten},
    engine::{Remote, Worker},
    error::{Result, bail},
    files::absolute,
    text::{self, display_path, list, plural},
    train::{
        Ending, Job, Trainer,
        folder::{self, Record, Status},
        memory, ranks,
    },
};

/// Train in this process; a hang-up does not stop it, and Ctrl-C saves first
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  loradeck train mine --set learning_rate=1e-4 --detach\n  mpirun -n 4 loradeck train mine --run-dir runs/big --resume"
)]
pub struct Args {
    #[command(flatten)]
    config: Config,
    /// The run's folder [default: a new one under output_dir]
    #[arg(long, value_name = "DIR")]
    run_dir: Option<PathBuf>,
    /// Continue DIR if it holds a run
    #[arg(long, requires = "run_dir")]
    resume: bool,
    /// Apply edits to the config's live keys as they are saved
    #[arg(long)]
    watch: bool,
    #[command(flatten)]
    manner: Manner,
}

/// Continue a run from its last checkpoint
#[derive(clap::Args)]
pub struct ResumeArgs {
    /// A run's folder, or a part of its name [default: the one that is unfinished]
    run: Option<PathBuf>,
    #[command(flatten)]
    settings: Settings,
    #[command(flatten)]
    manner: Manner,
}

#[derive(clap::Args)]
struct Manner {
    /// Train in the background, and return at once
    #[arg(long)]
    detach: bool,
    /// Start even if the estimate says that memory will not suffice
    #[arg(long)]
    ignore_memory: bool,
}

enum Start {
    New(Box<Experiment>, Option<PathBuf>),
    Resume(PathBuf, Vec<Setting>),
}

pub fn run(args: Args, output: &Output) -> Result<Exit> {
    if join_ranks(&args.manner)? {
        return Ok(Exit::Done);
    }
    let experiment = args.config.experiment()?;
    let run_dir = args.run_dir.as_ref().map(absolute);
    let start = match run_dir {
        Some(run) if args.resume && run.join(folder::RECORD).exists() => {
            let settings = new_flags(&experiment, &run, output)?;
            Start::Resume(run, settings)
        }
        run_dir => {
            if let Some(run) = &run_dir {
                folder::ensure_unused(run)?;
            }
            Start::New(experiment.clone().into(), run_dir)
        }
    };
    match (args.manner.detach, start) {
        (true, Start::New(_, None)) => detach(&folder::reserve(&experiment)?, true, output),
        (true, Start::New(_, Some(run)) | Start::Resume(run, _)) => detach(&run, false, output),
        (false, start) => train(start, &args.manner, args.watch.then_some(&experiment), output)
            .map_err(|error| experiment.locate(error)),
    }
}

/// The command that started a run continues it, live edits and all, so only flags that are new count as changes.
fn new_flags(experiment: &Experiment, run: &Path, output: &Output) -> Result<Vec<Setting>> {
    let is_flag = |key: &str| experiment.overrides().iter().any(|setting| setting.covers(key));
    let differing = changes(&folder::experiment(run)?, experiment);
    let (flagged, others): (Vec<_>, Vec<_>) = differing.into_iter().partition(|change| is_flag(&change.key));
    let record = Record::read(run)?;
    let is_edited = |(key, value): &(String, Value)| {
        is_flag(key) && record.setting(key) != *value && flagged.iter().all(|change| change.key != *key)
    };
    let edited = flatten(experiment).into_iter().filter(is_edited).map(|(key, _)| key);
    let kept: Vec<_> = others.into_iter().map(|change| change.key).chain(edited).collect();
    if !kept.is_empty() {
        output.note(format_args!("the run keeps its own {}; `loradeck resume --set` changes a run", list(kept)));
    }
    Ok(flagged.iter().map(|change| change.setting()).collect())
}

pub fn resume(args: ResumeArgs, output: &Output) -> Result<Exit> {
    if join_ranks(&args.manner)? {
        return Ok(Exit::Done);
    }
    let run = find_run(args.run.as_deref(), |record| !matches!(record.status, Status::Finished | Status::Running))?;
    if args.manner.detach {
        detach(&run, false, output)
    } else {
        train(Start::Resume(run, args.settings.all()?), &args.manner, None, output)
    }
}

/// Under a launcher, every rank but the first only follows. Says whether this was such a rank.
fn join_ranks(manner: &Manner) -> Result<bool> {
    ranks::join()?;
    if manner.detach && ranks::count() > 1 {
        bail!("ranks cannot leave their launcher: put that in the background, and leave out `--detach`");
    }
    let follows = ranks::rank() > 0;
    if follows {
        crate::train::follow()?;
    }
    Ok(follows)
}

fn train(start: Start, manner: &Manner, watched: Option<&Experiment>, output: &Output) -> Result<Exit> {
    let worker = Worker::for_one_run()?;
    let progress = &mut output.progress();
    let job = match &start {
        Start::New(experiment, _) => Job::plan(experiment, None, progress)?,
        Start::Resume(run, settings) if settings.is_empty() && Record::read(run)?.status == Status::Finished => {
            crate::train::dismiss()?;
            return summarise(run, output).map(|()| Exit::Done);
        }
        Start::Resume(run, settings) => {
            folder::ensure_no_writer(run).and_then(|()| Job::of_run(run, settings, progress))?
        }
    };
    for notice in &job.notices {
        output.note(notice);
    }
    if !manner.ignore_memory {
        memory::ensure_fits(&job, "`--ignore-memory`")?;
    }
    job.bind(progress)?;
    output.warn_of_kernels(job.model.compute()?);
    let remote = worker.remote();
    worker.expect_run();
    let trainer = match &start {
        Start::New(_, run) => Trainer::start(job.clone(), run.as_deref(), Some(worker.socket()))?,
        Start::Resume(run, settings) => Trainer::resume(job.clone(), run, settings, Some(worker.socket()))?,
    };
    let run = trainer.folder().to_owned();
    let _watch = watched.map(|experiment| watch(experiment, remote.clone(), output.clone()));
    let values = text::count(job.trained_values());
    let rows = plural(job.corpus.train.stats.rows, "row");
    let from = trainer.steps_done();
    let from = if from > 0 { format!(", from step {from}") } else { String::new() };
    output.note(format_args!(
        "training {values} parameters on {rows} on {}{from}, in {}",
        job.placement,
        display_path(&run)
    ));
    // Another thread prints, so that a terminal that has stalled does not stall the run.
    let (sender, heard) = mpsc::channel();
    let ending = std::thread::scope(|scope| {
        scope.spawn(|| report(heard, output));
        worker.host(trainer, job, &mut move |news| drop(sender.send(news.clone())))
    })?;
    summarise(&run, output)?;
    Ok(remote.signal().filter(|_| ending == Ending::Stopped).map_or(Exit::Done, Exit::Signal))
}

fn watch(experiment: &Experiment, remote: Remote, output: Output) -> Watch {
    let mut last = experiment.clone();
    Watch::new(experiment.watched(), move |_| match last.reload() {
        Ok(now) => {
            let (live, others): (Vec<_>, Vec<_>) =
                changes(&last, &now).into_iter().partition(|change| change.timing() == Timing::Live);
            remote.edit(live.iter().map(|change| change.setting()).collect());
            for change in &others {
                output.note(format_args!("`{}` is not live, so this run keeps its own", change.key))
            }
            last = now;
        }
        Err(error) => output.note(format_args!("the run keeps its last good config: {error}")),
    })
}
