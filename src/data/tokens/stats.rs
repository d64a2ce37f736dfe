//! Counts a dataset's rows and tokens as it is loaded, and derives warnings from the counts.

use std::{
    cmp::Ordering,
    collections::{BTreeMap, BTreeSet},
};

use serde::{Deserialize, Serialize};

use super::{encoded_row::EncodedRow, encoder::Encoder, sample::Sample, sequence::Sequence};
use crate::{
    data::{
        row::{Content, DataRow, LabelCounts, RowIssue, similar_labels},
        warning::{DataWarning, RowCount},
    },
    error::Error,
    text::{count, nearest, plural},
};

/// The most names of unread columns that are kept.
const MAX_UNREAD_COLUMNS: usize = 100;

/// Pairs have a bias in length if there are this many, and the same side is the longer in this share of them.
const MIN_PAIRS_FOR_BIAS: usize = 10;
const BIASED_SHARE: f64 = 0.8;

/// Counts over one dataset. `loradeck check --json` prints them and runs store them, so the serialized names are fixed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Stats {
    /// Rows that were read, including dropped rows but not skipped ones.
    pub rows: usize,
    /// Token sequences. A row gives several if the chat template rewrites earlier turns, and a dropped row gives none.
    pub sequences: usize,
    pub tokens: usize,
    /// Tokens that the loss is computed on.
    pub trained_tokens: usize,
    /// The length of the longest sequence, in tokens.
    pub longest: usize,
    /// Rows that were truncated at `max_seq_length`.
    pub cut: usize,
    /// Those of the cut rows that have lost some or all of a reply that would have been trained.
    pub lost_replies: usize,
    /// Held-out rows that are not scored, because they were trained on.
    pub also_in_train: usize,
    /// Rows that have no trained token.
    pub dropped: usize,
    /// Bad rows that were passed over under `bad_rows: skip`.
    pub skipped: usize,
    /// Why the first skipped row was bad.
    pub first_skipped: Option<String>,
    /// Rows that repeat an earlier one.
    pub duplicates: usize,
    /// Sequences whose last trained token is not a stop token.
    pub unstopped: usize,
    /// For each part of a row that the chat template did not render, how many rows lost it.
    #[serde(rename = "left_out")]
    pub omitted_by_template: BTreeMap<String, usize>,
    /// How many rows have each issue.
    #[serde(rename = "oddities")]
    pub issues: BTreeMap<RowIssue, usize>,
    /// Columns that hold values and are not read.
    #[serde(rename = "unread")]
    pub unread_columns: BTreeSet<String>,
    /// If the completions are a small set of labels, or the texts have labels, how many rows have each.
    pub labels: LabelCounts,
    /// The column of those labels, if it is not read.
    pub unread_label_column: Option<String>,
    /// Those of the dropped rows that `long_rows: drop` has left out.
    pub too_long: usize,
    /// Rows that are preference pairs, and those of them in which the chosen or the rejected reply has more tokens.
    pub pairs: usize,
    pub chosen_longer: usize,
    pub rejected_longer: usize,
    /// How many rows each kind of noise from inject.yaml has changed.
    pub injected: BTreeMap<String, usize>,
    /// The columns that `prompt_template` names but does not require, each with whether any row has it.
    #[serde(skip)]
    pub optional_columns: BTreeMap<String, bool>,
    /// Rows in which a mark such as `weight: 0` leaves a reply out of the loss.
    #[serde(skip)]
    pub with_marked_replies: usize,
    /// Those of the `unstopped` sequences that train no stop token at all, although their row is not cut.
    #[serde(skip)]
    pub whole_without_stop: usize,
}

impl Stats {
    /// Adds an encoded row to the counts.
    pub(super) fn count_row(&mut self, row: &DataRow, encoded: &EncodedRow, encoder: &Encoder) {
        for sequence in encoded.sequences() {
            self.count_sequence(sequence);

            // With `conversations: turns`, a line break may follow the stop token.
            let mut last_two = (0..sequence.reply().end).rev().take(2);
            let is_stopped = last_two.any(|position| encoder.stops.contains(&sequence.id(position)));
            // The parts of a split text are meant to end with no stop token.
            if is_stopped || encoded.is_split {
                continue;
            }
            self.unstopped += 1;

            let trains_a_stop = sequence.trained().any(|position| encoder.stops.contains(&sequence.id(position)));
            if !trains_a_stop && !encoded.cut {
                self.whole_without_stop += 1;
            }
        }
        if let Some(rejected) = encoded.rejected()
            && let Some(chosen) = encoded.sequences().next()
        {
            self.count_pair(chosen, rejected);
        }

        self.rows += 1;
        if encoded.cut {
            self.cut += 1;
        }
        // A plain text has no reply, and one that is only a reference for rewards is not trained.
        let has_trained_reply = !matches!(row.content, Content::Text(_)) && !encoder.has_reference_replies();
        // A cut row that has no sequence left counts in any case, since all of it is lost.
        if encoded.cut && (has_trained_reply || encoded.sequences.is_empty()) {
            self.lost_replies += 1;
        }
        if encoded.sequences.is_empty() {
            self.dropped += 1;
        }
        if encoded.is_too_long {
            self.too_long += 1;
        }
        if row.content.has_marked_reply() {
            self.with_marked_replies += 1;
        }

        self.count_columns(row);
        count_distinct(&mut self.omitted_by_template, encoded.omitted_by_template.iter().map(|part| part.to_string()));
        count_distinct(&mut self.issues, encoded.issues.iter().copied());
        count_distinct(&mut self.injected, row.ops.iter().cloned());
    }

    /// The same counts of rows, with nothing counted of their sequences.
    pub(super) fn without_sequences(&self) -> Self {
        Self {
            sequences: 0,
            tokens: 0,
            trained_tokens: 0,
            longest: 0,
            pairs: 0,
            chosen_longer: 0,
            rejected_longer: 0,
            ..self.clone()
        }
    }

    /// Whether no row says anything. A conversation counts as empty for one blank reply, so the tokens are counted too.
    pub fn has_only_empty_replies(&self) -> bool {
        let has_empty_reply_in_each_row = self.issues.get(&RowIssue::EmptyReply) == Some(&self.rows);
        let trains_only_stop_tokens = self.trained_tokens <= self.sequences;
        has_empty_reply_in_each_row && trains_only_stop_tokens
    }

    /// The rows that have a sequence.
    pub fn rows_kept(&self) -> usize {
        self.rows - self.dropped - self.also_in_train
    }

    pub(super) fn count_sequence(&mut self, sequence: Sequence) {
        self.sequences += 1;
        self.count_tokens(sequence);
    }

    fn count_tokens(&mut self, sequence: Sequence) {
        self.tokens += sequence.len();
        self.trained_tokens += sequence.trained().count();
        self.longest = self.longest.max(sequence.len());
    }

    /// Counts a pair whose chosen side's tokens have been counted.
    pub(super) fn count_pair(&mut self, chosen: Sequence, rejected: Sequence) {
        self.pairs += 1;
        self.count_tokens(rejected);
        match chosen.len().cmp(&rejected.len()) {
            Ordering::Greater => self.chosen_longer += 1,
            Ordering::Less => self.rejected_longer += 1,
            Ordering::Equal => {}
        }
    }

    /// Notes which of a row's columns are not read, and which optional ones it has.
    pub(in crate::data) fn count_columns(&mut self, row: &DataRow) {
        let room = MAX_UNREAD_COLUMNS - self.unread_columns.len();
        self.unread_columns.extend(row.unread_columns.iter().take(room).cloned());

        for column in &row.optional_columns {
            *self.optional_columns.entry(column.name.clone()).or_default() |= column.is_present;
        }
    }

    pub(in crate::data) fn count_skipped(&mut self, error: &Error) {
        self.skipped += 1;
        if self.first_skipped.is_none() {
            self.first_skipped = Some(error.headline());
        }
    }

    /// The counts of rows, of tokens and of trained tokens, for showing. GRPO trains none of a file's tokens.
    pub fn sizes(&self, samples: &[Sample]) -> Vec<String> {
        let mut sizes = vec![plural(self.rows, "row"), format!("{} tokens", count(self.tokens))];
        let has_references = samples.iter().any(|sample| sample.is_reference);
        if !has_references {
            sizes.push(format!("{} trained", count(self.trained_tokens)));
        }
        sizes
    }

    /// Everything in these counts that a user may not expect. `split` names the rows, such as "train".
    pub fn data_warnings(&self, split: &str) -> Vec<DataWarning> {
        let mut warnings = self.row_warnings(split);
        warnings.extend(self.column_warnings(split));
        warnings
    }

    /// The warnings about rows that were cut or left out, or that look mistaken.
    fn row_warnings(&self, split: &str) -> Vec<DataWarning> {
        let rows = |count| RowCount { count, split: split.into() };
        let mut warnings = Vec::new();

        if self.cut > 0 {
            warnings.push(DataWarning::Truncated(rows(self.cut)));
        }
        if self.too_long > 0 {
            warnings.push(DataWarning::TooLong(rows(self.too_long)));
        }
        if self.dropped > self.too_long {
            warnings.push(DataWarning::Dropped(rows(self.dropped - self.too_long)));
        }
        if self.skipped > 0 {
            let first_error = self.first_skipped.clone().unwrap_or_default();
            warnings.push(DataWarning::Skipped { rows: rows(self.skipped), first_error });
        }

        for (&issue, &count) in &self.issues {
            if count > 0 {
                warnings.push(DataWarning::Suspicious { rows: rows(count), issue });
            }
        }

        let majority = self.chosen_longer.max(self.rejected_longer);
        if self.pairs >= MIN_PAIRS_FOR_BIAS && majority as f64 >= BIASED_SHARE * self.pairs as f64 {
            let is_chosen_longer = majority == self.chosen_longer;
            warnings.push(DataWarning::LengthBias { rows: rows(majority), pairs: self.pairs, is_chosen_longer });
        }

        for (part, &count) in &self.omitted_by_template {
            warnings.push(DataWarning::OmittedByTemplate { rows: rows(count), part: part.clone() });
        }
        warnings
    }

    /// The warnings about labels, and about columns that are not read or that no row has.
    fn column_warnings(&self, split: &str) -> Vec<DataWarning> {
        let mut warnings = Vec::new();
        if let Some(column) = &self.unread_label_column {
            let rows = RowCount { count: self.rows, split: split.into() };
            warnings.push(DataWarning::UnreadLabels { rows, column: column.clone(), labels: self.labels.clone() });
        } else if let Some([first, second]) = similar_labels(&self.labels) {
            warnings.push(DataWarning::SimilarLabels {
                split: split.into(),
                first: first.into(),
                second: second.into(),
            });
        }

        let unread: Vec<_> = self.unread_columns.iter().collect();
        for (column, &is_present) in &self.optional_columns {
            if is_present {
                continue;
            }
            let meant = nearest(column, &unread).map(String::from);
            warnings.push(DataWarning::MissingTemplateColumn { split: split.into(), column: column.clone(), meant });
        }

        if !unread.is_empty() {
            warnings.push(DataWarning::UnreadColumns { split: split.into(), columns: self.unread_columns.clone() });
        }
        warnings
    }

    /// The text of each of [`Self::data_warnings`].
    pub fn warnings(&self, split: &str) -> Vec<String> {
        self.data_warnings(split).iter().map(DataWarning::to_string).collect()
    }
}

/// Adds one to the count of each distinct item.
fn count_distinct<T: Ord>(counts: &mut BTreeMap<T, usize>, items: impl Iterator<Item = T>) {
    for item in items.collect::<BTreeSet<_>>() {
        *counts.entry(item).or_default() += 1;
    }
}
