//! The hidden flags of `loradeck train` by which a sweep holds each of its points to the config and the data that the
//! sweep began with. A point may start hours later, after the files have been edited.

use std::path::PathBuf;

use crate::{
    cli::args::ExperimentArgs,
    config::Experiment,
    data::fingerprint,
    error::{Result, input_error},
    files::Commits,
    queue::{COMMITS_FLAG, COPIES_FLAG, HASH_FLAG, INPUTS_FLAG, hash_of, hash_of_inputs},
    train::folder::input_digests,
};

#[derive(clap::Args)]
pub struct SweepPointArgs {
    /// Refuse to start unless the settings and the data have this hash
    #[arg(long = HASH_FLAG, hide = true)]
    hash: Option<String>,
    /// Refuse to start unless the other files that the settings name have this hash
    #[arg(long = INPUTS_FLAG, hide = true)]
    inputs_hash: Option<String>,
    /// Read the config files from their copies in this folder
    #[arg(long = COPIES_FLAG, hide = true)]
    copies: Option<PathBuf>,
    /// Open the repositories on the hub at these commits
    #[arg(long = COMMITS_FLAG, hide = true, value_parser = parse_commits)]
    commits: Option<Commits>,
}

fn parse_commits(text: &str) -> serde_json::Result<Commits> {
    serde_json::from_str(text)
}

impl SweepPointArgs {
    /// Loads the experiment, from the copies if there are any.
    pub fn load(&self, args: &ExperimentArgs) -> Result<Experiment> {
        let mut experiment = match &self.copies {
            Some(copies) => Experiment::from_copies(args.path()?, copies, args.overrides.settings()?)?,
            None => args.load()?,
        };
        experiment.commits = self.commits.clone().unwrap_or_default();
        Ok(experiment)
    }

    /// Refuses a point that would be trained on other settings or files than the sweep began with.
    pub fn ensure_unchanged(&self, experiment: &Experiment) -> Result<()> {
        let Some(expected_hash) = &self.hash else { return Ok(()) };

        // Data that cannot be read has an empty hash, here as when the sweep hashed its points.
        let data_hash = fingerprint(experiment).unwrap_or_default();
        let has_same_inputs = match &self.inputs_hash {
            Some(expected) => hash_of_inputs(&input_digests(experiment)) == *expected,
            None => true,
        };
        if hash_of(experiment, &data_hash)? == *expected_hash && has_same_inputs {
            return Ok(());
        }

        let error = input_error!(
            "the config or a file that it names has changed since the sweep began, so this run is not trained"
        );
        Err(error.note("Undo the change to finish this sweep, or run the sweep again to begin a new one."))
    }
}
