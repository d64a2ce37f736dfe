//! Training: the loop, its optimiser and schedule, checkpoints, and everything that writes to a run folder.
//!
//! A [`Job`] is an experiment that has been checked and is ready to load. A [`Trainer`] runs the loop over it and owns
//! the run folder, while `state` and an `objective` do the arithmetic of each step on every MPI rank. Reading run
//! folders is the job of [`crate::runs`].

mod all_reduce;
mod append_file;
mod checkpoint;
mod diagnostics;
#[cfg(test)]
mod fault_tests;
pub mod folder;
mod follower;
mod forward_backward;
mod job;
mod journal;
mod launcher;
mod loss_scale;
pub mod memory;
mod model_card;
mod objective;
mod optimizer;
mod precision;
mod rank_command;
pub mod ranks;
mod resume;
mod rewards;
mod schedule;
mod shared_loss;
mod state;
mod stop_at;
mod supervisor;
mod tensorboard;
#[cfg(test)]
mod tests;
mod throughput;
mod trained_rows;
mod trainer;

use std::path::{Path, PathBuf};

pub use diagnostics::StepDiagnostics;
pub use follower::follow;
pub use job::{Job, trained_values};
pub use launcher::{STOP_SIGNALS, single_core_notice};
pub use objective::{GroupView, ReplyView};
pub use rank_command::dismiss;
pub use resume::job_to_resume;
pub use schedule::Schedule;
pub use stop_at::StopAt;
pub use supervisor::{StepRequest, Supervisor, TrainEvent};
pub use throughput::Throughput;
pub use trained_rows::{own_split, trained_rows};
pub use trainer::{Outcome, Trainer};

use crate::{config::Experiment, error::Result};

/// Trains an experiment to its end in this process, and returns the run's folder.
///
/// If the last checkpoint cannot be written, as on a full disk, this keeps trying and does not return.
///
/// The folder is `run_dir`, which must not already hold a run, or else a new one under the experiment's `output_dir`.
pub fn train(experiment: &Experiment, run_dir: Option<&Path>) -> Result<PathBuf> {
    let train = || {
        let lock = folder::claim(experiment, run_dir.map(crate::files::absolute).as_deref())?;
        let job = Job::plan(experiment, None, &mut |_| Ok(()))?;
        memory::ensure_fits(&job, "The command line's `--ignore-memory`")?;
        job.bind(&mut |_| Ok(()))?;
        let folder = lock.folder.clone();
        Trainer::start(job, lock.into(), None)?.run(None, &mut ()).map(|_| folder.location())
    };
    train().map_err(|error| experiment.locate(error))
}
