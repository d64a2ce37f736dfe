//! `loradeck check`: does everything that training would do before it loads the weights, and reports the result.
//!
//! The report covers the data, the loss mask of one row, the adapter's targets, the number of steps and a memory
//! estimate. The command fails, after printing it, if `train` would refuse the run.

mod loss_mask;
mod report;
mod sizes;

use report::CheckReport;
use sizes::Sizes;

use super::{args::ExperimentArgs, output::Output};
use crate::{
    config::{Experiment, find_here},
    error::Result,
    files::{BranchFinder, absolute},
    session::at_newest_commits,
    train::memory,
};

/// Show what would be trained, and check the config, data and memory, without training
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    experiment_args: ExperimentArgs,
}

pub fn run(args: Args, output: &Output) -> Result<()> {
    let ExperimentArgs { config, overrides } = &args.experiment_args;
    // With `--model` and no train.yaml there is no data, so only the sizes can be reported.
    let is_model_only = overrides.model.is_some() && config.is_none() && find_here(&absolute(".")).is_none();
    if is_model_only {
        let experiment = Experiment::bare(&absolute("."), overrides.settings()?)?;
        let experiment = at_newest_commits(&experiment, &mut BranchFinder::default(), output)?;
        let sizes = Sizes::without_data(&experiment, output)?;
        return output.result(&sizes.json(), sizes.text());
    }

    let experiment = args.experiment_args.load()?;
    // A model that is only a config.json gets the same report, since the data would need its tokenizer.
    let sizes = Sizes::of_config_alone(&experiment, output).map_err(|error| experiment.locate(error))?;
    if let Some(sizes) = sizes {
        return output.result(&sizes.json(), sizes.text());
    }

    let report = CheckReport::of(&experiment, output).map_err(|error| experiment.locate(error))?;
    output.result(&report.json(), report.text())?;
    report.plan.ensure_trains_as_meant().map_err(|error| experiment.locate(error))?;
    let way_to_try_anyway = "`train --ignore-memory`";
    memory::ensure_fits(&report.plan, way_to_try_anyway)
}
