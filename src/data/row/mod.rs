//! Turns a record, which is a row's columns as its file gives them, into a [`DataRow`].
//!
//! `prompt_template` first builds the columns that the config asks for, and `columns` detects the format from their
//! names. Then the objective decides how the record is read: by `supervised`, by `preference_pair`, or for its prompt
//! alone by `prompt_content`. They read single values with `cells` and conversations with `messages`. `labels` notices
//! when rows are a classification task.

mod cells;
mod columns;
mod data_row;
mod issue;
mod labels;
mod messages;
mod preference_pair;
mod prompt_content;
mod prompt_template;
mod supervised;

pub use cells::Record;
pub use columns::{RowFormat, Wanted, same_column_name};
pub use data_row::{Content, DataRow, MAX_LABEL_BYTES};
pub use issue::RowIssue;
pub use labels::{
    LabelColumn, LabelCounter, LabelCounts, MAX_LABELS, describe_labels, is_named_like, is_named_like_labels,
    is_named_like_metadata,
};
pub use messages::{
    CONTENT_KEYS, REASONING_KEYS, arguments_mut, is_trained_reply, message, pair_as_messages, parse_arguments,
    parse_messages,
};
pub use preference_pair::{is_pair, read_pair};
pub use prompt_content::{prompt_content, prompt_with_reference};
pub use prompt_template::{optional_columns, with_built_columns};
