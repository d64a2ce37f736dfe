//! Notices when the completions are a small set of labels, or when texts come with labels that nothing would train.

use std::{cmp::Reverse, collections::BTreeMap};

use super::{
    columns::is_one_of,
    data_row::{Content, DataRow, MAX_LABEL_BYTES, PossibleLabel},
    messages::is_trained_reply,
};
use crate::{data::template::split_reasoning, text::list};

/// The most different values that count as a set of labels.
pub const MAX_LABELS: usize = 200;
/// The most columns whose values are counted.
const MAX_COLUMNS: usize = 32;
/// Values are labels if each has this many rows on average.
const MIN_ROWS_PER_LABEL: usize = 3;
/// Words in the names of columns that hold labels.
const LABEL_NAMES: [&str; 13] = [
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
    "polarity",
];
/// Words in the names of columns that hold other facts about a text.
const METADATA_NAMES: [&str; 19] = [
    "id", "idx", "index", "unnamed:", "source", "url", "lang", "language", "split", "date", "author", "license",
    "title", "dump", "dataset", "domain", "site", "file", "year",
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

/// What follows any reasoning in a row's reply, if the row has one reply to train and that calls no tool.
fn only_answer(row: &DataRow) -> Option<&str> {
    let reply_count = match &row.content {
        Content::Text(_) => 0,
        Content::Pair { .. } => 1,
        Content::Chat { messages, first_trained, .. } => {
            messages.iter().skip(*first_trained).filter(|message| is_trained_reply(message)).count()
        }
    };
    if reply_count != 1 || row.rejected.is_some() || row.content.calls_of_reply().is_some() {
        return None;
    }

    let reply = row.content.reply();
    Some(split_reasoning(reply).map_or(reply, |(_, answer)| answer))
}

/// Whether the values are few, and repeat often enough, to be a set of labels.
fn are_labels(counts: &LabelCounts) -> bool {
    if !(2..=MAX_LABELS).contains(&counts.len()) {
        return false;
    }
    let rows: usize = counts.values().sum();
    rows >= MIN_ROWS_PER_LABEL * counts.len()
}

/// Two labels that differ only in their case, in spaces around them or in a final full stop.
pub fn similar_labels(counts: &LabelCounts) -> Option<[&str; 2]> {
    let mut by_plain_form = BTreeMap::new();
    for label in counts.keys() {
        let plain_form = label.trim().trim_end_matches('.').to_lowercase();
        if let Some(earlier) = by_plain_form.insert(plain_form, label.as_str()) {
            return Some([earlier, label.as_str()]);
        }
    }
    None
}

/// Whether a word of a column's name is one of `names`.
pub fn is_named_like(column: &str, names: &[&str]) -> bool {
    column.split([' ', '_', '-']).any(|word| is_one_of(word, names))
}

/// Whether a column is named like a fact about a text. A table's index often has no name.
pub fn is_named_like_metadata(column: &str) -> bool {
    column.is_empty() || is_named_like(column, &METADATA_NAMES)
}

pub fn is_named_like_labels(column: &str) -> bool {
    is_named_like(column, &LABEL_NAMES) && !is_named_like_metadata(column)
}

/// A column beside the texts that may hold their labels.
pub struct LabelColumn<'a> {
    pub name: &'a str,
    counts: &'a LabelCounts,
}

impl LabelColumn<'_> {
    /// Whether it is named like labels, or has few values and is not named like any other fact.
    fn may_hold_labels(&self) -> bool {
        is_named_like(self.name, &LABEL_NAMES) || (are_labels(self.counts) && !is_named_like_metadata(self.name))
    }

    /// Whether any of its values is not a number.
    pub fn has_words(&self) -> bool {
        self.counts.keys().any(|value| value.parse::<f64>().is_err())
    }

    /// Whether a column that is named like labels is surely meant to be trained, in a file of which `rows` were
    /// counted.
    ///
    /// One with a blank value never is. Otherwise the word `label` in its name is enough. Any other needs a short value
    /// in every row, and few different ones, or it may be only a fact about a text that is itself meant to be trained.
    pub fn is_surely_trained(&self, rows: usize) -> bool {
        if self.counts.keys().any(|value| value.trim().is_empty()) {
            return false;
        }
        // Only short values have been counted.
        let is_always_short = self.counts.values().sum::<usize>() == rows;
        is_named_like(self.name, &["label", "labels"]) || (is_always_short && self.counts.len() <= MAX_LABELS)
    }

    /// Whether its values are as frequent as those of `other`, as they are if both spell the same labels.
    pub fn groups_rows_like(&self, other: &Self) -> bool {
        self.sorted_frequencies() == other.sorted_frequencies()
    }

    fn sorted_frequencies(&self) -> Vec<usize> {
        let mut frequencies: Vec<_> = self.counts.values().copied().collect();
        frequencies.sort_unstable();
        frequencies
    }
}

impl LabelCounter {
    pub fn add(&mut self, row: &DataRow) {
        match only_answer(row) {
            Some(answer) if answer.len() <= MAX_LABEL_BYTES => count_value(&mut self.completions, answer),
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

        match self.label_columns().first() {
            Some(best) => Labels { counts: best.counts.clone(), unread_column: Some(best.name.into()) },
            None => Labels::default(),
        }
    }

    /// The columns that may hold labels, the likeliest first. A label's name is of more use to a language model than its
    /// number.
    pub fn label_columns(&self) -> Vec<LabelColumn<'_>> {
        let mut columns: Vec<_> = self.columns.iter().map(|(name, counts)| LabelColumn { name, counts }).collect();
        columns.retain(LabelColumn::may_hold_labels);
        columns.sort_by_key(|column| Reverse((is_named_like_labels(column.name), column.has_words())));
        columns
    }
}

/// The commonest labels with their counts, for a message.
pub fn describe_labels(counts: &LabelCounts) -> String {
    let mut sorted: Vec<_> = counts.iter().collect();
    sorted.sort_by_key(|(_, count)| Reverse(**count));
    list(sorted.into_iter().map(|(label, count)| format!("{label} {count}")))
}
