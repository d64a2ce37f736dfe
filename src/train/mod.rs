//! Training: the loop, its optimiser and schedule, and the run's folder.

mod card;
mod checkpoint;
pub mod folder;
mod job;
mod journal;
mod learner;
pub mod memory;
mod optimiser;
pub mod ranks;
mod schedule;
mod supervisor;
mod tensorboard;
#[cfg(test)]
mod tests;
mod trainer;

use std::path::{Path, PathBuf};

pub use job::Job;
pub use learner::{Insight, dismiss, follow};
pub use schedule::{Pace, Plan};
pub use supervisor::{Directive, News, Supervisor};
pub use trainer::{Ending, Trainer};

pub use crate::runs::metrics;
use crate::{config::Experiment, error::Result};

/// Trains an experiment to its end in this process, and gives the run's folder.
///
/// That is `run_dir`, which must not hold a run, or else a new folder under the experiment's `output_dir`.
pub fn train(experiment: &Experiment, run_dir: Option<&Path>) -> Result<PathBuf> {
    let train = || {
        let job = Job::plan(experiment, None, &mut |_| Ok(()))?;
        memory::ensure_fits(&job, "The command line's `--ignore-memory`")?;
        job.bind(&mut |_| Ok(()))?;
        let trainer = Trainer::start(job, run_dir.map(crate::files::absolute).as_deref(), None)?;
        let folder = trainer.folder().to_owned();
        trainer.run(&mut ()).map(|_| folder)
    };
    train().map_err(|error| experiment.locate(error))
}
