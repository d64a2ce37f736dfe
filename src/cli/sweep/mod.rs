mod grid;
mod local;
mod slurm;

use grid::Grid;
use serde_json::json;

use super::{Exit, Output, runs, subject::Config};
use crate::{
    error::{Error, Result},
    text::{display_path, plural},
    train::folder::{Record, Status},
};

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

pub fn run(args: Args, output: &Output) -> Result<Exit> {
    let experiment = args.config.experiment()?;
    let Grid { folder, points } = Grid::new(&experiment, &args.grid)?;
    let waiting: Vec<_> = points
        .iter()
        .filter(|point| !Record::read(&point.run).is_ok_and(|record| record.status == Status::Finished))
        .collect();
    output.note(format_args!(
        "{} in {}, {} finished already",
        plural(points.len(), "point"),
        display_path(&folder),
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
    let (failed, signal) = runtime.block_on(local::train_all(waiting.into(), &args.devices, output))?;

    let mut ranked: Vec<_> =
        points.iter().filter_map(|point| Some((point.run.clone(), Record::read(&point.run).ok()?))).collect();
    ranked.sort_by(|(_, a), (_, b)| a.compare(b));
    let (value, mut text) = runs::listing(&ranked);
    text.extend(failed.iter().map(|(label, why)| format!("{label} failed: {why}\n")));
    let failures: Vec<_> = failed.iter().map(|(point, error)| json!({"point": point, "error": error})).collect();
    output.result(&json!({"runs": value, "failed": failures}), text)?;
    Ok(signal.map_or(if failed.is_empty() { Exit::Done } else { Exit::CheckFailed }, Exit::Signal))
}
