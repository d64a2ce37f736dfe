//! Turns losses and replies into figures.
//!
//! `task` tells whether the references are labels, JSON or free text, and a [`Judge`] holds those of one set. `tally`
//! adds the rows to its `counts`, with `text` for the measures of any text, `calls` for those of tool calls and `objective`
//! for those of pairs and rewards, and gives a `summary`.

mod calls;
mod counts;
mod json;
mod judge;
mod objective;
mod summary;
mod tally;
mod task;
mod text;

pub use judge::Judge;
pub use objective::ObjectiveCounts;
pub use summary::{Confusion, Figure, FigureCells, Measure, Summary};
pub use tally::{MIN_INTERVAL_ROWS, Tally};
pub use task::{Task, is_exact_match};
pub use text::TextCounts;
