//! Notices when the completions are a small set of labels, or when texts come with labels that nothing would train.

use std::{collections::BTreeMap, path::Path};

use super::{Content, DataRow, Reader, columns::same_column_name, row::MAX_LABEL_BYTES};
use crate::{config::Columns, error::Result};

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
    has_long_completion: bool,
    columns: BTreeMap<String, LabelCounts>,
}

fn count(counts: &mut LabelCounts, value: &str) {
    if let Some(count) = counts.get_mut(value) {
        *count += 1;
    } else if counts.len() <= MAX_LABELS {
        counts.insert(value.into(), 1);
    }
}

fn are_labels(counts: &LabelCounts) -> bool {
    (2..=MAX_LABELS).contains(&counts.len()) && counts.values().sum::<usize>() >= MIN_ROWS_PER_LABEL * counts.len()
}

/// Whether a word of a column's name is one of `names`.
fn is_among(column: &str, names: &[&str]) -> bool {
    column.split([' ', '_', '-']).any(|word| names.iter().any(|name| same_column_name(word, name)))
}

fn has_words(counts: &LabelCounts) -> bool {
    counts.keys().any(|value| value.parse::<f64>().is_err())
}

impl LabelCounter {
    pub fn add(&mut self, row: &DataRow) {
        match &row.content {
            Content::Pair { completion, .. } if row.rejected.is_none() && completion.len() <= MAX_LABEL_BYTES => {
                count(&mut self.completions, completion)
            }
            _ => self.has_long_completion = true,
        }
        for (column, value) in &row.possible_labels {
            if self.columns.len() < MAX_COLUMNS || self.columns.contains_key(column) {
                count(self.columns.entry(column.clone()).or_default(), value);
            }
        }
    }

    /// Whether the completions so far could all be labels.
    pub fn may_be_labels(&self) -> bool {
        !self.has_long_completion && self.completions.len() <= MAX_LABELS
    }

    /// The labels' counts, which are empty if there are no labels, and their column if that is not read.
    pub fn finish(mut self) -> (LabelCounts, Option<String>) {
        if !self.has_long_completion && are_labels(&self.completions) {
            return (self.completions, None);
        }

        // A label's name is of more use to a language model than its number.
        let labelled = self.columns.iter().filter(|(column, counts)| {
            is_among(column, &LABEL_NAMES) || are_labels(counts) && !is_among(column, &METADATA_NAMES)
        });
        let best = labelled.rev().max_by_key(|(column, counts)| (is_among(column, &LABEL_NAMES), has_words(counts)));
        let column = best.map(|(column, _)| column.clone());
        (column.as_ref().and_then(|column| self.columns.remove(column)).unwrap_or_default(), column)
    }
}

/// If a file's first rows are texts with labels, the `columns` that train the labels.
pub fn label_columns(file: &Path) -> Result<Option<Columns>> {
    const ROWS: usize = 2000;
    let (mut counter, mut rows) = (LabelCounter::default(), 0);
    Reader::default().read(file, &mut |row, _| {
        row.iter().for_each(|row| counter.add(row));
        rows += 1;
        Ok(rows < ROWS)
    })?;
    // A column of numbers, or one that never repeats, is more likely a fact about a text that is meant to be trained.
    let (counts, column) = counter.finish();
    let is_sure = |column: &String| {
        is_among(column, &LABEL_NAMES[..2])
            || counts.len() < rows && (is_among(column, &LABEL_NAMES) || has_words(&counts))
    };
    Ok(column.filter(is_sure).map(|column| Columns {
        prompt: Some("text".into()),
        completion: Some(column),
        ..Columns::default()
    }))
}

/// The commonest labels with their counts, for a message.
pub fn describe(counts: &LabelCounts) -> String {
    let mut sorted: Vec<_> = counts.iter().collect();
    sorted.sort_by_key(|(_, count)| std::cmp::Reverse(**count));
    crate::text::list(sorted.into_iter().map(|(label, count)| format!("{label} {count}")))
}
