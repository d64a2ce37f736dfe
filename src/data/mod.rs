//! Turns a user's data files into batches of tokens.
//!
//! The data passes through these steps:
//!
//! 1. If the experiment has a seed file, `prepare` writes data files from it. For a clean sentence, `inject` adds the
//!    noise that makes its prompt.
//! 2. `splits` finds each source's files with `layout` or `hub_dataset`, and `holdout` sets rows aside for validation.
//! 3. `read` parses each file into records, and `row` turns a record into a text, a pair or a conversation.
//! 4. `render` applies the chat template. `encode` tokenizes, and marks the tokens that the loss is computed on.
//! 5. `load` runs those two steps over a source's rows, and `dataset` holds one split's tokens.
//! 6. `corpus` holds all that a run needs, and `batch` packs sequences for a forward pass.

mod batch;
mod cached_tokenizer;
mod cells;
mod clock;
mod columns;
mod corpus;
mod dataset;
mod dialect;
mod encode;
mod eval_set;
mod holdout;
mod hub_dataset;
mod inject;
mod labels;
mod layout;
mod load;
mod messages;
mod preference_row;
mod prepare;
mod prompt_content;
mod prompt_rows;
mod prompt_template;
mod python_compat;
mod python_json;
mod read;
mod reasoning;
mod render;
mod row;
mod row_issue;
mod sample;
mod seed_split;
mod sequence;
mod source_files;
mod source_rows;
mod splits;
mod stats;
mod stored;
mod template;
mod template_source;
#[cfg(test)]
mod tests;
mod warning;
mod word_lists;

pub use batch::Batch;
pub use cells::Record;
pub use clock::now;
pub use corpus::{Corpus, CorpusOrigin, Datasets, load_eval_set};
pub use dataset::Dataset;
pub use encode::{CHATML, Encoder};
pub use eval_set::{LoadedSet, SetSource, token_settings};
pub use labels::{MAX_LABELS, describe as describe_labels, label_columns};
pub use layout::{Layout, Split};
pub use messages::{message, parse_messages};
pub use prepare::prepare;
pub use prompt_rows::PromptRow;
pub use read::{Reader, data_extension};
pub use row::{Content, DataRow, MAX_LABEL_BYTES};
pub use sample::Sample;
pub use sequence::{OwnedSequence, Sequence};
pub use source_files::{fingerprint, has_test_split, own_files};
pub use source_rows::{Problem, first_record};
pub use splits::Splits;
pub use stats::Stats;
pub use warning::DataWarning;
