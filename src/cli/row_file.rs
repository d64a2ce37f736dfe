//! Writes a data file's rows with columns added, as JSON Lines or as a table.
//!
//! Each row is one write with no buffer, so the file holds whole rows however the program ends. No file is replaced,
//! but one that has the first of the rows can be continued.

use std::{
    fs::{self, File, TryLockError},
    io::{self, Write},
    path::{Path, PathBuf},
    sync::LazyLock,
};

use fancy_regex::Regex;
use indexmap::IndexSet;
use serde_json::Value;

use super::output::{Output, json_line};
use crate::{
    data::Record,
    error::{Error, FileResult, Result, bail, input_error},
    files::{absolute, append_whole, is_taken, read_text},
    text::{display_path, quote},
};

/// A destination that has been checked, and not yet created.
pub struct RowFile {
    /// `None` is stdout.
    path: Option<PathBuf>,
    /// The delimiter of a table.
    delimiter: Option<u8>,
}

pub struct RowWriter {
    /// `None` is stdout.
    file: Option<OpenFile>,
    /// The delimiter of a table.
    delimiter: Option<u8>,
    /// Every column that any row is given with.
    given: IndexSet<String>,
    added: Vec<String>,
}

struct OpenFile {
    file: File,
    path: PathBuf,
}

impl RowFile {
    /// A new file at `out`, or stdout if that is `-`.
    pub fn check(out: &Path) -> Result<Self> {
        let file = Self::at(out)?;
        file.ensure_absent()?;
        Ok(file)
    }

    /// As [`Self::check`], for a file that may exist.
    pub fn at(out: &Path) -> Result<Self> {
        if out == "-" {
            return Ok(Self { path: None, delimiter: None });
        }

        let ending = out.extension().map(|ending| ending.to_string_lossy().to_lowercase());
        let delimiter = match ending.as_deref() {
            Some("jsonl" | "ndjson") => None,
            Some("csv") => Some(b','),
            Some("tsv") => Some(b'\t'),
            _ => bail!("`--out` must end in .jsonl, .csv or .tsv, or be -, and {} does not", display_path(out)),
        };
        Ok(Self { path: Some(absolute(out)), delimiter })
    }

    /// `None` is stdout.
    pub fn path(&self) -> Option<&Path> {
        self.path.as_deref()
    }

    pub fn ensure_absent(&self) -> Result<()> {
        if let Some(path) = &self.path
            && is_taken(path)
        {
            bail!("{} exists, and is not replaced: remove it, or give another `--out`", display_path(path));
        }
        Ok(())
    }

    /// Creates the file for these `rows`, each of which will get the `added` columns.
    pub fn create(self, rows: &[&Record], added: Vec<String>, output: &Output) -> Result<RowWriter> {
        let file = self.path.map(OpenFile::create).transpose()?;
        let mut writer = RowWriter::new(file, self.delimiter, rows, added);

        for name in &writer.added {
            if writer.given.contains(name) {
                let new_name = writer.name_for(name);
                output.note(format_args!("the rows' own {} is written as {}", quote(name), quote(&new_name)));
            }
        }
        if let Some(delimiter) = self.delimiter {
            writer.write_cells(writer.header(), delimiter)?;
        }
        Ok(writer)
    }

    /// Opens a file that [`Self::create`] made with the same arguments. Also returns how many of the `rows` it has.
    pub fn reopen(self, rows: &[&Record], added: Vec<String>) -> Result<(RowWriter, usize)> {
        // Only a file is ever continued, and never stdout, so there is a path.
        let path = self.path.unwrap_or_default();
        let file = File::options().append(true).open(&path).writing(&path)?;
        let writer = RowWriter::new(Some(OpenFile::locked(file, path.clone())?), self.delimiter, rows, added);

        // It needs no limit, since all its rows are in memory already.
        let text = read_text(&path, u64::MAX)?;
        let count = match self.delimiter {
            Some(delimiter) => writer.count_table_rows(&text, rows, delimiter),
            None => writer.count_json_rows(&text, rows),
        };
        let ends_with_whole_row = text.is_empty() || text.ends_with('\n');
        if let Some(count) = count
            && ends_with_whole_row
        {
            return Ok((writer, count));
        }

        let error = input_error!("{} cannot be continued, since it or the data has been edited", display_path(&path));
        Err(error.note("It must have the first of the data's rows, whole and in order."))
    }
}

impl OpenFile {
    /// Creates a new file, and any missing folder above it.
    fn create(path: PathBuf) -> Result<Self> {
        let folder = path.with_file_name("");
        fs::create_dir_all(folder).writing(&path)?;
        let file = File::create_new(&path).writing(&path)?;
        Self::locked(file, path)
    }

    /// Keeps a second command from continuing the file meanwhile. A file system that has no locks is used without one.
    fn locked(file: File, path: PathBuf) -> Result<Self> {
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            bail!("another command is writing {}", display_path(&path));
        }
        Ok(Self { file, path })
    }
}

impl RowWriter {
    fn new(file: Option<OpenFile>, delimiter: Option<u8>, rows: &[&Record], added: Vec<String>) -> Self {
        let distinct_columns: IndexSet<&String> = rows.iter().flat_map(|row| row.keys()).collect();
        let given = distinct_columns.into_iter().cloned().collect();
        Self { file, delimiter, given, added }
    }

    /// How many rows a table has, if they are the first of `rows`.
    fn count_table_rows(&self, text: &str, rows: &[&Record], delimiter: u8) -> Option<usize> {
        let mut reader = csv::ReaderBuilder::new().delimiter(delimiter).from_reader(text.as_bytes());
        if *reader.headers().ok()? != self.header() {
            return None;
        }

        let mut count = 0;
        for written in reader.records() {
            let expected = self.given_cells(rows.get(count)?);
            if !written.ok()?.iter().take(expected.len()).eq(&expected) {
                return None;
            }
            count += 1;
        }
        Some(count)
    }

    /// How many rows a text of JSON Lines has, if they are the first of `rows`.
    fn count_json_rows(&self, text: &str, rows: &[&Record]) -> Option<usize> {
        let mut count = 0;
        for line in text.lines() {
            let written: Record = serde_json::from_str(line).ok()?;
            for (name, value) in *rows.get(count)? {
                if written.get(&self.name_for(name)) != Some(value) {
                    return None;
                }
            }
            count += 1;
        }
        Some(count)
    }

    /// The name under which one of the rows' own columns is written, so that no added column replaces it.
    fn name_for(&self, given_name: &str) -> String {
        let mut name = given_name.to_owned();
        if !self.added.contains(&name) {
            return name;
        }

        while self.added.contains(&name) || self.given.contains(&name) {
            name.insert_str(0, "given_");
        }
        name
    }

    /// A row's own values as the cells of a table.
    fn given_cells(&self, row: &Record) -> Vec<String> {
        self.given.iter().map(|name| cell(row.get(name).unwrap_or_default())).collect()
    }

    fn header(&self) -> Vec<String> {
        let mut cells = Vec::new();
        for name in &self.given {
            cells.push(cell(&self.name_for(name).into()));
        }
        cells.extend_from_slice(&self.added);
        cells
    }

    /// Writes a row, with a value for each added column. If stdout has been closed, the error is a cancellation.
    pub fn write(&mut self, row: Record, added: Vec<Value>) -> Result<()> {
        match self.delimiter {
            Some(delimiter) => self.write_table_row(&row, &added, delimiter),
            None => self.write_json_row(row, added),
        }
    }

    fn write_table_row(&mut self, row: &Record, added: &[Value], delimiter: u8) -> Result<()> {
        let mut cells = self.given_cells(row);
        cells.extend(added.iter().map(cell));
        self.write_cells(cells, delimiter)
    }

    fn write_json_row(&mut self, row: Record, added: Vec<Value>) -> Result<()> {
        let mut whole = Record::with_capacity(row.len() + added.len());
        for (name, value) in row {
            whole.insert(self.name_for(&name), value);
        }
        for (name, value) in self.added.iter().zip(added) {
            whole.insert(name.clone(), value);
        }
        self.write_bytes(json_line(&whole)?.as_bytes())
    }

    fn write_cells(&mut self, cells: Vec<String>, delimiter: u8) -> Result<()> {
        let mut line = csv::WriterBuilder::new().delimiter(delimiter).from_writer(Vec::new());
        line.write_record(cells).map_err(Error::failure)?;
        let bytes = line.into_inner().map_err(Error::failure)?;
        self.write_bytes(&bytes)
    }

    fn write_bytes(&mut self, bytes: &[u8]) -> Result<()> {
        if let Some(OpenFile { file, path }) = &self.file {
            return append_whole(file, bytes).writing(path);
        }

        match io::stdout().write_all(bytes) {
            Ok(()) => Ok(()),
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(Error::cancelled()),
            Err(error) => Err(Error::failure(format!("cannot write the rows: {error}"))),
        }
    }

    /// Returns the file's path, unless the rows went to stdout.
    pub fn finish(self) -> Result<Option<PathBuf>> {
        let Some(OpenFile { file, path }) = self.file else { return Ok(None) };
        file.sync_all().writing(&path)?;
        Ok(Some(path))
    }
}

/// A value as a table's cell. A text that a spreadsheet would take for a formula gets an apostrophe before it.
fn cell(value: &Value) -> String {
    match value {
        Value::String(text) if looks_like_formula(text) => format!("'{text}"),
        Value::String(text) => text.clone(),
        Value::Null => String::new(),
        other => other.to_string(),
    }
}

/// A number with a sign, such as `-5`, `+1,200.50`, `-1e-3` or `-7 %`.
static SIGNED_NUMBER: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"^[+-][$€£]?[.,]?[0-9][0-9.,]*([eE][+-]?[0-9]+)? ?[%$€£]?$").expect("the pattern is valid")
});

fn looks_like_formula(text: &str) -> bool {
    // Some spreadsheets take the full-width signs too.
    const FORMULA_SIGNS: [char; 8] = ['=', '+', '-', '@', '＝', '＋', '－', '＠'];

    let trimmed = text.trim();
    let is_lone_sign = matches!(trimmed, "-" | "+");
    if is_lone_sign || SIGNED_NUMBER.is_match(trimmed).unwrap_or(false) {
        return false;
    }
    trimmed.starts_with(FORMULA_SIGNS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_text_that_looks_like_a_formula_stays_text() {
        let values = serde_json::json!(["=1+1", " @SUM(A1)", "-2+3", "\t=x", "＝1", "a=b", -2, null, [1]]);
        let cells: Vec<_> = values.as_array().unwrap().iter().map(cell).collect();
        assert_eq!(cells, ["'=1+1", "' @SUM(A1)", "'-2+3", "'\t=x", "'＝1", "a=b", "-2", "", "[1]"]);
    }

    #[test]
    fn a_number_with_a_sign_is_no_formula() {
        for number in ["-5", "+3", "-0.25", "-.5", "-1,200.50", "-1e-3", "-7%", "-$4", " -5 ", "-"] {
            assert_eq!(cell(&number.into()), number);
        }
    }
}
