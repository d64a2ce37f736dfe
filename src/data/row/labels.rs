//! Notices when the completions are a small set of labels, or when texts come with labels that nothing would train.

use std::{cmp::Reverse, collections::BTreeMap, ops::ControlFlow, path::Path};

use super::{
    columns::is_one_of,
    data_row::{Content, DataRow, MAX_LABEL_BYTES, PossibleLabel},
};
use crate::{config::Columns, data::read::Reader, error::Result, text::list};

/// The most different values that count as a set of labels.
pub const MAX_LABELS: usize = 200;
/// The most columns whose values are counted.
const MAX_COLUMNS: usize = 32;
/// Values are labels if each has this many rows on average.
const MIN_ROWS_PER_LABEL: usize = 3;
/// The last words of the names of columns that hold labels, and of those that hold other facts about a text.
const LABEL_NAMES: [&str; 12] = [
    "label",
    "labels",
    "category",
    "class",
    "intent",
    "sentiment",
    "emotion",
    "topic",
    "target",
    "tag",
    "rating",
    "spam",
];
const METADATA_NAMES: [&str; 16] = [
    "id", "source", "url", "lang", "language", "split", "date", "author", "license", "title", "dump", "dataset",
    "domain", "site", "file", "year",
];

/// How many rows have each value.
pub type LabelCounts = BTreeMap<String, usize>;

/// Counts the values of the completions, and those of the columns beside a text, for as long as they are few.
#[derive(Default)]
pub struct LabelCounter {
    completions: LabelCounts,
    /// Whether some row has no completion that could be a label, because it is too long or the row is of another kind.
    has_row_without_label: bool,
    columns: BTreeMap<String, LabelCounts>,
}

/// What a [`LabelCounter`] has found.
#[derive(Default)]
pub struct Labels {
    /// This is empty if there are no labels.
    pub counts: LabelCounts,
    /// The column of the labels, if it is not read.
    pub unread_column: Option<String>,
}

/// Counts one more row with this value. One value more than [`MAX_LABELS`] is kept, to show that there are too many.
fn count_value(counts: &mut LabelCounts, value: &str) {
    if let Some(count) = counts.get_mut(value) {
        *count += 1;
    } else if counts.len() <= MAX_LABELS {
        counts.insert(value.into(), 1);
    }
}

fn are_labels(counts: &LabelCounts) -> bool {
    if !(2..=MAX_LABELS).contains(&counts.len()) {
        return false;
    }
    let rows: usize = counts.values().sum();
    rows >= MIN_ROWS_PER_LABEL * counts.len()
}

/// Whether a word of a column's name is one of `names`.
fn is_named_like(column: &str, names: &[&str]) -> bool {
    column.split([' ', '_', '-']).any(|word| is_one_of(word, names))
}

/// Whether a column is named like one of labels, or has few values and is not named like any other fact.
fn may_hold_labels(column: &str, counts: &LabelCounts) -> bool {
    is_named_like(column, &LABEL_NAMES) || (are_labels(counts) && !is_named_like(column, &METADATA_NAMES))
}

/// Whether any of the values is not a number.
fn has_words(counts: &LabelCounts) -> bool {
    counts.keys().any(|value| value.parse::<f64>().is_err())
}

/// How good a column of labels is. Ranks are compared by their first field, and then by the second.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct ColumnRank {
    is_named_like_labels: bool,
    /// A label's name is of more use to a language model than its number.
    has_words: bool,
}

impl ColumnRank {
    fn of(column: &str, counts: &LabelCounts) -> Self {
        Self { is_named_like_labels: is_named_like(column, &LABEL_NAMES), has_words: has_words(counts) }
    }
}

impl LabelCounter {
    pub fn add(&mut self, row: &DataRow) {
        match &row.content {
            Content::Pair { completion, .. } if row.rejected.is_none() && completion.len() <= MAX_LABEL_BYTES => {
                count_value(&mut self.completions, completion);
            }
            _ => self.has_row_without_label = true,
        }

        for PossibleLabel { column, value } in &row.possible_labels {
            if self.columns.len() < MAX_COLUMNS || self.columns.contains_key(column) {
                count_value(self.columns.entry(column.clone()).or_default(), value);
            }
        }
    }

    /// Whether the completions so far could all be labels.
    pub fn may_be_labels(&self) -> bool {
        !self.has_row_without_label && self.completions.len() <= MAX_LABELS
    }

    /// The completions if they are labels, and otherwise the likeliest column of labels.
    pub fn finish(self) -> Labels {
        if !self.has_row_without_label && are_labels(&self.completions) {
            return Labels { counts: self.completions, unread_column: None };
        }

        let candidates = self.columns.into_iter().filter(|(column, counts)| may_hold_labels(column, counts));
        // `max_by_key` takes the last of equals, so reversing makes it the first.
        let best = candidates.rev().max_by_key(|(column, counts)| ColumnRank::of(column, counts));
        match best {
            Some((column, counts)) => Labels { counts, unread_column: Some(column) },
            None => Labels::default(),
        }
    }
}

/// If a file's first rows are texts with labels, the `columns` that train the labels.
pub fn label_columns(file: &Path) -> Result<Option<Columns>> {
    const ROWS: usize = 2000;

    let mut counter = LabelCounter::default();
    let mut rows = 0;
    Reader::default().read(file, &mut |row, _| {
        if let Ok(row) = row {
            counter.add(&row);
        }
        rows += 1;
        if rows < ROWS { Ok(ControlFlow::Continue(())) } else { Ok(ControlFlow::Break(())) }
    })?;

    let Labels { counts, unread_column: Some(column) } = counter.finish() else { return Ok(None) };
    if !surely_holds_labels(&column, &counts, rows) {
        return Ok(None);
    }
    Ok(Some(Columns { prompt: Some("text".into()), completion: Some(column), ..Columns::default() }))
}

/// Whether a column is meant to be trained. One of numbers, or one that never repeats in so many `rows`, is more likely
/// a fact about a text that is itself meant to be trained.
fn surely_holds_labels(column: &str, counts: &LabelCounts, rows: usize) -> bool {
    if is_named_like(column, &["label", "labels"]) {
        return true;
    }
    let repeats = counts.len() < rows;
    repeats && (is_named_like(column, &LABEL_NAMES) || has_words(counts))
}

/// The commonest labels with their counts, for a message.
pub fn describe_labels(counts: &LabelCounts) -> String {
    let mut sorted: Vec<_> = counts.iter().collect();
    sorted.sort_by_key(|(_, count)| Reverse(**count));
    list(sorted.into_iter().map(|(label, count)| format!("{label} {count}")))
}
