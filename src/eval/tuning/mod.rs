//! Searches for the adapters' scales with the lowest loss, which is a weighted mean over one or more sets of rows.
//!
//! `sets` divides the rows into those to search on and those to report on. `search` says which mix to try next, `job`
//! scores the mixes a step at a time, and `result` and `save` deal with the best one.

mod job;
mod result;
mod save;
mod search;
mod sets;

pub use job::{Tuning, TuningOptions};
pub use result::TuneResult;
pub use save::{SaveTarget, save_unless_worse};
pub use sets::{RowLimits, TuningSet, load_tuning_sets};
