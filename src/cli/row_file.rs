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
    files::{absolute, is_taken},
    text::{display_path, quote},
};

/// A destination that has been found fit.
pub struct RowFile {
    /// `None` is stdout.
    path: Option<PathBuf>,
    /// The delimiter of a table.
    delimiter: Option<u8>,
    /// Whether the rows come from a table, whose own cells are then kept exactly.
    is_from_table: bool,
}

pub struct RowWriter {
    destination: RowFile,
    file: Option<File>,
    /// Every column that any row has.
    columns: IndexSet<String>,
    added: Vec<String>,
}

impl RowFile {
    /// Checks the path `out`, at which the rows of `source` are to be written. `-` is stdout.
    pub fn check(out: &Path, source: &Path) -> Result<Self> {
        let path = (out != "-").then(|| absolute(out));
        let ending = out.extension().map(|ending| ending.to_string_lossy().to_lowercase());
        let delimiter = match ending.as_deref() {
            _ if path.is_none() => None,
            Some("jsonl" | "ndjson") => None,
            Some("csv") => Some(b','),
            Some("tsv") => Some(b'\t'),
            _ => bail!("`--out` must end in .jsonl, .csv or .tsv, or be -, and {} does not", display_path(out)),
        };
        if path.as_ref().is_some_and(|path| is_taken(path)) {
            bail!("{} exists, and is not replaced: remove it, or give another `--out`", display_path(out));
        }
        Ok(Self { path, delimiter, is_from_table: matches!(data_extension(source), Some("csv" | "tsv")) })
    }

    /// Creates the file for these `rows`, each of which will get the `added` columns.
    pub fn create<'a>(
        self,
        rows: impl Iterator<Item = &'a Record>,
        added: Vec<String>,
        output: &Output,
    ) -> Result<RowWriter> {
        let create = |path: &PathBuf| {
            fs::create_dir_all(path.with_file_name("")).and_then(|()| File::create_new(path)).writing(path)
        };
        let columns: IndexSet<&String> = rows.flat_map(Record::keys).collect();
        let columns = columns.into_iter().cloned().collect();
        let mut writer =
            RowWriter { file: self.path.as_ref().map(create).transpose()?, destination: self, columns, added };
        for name in writer.added.iter().filter(|name| writer.columns.contains(*name)) {
            output.note(format_args!("the rows' own {} is written as {}", quote(name), quote(&writer.name_for(name))));
        }
        if let Some(delimiter) = writer.destination.delimiter {
            let own = writer.columns.iter().map(|name| writer.own_cell(&writer.name_for(name).into()));
            let header = own.chain(writer.added.clone()).collect();
            writer.write_cells(header, delimiter)?;
        }
        Ok(writer)
    }
}

impl RowWriter {
    /// The name under which one of the rows' own columns is written, so that no added column replaces it.
    fn name_for(&self, own: &str) -> String {
        let mut name = own.to_owned();
        while self.added.contains(&name) || name != own && self.columns.contains(&name) {
            name.insert_str(0, "given_");
        }
        name
    }

    fn own_cell(&self, value: &Value) -> String {
        match value {
            Value::String(text) if self.destination.is_from_table => text.clone(),
            other => cell(other),
        }
    }

    /// Writes a row, with a value for each added column. If stdout has been closed, the error is a cancellation.
    pub fn write(&mut self, row: Record, added: Vec<Value>) -> Result<()> {
        if let Some(delimiter) = self.destination.delimiter {
            let own = self.columns.iter().map(|name| self.own_cell(row.get(name).unwrap_or_default()));
            return self.write_cells(own.chain(added.iter().map(cell)).collect(), delimiter);
        }
        let own = row.into_iter().map(|(name, value)| (self.name_for(&name), value));
        let whole: Record = own.chain(self.added.iter().cloned().zip(added)).collect();
        self.write_bytes(json_line(&whole)?.as_bytes())
    }

    fn write_cells(&mut self, cells: Vec<String>, delimiter: u8) -> Result<()> {
        let mut line = csv::WriterBuilder::new().delimiter(delimiter).from_writer(Vec::new());
        line.write_record(cells).map_err(Error::failure)?;
        self.write_bytes(&line.into_inner().map_err(Error::failure)?)
    }

    fn write_bytes(&mut self, bytes: &[u8]) -> Result<()> {
        match self.file.as_mut().zip(self.destination.path.as_ref()) {
            Some((file, path)) => crate::files::append_whole(file, bytes).writing(path),
            None => io::stdout().write_all(bytes).map_err(|error| match error.kind() {
                io::ErrorKind::BrokenPipe => Error::cancelled(),
                _ => Error::failure(format!("cannot write the rows: {error}")),
            }),
        }
    }

    /// Returns the file's path, unless the rows went to stdout.
    pub fn finish(self) -> Result<Option<PathBuf>> {
        self.file
            .zip(self.destination.path)
            .map(|(file, path)| file.sync_all().writing(&path).map(|()| path))
            .transpose()
    }
}

/// A value as a table's cell. A text that a spreadsheet would take for a formula gets an apostrophe before it.
fn cell(value: &Value) -> String {
    match value {
        Value::String(text)
            if text.trim_start().starts_with(['=', '+', '-', '@']) || text.starts_with(['\t', '\r']) =>
        {
            format!("'{text}")
        }
        Value::String(text) => text.clone(),
        Value::Null => String::new(),
        other => other.to_string(),
    }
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
