//! `loradeck queue`: lists and edits the runs that wait to be trained in the background.

use std::{num::NonZeroUsize, path::PathBuf};

use serde_json::json;

use super::{
    args::ExperimentArgs,
    exit::Exit,
    output::{Output, table},
};
use crate::{
    config::Experiment,
    error::{Result, input_error},
    files::absolute,
    queue::{Devices, Entry, EntryState, Queue, schedule},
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
    fn queue(&self) -> Result<Queue> {
        let path = absolute(self.place.as_deref().unwrap_or(".".as_ref()));
        let own = Queue::of(&path);
        if own.exists() {
            return Ok(own);
        }
        Ok(Queue::of(&Experiment::load(path)?.train.output_dir))
    }
}

fn run_at(queue: &Queue, number: NonZeroUsize) -> Result<PathBuf> {
    let entries = queue.entries()?;
    let entry = entries.get(number.get() - 1);
    entry
        .map(|entry| entry.point.run.clone())
        .ok_or_else(|| input_error!("there is no run {number}: the queue has {}", entries.len()))
}

pub fn run(args: Args, output: &Output) -> Result<Exit> {
    let (queue, is_started) = match args.command {
        None => (args.place.queue()?, false),
        Some(Command::Add { experiment_args, grid, halve_at }) => {
            let experiment = experiment_args.load()?;
            output.note(format_args!("queued {}", plural(Queue::submit(&experiment, &grid, &halve_at)?, "run")));
            (Queue::of(&experiment.train.output_dir), true)
        }
        Some(Command::Cancel { number, place }) => {
            let queue = place.queue()?;
            queue.cancel(&run_at(&queue, number)?).map(|()| (queue, false))?
        }
        Some(Command::Move { number, to, place }) => {
            let queue = place.queue()?;
            let by = to.get().checked_signed_diff(number.get()).unwrap_or(isize::MAX);
            queue.move_by(&run_at(&queue, number)?, by).map(|()| (queue, false))?
        }
        Some(Command::Start(place)) => place.queue().and_then(|queue| queue.start().map(|()| (queue, true)))?,
        Some(Command::Schedule { runs }) => {
            let log = &mut |point: &crate::queue::Point, event| {
                output.note(format_args!("{} {}: {event}", crate::data::now().strftime("%F %T"), point.label))
            };
            return Ok(schedule(&Queue::of(&runs), &Devices::Free, log)?.map_or(Exit::Success, Exit::Signal));
        }
    };
    print_queue(&queue, is_started || queue.has_scheduler(), output).map(|()| Exit::Success)
}

fn print_queue(queue: &Queue, is_scheduled: bool, output: &Output) -> Result<()> {
    let entries = queue.entries()?;
    let error = |entry: &Entry| if let EntryState::Failed(error) = &entry.state { Some(error.clone()) } else { None };
    let to_json = |entry: &Entry| json!({"label": entry.point.label, "run_dir": entry.point.run, "state": entry.state.name(), "error": error(entry)});
    let line = |(entry, number): (&Entry, usize)| {
        vec![number.to_string(), entry.state.name().into(), entry.point.label.clone(), error(entry).unwrap_or_default()]
    };
    let mut text =
        if entries.is_empty() { "The queue is empty.".into() } else { table(entries.iter().zip(1..).map(line)) };
    if !is_scheduled && entries.iter().any(Entry::is_open) {
        text += &match queue.other_host() {
            Some(host) => format!("These were queued on {host}. `loradeck queue start` trains them here."),
            None => "Nothing is training the queue. `loradeck queue start` goes on with it.".into(),
        };
    }
    output.result(&json!({"queue": Vec::from_iter(entries.iter().map(to_json)), "running": is_scheduled}), text)
}
