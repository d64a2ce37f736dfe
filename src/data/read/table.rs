//! Parses CSV and TSV files as spreadsheets and people save them.
//!
//! The delimiter and the header's position are detected, since a header may be below titles or notes. The `csv` crate
//! accepts misplaced quotes, which would silently merge rows, so each record is checked against its source text.

use std::{
    cell::RefCell,
    collections::VecDeque,
    io::{BufRead, Read},
    path::Path,
};

use csv::{ByteRecord, ReaderBuilder};
use serde_json::Value;

use super::{
    extension::data_extension,
    stream::{InspectReader, MAX_ROW_BYTES, RecordVisitor, error_at_line, insert_column, row_too_large, utf8},
};
use crate::{
    data::{
        cells::Record,
        columns::{RowFormat, Wanted, same_column_name},
    },
    error::{FileResult, Result, bail},
    text::{display_path, quote},
};

/// How many records are searched for the header, which may be below titles and notes.
const HEADER_SEARCH_RECORDS: usize = 30;
/// How many bytes are read to search for the header.
const HEADER_SEARCH_BYTES: u64 = 1 << 16;
/// The most title lines that may be above a header that is recognized by a single name, such as `text`.
const MAX_TITLE_LINES: usize = 3;

/// A table's header record, and the delimiter under which it was found.
struct Header {
    delimiter: u8,
    /// Its index among the file's records.
    index: usize,
    names: Vec<String>,
}

fn parser<R: Read>(delimiter: u8, text: R) -> csv::Reader<R> {
    ReaderBuilder::new().delimiter(delimiter).has_headers(false).flexible(true).from_reader(text)
}

/// Whether the first line of `start` is a tab-separated header of a known format, with at least two columns.
pub fn has_tabbed_header(start: &[u8], wanted: Wanted) -> bool {
    let line = start.split(|byte| b"\r\n".contains(byte)).next().unwrap_or_default();
    let names: Vec<_> = utf8(line).unwrap_or_default().split('\t').collect();
    names.len() > 1 && wanted.detect(&names).is_some()
}

/// Finds the first record in `start`, under any delimiter, that has the columns of a known format.
fn find_header(path: &Path, start: &[u8], wanted: Wanted) -> Result<Header> {
    let delimiters = if data_extension(path) == Some("csv") { b",;\t|" } else { b"\t,;|" };
    let mut candidates = Vec::new();
    for &delimiter in delimiters {
        let (mut titles, mut is_below_table) = (0, false);
        for (index, record) in
            parser(delimiter, start).byte_records().take(HEADER_SEARCH_RECORDS).map_while(Result::ok).enumerate()
        {
            let names = record.iter().map(|name| String::from_utf8_lossy(name).into()).collect();
            let header = Header { delimiter, index, names };
            let fits = match wanted.detect(&header.column_names()) {
                // One value, such as `text`, may well be in a row of a table whose header is unknown.
                Some(RowFormat::Text(_) | RowFormat::Chat(_)) => !is_below_table,
                other => other.is_some(),
            };
            titles += header.column_names().len().min(1);
            is_below_table |= header.column_names().len() > 1 || titles > MAX_TITLE_LINES;
            candidates.push((header, record.position().map_or(1, csv::Position::line) as usize, fits));
        }
    }
    candidates.sort_by_key(|(header, line, _)| (*line, std::cmp::Reverse(header.column_names().len())));
    if let Some(found) = candidates.iter().position(|(.., fits)| *fits) {
        return Ok(candidates.swap_remove(found).0);
    }
    match candidates.iter().find(|(header, ..)| header.column_names().len() > 1).or(candidates.first()) {
        Some((likeliest, line, _)) => Err(error_at_line(
            RowFormat::unknown_columns_error(&likeliest.column_names(), wanted.columns),
            path,
            *line,
            "",
        )),
        None => bail!("{} is empty", display_path(path)),
    }
}

/// Passes each record below the header to `visit`, except those that are blank.
pub fn read(path: &Path, text: &mut dyn BufRead, wanted: Wanted, visit: RecordVisitor) -> Result<()> {
    let mut start = Vec::new();
    text.take(HEADER_SEARCH_BYTES).read_to_end(&mut start).reading(path)?;
    let header = find_header(path, &start, wanted)?;
    // Keeps the source text that the parser has read, so that each record can be compared with its own.
    let unparsed = RefCell::new(VecDeque::new());
    let recorded =
        InspectReader { inner: start.chain(text), inspect: |bytes: &[u8]| unparsed.borrow_mut().extend(bytes) };
    let mut parser = parser(header.delimiter, recorded.take(0));
    let mut cells = ByteRecord::new();
    let mut lines = LineCounter { number: 1, last_byte: 0 };
    let mut offset = 0;
    for index in 0.. {
        parser.get_mut().set_limit(MAX_ROW_BYTES as u64);
        if !parser.read_byte_record(&mut cells).reading(path)? {
            break;
        }
        let raw: Vec<u8> = unparsed.borrow_mut().drain(..(parser.position().byte() - offset) as usize).collect();
        let blank = raw.iter().take_while(|byte| b"\r\n".contains(byte)).count();
        let first_line = lines.advance(&raw[..blank]);
        let last_line = lines.advance(raw[blank..].trim_ascii_end());
        lines.advance(&raw[blank + raw[blank..].trim_ascii_end().len()..]);
        offset = parser.position().byte();
        if parser.get_ref().limit() == 0 {
            return Err(error_at_line(row_too_large(), path, first_line, ""));
        }
        if index > header.index && cells.iter().any(|cell| !cell.trim_ascii().is_empty()) {
            let source = utf8(&raw[blank..]);
            let record = source.clone().and_then(|raw| header.record(&cells, raw));
            let source = source.unwrap_or_default();
            match record {
                // An unclosed quote may have swallowed good rows, so this error is fatal even under `bad_rows: skip`.
                Err(error) if last_line > first_line && !source.is_empty() && !round_trips(&cells, source) => {
                    return Err(error_at_line(error, path, first_line, source)
                        .note(format_args!("The value runs on to line {last_line}.")));
                }
                record => visit(first_line, record, source)?,
            }
        }
    }
    Ok(())
}

/// Counts lines that end in LF, CRLF or CR.
struct LineCounter {
    number: usize,
    last_byte: u8,
}

impl LineCounter {
    /// Counts the line breaks in the next `bytes`, and returns the number of the line on which they end.
    fn advance(&mut self, bytes: &[u8]) -> usize {
        for &byte in bytes {
            self.number += usize::from(byte == b'\r' || byte == b'\n' && self.last_byte != b'\r');
            self.last_byte = byte;
        }
        self.number
    }
}

/// Whether writing the cells out again gives `raw`, their source text. It does not if a quote is misplaced.
fn round_trips(cells: &ByteRecord, mut raw: &str) -> bool {
    cells.iter().map(String::from_utf8_lossy).all(|cell| {
        let written = if raw.starts_with('"') { format!("\"{}\"", cell.replace('"', "\"\"")) } else { cell.into() };
        raw.strip_prefix(&written).map(|after| raw = after.get(1..).unwrap_or_default()).is_some()
    })
}

impl Header {
    /// The names that are not blank, trimmed.
    fn column_names(&self) -> Vec<&str> {
        self.names.iter().map(|name| name.trim()).filter(|name| !name.is_empty()).collect()
    }

    /// Pairs a row's cells with the column names. A blank cell becomes null. `raw` is the row's source text.
    fn record(&self, cells: &ByteRecord, raw: &str) -> Result<Record> {
        if !round_trips(cells, raw) {
            bail!(
                "a quote opens a value and does not close it; put the whole value in quotes, and double those inside it"
            );
        }
        let cells = cells.iter().map(utf8).collect::<Result<Vec<_>>>()?;
        let width = self.names.iter().rposition(|name| !name.trim().is_empty()).map_or(0, |last| last + 1);
        if cells.iter().skip(width).any(|cell| !cell.trim().is_empty()) {
            let delimiter = quote(&char::from(self.delimiter).to_string().replace('\t', "tab"));
            bail!(
                "the row has {} values and the header {width}; a value with a {delimiter} in it needs quotes",
                cells.len()
            );
        }
        if self.names.iter().zip(&cells).all(|(name, cell)| same_column_name(name, cell)) {
            bail!("the row repeats the header");
        }
        let is_padded = self.names.iter().any(|name| name.trim() != name);
        let mut record = Record::new();
        for (index, name) in self.names.iter().enumerate().filter(|(_, name)| !name.trim().is_empty()) {
            let cell = cells
                .get(index)
                .map(|cell| if is_padded { cell.trim() } else { cell })
                .filter(|cell| !cell.trim().is_empty());
            insert_column(
                &mut record,
                name.trim().into(),
                cell.map_or(Value::Null, |cell| cell.replace("\r\n", "\n").into()),
            );
        }
        Ok(record)
    }
}
