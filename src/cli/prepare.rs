//! `loradeck prepare`: generates an experiment's train, val and test files from its seed file.

use serde_json::json;

use super::{args::ExperimentArgs, output::Output};
use crate::{
    data::{SplitSizes, prepare},
    error::Result,
    report::Reporter,
};

/// Split data.yaml's seed_path into train, val and test files, adding noise to clean sentences
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    experiment_args: ExperimentArgs,
}

pub fn run(args: Args, output: &Output) -> Result<()> {
    let experiment = args.experiment_args.load()?;
    let outcome = prepare(&experiment, output).map_err(|error| experiment.locate(error))?.outcome;
    for warning in &outcome.warnings {
        output.warn(warning);
    }

    let SplitSizes { train, val, test } = outcome.rows;
    let json = json!({
        "data_dir": outcome.folder,
        "written": outcome.written,
        "train": train,
        "val": val,
        "test": test,
    });
    output.result(&json, &outcome)
}
