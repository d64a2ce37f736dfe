//! Training: the loop, its optimiser and schedule, checkpoints, and everything that writes to a run folder.
//!
//! A [`RunPlan`] is an experiment that has been checked and is ready to load. A [`Trainer`] runs the loop over it and owns
//! the run folder, while `state` and an `objective` do the arithmetic of each step on every MPI rank. Reading run
//! folders is the plan of [`crate::runs`].

mod all_reduce;
mod append_file;
mod checkpoint;
mod diagnostics;
#[cfg(test)]
mod fault_tests;
pub mod folder;
mod follower;
mod forward_backward;
mod journal;
mod launcher;
mod loss_scale;
pub mod memory;
mod model_card;
mod objective;
mod optimizer;
mod plan;
mod precision;
mod rank_command;
pub mod ranks;
mod resume;
mod run_log;
mod schedule;
mod state;
mod stop_at;
mod supervisor;
mod tensorboard;
#[cfg(test)]
mod tests;
mod throughput;
mod trainer;
mod validation;

pub use diagnostics::StepDiagnostics;
pub use follower::follow;
pub use launcher::{STOP_SIGNALS, single_core_notice};
pub use objective::{GroupView, ReplyView};
pub use plan::{PlanParts, RunPlan, trained_values};
pub use rank_command::dismiss;
pub use resume::plan_to_resume;
pub use run_log::RunLog;
pub use schedule::Schedule;
pub use stop_at::StopAt;
pub use supervisor::{StepRequest, Supervisor, TrainEvent};
pub use throughput::Throughput;
pub use trainer::{Outcome, Trainer};
