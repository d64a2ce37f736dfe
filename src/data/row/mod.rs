//! Turns a record, which is a row's columns as its file gives them, into a [`DataRow`].
//!
//! `prompt_template` first builds the columns that the config asks for, and `columns` detects the format from their
//! names. Then the objective decides how the record is read: by `supervised`, by `preference_pair`, or for its prompt
//! alone by `prompt_content`. They read single values with `cells`, conversations with `messages`, and a value that
//! may be either with `part`. `labels` notices when rows are a classification task.
//! `message_form` makes a user's message into a prompt like those of the rows.

mod cells;
mod columns;
mod data_row;
mod issue;
mod label_studio;
mod labels;
mod message_form;
mod messages;
mod part;
mod preference_pair;
mod prompt_and_reply;
mod prompt_content;
mod prompt_template;
mod python_literal;
mod shared_prompt;
mod supervised;
mod transcript;
mod unknown_columns;

pub use cells::{Record, shown_text, spreadsheet_error};
pub use columns::{RowFormat, Wanted, is_one_of, same_column_name};
pub use data_row::{Content, DataRow, MAX_LABEL_BYTES};
pub use issue::RowIssue;
pub use label_studio::with_label_studio_columns;
pub use labels::{
    LabelColumn, LabelCounter, LabelCounts, MAX_LABELS, describe_labels, is_named_like, is_named_like_labels,
    is_named_like_metadata, similar_labels,
};
pub use message_form::{Frame, MessageForm};
pub use messages::{
    CONTENT_KEYS, REASONING_KEYS, arguments_mut, function_of, is_trained_reply, message, pair_as_messages,
    parse_arguments, parse_messages, usual_role,
};
pub use preference_pair::{is_pair, read_pair};
pub use prompt_content::{prompt_content, prompt_with_reference, row_with_optional_reply};
pub use prompt_template::{has_template_columns, optional_columns, with_built_columns};
pub use python_literal::{parse_marked_start, parse_python, parse_python_start};
