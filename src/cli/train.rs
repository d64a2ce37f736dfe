use std::{
    ffi::OsString,
    path::{Path, PathBuf},
    sync::mpsc,
    time::Duration,
};

use serde_json::{Value, json};

use super::{
    Exit, Output,
    find::find_run,
    subject::{Config, Settings},
};
use crate::{
    adapter::file::ADAPTER,
    config::{Experiment, Setting, Timing, Watch, changes, flatten},
    engine::{Remote, Worker, spawn_detached},
    error::{Error, ErrorKind, FileResult, Result, refuse},
    files::absolute,
    text::{self, figure, list, near, plural, shell_word},
    train::{
        Ending, Job, News, Trainer,
        folder::{self, Record, Status},
        memory, ranks,
    },
};

/// How long `--detach` waits to see its run begin.
const PATIENCE: Duration = Duration::from_secs(2);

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
        refuse!("ranks cannot leave their launcher: put that in the background, and leave out `--detach`");
    }
    let follows = ranks::rank() > 0;
    if follows {
        crate::train::follow()?;
    }
    Ok(follows)
}

/// Runs this command again without `--detach`, in a session of its own.
fn detach(run: &Path, name_folder: bool, output: &Output) -> Result<Exit> {
    folder::ensure_no_writer(run)?;
    std::fs::create_dir_all(run).writing(run)?;
    let mut arguments: Vec<OsString> = std::env::args_os().skip(1).filter(|argument| argument != "--detach").collect();
    arguments.extend(["--run-dir".into(), run.into()].into_iter().filter(|_| name_folder));
    let log = run.join(folder::LOG);
    let start = std::time::Instant::now();
    let earlier = std::fs::metadata(&log).map_or(0, |log| log.len() as usize);
    let mut child = spawn_detached(arguments, &log)?;
    let pid = child.id();
    let shown = shell_word(&near(run));
    // Most mistakes show within moments, and are better heard here than found in a log. A download is not waited for.
    while start.elapsed() < PATIENCE
        && !Record::read(run).is_ok_and(|record| record.worker.is_some_and(|worker| worker.pid == pid))
    {
        match child.try_wait().map_err(Error::failure)? {
            Some(status) if status.success() => break,
            Some(status) => {
                let why = folder::error_in_log(run, earlier).unwrap_or("the run was killed as it started".into());
                let kind = if status.code() == Some(2) { ErrorKind::Input } else { ErrorKind::Failure };
                let _ = (earlier == 0 && !run.join(folder::RECORD).exists())
                    .then(|| std::fs::remove_file(&log).and_then(|()| std::fs::remove_dir(run)));
                return Err(Error::new(kind, why));
            }
            None => std::thread::sleep(Duration::from_millis(10)),
        }
    }
    let text =
        format!("training in the background, in {}\n  loradeck attach {shown}\n  loradeck stop {shown}", near(run));
    output.result(&json!({"run_dir": run, "pid": pid}), text).map(|()| Exit::Done)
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
    output.note(format_args!("training {values} parameters on {rows} on {}{from}, in {}", job.placement, near(&run)));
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

/// A bar on a terminal, and a line for each row of metrics off one.
fn report(heard: mpsc::Receiver<News>, output: &Output) {
    let bar = output.bar("training", "{pos}/{len}");
    let mut pace = crate::train::Pace::default();
    for news in heard {
        match news {
            News::Config(_, plan) => bar.set_length(plan.total as u64),
            News::Step { step, loss, tokens, time, .. } => {
                pace.add(time, tokens);
                let left = text::duration(Duration::from_secs_f64(
                    pace.seconds_for(bar.length().unwrap_or(0) as usize - step),
                ));
                bar.set_message(format!(
                    " loss {}  {:.0} tok/s  {left} left",
                    loss.map_or("-".into(), figure),
                    pace.tokens_per_second()
                ));
                bar.set_position(step as u64);
            }
            News::Evaluating => bar.set_message(" evaluating"),
            News::Row(row) if row.loss.is_none() || !Output::is_terminal() => output.note(row),
            News::Notice(notice) => output.note(notice),
            News::Row(_) | News::Saved => {}
        }
    }
}

fn summarise(run: &Path, output: &Output) -> Result<()> {
    let record = Record::read(run)?;
    let adapter = run.join(ADAPTER);
    let mut text = format!("{} at step {} of {}", record.status.name(), record.step, record.total_steps);
    text.extend(record.best.map(|best| {
        format!("; the best eval_{} is {}, at step {}", best.metric.name(), figure(best.value), best.step)
    }));
    text += &match (record.status, run.join("model")) {
        (Status::Finished, model) if model.exists() => format!("\nThe model is in {}", near(&model)),
        (Status::Finished, _) => format!("\nThe adapter is in {}", near(&adapter)),
        _ => format!("\nTo go on: loradeck resume {}", shell_word(&near(run))),
    };
    let Record { status, step, total_steps, loss, best, .. } = record;
    let value = json!({"run_dir": run, "adapter": adapter, "status": status, "step": step, "total_steps": total_steps, "loss": loss, "best": best});
    output.result(&value, text)
}
