//! Finds the rows of a data file on a run's list of trained rows, although today's readers may give them other ids.
//!
//! *Format 1* is the older form of a run, which has no copy of its rows. The readers have been corrected since then.
//! An id is a hash of a row's texts in order, and a correction mostly changes which texts those are. So each likely
//! choice of a row's texts is hashed and looked up. Nothing is trained on what is made here.

use std::{
    collections::{HashSet, VecDeque},
    fs::File,
    io::Read,
    ops::ControlFlow,
    path::Path,
    sync::Arc,
};

use serde_json::Value;

use crate::{
    config::Columns,
    data::{
        Content, DataRow, RawRow, Reader, Record, Replies, TrainingFiles, data_extension, message, parse_messages,
        same_column_name,
    },
    error::{Error, Result},
    text::shared_start,
};

/// A row of a source as it is read today, whether it is good or bad.
pub struct FoundRow {
    /// The index of its file in the source.
    pub file: usize,
    pub line: usize,
    /// A bad row has none.
    pub id: Option<u64>,
    /// The id under which it is on the list, if it is.
    pub listed_id: Option<u64>,
}

/// A row as format 1 counted them.
pub struct FormerRow {
    line: usize,
    pub listed_id: Option<u64>,
}

#[derive(Default)]
pub struct SourceRows {
    pub rows: Vec<FoundRow>,
    /// What was a row then and is none today, such as the header of a table in a `.txt` file.
    pub gone: Vec<FormerRow>,
}

/// Reads a source's training files, and looks for each row among the `listed` ids.
pub fn find_rows(source: &TrainingFiles, listed: &HashSet<u64>) -> Result<SourceRows> {
    let mut found = SourceRows::default();
    for (file, path) in source.files.iter().enumerate() {
        if found.rows.len() >= source.rows_read {
            break;
        }
        let mut former_rows = former_rows(path, source, listed);

        source.reader.read(path, &mut |row, _| {
            let line = row.as_ref().map_or_else(line_of_error, |row| row.line);
            // Both readings go by rising lines. A former row on a line that today's reader has passed is gone.
            while let Some(gone) = former_rows.pop_front_if(|former| former.line < line) {
                found.gone.push(gone);
            }
            let former = former_rows.pop_front_if(|former| former.line == line);

            let id = row.ok().map(|row| row.id());
            let listed_as_former = former.and_then(|former| former.listed_id);
            let listed_as_today = id.filter(|id| listed.contains(id));
            let listed_id = listed_as_former.or(listed_as_today);
            found.rows.push(FoundRow { file, line, id, listed_id });
            Ok(stop_if(found.rows.len() >= source.rows_read))
        })?;
    }
    Ok(found)
}

fn line_of_error(error: &Error) -> usize {
    error.location().and_then(|location| location.line).unwrap_or(0)
}

fn stop_if(is_done: bool) -> ControlFlow<()> {
    if is_done { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
}

/// A file's rows as format 1 cut it into rows: without the options that a data set's card declares.
fn former_rows(path: &Path, source: &TrainingFiles, listed: &HashSet<u64>) -> VecDeque<FormerRow> {
    let reader = Reader { declared: Arc::default(), ..source.reader.clone() };
    // A reader that wants no column finds no header, and so gives each line.
    let line_reader = Reader { columns: Some(Columns::default()), ..Reader::default() };
    let parser = if had_a_row_on_each_line(path) { &line_reader } else { &reader };

    let mut rows = VecDeque::new();
    let convert = |raw, line, _: &str| Ok(FormerRow { line, listed_id: listed_id(raw, &reader, listed) });
    // If the file cannot be parsed like this, its rows are looked up by today's ids alone.
    let _ = parser.read_as(path, Replies::ByObjective, convert, &mut |row, _| {
        rows.push_back(row.unwrap_or_else(|error| FormerRow { line: line_of_error(&error), listed_id: None }));
        Ok(stop_if(rows.len() >= source.rows_read))
    });
    rows
}

/// Whether format 1 took each line of this file for a row. It did so in a `.txt` file, where it saw the header of a
/// table only after a byte-order mark.
fn had_a_row_on_each_line(path: &Path) -> bool {
    if data_extension(path) != Some("txt") {
        return false;
    }

    let mut start = [0; 3];
    let is_read = File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok();
    is_read && encoding_rs::Encoding::for_bom(&start).is_none()
}

/// The one of the `listed` ids that a row had.
fn listed_id(raw: RawRow, reader: &Reader, listed: &HashSet<u64>) -> Option<u64> {
    if listed.is_empty() {
        return None;
    }
    let columns = raw.columns();
    let is_listed = |id: &u64| listed.contains(id);

    if let Ok(row) = reader.row(raw, 0)
        && let Some(id) = [Some(row.id()), id_before_corrections(row)].into_iter().flatten().find(is_listed)
    {
        return Some(id);
    }
    ids_of_cells(&columns).into_iter().find(is_listed)
}

/// The id that format 1 gave a row whose texts were not those of whole cells, or `None` for any other row.
fn id_before_corrections(mut row: DataRow) -> Option<u64> {
    match (&mut row.content, &row.rejected) {
        // Where the sides of a pair had the prompt in them, it ended with the last word that they shared.
        (Content::Pair { prompt, completion, .. }, Some(rejected)) => {
            let chosen = format!("{prompt}{completion}");
            let rejected = format!("{prompt}{}", rejected.reply());
            let length = shared_start(&chosen, &rejected).rfind(char::is_whitespace)?;
            *prompt = chosen[..length].into();
            *completion = chosen[length..].into();
        }
        // A tool's result that is a list of texts was joined.
        (Content::Chat { messages, .. }, _) => {
            for result in messages.iter_mut().filter(|message| message["role"] == "tool") {
                if let Ok(texts) = serde_json::from_str::<Vec<String>>(result["content"].as_str()?) {
                    result["content"] = texts.concat().into();
                }
            }
        }
        _ => return None,
    }
    Some(row.id())
}

/// The ids of one or two of a row's cells as they are written, with and without its `system` column before them.
fn ids_of_cells(columns: &Record) -> Vec<u64> {
    let mut beginnings = vec![Vec::new()];
    // A row for reward training may have an empty reply. So an empty cell comes first, and is only ever a `second`.
    let mut cells = vec![vec![message("user", "")]];
    for (name, value) in columns {
        let Some(messages) = cell_as_messages(value) else { continue };
        if same_column_name(name, "system") {
            beginnings.push(messages);
        } else {
            cells.push(messages);
        }
    }

    let mut ids = Vec::new();
    for (index, first) in cells.iter().enumerate().skip(1) {
        ids.push(id_of(first.clone()));
        for second in cells[..index].iter().chain(&cells[index + 1..]) {
            for beginning in &beginnings {
                ids.push(id_of([&beginning[..], first, second].concat()));
            }
        }
    }
    ids
}

/// A text as one message, whatever it spells, or a list as its messages.
fn cell_as_messages(value: &Value) -> Option<Vec<Record>> {
    match value {
        Value::String(text) => Some(vec![message("user", text)]),
        Value::Array(_) => parse_messages(value.clone(), "").ok(),
        _ => None,
    }
}

/// Roles are no part of an id, so this is also that of a text, or of a prompt with its completion.
fn id_of(messages: Vec<Record>) -> u64 {
    DataRow::new(Content::Chat { messages, tools: None, first_trained: 0 }, 0).id()
}
