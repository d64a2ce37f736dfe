//! CSV and TSV, as spreadsheets and people save them.

use std::{
    cell::RefCell,
    collections::VecDeque,
    io::{BufRead, Read},
    path::Path,
};

use csv::{ByteRecord, ReaderBuilder};
use serde_json::Value;

use super::{Counted, LARGEST_ROW, Visit, at_line, put, too_large, utf8};
use crate::{
    config::Columns,
    data::row::{Record, Shape, same_name},
    error::{FileResult, Result, bail},
    text::{display_path, quote},
};

/// How far down the header may be, below titles and notes, and how much is read to find it.
const HEADER_WITHIN: (usize, u64) = (30, 1 << 16);
/// The most lines above a header of which only one name is known.
const MOST_TITLES: usize = 3;

struct Header {
    delimiter: u8,
    /// Its place among the records.
    index: usize,
    names: Vec<String>,
}

fn parser<R: Read>(delimiter: u8, text: R) -> csv::Reader<R> {
    ReaderBuilder::new().delimiter(delimiter).has_headers(false).flexible(true).from_reader(text)
}

/// Whether a text's first line names the columns of a pair, between tabs.
pub fn has_tabbed_header(start: &[u8], columns: Option<&Columns>) -> bool {
    let line = start.split(|byte| b"\r\n".contains(byte)).next().unwrap_or_default();
    let names: Vec<_> = utf8(line).unwrap_or_default().split('\t').collect();
    names.len() > 1 && Shape::among(&names, columns).is_some()
}

/// The first record, under any delimiter, that names a known shape's columns.
fn header(path: &Path, start: &[u8], columns: Option<&Columns>) -> Result<Header> {
    let order = if super::Reader::ending(path) == Some("csv") { b",;\t|" } else { b"\t,;|" };
    let mut candidates = Vec::new();
    for &delimiter in order {
        let (mut titles, mut is_below_table) = (0, false);
        for (index, record) in
            parser(delimiter, start).byte_records().take(HEADER_WITHIN.0).map_while(Result::ok).enumerate()
        {
            let names = record.iter().map(|name| String::from_utf8_lossy(name).into()).collect();
            let header = Header { delimiter, index, names };
            let fits = match Shape::among(&header.named(), columns) {
                // One value, such as `text`, may well be in a row of a table whose header is unknown.
                Some(Shape::Text(_) | Shape::Chat(_)) => !is_below_table,
                other => other.is_some(),
            };
            titles += header.named().len().min(1);
            is_below_table |= header.named().len() > 1 || titles > MOST_TITLES;
            candidates.push((header, record.position().map_or(1, csv::Position::line) as usize, fits));
        }
    }
    candidates.sort_by_key(|(header, line, _)| (*line, std::cmp::Reverse(header.named().len())));
    if let Some(found) = candidates.iter().position(|(.., fits)| *fits) {
        return Ok(candidates.swap_remove(found).0);
    }
    match candidates.iter().find(|(header, ..)| header.named().len() > 1).or(candidates.first()) {
        Some((likeliest, line, _)) => Err(at_line(Shape::none_fits(&likeliest.named(), columns), path, *line, "")),
        None => bail!("{} is empty", display_path(path)),
    }
}

pub fn read(path: &Path, text: &mut dyn BufRead, columns: Option<&Columns>, visit: Visit) -> Result<()> {
    let mut start = Vec::new();
    text.take(HEADER_WITHIN.1).read_to_end(&mut start).reading(path)?;
    let header = header(path, &start, columns)?;
    // The parser forgives every misplaced quote, so each record is held against the text that it came from.
    let unparsed = RefCell::new(VecDeque::new());
    let teed = Counted { inner: start.chain(text), count: |bytes: &[u8]| unparsed.borrow_mut().extend(bytes) };
    let mut parser = parser(header.delimiter, teed.take(0));
    let mut cells = ByteRecord::new();
    let mut line = Line { number: 1, last_byte: 0 };
    let mut offset = 0;
    for index in 0.. {
        parser.get_mut().set_limit(LARGEST_ROW as u64);
        if !parser.read_byte_record(&mut cells).reading(path)? {
            break;
        }
        let raw: Vec<u8> = unparsed.borrow_mut().drain(..(parser.position().byte() - offset) as usize).collect();
        let blank = raw.iter().take_while(|byte| b"\r\n".contains(byte)).count();
        let own_line = line.after(&raw[..blank]);
        let last_line = line.after(raw[blank..].trim_ascii_end());
        line.after(&raw[blank + raw[blank..].trim_ascii_end().len()..]);
        offset = parser.position().byte();
        if parser.get_ref().limit() == 0 {
            return Err(at_line(too_large(), path, own_line, ""));
        }
        if index > header.index && cells.iter().any(|cell| !cell.trim_ascii().is_empty()) {
            let shown = utf8(&raw[blank..]);
            let record = shown.clone().and_then(|raw| header.record(&cells, raw));
            let shown = shown.unwrap_or_default();
            match record {
                // What lies after it may be good rows, so this is no row to skip.
                Err(error) if last_line > own_line && !shown.is_empty() && !is_as_written(&cells, shown) => {
                    return Err(at_line(error, path, own_line, shown)
                        .note(format_args!("The value runs on to line {last_line}.")));
                }
                record => visit(own_line, record, shown)?,
            }
        }
    }
    Ok(())
}

/// Counts lines that end in LF, CRLF or CR.
struct Line {
    number: usize,
    last_byte: u8,
}

impl Line {
    fn after(&mut self, bytes: &[u8]) -> usize {
        for &byte in bytes {
            self.number += usize::from(byte == b'\r' || byte == b'\n' && self.last_byte != b'\r');
            self.last_byte = byte;
        }
        self.number
    }
}

/// Whether writing the cells again gives the text that they came from.
fn is_as_written(cells: &ByteRecord, mut raw: &str) -> bool {
    cells.iter().map(String::from_utf8_lossy).all(|cell| {
        let written = if raw.starts_with('"') { format!("\"{}\"", cell.replace('"', "\"\"")) } else { cell.into() };
        raw.strip_prefix(&written).map(|after| raw = after.get(1..).unwrap_or_default()).is_some()
    })
}

impl Header {
    fn named(&self) -> Vec<&str> {
        self.names.iter().map(|name| name.trim()).filter(|name| !name.is_empty()).collect()
    }

    fn record(&self, cells: &ByteRecord, raw: &str) -> Result<Record> {
        if !is_as_written(cells, raw) {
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
        if self.names.iter().zip(&cells).all(|(name, cell)| same_name(name, cell)) {
            bail!("the row repeats the header");
        }
        let spaced = self.names.iter().any(|name| name.trim() != name);
        let mut record = Record::new();
        for (index, name) in self.names.iter().enumerate().filter(|(_, name)| !name.trim().is_empty()) {
            let cell = cells
                .get(index)
                .map(|cell| if spaced { cell.trim() } else { cell })
                .filter(|cell| !cell.trim().is_empty());
            put(&mut record, name.trim().into(), cell.map_or(Value::Null, |cell| cell.replace("\r\n", "\n").into()));
        }
        Ok(record)
    }
}
