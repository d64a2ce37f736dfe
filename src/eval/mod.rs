//! Judges what a model has produced for the rows of a set, and compares two models row by row.
//!
//! `sets` says which sets a mix is judged on, and `examples` gives a set's rows as text. `task` tells whether the
//! references are labels, JSON or free text. `tally` turns losses and replies into metrics with confidence intervals,
//! and `table` sorts, filters and searches the rows.

mod examples;
mod outcomes;
pub mod rewards;
mod sets;
mod summary;
mod table;
mod tally;
mod task;
#[cfg(test)]
mod tests;

pub use examples::Examples;
pub use outcomes::score_batch;
pub use sets::{added_sets, count_trained_rows, sets_of_other_experiments, trained_row_warnings};
pub use summary::{Confusion, Figure, Measure, Summary};
pub use table::{Listing, Order, ResultRow, RowFilter, Table};
pub use tally::MIN_INTERVAL_ROWS;
pub use tally::{Outcome, Tally};
pub use task::Task;
