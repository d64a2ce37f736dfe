//! `loradeck queue`: lists and edits the runs that wait to be trained in the background.

use std::{
    num::NonZeroUsize,
    path::{Path, PathBuf},
};

use serde_json::{Value, json};

use super::{args::ExperimentArgs, exit::Exit, output::Output, table::table};
use crate::{
    config::Experiment,
    data::now,
    error::{Result, bail},
    files::absolute,
    queue::{Devices, Entry, GridUse, Queue, schedule},
    text::plural,
    train::StopAt,
};

/// List and edit the runs that wait for a free device
#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
#[command(after_help = "Examples:\n  loradeck queue add mine --set lora.r=8\n  \
    loradeck queue add mine --grid learning_rate=1e-4,3e-4,1e-3,3e-3 --halve-at 0.25,0.5\n  loradeck queue move 3 1 mine")]
pub struct Args {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    place: Place,
}

#[derive(clap::Args)]
struct Place {
    /// An experiment, or a folder of runs [default: here]
    place: Option<PathBuf>,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Queue the config as it is now, or a grid over it
    Add {
        #[command(flatten)]
        experiment_args: ExperimentArgs,
        /// A key and its values; one with a comma in it goes in quotes or brackets
        #[arg(long, value_name = "KEY=A,B")]
        grid: Vec<String>,
        /// Drop the worse half of the runs at each of these steps, or fractions of the run
        #[arg(long, value_name = "0.25,0.5", value_delimiter = ',', requires = "grid")]
        halve_at: Vec<StopAt>,
        /// Train every combination, even if the runs are equal or cannot be compared
        #[arg(long, requires = "grid", conflicts_with = "halve_at")]
        unranked: bool,
    },
    /// Take a run out of the queue; one that is training is saved and stopped
    Cancel {
        /// Its number in the list
        number: NonZeroUsize,
        #[command(flatten)]
        place: Place,
    },
    /// Move a run to another place in the queue
    Move {
        /// Its number in the list
        number: NonZeroUsize,
        /// The number that it is to have
        to: NonZeroUsize,
        #[command(flatten)]
        place: Place,
    },
    /// Go on training the queue on this machine, as after a restart
    Start(Place),
    /// What the other commands start
    #[command(hide = true)]
    Schedule { runs: PathBuf },
}

impl Place {
    /// The queue that is in this folder, or else the queue of the experiment that is here.
    fn queue(&self) -> Result<Queue> {
        let path = absolute(self.place.as_deref().unwrap_or(".".as_ref()));
        let in_folder = Queue::of(&path);
        if in_folder.exists() {
            return Ok(in_folder);
        }

        let experiment = Experiment::load(path)?;
        Ok(Queue::of(&experiment.train.output_dir))
    }
}

/// What this command has done about the queue's scheduler.
#[derive(PartialEq)]
enum Scheduler {
    /// It counts as running, though it may not have taken its lock yet.
    Started,
    LeftAlone,
}

pub fn run(args: Args, output: &Output) -> Result<Exit> {
    match args.command {
        None => print_queue(&args.place.queue()?, Scheduler::LeftAlone, output)?,
        Some(Command::Add { experiment_args, grid, halve_at, unranked }) => {
            let experiment = experiment_args.load()?;
            let grid_use = if unranked { GridUse::Unranked } else { GridUse::Ranked { halve_at: &halve_at } };
            let added = Queue::submit(&experiment, &grid, grid_use, output)?;
            output.note(format_args!("queued {}", plural(added, "run")));
            print_queue(&Queue::of(&experiment.train.output_dir), Scheduler::Started, output)?;
        }
        Some(Command::Cancel { number, place }) => {
            let queue = place.queue()?;
            queue.cancel(&run_at(&queue, number)?)?;
            print_queue(&queue, Scheduler::LeftAlone, output)?;
        }
        Some(Command::Move { number, to, place }) => {
            let queue = place.queue()?;
            // A move stops at the end of the queue, so `isize::MAX` will do for a distance that overflows.
            let places_later = to.get().checked_signed_diff(number.get()).unwrap_or(isize::MAX);
            queue.move_by(&run_at(&queue, number)?, places_later)?;
            print_queue(&queue, Scheduler::LeftAlone, output)?;
        }
        Some(Command::Start(place)) => {
            let queue = place.queue()?;
            queue.start()?;
            print_queue(&queue, Scheduler::Started, output)?;
        }
        Some(Command::Schedule { runs }) => return schedule_and_log(&runs, output),
    }
    Ok(Exit::Success)
}

/// The folder of the run that has this number in the list.
fn run_at(queue: &Queue, number: NonZeroUsize) -> Result<PathBuf> {
    let entries = queue.entries()?;
    let Some(entry) = entries.get(number.get() - 1) else {
        bail!("there is no run {number}: the queue has {}", entries.len());
    };
    Ok(entry.point.run.clone())
}

/// Trains the queue of the folder `runs`, and prints each event with its time.
fn schedule_and_log(runs: &Path, output: &Output) -> Result<Exit> {
    let stop_signal = schedule(&Queue::of(runs), &Devices::Free, &mut |point, event| {
        output.note(format_args!("{} {}: {event}", now().strftime("%F %T"), point.label));
    })?;
    Ok(stop_signal.map_or(Exit::Success, Exit::Signal))
}

fn print_queue(queue: &Queue, scheduler: Scheduler, output: &Output) -> Result<()> {
    let is_running = scheduler == Scheduler::Started || queue.has_scheduler();
    let entries = queue.entries()?;

    let mut text = entries_text(&entries);
    if !is_running && entries.iter().any(Entry::is_open) {
        match queue.other_host() {
            Some(host) => text += &format!("These were queued on {host}. `loradeck queue start` trains them here."),
            None => text += "Nothing is training the queue. `loradeck queue start` goes on with it.",
        }
    }

    let entries_json: Vec<_> = entries.iter().map(entry_json).collect();
    output.result(&json!({"queue": entries_json, "running": is_running}), text)
}

fn entries_text(entries: &[Entry]) -> String {
    if entries.is_empty() {
        return "The queue is empty.".into();
    }

    let mut lines = Vec::new();
    for (index, entry) in entries.iter().enumerate() {
        let number = index + 1;
        let error = entry.state.error().unwrap_or_default();
        lines.push(vec![number.to_string(), entry.state.name().into(), entry.point.label.clone(), error.into()]);
    }
    table(lines)
}

fn entry_json(entry: &Entry) -> Value {
    json!({
        "label": entry.point.label,
        "run_dir": entry.point.run,
        "state": entry.state.name(),
        "error": entry.state.error(),
    })
}
