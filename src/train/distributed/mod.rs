//! Data parallelism. Every MPI rank runs the same step on its share of the rows, and their gradients are summed.
//!
//! `launcher` finds out how the process was started, and `ranks` has MPI's collectives. `all_reduce` sums tensors, on
//! the cards where it can. Rank 0 sends each of its decisions as a `command`, which the other ranks carry out in
//! `follower`. MPI is called on `mpi_thread`, for which rank 0 stops waiting at the job's `termination`.

mod all_reduce;
mod command;
mod follower;
mod launcher;
mod mpi_thread;
pub mod ranks;
pub mod termination;

pub use all_reduce::AllReduce;
pub use command::{RankCommand, dismiss, send_plan, start_work};
pub use follower::follow;
pub use launcher::{RANK_COUNT_VARIABLES, STOP_SIGNALS, single_core_notice};
