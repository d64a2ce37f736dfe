//! Finds the `columns` of a file of texts with labels, for a config that names none.
//!
//! Read as plain text, such a file would train everything but what it is for. A file that may be either is refused.

use std::{collections::BTreeSet, ops::ControlFlow, path::Path};

use serde::Deserialize;
use serde_json::json;

use super::layout::Layout;
use crate::{
    config::{Columns, DataSource, Experiment},
    data::{
        read::Reader,
        row::{Content, LabelColumn, LabelCounter, is_named_like, is_named_like_labels, is_named_like_metadata},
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
    rows: usize,
    /// The columns that are not read, except those that are named like facts about a text.
    unread: BTreeSet<String>,
    counter: LabelCounter,
}

/// The `columns` that train a file's labels, or `None` if it has none. A file that cannot be read has none, and its
/// error comes when it is loaded.
pub fn implied_columns(file: &Path) -> Result<Option<Columns>> {
    implied_columns_with(file, Reader::default())
}

/// The same for a source, whose `reader` may have a workbook's sheet or a card's options.
pub(super) fn implied_columns_with(file: &Path, reader: Reader) -> Result<Option<Columns>> {
    if !file.is_file() {
        return Ok(None);
    }

    match BesideTexts::read(file, &reader) {
        Ok(beside) => Ok(beside.label_column(file)?.map(|label| text_with_label("text", &label))),
        Err(error) => Ok(under_other_names(file, reader, &error)),
    }
}

/// The config's `columns`, or else those that the experiment's first training file on this machine implies.
pub fn own_columns(experiment: &Experiment) -> Option<Columns> {
    let config = &experiment.train;
    if config.columns.is_some() {
        return config.columns.clone();
    }

    let DataSource { path, sheet, .. } = config.data_dir.as_ref()?.sources().into_iter().next()?;
    let file = if path.is_dir() { Layout::of(&path).ok()?.first_file().into() } else { path };
    implied_columns_with(&file, Reader { sheet, ..Reader::default() }).ok()?
}

/// The implied `columns` of a file that is to be scored. A few rows say little, so the experiment's own come first.
pub(super) fn columns_for_file(file: &Path, experiment: &Experiment) -> Result<Option<Columns>> {
    let reader = Reader { columns: own_columns(experiment), ..Reader::default() };
    if reader.columns.is_some() && file.is_file() && can_read_first_row(&reader, file) {
        return Ok(reader.columns);
    }
    implied_columns(file)
}

pub(super) fn can_read_first_row(reader: &Reader, path: &Path) -> bool {
    unread_in_first_row(reader, path).is_some()
}

/// The columns of the first row that `reader` does not read, or `None` if it cannot read that row.
fn unread_in_first_row(reader: &Reader, path: &Path) -> Option<Vec<String>> {
    let mut unread = None;
    let outcome = reader.read(path, &mut |row, _| {
        unread = row.ok().map(|row| row.unread_columns);
        Ok(ControlFlow::Break(()))
    });
    outcome.ok().and(unread)
}

fn text_with_label(text: &str, label: &str) -> Columns {
    Columns { prompt: Some(text.into()), completion: Some(label.into()), ..Columns::default() }
}

/// The columns of a file that has no usual format, if it has only labels, one other column and facts about that. `error`
/// is from reading it, and holds a guess at two of its columns.
fn under_other_names(file: &Path, reader: Reader, error: &Error) -> Option<Columns> {
    let guess = Columns::deserialize(error.suggested_value("columns")?).ok()?;
    let first = guess.prompt?;
    let second = guess.completion?;
    let columns =
        if is_named_like_labels(&second) { text_with_label(&first, &second) } else { text_with_label(&second, &first) };
    let has_one_of_labels = is_named_like_labels(&first) != is_named_like_labels(&second);

    let reader = Reader { columns: Some(columns), ..reader };
    let has_nothing_else = unread_in_first_row(&reader, file)?.iter().all(|name| is_named_like_metadata(name));
    if has_one_of_labels && has_nothing_else { reader.columns } else { None }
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

    /// The one column that holds the texts' labels, if they have any.
    fn label_column(&self, file: &Path) -> Result<Option<String>> {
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
        if candidates.len() >= self.unread.len() {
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
