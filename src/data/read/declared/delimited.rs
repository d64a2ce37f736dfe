//! Parses a table whose delimiter, quoting and header are declared. The rules are those of pandas' `read_csv`.

use std::{
    io::{BufRead, Read},
    path::Path,
};

use csv::{ByteRecord, ReaderBuilder};
use serde_json::Value;

use crate::{
    data::{
        read::stream::{MAX_ROW_BYTES, RecordVisitor, error_at_line, insert_column, row_too_large, utf8},
        row::Record,
    },
    error::{FileResult, Result, bail, input_error},
};

/// The `csv` crate lets the end of a file close a quote. So this line is added, and a value that has swallowed it is unclosed.
const LAST_LINE: &[u8] = b"\n\0";

#[derive(Clone)]
pub struct Delimited {
    pub delimiter: u8,
    /// With none, a quotation mark is a character like any other.
    pub quote: Option<u8>,
    /// How many lines at the top are not part of the table.
    pub skipped_lines: usize,
    /// Which of the table's records is the header, if one is. Those above it are not rows.
    pub header: Option<usize>,
    /// The columns' names, in place of the header's. With neither, they are numbered from 0.
    pub names: Option<Vec<String>>,
    pub wide_rows: WideRows,
}

/// What becomes of a row with more values than there are columns.
#[derive(Clone, Copy, PartialEq)]
pub enum WideRows {
    Bad,
    Skipped,
}

impl Delimited {
    /// Passes each record below the header to `visit`.
    pub(super) fn read(&self, path: &Path, contents: &mut dyn BufRead, visit: RecordVisitor) -> Result<()> {
        for _ in 0..self.skipped_lines {
            if contents.skip_until(b'\n').reading(path)? == 0 {
                break;
            }
        }

        let mut builder = ReaderBuilder::new();
        builder.delimiter(self.delimiter).has_headers(false).flexible(true);
        match self.quote {
            Some(quote) => builder.quote(quote),
            None => builder.quoting(false),
        };
        // The limit of `take` is set anew for each record, and a record that uses it up is too large.
        let mut parser = builder.from_reader(contents.chain(LAST_LINE).take(0));
        let mut cells = ByteRecord::new();
        let mut names = self.names.clone();

        for index in 0.. {
            parser.get_mut().set_limit(MAX_ROW_BYTES as u64);
            if !parser.read_byte_record(&mut cells).reading(path)? {
                break;
            }
            let line = self.skipped_lines + cells.position().map_or(1, csv::Position::line) as usize;
            if parser.get_ref().limit() == 0 {
                return Err(error_at_line(row_too_large(), path, line, ""));
            }

            if cells.as_slice().ends_with(LAST_LINE) {
                return Err(error_at_line(input_error!("a quote opens a value and does not close it"), path, line, ""));
            }
            // The added line as a record of its own, without its line break, is the end of the file.
            if cells.as_slice() == LAST_LINE.trim_ascii_start() {
                break;
            }

            if let Some(header) = self.header
                && index <= header
            {
                if index == header && names.is_none() {
                    names = Some(cells.iter().map(|name| String::from_utf8_lossy(name).into()).collect());
                }
                continue;
            }

            let names = names.get_or_insert_with(|| (0..cells.len()).map(|number| number.to_string()).collect());
            let is_skipped = cells.len() > names.len() && self.wide_rows == WideRows::Skipped;
            let is_blank = cells.as_slice().trim_ascii().is_empty();
            if !is_skipped && !is_blank {
                visit(line, record(names, &cells), "")?;
            }
        }
        Ok(())
    }
}

/// Pairs a row's cells with the columns' names. A blank or missing cell becomes null.
fn record(names: &[String], cells: &ByteRecord) -> Result<Record> {
    if cells.len() > names.len() {
        bail!("the row has {} values, and the table has {} columns", cells.len(), names.len());
    }

    let mut record = Record::new();
    for (index, name) in names.iter().enumerate() {
        let cell = utf8(cells.get(index).unwrap_or_default())?;
        let value = if cell.trim().is_empty() { Value::Null } else { cell.replace("\r\n", "\n").into() };
        insert_column(&mut record, name.clone(), value);
    }
    Ok(record)
}
