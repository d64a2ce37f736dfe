//! Holds what tables of text and the sheets of workbooks share: finding the header below any titles, and pairing a
//! row's cells with its names.

use std::path::Path;

use serde_json::Value;

use super::stream::{error_at_line, insert_column};
use crate::{
    data::row::{Record, RowFormat, Wanted, same_column_name},
    error::{Error, Result, bail, input_error},
    text::display_path,
};

/// How many records are searched for the header, which may be below titles and notes.
pub const HEADER_SEARCH_RECORDS: usize = 30;
/// The most title lines that may be above a header that is recognized by a single name, such as `text`.
const MAX_TITLE_LINES: usize = 3;

/// A record that is the header of a table, or may be.
pub struct Header {
    pub names: Vec<String>,
    pub line: usize,
}

impl Header {
    /// The names that are not blank, trimmed.
    pub fn column_names(&self) -> Vec<&str> {
        self.names.iter().map(|name| name.trim()).filter(|name| !name.is_empty()).collect()
    }

    /// Pairs a row's cells with the column names. A cell that is blank or missing becomes null.
    pub fn record(&self, cells: Vec<Value>) -> Result<Record> {
        let is_own_name =
            |(name, cell): (&String, &Value)| cell.as_str().is_some_and(|text| same_column_name(name, text));
        if self.names.iter().zip(&cells).all(is_own_name) {
            bail!("the row repeats the header");
        }

        // A header with spaces around its names shows that the columns are aligned, so the cells are trimmed too.
        let is_padded = self.names.iter().any(|name| name.trim() != name);
        let mut cells = cells.into_iter();
        let mut record = Record::new();
        for name in &self.names {
            let value = match cells.next().unwrap_or_default() {
                Value::String(text) if text.trim().is_empty() => Value::Null,
                Value::String(text) if is_padded => text.trim().replace("\r\n", "\n").into(),
                Value::String(text) => text.replace("\r\n", "\n").into(),
                other => other,
            };
            if !name.trim().is_empty() {
                insert_column(&mut record, name.trim().into(), value);
            }
        }
        Ok(record)
    }
}

/// Tests the first records of a table, in order, for being its header.
pub struct HeaderSearch<'a> {
    wanted: Wanted<'a>,
    /// How many of the records so far are not blank.
    filled_records: usize,
    /// Whether the records so far show that a table has started, and are not only titles.
    is_below_table: bool,
}

impl<'a> HeaderSearch<'a> {
    pub fn new(wanted: Wanted<'a>) -> Self {
        Self { wanted, filled_records: 0, is_below_table: false }
    }

    /// Whether the next record has the columns of a known format.
    pub fn test_next(&mut self, record: &Header) -> bool {
        let columns = record.column_names();
        let fits = match self.wanted.detect(&columns) {
            // These formats are known by one name, such as `text`. Below the start of a table, that is more likely a
            // value in a row whose header is unknown.
            Some(RowFormat::Text(_) | RowFormat::Chat(_)) => !self.is_below_table,
            Some(_) => true,
            None => false,
        };

        if !columns.is_empty() {
            self.filled_records += 1;
        }
        // A title has one cell. So a table has started at a record with several, or after too many to be titles.
        if columns.len() > 1 || self.filled_records > MAX_TITLE_LINES {
            self.is_below_table = true;
        }
        fits
    }
}

/// The error for a table in which none of the first `records` fits. It shows the one that looks most like a header.
pub fn no_header_error(path: &Path, records: &[Header], wanted: Wanted) -> Error {
    let first_with_columns = records.iter().find(|record| record.column_names().len() > 1);
    let Some(likeliest) = first_with_columns.or(records.first()) else {
        return input_error!("{} is empty", display_path(path));
    };

    let error = RowFormat::unknown_columns_error(&likeliest.column_names(), wanted.columns);
    error_at_line(error, path, likeliest.line, "")
}
