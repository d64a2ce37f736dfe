//! Judges a model on sets of rows. A run's own evaluation, `eval`, `tune`, the Results view and the Mixer all use this, so
//! they give the same figures for the same rows.
//!
//! 1. `sets` says which sets there are, loads them, and notices rows that an adapter was trained on.
//! 2. An [`Evaluation`] computes a model's losses and replies on one set, a step at a time. With a [`Criterion`], it also
//!    judges pairs by a `preference` objective, replies by their `rewards`, or a student by its `teaching`.
//! 3. `metrics` turns those into figures with confidence intervals, and `table` lists them row by row.
//!
//! A [`Measurement`] reduces all that to a few [`Quantity`]s of a mix, on a sample of a set or on `general` prompts.
//! `tuning` searches for the scales with the lowest loss, or for those that a goal asks for.

mod compared;
mod criterion;
mod evaluation;
mod examples;
mod general;
mod generation;
mod measurement;
mod metrics;
mod outcome;
pub mod preference;
mod quantity;
pub mod rewards;
mod scores;
mod sets;
mod table;
pub mod teaching;
#[cfg(test)]
mod tests;
mod tuning;

pub use compared::{Compared, Side};
pub use criterion::{Criterion, LossKind};
pub use evaluation::{Evaluation, Scope, spread};
pub use examples::Examples;
pub use general::GeneralPrompts;
pub use generation::{Generated, OPEN_REPLY_TOKENS, REASONING_TOKENS};
pub use measurement::{MeasuredSet, Measurement};
pub use metrics::{Confusion, Figure, FigureCells, Judge, MIN_INTERVAL_ROWS, Measure, Summary, Tally};
pub use outcome::{Outcome, judged_loss, total_loss};
pub use quantity::{Direction, Observations, Observed, Quantity};
pub use scores::SetScores;
pub use sets::{CheckedSet, NamedSet, SetList, SetLoader, SetObjective, SetRole, reply_labels};
pub use table::{Listing, Order, RejectedReply, ResultRow, RowFilter, Table};
pub use tuning::{
    Goal, LossReport, SaveTarget, TuneReport, TuneResult, Tuning, TuningOptions, TuningSet, load_tuning_sets,
    save_unless_worse,
};
