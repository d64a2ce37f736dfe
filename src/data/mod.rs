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

#[path = "tokens/batch.rs"]
mod batch;
#[path = "tokens/cached_tokenizer.rs"]
mod cached_tokenizer;
#[path = "row/cells.rs"]
mod cells;
mod clock;
#[path = "row/columns.rs"]
mod columns;
mod corpus;
#[path = "tokens/dataset.rs"]
mod dataset;
#[path = "template/dialect.rs"]
mod dialect;
#[path = "tokens/encoder.rs"]
mod encode;
#[path = "source/eval_set.rs"]
mod eval_set;
#[path = "source/holdout.rs"]
mod holdout;
#[path = "source/hub_dataset.rs"]
mod hub_dataset;
#[path = "noise/inject.rs"]
mod inject;
#[path = "row/labels.rs"]
mod labels;
#[path = "source/layout.rs"]
mod layout;
#[path = "tokens/load.rs"]
mod load;
#[path = "row/messages.rs"]
mod messages;
#[path = "row/preference_pair.rs"]
mod preference_row;
#[path = "noise/prepare.rs"]
mod prepare;
#[path = "row/prompt_content.rs"]
mod prompt_content;
#[path = "read/prompt_rows.rs"]
mod prompt_rows;
#[path = "row/prompt_template.rs"]
mod prompt_template;
#[path = "template/python_compat.rs"]
mod python_compat;
#[path = "template/python_json.rs"]
mod python_json;
mod read;
#[path = "template/reasoning.rs"]
mod reasoning;
#[path = "template/render.rs"]
mod render;
#[path = "row/data_row.rs"]
mod row;
#[path = "row/issue.rs"]
mod row_issue;
#[path = "tokens/sample.rs"]
mod sample;
#[path = "noise/seed_split.rs"]
mod seed_split;
#[path = "tokens/sequence.rs"]
mod sequence;
#[path = "source/user_files.rs"]
mod source_files;
#[path = "tokens/source_rows.rs"]
mod source_rows;
#[path = "source/splits.rs"]
mod splits;
#[path = "tokens/stats.rs"]
mod stats;
#[path = "tokens/stored.rs"]
mod stored;
#[path = "template/chat_template.rs"]
mod template;
#[path = "template/rewrite.rs"]
mod template_source;
#[cfg(test)]
mod tests;
mod warning;
#[path = "noise/word_lists.rs"]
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
