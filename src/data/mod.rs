//! From users' files to batches: rows, chat templates, masks, `prepare` and inject.

mod batch;
mod corpus;
mod dataset;
mod encode;
mod inject;
mod prepare;
mod read;
mod row;
mod template;
#[cfg(test)]
mod tests;
mod words;

pub use batch::Batch;
pub use corpus::{Corpus, Split, Splits};
pub use dataset::{Dataset, Sample, Stats};
pub use encode::{Encoder, Sequence};
pub use prepare::prepare;
pub use read::Reader;
pub use row::{Content, Row};

/// The local time, for chat templates and the names of runs.
pub fn now() -> jiff::civil::DateTime {
    jiff::ZonedDateTime::now().datetime()
}
