//! CSV and TSV, as spreadsheets and people save them.

use std::{
    cell::RefCell,
    collections::VecDeque,
    io::{BufRead, Read},
    path::Path,
};

use csv::{ByteRecord, ReaderBuilder};
use serde_json::Value;

use super::{Counted, LARGEST_ROW, Visit, at_line, too_large, utf8};
use crate::{
    config::Columns,
    data::row::{Record, Shape, same_name},
    error::{FileResult, Result, refuse},
    text::quote,
};

/// How far down the header may be, below titles and notes, and how much is read to find it.
const HEADER_WITHIN: (usize, u64) = (30, 1 << 16);

struct Header {
    delimiter: u8,
    /// Its place among the records.
    index: usize,
    names: Vec<String>,
}

fn parser<R: Read>(delimiter: u8, text: R) -> csv::Reader<R> {
    ReaderBuilder::new().delimiter(delimiter).has_headers(false).flexible(true).from_reader(text)
}

/// The first record, under any delimiter, that names a known shape's columns.
fn header(path: &Path, start: &[u8], columns: Option<&Columns>) -> Result<Header> {
    let order = if super::Reader::ending(path) == Some("tsv") { b"\t,;|" } else { b",;\t|" };
    let mut candidates = Vec::new();
    for &delimiter in order {
        for (index, record) in
            parser(delimiter, start).byte_records().take(HEADER_WITHIN.0).map_while(Result::ok).enumerate()
        {
            let names = record.iter().map(|name| String::from_utf8_lossy(name).into()).collect();
            candidates
                .push((Header { delimiter, index, names }, record.position().map_or(1, csv::Position::line) as usize));
        }
    }
    fn named(header: &Header) -> Vec<&str> {
        header.names.iter().map(|name| name.trim()).filter(|name| !name.is_empty()).collect()
    }
    candidates.sort_by_key(|(header, line)| (*line, std::cmp::Reverse(named(header).len())));
    if let Some(found) = candidates.iter().position(|(header, _)| Shape::among(&named(header), columns).is_some()) {
        return Ok(candidates.swap_remove(found).0);
    }
    let (likeliest, line) = match candidates.iter().find(|(header, _)| named(header).len() > 1).or(candidates.first()) {
        Some(found) => found,
        None => refuse!("{} is empty", crate::text::near(path)),
    };
    Err(at_line(Shape::none_fits(&named(likeliest), columns), path, *line, ""))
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
    let mut line = 1;
    let mut offset = 0;
    for index in 0.. {
        parser.get_mut().set_limit(LARGEST_ROW as u64);
        if !parser.read_byte_record(&mut cells).reading(path)? {
            break;
        }
        let raw: Vec<u8> = unparsed.borrow_mut().drain(..(parser.position().byte() - offset) as usize).collect();
        let newlines = |bytes: &[u8]| bytes.iter().filter(|&&byte| byte == b'\n').count();
        let blank = raw.iter().take_while(|byte| b"\r\n".contains(byte)).count();
        let own_line = line + newlines(&raw[..blank]);
        line += newlines(&raw);
        offset = parser.position().byte();
        if parser.get_ref().limit() == 0 {
            return Err(at_line(too_large(), path, own_line, ""));
        }
        if index > header.index && cells.iter().any(|cell| !cell.trim_ascii().is_empty()) {
            let shown = utf8(&raw[blank..]);
            visit(own_line, shown.clone().and_then(|raw| header.record(&cells, raw)), shown.unwrap_or_default())?;
        }
    }
    Ok(())
}

impl Header {
    fn record(&self, cells: &ByteRecord, raw: &str) -> Result<Record> {
        let cells = cells.iter().map(utf8).collect::<Result<Vec<_>>>()?;
        let mut rest = raw;
        for cell in &cells {
            let written =
                if rest.starts_with('"') { format!("\"{}\"", cell.replace('"', "\"\"")) } else { cell.to_string() };
            let Some(after) = rest.strip_prefix(&written) else {
                refuse!(
                    "a quote opens a value and does not close it; put the whole value in quotes, and double those inside it"
                );
            };
            rest = after.get(1..).unwrap_or_default();
        }
        let width = self.names.iter().rposition(|name| !name.trim().is_empty()).map_or(0, |last| last + 1);
        if cells.iter().skip(width).any(|cell| !cell.trim().is_empty()) {
            let delimiter = quote(&char::from(self.delimiter).to_string().replace('\t', "tab"));
            refuse!(
                "the row has {} values and the header {width}; a value with a {delimiter} in it needs quotes",
                cells.len()
            );
        }
        if self.names.iter().zip(&cells).all(|(name, cell)| same_name(name, cell)) {
            refuse!("the row repeats the header");
        }
        let spaced = self.names.iter().any(|name| name.trim() != name);
        let mut record = Record::new();
        for (index, name) in self.names.iter().enumerate().filter(|(_, name)| !name.trim().is_empty()) {
            let cell = cells
                .get(index)
                .map(|cell| if spaced { cell.trim() } else { cell })
                .filter(|cell| !cell.trim().is_empty());
            // A second column of the same name stays apart, so that reading it is refused.
            let name = if record.contains_key(name.trim()) { format!("{} ", name.trim()) } else { name.trim().into() };
            record.insert(name, cell.map_or(Value::Null, |cell| cell.replace("\r\n", "\n").into()));
        }
        Ok(record)
    }
}
