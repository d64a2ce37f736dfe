//! Finds the `columns` of a file of texts with labels, for a config that names none.
//!
//! Read as plain text, such a file would train everything but what it is for. A file that may be either is refused.
//! A fact is a column that only describes a text, such as its `id`, `url` or `date`, and is not meant to be trained.

use std::{collections::BTreeSet, ops::ControlFlow, path::Path};

use serde::Deserialize;
use serde_json::json;

use crate::{
    config::Columns,
    data::{
        read::{Reader, Replies},
        row::{
            Content, LabelColumn, LabelCounter, Record, is_named_like, is_named_like_labels, is_named_like_metadata,
            is_one_of,
        },
    },
    error::{Error, Result, input_error},
    text::{display_path, list, quote},
};

/// How many of a file's first rows are looked at.
const ROWS_SAMPLED: usize = 2000;
/// Words in the names of columns that hold a reply, and of those that hold a prompt.
const REPLY_NAMES: [&str; 7] = ["completion", "response", "answer", "output", "reply", "summary", "translation"];
const PROMPT_NAMES: [&str; 5] = ["prompt", "instruction", "question", "query", "input"];

/// What stands beside the texts in a file's first rows.
#[derive(Default)]
struct BesideTexts {
    /// How many good rows were read.
    rows: usize,
    /// The columns that are not read, except those that are named like facts about a text.
    unread: BTreeSet<String>,
    counter: LabelCounter,
}

/// The `columns` that train a file's labels, or `None` if it has none. A file that cannot be read has none, and its
/// error comes when it is loaded.
pub fn implied_columns(file: &Path, reader: &Reader) -> Result<Option<Columns>> {
    if !file.is_file() {
        return Ok(None);
    }

    match BesideTexts::read(file, reader) {
        Ok(beside) => Ok(beside.label_column(file)?.map(|label| text_with_label("text", &label))),
        Err(error) => Ok(under_other_names(file, reader, &error)),
    }
}

/// Tells the user that the rows at `path` are read by these implied columns.
pub(super) fn describe_implied(path: &Path, columns: &Columns) -> String {
    format!("{} is read as texts with labels, by `columns: {}`", display_path(path), json!(columns))
}

fn text_with_label(text: &str, label: &str) -> Columns {
    Columns { prompt: Some(text.into()), completion: Some(label.into()), ..Columns::default() }
}

/// The columns of a file that has no usual format, if it has only labels, one other column and facts about that. `error`
/// is from reading it, and holds a guess at two of its columns.
fn under_other_names(file: &Path, reader: &Reader, error: &Error) -> Option<Columns> {
    let guess = Columns::deserialize(error.suggested_value("columns")?).ok()?;
    let first = guess.prompt?;
    let second = guess.completion?;
    let columns = match (is_named_like_labels(&first), is_named_like_labels(&second)) {
        (false, true) => text_with_label(&first, &second),
        (true, false) => text_with_label(&second, &first),
        _ => return None,
    };

    // Only the names count here. An empty cell or a bad row gets its own error when the file is loaded.
    let reader = Reader { columns: Some(columns), ..reader.clone() };
    let record = first_whole_record(&reader, file).ok()?;
    let mut others =
        record.iter().filter(|(name, value)| !value.is_null() && !is_one_of(name, &[first.as_str(), second.as_str()]));
    let has_only_facts = others.all(|(name, _)| is_named_like_metadata(name.trim()));
    if has_only_facts { reader.columns } else { None }
}

/// The columns of the first row that can be parsed, or none if there is no such row.
fn first_whole_record(reader: &Reader, file: &Path) -> Result<Record> {
    let mut first = Record::new();
    reader.read_as(file, Replies::ByObjective, |raw, _, _| Ok(raw.columns()), &mut |record, _| {
        let Ok(record) = record else { return Ok(ControlFlow::Continue(())) };
        first = record;
        Ok(ControlFlow::Break(()))
    })?;
    Ok(first)
}

impl BesideTexts {
    /// Reads the first rows, for as long as they are plain texts with other columns. It fails if no row is good.
    fn read(file: &Path, reader: &Reader) -> Result<Self> {
        let mut beside = Self::default();
        let mut first_error = None;
        let mut seen = 0;
        reader.read(file, &mut |row, _| {
            match row {
                Ok(row) if !matches!(row.content, Content::Text(_)) => return Ok(ControlFlow::Break(())),
                Ok(row) => {
                    beside.rows += 1;
                    beside.counter.add(&row);
                    beside.unread.extend(row.unread_columns.into_iter().filter(|name| !is_named_like_metadata(name)));
                }
                Err(error) => {
                    first_error.get_or_insert(error);
                }
            }
            seen += 1;
            if seen < ROWS_SAMPLED { Ok(ControlFlow::Continue(())) } else { Ok(ControlFlow::Break(())) }
        })?;

        match first_error {
            Some(error) if beside.rows == 0 => Err(error),
            _ => Ok(beside),
        }
    }

    /// The one column that holds the texts' labels, if they have any. It is an error if a column may or may not be
    /// meant to be trained.
    fn label_column(&self, file: &Path) -> Result<Option<String>> {
        // These are the columns that have few values or are named like labels, the likeliest first.
        let candidates = self.counter.label_columns();
        let named: Vec<_> = candidates.iter().filter(|column| is_named_like_labels(column.name)).collect();
        if let Some(best) = named.first() {
            // Many files give each label twice, as a number and as a word.
            if best.is_surely_trained(self.rows) && named.iter().all(|other| best.groups_rows_like(other)) {
                return Ok(Some(best.name.into()));
            }
            let names: Vec<_> = named.iter().map(|column| column.name).collect();
            return Err(ambiguous_error(file, &names, text_with_label("text", best.name)));
        }

        if let Some(reply) = self.reply_column() {
            return Err(ambiguous_error(file, &[reply], text_with_label("text", reply)));
        }
        self.ensure_only_facts(&candidates, file)?;
        Ok(None)
    }

    /// A column that is named like replies or labels, unless the texts seem to be made of it and a prompt.
    fn reply_column(&self) -> Option<&str> {
        if self.unread.iter().any(|name| is_named_like(name, &PROMPT_NAMES)) {
            return None;
        }
        let reply = self.unread.iter().find(|name| is_named_like(name, &REPLY_NAMES) || is_named_like_labels(name))?;
        Some(reply)
    }

    /// Refuses columns with few values, unless they are a few numbers among many facts, as in a corpus from the web.
    fn ensure_only_facts(&self, candidates: &[LabelColumn], file: &Path) -> Result<()> {
        let Some(best) = candidates.first() else { return Ok(()) };
        let names: Vec<_> = candidates.iter().map(|column| column.name).collect();
        if best.has_words() {
            return Err(ambiguous_error(file, &names, text_with_label("text", best.name)));
        }
        let has_other_facts = self.unread.len() > candidates.len();
        if !has_other_facts {
            return Err(ambiguous_error(file, &names, Columns { text: Some("text".into()), ..Columns::default() }));
        }
        Ok(())
    }
}

/// The error for a file in which these columns, of which there is at least one, may or may not be meant to be trained.
fn ambiguous_error(file: &Path, names: &[&str], guess: Columns) -> Error {
    let error = input_error!(
        "{} has {} beside its `text`, so it is not clear what to train",
        display_path(file),
        list(names.iter().map(|name| quote(name)))
    );
    let advice = format!(
        "To train the model to reply to each text with that column, set\n  columns: {{prompt: text, completion: {}}}\n\
         To train on the texts alone, set\n  columns: {{text: text}}",
        json!(names[0])
    );
    error.note(advice).suggesting("columns", json!(guess))
}
