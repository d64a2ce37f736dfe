//! From users' files to batches: rows, chat templates, masks, `prepare` and inject.

mod batch;
mod corpus;
mod dataset;
mod encode;
mod inject;
mod layout;
mod prepare;
mod python_json;
mod read;
mod row;
mod stats;
mod template;
#[cfg(test)]
mod tests;
mod tokenise;
mod words;

pub use batch::Batch;
pub use corpus::{Corpus, Splits, fingerprint, own_files};
pub use dataset::{Dataset, Sample};
pub use encode::{Encoder, Sequence};
pub use layout::{Layout, Split};
pub use prepare::prepare;
pub use read::Reader;
pub use row::{Content, Row};
pub use stats::{DataWarning, Stats};

/// The local time, for chat templates and the names of runs.
pub fn now() -> jiff::civil::DateTime {
    jiff::ZonedDateTime::now().datetime()
}
