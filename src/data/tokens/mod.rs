//! Turns rows into token sequences, keeps those of one split, and packs them for a forward pass.
//!
//! `encoder` tokenizes text through `cached_tokenizer`, and `encoded_row` makes a row into a `sequence` or several,
//! which it may `shorten`.
//! `load` does that for all the rows of a source. `builder` collects them into a `dataset`, with its `stats` and a
//! `sample` of each of its first rows. A run keeps a dataset in the form of `stored`, `source_rows` finds its text
//! again, and `batch` packs its sequences. For scoring, `reference` gives the right replies, `row_tools` the
//! tools by which they are read, `problem` a row as rewards see it, and `leave_out` removes the rows that were trained
//! on. `inline_thought` finds the form in which a model's own reasoning can be trained again, and `lesson` adds what a
//! teacher needs.

mod batch;
mod builder;
mod cached_tokenizer;
mod dataset;
mod digests;
mod encoded_row;
mod encoder;
mod inline_thought;
mod leave_out;
mod lesson;
mod load;
mod problem;
mod reference;
mod row_tools;
mod sample;
mod sequence;
mod shorten;
mod source_rows;
mod stats;
mod stored;

pub use batch::Batch;
pub use builder::DatasetBuilder;
pub use dataset::{Dataset, Sides};
pub use digests::RowDigests;
pub use encoder::Encoder;
pub use lesson::Lesson;
pub use load::{SourceLoader, Weight};
pub use problem::Problem;
pub use reference::Reference;
pub use sample::{Sample, TextRun};
pub use sequence::{OwnedSequence, Sequence};
pub use stats::Stats;
