//! Turns a user's data files into batches of tokens.
//!
//! Each stage has a folder, and the data passes through them in this order:
//!
//! 1. `noise` writes data files from a seed file, if the experiment has one. For a clean sentence, it adds the noise
//!    that makes its prompt.
//! 2. `source` finds the files of each split, on this machine or on the hub, and sets rows aside for validation.
//! 3. `read` parses each file into records.
//! 4. `row` turns a record into a [`DataRow`], which holds a text, a prompt with its completion, or a conversation.
//! 5. `template` renders a conversation with the chat template, and finds the parts of that text which are trained.
//! 6. `tokens` tokenizes the text, holds one split's tokens as a [`Dataset`], and packs sequences into a [`Batch`].
//!
//! A [`Corpus`] takes an experiment through all of them and holds what a run needs, with a [`DataWarning`] for whatever
//! a user may not expect. `reply` goes the other way, from a model's text to its reasoning, content and tool calls.
//! `general` has the built-in prompts.

mod clock;
mod corpus;
pub mod general;
mod noise;
mod read;
mod reading;
mod reply;
mod row;
mod source;
mod template;
#[cfg(test)]
mod tests;
mod tokens;
mod warning;

pub use clock::now;
pub use corpus::{Corpus, CorpusOrigin, Datasets, load_eval_set};
pub use noise::{SplitSizes, prepare};
pub use read::{PromptRow, RawRow, Reader, Replies, data_extension, is_markdown, is_plain_text, is_workbook};
pub use reading::Reading;
#[cfg(test)]
pub use reply::examples;
pub use reply::{
    CallBody, CallFormat, CallPlace, ContentKind, Pairs, PromptEnd, ReplyFormat, ReplyParts, ReplyReader, Strings,
    Thought, Tool, ToolCall, may_be_string,
};
pub use row::{
    Content, DataRow, Frame, MAX_LABEL_BYTES, MAX_LABELS, MessageForm, REASONING_KEYS, Record, describe_labels,
    function_of, message, parse_messages, same_column_name, usual_role,
};
pub use source::{
    HashedSplits, Layout, LoadedSet, SetSource, Split, Splits, TrainingFiles, WrittenRow, fingerprint, first_record,
    has_test_split, implied_columns, is_training_file, own_columns, own_files, set_files,
};
pub use template::{CHATML, ENABLE_THINKING, TemplateInput, is_thinking_off_by_default, split_reasoning};
pub use tokens::{
    Batch, Dataset, Encoder, Lesson, OwnedSequence, Problem, Reference, RowDigests, Sample, Sequence, Sides, Stats,
    TextRun,
};
pub use warning::DataWarning;
