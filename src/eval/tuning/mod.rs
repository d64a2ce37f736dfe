//! Searches for the adapters' best scales: those with the lowest loss on one or more sets, or those that a goal asks for.
//!
//! 1. `sets` divides the rows into those to search on and those to report on, and `samples` takes a few of each.
//! 2. `goal` reads what the user wants, and `plan` turns that into readings of those samples.
//! 3. `search` says which mix to try next, and `race` whether it beats the best so far. Both only look values up in the
//!    `ledger`, and stop at the first that it lacks.
//! 4. `job` measures those values a step at a time.
//! 5. `result` and `goal_report` describe the best mix, and `save` writes it.

mod goal;
mod goal_report;
mod job;
mod ledger;
mod plan;
mod race;
mod result;
mod samples;
mod save;
mod search;
mod sets;
#[cfg(test)]
mod tests;

pub use goal::Goal;
pub use goal_report::GoalReport;
pub use job::{Tuning, TuningOptions};
pub use result::{LossReport, TuneReport, TuneResult};
pub use save::{SaveTarget, save_unless_worse};
pub use sets::{TuningSet, load_tuning_sets};
