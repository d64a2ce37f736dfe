//! Training: from a checked experiment to a run folder with checkpoints and an adapter.
//!
//! The folders follow a run's stages:
//!
//! - `plan` checks an experiment and estimates its memory. The result is a [`RunPlan`], which is ready to load.
//! - `trainer` has the loop, [`Trainer`], which decides when to step, log, evaluate, save and stop.
//! - `step` has the values that training changes, and one optimiser step.
//! - `objective` turns a step's rows into batches and a loss.
//! - `distributed` keeps several MPI ranks in step, and sums over them.
//! - `checkpoint` saves and restores all that an exact resume needs.
//! - `folder` makes and locks the run folder, and writes its other files.
//!
//! Every rank runs `step` and `objective`. Only rank 0 has a trainer, and only it writes. Run folders are read by
//! [`crate::runs`].

mod checkpoint;
mod distributed;
pub mod folder;
mod objective;
mod plan;
mod step;
#[cfg(test)]
mod tests;
mod trainer;

pub use distributed::{RANK_COUNT_VARIABLES, STOP_SIGNALS, dismiss, follow, ranks, single_core_notice};
pub use folder::RunLog;
pub use objective::{GroupView, ReplyView};
pub use plan::{PlanParts, RunPlan, ensure_same_reward_programs, memory, plan_to_resume, trained_values};
pub use step::{Schedule, StepDiagnostics};
pub use trainer::{Outcome, StepRequest, StopAt, Supervisor, Throughput, TrainEvent, Trainer};
