//! Defines the warnings about a user's data, and their wording. Code that treats some warnings specially matches on the
//! variant, never on the text.

use std::{collections::BTreeSet, fmt};

use serde::{Deserialize, Serialize};

use super::row::{LabelCounts, RowIssue, describe_labels};
use crate::text::{list, plural, quote};

/// Something about the data that a user may not expect. `Display` gives the sentence that is shown.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum DataWarning {
    /// Rows were cut at `max_seq_length`.
    Truncated(RowCount),
    /// Rows have no trained token, and were left out.
    Dropped(RowCount),
    /// Rows were left out under `long_rows: drop`.
    TooLong(RowCount),
    /// Bad rows were passed over under `bad_rows: skip`.
    Skipped { rows: RowCount, first_error: String },
    /// Rows are trained as they are written, but probably have a mistake.
    Suspicious { rows: RowCount, issue: RowIssue },
    /// The chat template did not render a part of some rows, such as "the system message".
    OmittedByTemplate { rows: RowCount, part: String },
    /// Columns hold values that nothing reads.
    UnreadColumns { split: String, columns: BTreeSet<String> },
    /// A prompt template is never used, because no row has one of its columns. `meant` is an unread column like it.
    MissingTemplateColumn { split: String, column: String, meant: Option<String> },
    /// Texts are trained as plain text, although a column has a label for each.
    UnreadLabels { rows: RowCount, column: String, labels: LabelCounts },
    /// Two labels differ only in their case, in spaces around them or in a final full stop.
    SimilarLabels { split: String, first: String, second: String },
    /// In most pairs the same side is the longer one.
    LengthBias { rows: RowCount, pairs: usize, is_chosen_longer: bool },
    /// The source of this name gives no training row.
    UnusedSource(String),
    /// Held-out rows are in the training split too, and so have been left out.
    NotScored(RowCount),
    /// All of this many validation rows are in the training split too.
    NoValidationLeft(usize),
    /// Rows that are scored are in the training split too.
    AlsoInTrain(RowCount),
    /// A warning about the data's files. It is only text, because `prepare` stores its warnings in its manifest.
    Files(String),
}

/// A number of rows of one split, which is shown as "3 train rows".
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RowCount {
    pub count: usize,
    pub split: String,
}

impl fmt::Display for RowCount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&plural(self.count, &format!("{} row", self.split)))
    }
}

impl fmt::Display for DataWarning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Truncated(rows) => write!(f, "{rows} cut at max_seq_length"),
            Self::Dropped(rows) => write!(f, "{rows} dropped, with nothing to train"),
            Self::TooLong(rows) => write!(f, "{rows} dropped for being longer than max_seq_length"),
            Self::Skipped { rows, first_error } => write!(f, "{rows} skipped as bad; the first is {first_error}"),
            Self::Suspicious { rows, issue } => write!(f, "{rows} {}", describe_issue(*issue)),
            Self::OmittedByTemplate { rows, part } => write!(f, "the chat template leaves {part} out of {rows}"),
            Self::UnreadColumns { split, columns } => {
                write!(f, "these {split} columns are not read: {}", list(columns))
            }
            Self::MissingTemplateColumn { split, column, meant } => {
                let column = quote(column);
                write!(
                    f,
                    "no {split} row has the column {column}, so the `prompt_template` that names it is never used"
                )?;
                if let Some(meant) = meant {
                    write!(f, "; did you mean {}?", quote(meant))?;
                }
                Ok(())
            }
            Self::UnreadLabels { rows, column, labels } => write!(
                f,
                "{rows} would be trained as plain text, without their labels ({}); to train those, set `columns: {{prompt: text, completion: {}}}`",
                describe_labels(labels),
                serde_json::Value::from(column.as_str())
            ),
            Self::SimilarLabels { split, first, second } => {
                write!(
                    f,
                    "the {split} labels {first:?} and {second:?} are taken as two; if they are one, spell them alike"
                )
            }
            Self::LengthBias { rows, pairs, is_chosen_longer } => {
                let which = if *is_chosen_longer { "longer" } else { "shorter" };
                write!(
                    f,
                    "the chosen reply is the {which} one in {rows} of {pairs}, so the model may learn only to be {which}"
                )
            }
            Self::UnusedSource(name) => write!(
                f,
                "the source {name} gives no training row; if `train_rows` is the cause, give each source its own `rows`"
            ),
            Self::NotScored(rows) => write!(f, "{rows} also in train, and so not scored"),
            Self::NoValidationLeft(rows) => write!(
                f,
                "{} also in train, which leaves none to score; `val_size` sets training rows aside instead",
                plural(*rows, "val row")
            ),
            Self::AlsoInTrain(rows) => write!(f, "{rows} also in train"),
            Self::Files(text) => f.write_str(text),
        }
    }
}

/// The words that follow "3 train rows" in the warning about an issue.
fn describe_issue(issue: RowIssue) -> &'static str {
    match issue {
        RowIssue::EmptyReply => "with an empty reply, which teaches the model to say nothing",
        RowIssue::DuplicateBosOrStop => {
            "with the BOS or stop token twice; they are added for you, so leave them out of the text"
        }
        RowIssue::EqualSides => "with the same reply on both sides, which teaches nothing",
        RowIssue::EqualAfterCut => "whose two sides are the same once they are cut at max_seq_length",
        RowIssue::ReplyWithoutPrompt => "opening with a reply, which has no prompt and is not trained",
    }
}
