//! The counts that a user should see of their rows.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use serde::{Deserialize, Serialize};

use super::{Encoder, Row, encode::Encoded};
use crate::text::{list, plural};

const MOST_UNREAD: usize = 100;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Stats {
    pub rows: usize,
    /// More than the rows where a template rewrites earlier turns, and fewer where rows are dropped.
    pub sequences: usize,
    pub tokens: usize,
    pub trained_tokens: usize,
    pub longest: usize,
    /// Rows that were cut at `max_seq_length`.
    pub cut: usize,
    /// Rows with nothing to train.
    pub dropped: usize,
    /// Bad rows under `bad_rows: skip`, and why the first was bad.
    pub skipped: usize,
    pub first_skipped: Option<String>,
    /// Rows that repeat an earlier one.
    pub duplicates: usize,
    /// Sequences whose last trained token does not stop generation.
    pub unstopped: usize,
    /// How many rows lost each thing to the template.
    pub left_out: BTreeMap<String, usize>,
    pub oddities: BTreeMap<Oddity, usize>,
    /// Columns that hold something and are not read.
    pub unread: BTreeSet<String>,
    /// How many rows each inject op touched.
    pub injected: BTreeMap<String, usize>,
}

/// What is trained as it is written, and is seldom meant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Oddity {
    EmptyReply,
    DoubledEnd,
    UnpromptedReply,
}

impl Stats {
    pub(super) fn count(&mut self, row: &Row, encoded: &Encoded, encoder: &Encoder) {
        fn tally<T: Ord>(counts: &mut BTreeMap<T, usize>, things: impl Iterator<Item = T>) {
            for thing in things.collect::<BTreeSet<_>>() {
                *counts.entry(thing).or_default() += 1;
            }
        }
        for sequence in encoded.sequences() {
            self.sequences += 1;
            self.tokens += sequence.len();
            self.trained_tokens += sequence.trained().count();
            self.longest = self.longest.max(sequence.len());
            self.unstopped += usize::from(!encoder.stops.contains(&sequence.id(sequence.reply().end - 1)));
        }
        self.rows += 1;
        self.cut += usize::from(encoded.cut);
        self.dropped += usize::from(encoded.sequences.is_empty());
        self.count_unread(row);
        tally(&mut self.left_out, encoded.left_out.iter().map(|what| what.to_string()));
        tally(&mut self.oddities, encoded.oddities.iter().copied());
        tally(&mut self.injected, row.ops.iter().cloned());
    }

    pub(super) fn count_unread(&mut self, row: &Row) {
        self.unread.extend(row.unread.iter().take(MOST_UNREAD - self.unread.len()).cloned());
    }

    pub(super) fn count_skipped(&mut self, why: &crate::Error) {
        self.skipped += 1;
        self.first_skipped.get_or_insert_with(|| why.headline());
    }

    /// Everything in these counts that a user may not expect. `split` names the rows, such as "train".
    pub fn data_warnings(&self, split: &str) -> Vec<DataWarning> {
        let rows = |count| RowCount { count, split: split.into() };
        let mut warnings = Vec::new();
        if self.cut > 0 {
            warnings.push(DataWarning::Truncated(rows(self.cut)));
        }
        if self.dropped > 0 {
            warnings.push(DataWarning::Dropped(rows(self.dropped)));
        }
        if self.skipped > 0 {
            let first_error = self.first_skipped.clone().unwrap_or_default();
            warnings.push(DataWarning::Skipped { rows: rows(self.skipped), first_error });
        }
        for (&issue, &count) in self.oddities.iter().filter(|(_, count)| **count > 0) {
            warnings.push(DataWarning::Suspicious { rows: rows(count), issue });
        }
        for (part, &count) in &self.left_out {
            warnings.push(DataWarning::OmittedByTemplate { rows: rows(count), part: part.clone() });
        }
        if !self.unread.is_empty() {
            warnings.push(DataWarning::UnreadColumns { split: split.into(), columns: self.unread.clone() });
        }
        warnings
    }

    /// The text of each of [`Self::data_warnings`].
    pub fn warnings(&self, split: &str) -> Vec<String> {
        self.data_warnings(split).iter().map(DataWarning::to_string).collect()
    }
}

/// Something about the data that a user may not expect. `Display` gives the sentence that is shown.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum DataWarning {
    /// Rows were cut at `max_seq_length`.
    Truncated(RowCount),
    /// Rows have no trained token, and were left out.
    Dropped(RowCount),
    /// Bad rows were passed over under `bad_rows: skip`.
    Skipped { rows: RowCount, first_error: String },
    /// Rows are trained as they are written, but probably have a mistake.
    Suspicious { rows: RowCount, issue: Oddity },
    /// The chat template did not render a part of some rows, such as "the system message".
    OmittedByTemplate { rows: RowCount, part: String },
    /// Columns hold values that nothing reads.
    UnreadColumns { split: String, columns: BTreeSet<String> },
    /// Evaluation rows are in the training split too.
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
            Self::Skipped { rows, first_error } => write!(f, "{rows} skipped as bad; the first is {first_error}"),
            Self::Suspicious { rows, issue } => {
                let description = match issue {
                    Oddity::EmptyReply => "with an empty reply, which teaches the model to say nothing",
                    Oddity::DoubledEnd => "with a first or last token twice: leave BOS and the stop out of the text",
                    Oddity::UnpromptedReply => "opening with a reply, which has no prompt and is not trained",
                };
                write!(f, "{rows} {description}")
            }
            Self::OmittedByTemplate { rows, part } => write!(f, "the chat template leaves {part} out of {rows}"),
            Self::UnreadColumns { split, columns } => {
                write!(f, "these {split} columns are not read: {}", list(columns))
            }
            Self::AlsoInTrain(rows) => write!(f, "{rows} also in train"),
            Self::Files(text) => f.write_str(text),
        }
    }
}
