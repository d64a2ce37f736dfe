//! Parses CSV and TSV files as spreadsheets and people save them.
//!
//! The delimiter and the header's position are detected, since a header may be below titles or notes. The `csv` crate
//! accepts misplaced quotes, which would silently merge rows, so each record is checked against its source text.

use std::{
    cell::RefCell,
    cmp::Reverse,
    collections::VecDeque,
    io::{BufRead, Read},
    path::Path,
};

use csv::{ByteRecord, ReaderBuilder};
use serde_json::Value;

use super::{
    extension::data_extension,
    header::{HEADER_SEARCH_RECORDS, Header, HeaderSearch, no_header_error},
    stream::{InspectReader, MAX_ROW_BYTES, RecordVisitor, error_at_line, is_code_fence, row_too_large, utf8},
};
use crate::{
    data::row::{Record, Wanted},
    error::{FileResult, Result, bail},
    text::quote,
};

/// How many bytes are read to search for the header.
const HEADER_SEARCH_BYTES: u64 = 1 << 16;

/// A record that is the header or may be, and the delimiter under which it was found.
struct Candidate {
    header: Header,
    delimiter: u8,
    /// Its index among the file's records.
    index: usize,
    /// Whether it has the columns of a known format.
    fits: bool,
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
fn find_header(path: &Path, start: &[u8], wanted: Wanted) -> Result<Candidate> {
    // The extension's own delimiter is first, so that it wins a tie.
    let delimiters = if data_extension(path) == Some("csv") { b",;\t|" } else { b"\t,;|" };
    let mut candidates = Vec::new();
    for &delimiter in delimiters {
        candidates.extend(header_candidates(start, delimiter, wanted));
    }
    // The earliest line comes first, and for one line, the delimiter that gives it the most columns.
    candidates.sort_by_key(|candidate| (candidate.header.line, Reverse(candidate.header.column_names().len())));

    if let Some(found) = candidates.iter().position(|candidate| candidate.fits) {
        return Ok(candidates.swap_remove(found));
    }
    let records: Vec<_> = candidates.into_iter().map(|candidate| candidate.header).collect();
    Err(no_header_error(path, &records, wanted))
}

/// The first records in `start` under one delimiter.
fn header_candidates(start: &[u8], delimiter: u8, wanted: Wanted) -> Vec<Candidate> {
    let mut candidates = Vec::new();
    let mut search = HeaderSearch::new(wanted);

    for (index, record) in parser(delimiter, start).byte_records().take(HEADER_SEARCH_RECORDS).enumerate() {
        let Ok(record) = record else { break };
        let names = record.iter().map(|name| String::from_utf8_lossy(name).into()).collect();
        let line = record.position().map_or(1, csv::Position::line) as usize;

        let header = Header { names, line };
        let fits = search.test_next(&header);
        candidates.push(Candidate { header, delimiter, index, fits });
    }
    candidates
}

/// Passes each record below the header to `visit`, except those that are blank.
pub fn read(path: &Path, text: &mut dyn BufRead, wanted: Wanted, visit: RecordVisitor) -> Result<()> {
    let mut start = Vec::new();
    text.take(HEADER_SEARCH_BYTES).read_to_end(&mut start).reading(path)?;
    let found = find_header(path, &start, wanted)?;

    // The parser does not give a record's source text. So all that it reads is also queued here, and each record's
    // bytes are taken off the front.
    let source_bytes = RefCell::new(VecDeque::new());
    let recorded =
        InspectReader { inner: start.chain(text), inspect: |bytes: &[u8]| source_bytes.borrow_mut().extend(bytes) };
    // The limit of `take` is set anew for each record, and a record that uses it up is too large.
    let mut parser = parser(found.delimiter, recorded.take(0));
    let mut cells = ByteRecord::new();
    let mut lines = LineCounter { number: 1, last_byte: 0 };
    let mut record_start = 0;

    for index in 0.. {
        parser.get_mut().set_limit(MAX_ROW_BYTES as u64);
        if !parser.read_byte_record(&mut cells).reading(path)? {
            break;
        }

        let record_end = parser.position().byte();
        let consumed: Vec<u8> = source_bytes.borrow_mut().drain(..(record_end - record_start) as usize).collect();
        record_start = record_end;
        let source = lines.pass_record(&consumed);
        if parser.get_ref().limit() == 0 {
            // With the empty text, the error quotes nothing of the row.
            return Err(error_at_line(row_too_large(), path, source.first_line, ""));
        }

        let is_blank = cells.iter().all(|cell| cell.trim_ascii().is_empty());
        // Rows that were copied from a chat may still have Markdown's code fence around them.
        if index > found.index && !is_blank && !is_code_fence(source.bytes) {
            visit_row(path, &found, &cells, &source, visit)?;
        }
    }
    Ok(())
}

/// Passes one row to `visit`, as a record or as the reason why it is bad.
fn visit_row(
    path: &Path,
    found: &Candidate,
    cells: &ByteRecord,
    source: &RecordSource,
    visit: RecordVisitor,
) -> Result<()> {
    let text = match utf8(source.bytes) {
        Ok(text) => text,
        Err(error) => return visit(source.first_line, Err(error), ""),
    };

    match found.record(cells, text) {
        // An unclosed quote may have swallowed good rows, so this error is fatal even under `bad_rows: skip`.
        Err(error) if source.last_line > source.first_line && !round_trips(cells, text) => {
            let error = error_at_line(error, path, source.first_line, text);
            Err(error.note(format_args!("The value runs on to line {}.", source.last_line)))
        }
        record => visit(source.first_line, record, text),
    }
}

/// A record as its file has it.
struct RecordSource<'a> {
    bytes: &'a [u8],
    first_line: usize,
    last_line: usize,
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
            if byte == b'\r' || (byte == b'\n' && self.last_byte != b'\r') {
                self.number += 1;
            }
            self.last_byte = byte;
        }
        self.number
    }

    /// Counts the lines in all that the parser has `consumed` for one record, which may begin with blank lines.
    fn pass_record<'a>(&mut self, consumed: &'a [u8]) -> RecordSource<'a> {
        let blank_length = consumed.iter().take_while(|byte| b"\r\n".contains(byte)).count();
        let (blank, bytes) = consumed.split_at(blank_length);
        let (values, ending) = bytes.split_at(bytes.trim_ascii_end().len());

        let first_line = self.advance(blank);
        let last_line = self.advance(values);
        self.advance(ending);
        RecordSource { bytes, first_line, last_line }
    }
}

/// Whether writing the cells out again gives `raw`, their source text. It does not if a quote is misplaced.
fn round_trips(cells: &ByteRecord, mut raw: &str) -> bool {
    for cell in cells {
        let cell = String::from_utf8_lossy(cell);
        let written = if raw.starts_with('"') { format!("\"{}\"", cell.replace('"', "\"\"")) } else { cell.into() };
        let Some(after) = raw.strip_prefix(&written) else { return false };
        // The next byte is the delimiter.
        raw = after.get(1..).unwrap_or_default();
    }
    true
}

impl Candidate {
    /// Pairs a row's cells with the column names. `raw` is the row's source text.
    fn record(&self, cells: &ByteRecord, raw: &str) -> Result<Record> {
        if !round_trips(cells, raw) {
            bail!(
                "a quote opens a value and does not close it; put the whole value in quotes, and double those inside it"
            );
        }
        let cells = cells.iter().map(utf8).collect::<Result<Vec<_>>>()?;

        // A spreadsheet may add blank columns at the end. A value beyond the last named one shows a stray delimiter.
        let last_column = self.header.names.iter().rposition(|name| !name.trim().is_empty());
        let width = last_column.map_or(0, |last| last + 1);
        if cells.iter().skip(width).any(|cell| !cell.trim().is_empty()) {
            let delimiter = quote(&char::from(self.delimiter).to_string().replace('\t', "tab"));
            bail!(
                "the row has {} values and the header {width}; a value with a {delimiter} in it needs quotes",
                cells.len()
            );
        }
        self.header.record(cells.into_iter().map(Value::from).collect())
    }
}
