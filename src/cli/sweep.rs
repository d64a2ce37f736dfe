use std::{
    collections::VecDeque,
    fs::File,
    path::PathBuf,
    process::{Child, Command, Stdio},
    time::Duration,
};

use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};

use super::{Exit, Output, runs, slurm, subject::Config};
use crate::{
    config::{Experiment, Setting, flatten},
    error::{Error, FileResult, Result, refuse},
    random::Key,
    text::{near, plural, quote},
    train::folder::{self, Record, Status},
};

const MOST_POINTS: usize = 10_000;

/// Train every point of a grid, going on past failures and skipping what is finished
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  loradeck sweep mine --grid learning_rate=1e-4,3e-4 --grid lora.r=8,32 --devices 0,1\n  \
                        loradeck sweep mine --grid seed=1,2,3 --slurm -- --gres=gpu:1 --time=2:00:00"
)]
pub struct Args {
    #[command(flatten)]
    config: Config,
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

pub struct Point {
    pub label: String,
    pub run: PathBuf,
    /// What trains it, or continues it.
    pub arguments: Vec<String>,
}

pub fn run(args: Args, output: &Output) -> Result<Exit> {
    let experiment = args.config.experiment()?;
    // The same config gives the same folder, which is how finished points are found again.
    let mut settings = flatten(&experiment);
    settings.retain(|key, _| key != "device");
    let hash = Key::default().named(&json!(settings).to_string()).0 >> 40;
    let folder = experiment.train.output_dir.join(format!("sweep-{}-{hash:06x}", experiment.name()));
    let points = points(&experiment, &args.grid, &folder)?;
    let waiting: Vec<_> = points
        .iter()
        .filter(|point| !Record::read(&point.run).is_ok_and(|record| record.status == Status::Finished))
        .collect();
    output.note(format_args!(
        "{} in {}, {} finished already",
        plural(points.len(), "point"),
        near(&folder),
        points.len() - waiting.len()
    ));
    if args.slurm && !waiting.is_empty() {
        return slurm::submit(&waiting, &folder, &args.sbatch_options, args.dry_run, output).map(|()| Exit::Done);
    }
    if args.dry_run {
        let commands = waiting.iter().map(|point| slurm::command_line(point)).collect::<Result<Vec<_>>>()?;
        return output.result(&json!({"commands": commands}), commands.join("\n")).map(|()| Exit::Done);
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(Error::failure)?;
    let (failed, signal) = runtime.block_on(train_all(waiting.into(), &args.devices, output))?;

    let mut ranked: Vec<_> =
        points.iter().filter_map(|point| Some((point.run.clone(), Record::read(&point.run).ok()?))).collect();
    ranked.sort_by(|(_, a), (_, b)| a.rank().total_cmp(&b.rank()));
    let (value, mut text) = runs::listing(&ranked);
    text.extend(failed.iter().map(|(label, why)| format!("{label} failed: {why}\n")));
    let failures: Vec<_> = failed.iter().map(|(point, error)| json!({"point": point, "error": error})).collect();
    output.result(&json!({"runs": value, "failed": failures}), text)?;
    Ok(signal.map_or(if failed.is_empty() { Exit::Done } else { Exit::Unwell }, Exit::Signal))
}

/// Cuts at the commas that are outside brackets, and outside quotes that begin a value.
fn values(text: &str) -> Vec<&str> {
    let mut depth = 0usize;
    let mut quote = None;
    let mut at_start = true;
    let is_cut = |c: char| {
        match (quote, c) {
            (Some(open), _) if c == open => quote = None,
            (None, '"' | '\'') if at_start || depth > 0 => quote = Some(c),
            (None, '[' | '{') => depth += 1,
            (None, ']' | '}') => depth = depth.saturating_sub(1),
            _ => {}
        }
        at_start = c == ',' && depth == 0 && quote.is_none();
        at_start
    };
    text.split(is_cut).collect()
}

fn points(experiment: &Experiment, grid: &[String], folder: &std::path::Path) -> Result<Vec<Point>> {
    let mut combinations: Vec<Vec<Setting>> = vec![Vec::new()];
    for axis in grid {
        let Some((key, listed)) = axis.split_once('=') else { refuse!("--grid: {} is not KEY=A,B", quote(axis)) };
        let settings = values(listed)
            .into_iter()
            .map(|value| format!("{key}={value}").parse())
            .collect::<Result<Vec<Setting>>>()?;
        if combinations[0].iter().any(|earlier| earlier.covers(key))
            || (1..settings.len()).any(|at| settings[..at].contains(&settings[at]))
        {
            refuse!("--grid: {} repeats a key or a value", quote(axis));
        }
        if combinations.len() * settings.len() > MOST_POINTS {
            refuse!("the grid has more than {MOST_POINTS} points");
        }
        combinations = combinations
            .iter()
            .flat_map(|start| settings.iter().map(move |last| [&start[..], std::slice::from_ref(last)].concat()))
            .collect();
    }
    let point = |settings: Vec<Setting>| {
        let label = settings.iter().map(ToString::to_string).collect::<Vec<_>>().join(",");
        let resolved = experiment.overridden(settings).map_err(|error| error.within("a point of --grid"))?;
        let tame: String = label
            .chars()
            .take(100)
            .map(|c| if c.is_ascii_alphanumeric() || "=,._-".contains(c) { c } else { '_' })
            .collect();
        let run = folder.join(if tame == label {
            tame
        } else {
            format!("{tame}-{:06x}", Key::default().named(&label).0 >> 40)
        });
        let paths =
            [experiment.file().unwrap_or(&experiment.root), &run].map(|path| path.to_string_lossy().into_owned());
        let mut arguments = ["train", &paths[0], "--run-dir", &paths[1], "--resume"].map(String::from).to_vec();
        // JSON is YAML, and leaves no doubt about what is text.
        arguments.extend(resolved.overrides().iter().map(|setting| format!("--set={}={}", setting.key, setting.value)));
        Ok(Point { label, run, arguments })
    };
    combinations.into_iter().map(point).collect()
}

/// Gives the points that failed with their reasons, and any signal that ended the sweep.
async fn train_all(
    mut waiting: VecDeque<&Point>,
    devices: &[usize],
    output: &Output,
) -> Result<(Vec<(String, String)>, Option<i32>)> {
    let listen = |kind| signal(kind).map_err(Error::failure);
    let mut interrupts = listen(SignalKind::interrupt())?;
    let mut ends = listen(SignalKind::terminate())?;
    let _hangups = listen(SignalKind::hangup())?;
    let mut slots: Vec<Option<(&Point, Child)>> = (0..devices.len().max(1)).map(|_| None).collect();
    let (mut failed, mut ended_by) = (Vec::new(), None);
    while slots.iter().any(Option::is_some) || ended_by.is_none() && !waiting.is_empty() {
        for (index, slot) in slots.iter_mut().enumerate() {
            if let Some((point, mut child)) = slot.take_if(|(_, child)| !matches!(child.try_wait(), Ok(None))) {
                let log = std::fs::read_to_string(point.run.join(folder::LOG)).unwrap_or_default();
                let why = log.lines().rev().find_map(|line| line.strip_prefix("error: ")).unwrap_or("it was killed");
                let succeeded = child.wait().is_ok_and(|status| status.success()) || ended_by.is_some();
                output.note(format_args!("{}: {}", point.label, if succeeded { "done" } else { why }));
                if !succeeded {
                    failed.push((point.label.clone(), why.into()));
                }
            }
            if let Some(point) = waiting.pop_front_if(|_| slot.is_none() && ended_by.is_none()) {
                output.note(format_args!(
                    "{}: training{}",
                    point.label,
                    devices.get(index).map(|gpu| format!(" on GPU {gpu}")).unwrap_or_default()
                ));
                *slot = Some((point, start(point, devices.get(index))?));
            }
        }
        let arrived = tokio::select! {
            _ = interrupts.recv() => libc::SIGINT,
            _ = ends.recv() => libc::SIGTERM,
            () = tokio::time::sleep(Duration::from_millis(50)) => continue,
        };
        ended_by = Some(arrived);
        for (_, child) in slots.iter().flatten() {
            let _ =
                rustix::process::kill_process(rustix::process::Pid::from_child(child), rustix::process::Signal::TERM);
        }
    }
    Ok((failed, ended_by))
}

fn start(point: &Point, gpu: Option<&usize>) -> Result<Child> {
    let log = point.run.join(folder::LOG);
    let errors = std::fs::create_dir_all(&point.run)
        .and_then(|()| File::options().create(true).append(true).open(&log))
        .writing(&log)?;
    let mut command = Command::new(std::env::current_exe().map_err(Error::failure)?);
    // Numbers count among the GPUs that this process can see.
    let visible = |&gpu: &usize| {
        std::env::var("CUDA_VISIBLE_DEVICES")
            .ok()
            .map_or(gpu.to_string(), |list| list.split(',').nth(gpu).unwrap_or_default().into())
    };
    command.args(&point.arguments).envs(gpu.map(|gpu| ("CUDA_VISIBLE_DEVICES", visible(gpu))));
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(errors).spawn().map_err(Error::failure)
}
