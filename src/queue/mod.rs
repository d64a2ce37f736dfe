//! Trains runs one after another, or one on each GPU.
//!
//! A [`Queue`] is a file that lists runs to train, which any process may edit. The scheduler trains each in a child
//! process, by `loradeck train --resume`, so a run that is killed takes nothing else with it and can go on from its
//! checkpoint. An experiment's queue is in its `output_dir`, and is scheduled by a background process. `loradeck sweep`
//! schedules a queue of its own in the foreground.

mod axes;
mod commits;
mod devices;
mod edit;
mod entry;
mod grid;
mod halving;
mod point;
mod review;
mod scheduler;
mod store;
#[cfg(test)]
mod tests;
mod trainer;

pub use axes::split_axes;
pub use devices::Devices;
pub use entry::{Entry, EntryState, QueueEvent};
pub use grid::{Grid, GridUse};
pub use point::{
    COMMITS_FLAG, COPIES_FLAG, HASH_FLAG, INPUTS_FLAG, Point, STOP_AT_FLAG, Unfinished, hash_of, hash_of_inputs,
};
pub use scheduler::schedule;
pub use store::Queue;

// A viewer imports this from here, and does not depend on `train`.
pub use crate::train::StopAt;
