//! Writes a data file's rows with columns added, as JSON Lines or as a table.
//!
//! Each row is one write with no buffer, so the file holds whole rows however the program ends. No file is replaced.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
};

use indexmap::IndexSet;
use serde_json::Value;

use super::output::{Output, json_line};
use crate::{
    data::{Record, data_extension},
    error::{Error, FileResult, Result, bail},
    files::{absolute, append_whole, is_taken},
    text::{display_path, quote},
};

/// A destination that has been checked, and not yet created.
pub struct RowFile {
    /// `None` is stdout.
    path: Option<PathBuf>,
    /// The delimiter of a table.
    delimiter: Option<u8>,
    /// Whether the rows come from a table, whose own cells are then kept exactly.
    is_from_table: bool,
}

pub struct RowWriter {
    /// `None` is stdout.
    file: Option<OpenFile>,
    /// The delimiter of a table.
    delimiter: Option<u8>,
    is_from_table: bool,
    /// Every column that any row is given with.
    given: IndexSet<String>,
    added: Vec<String>,
}

struct OpenFile {
    file: File,
    path: PathBuf,
}

impl RowFile {
    /// Checks the path `out`, at which the rows of `source` are to be written. `-` is stdout.
    pub fn check(out: &Path, source: &Path) -> Result<Self> {
        let is_from_table = matches!(data_extension(source), Some("csv" | "tsv"));
        if out == "-" {
            return Ok(Self { path: None, delimiter: None, is_from_table });
        }

        let ending = out.extension().map(|ending| ending.to_string_lossy().to_lowercase());
        let delimiter = match ending.as_deref() {
            Some("jsonl" | "ndjson") => None,
            Some("csv") => Some(b','),
            Some("tsv") => Some(b'\t'),
            _ => bail!("`--out` must end in .jsonl, .csv or .tsv, or be -, and {} does not", display_path(out)),
        };

        let path = absolute(out);
        if is_taken(&path) {
            bail!("{} exists, and is not replaced: remove it, or give another `--out`", display_path(out));
        }
        Ok(Self { path: Some(path), delimiter, is_from_table })
    }

    /// Creates the file for these `rows`, each of which will get the `added` columns.
    pub fn create<'a>(
        self,
        rows: impl Iterator<Item = &'a Record>,
        added: Vec<String>,
        output: &Output,
    ) -> Result<RowWriter> {
        let distinct_columns: IndexSet<&String> = rows.flat_map(Record::keys).collect();
        let given = distinct_columns.into_iter().cloned().collect();

        let Self { path, delimiter, is_from_table } = self;
        let file = path.map(OpenFile::create).transpose()?;
        let mut writer = RowWriter { file, delimiter, is_from_table, given, added };

        for name in &writer.added {
            if writer.given.contains(name) {
                let new_name = writer.name_for(name);
                output.note(format_args!("the rows' own {} is written as {}", quote(name), quote(&new_name)));
            }
        }
        if let Some(delimiter) = delimiter {
            writer.write_cells(writer.header(), delimiter)?;
        }
        Ok(writer)
    }
}

impl OpenFile {
    /// Creates a new file, and any missing folder above it.
    fn create(path: PathBuf) -> Result<Self> {
        let folder = path.with_file_name("");
        fs::create_dir_all(folder).writing(&path)?;
        let file = File::create_new(&path).writing(&path)?;
        Ok(Self { file, path })
    }
}

impl RowWriter {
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

    /// A value that came with the rows, as a table's cell. Text from a table gets no apostrophe, even as a formula.
    fn given_cell(&self, value: &Value) -> String {
        match value {
            Value::String(text) if self.is_from_table => text.clone(),
            other => cell(other),
        }
    }

    fn header(&self) -> Vec<String> {
        let mut cells = Vec::new();
        for name in &self.given {
            cells.push(self.given_cell(&self.name_for(name).into()));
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
        let mut cells = Vec::with_capacity(self.given.len() + added.len());
        for name in &self.given {
            cells.push(self.given_cell(row.get(name).unwrap_or_default()));
        }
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

fn looks_like_formula(text: &str) -> bool {
    text.trim_start().starts_with(['=', '+', '-', '@']) || text.starts_with(['\t', '\r'])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_text_that_looks_like_a_formula_stays_text() {
        let values = serde_json::json!(["=1+1", " @SUM(A1)", "-2+3", "\tx", "a=b", -2, null, [1]]);
        let cells: Vec<_> = values.as_array().unwrap().iter().map(cell).collect();
        assert_eq!(cells, ["'=1+1", "' @SUM(A1)", "'-2+3", "'\tx", "a=b", "-2", "", "[1]"]);
    }
}
