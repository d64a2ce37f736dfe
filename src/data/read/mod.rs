//! Rows from a file, one at a time, so that a file never has to fit in memory.

mod json;
mod parquet;
mod table;

use std::{
    cell::Cell,
    fs::File,
    io::{self, BufRead, BufReader, Read},
    path::Path,
};

use encoding_rs_io::DecodeReaderBytesBuilder;
use serde_json::Value;

use super::row::{Content, Record, Row};
use crate::{
    config::{BadRows, Columns, TrainConfig},
    error::{Error, FileResult, Result, bail, input_error},
    text::{clip, display_path, list, one_line},
};

/// Rows between two reports of progress.
pub const REPORT_EVERY: usize = 4096;
const LARGEST_ROW: usize = 16 << 20;

/// A line's number, and what was read there with its text. An error from the visitor ends the reading.
type Visit<'a> = &'a mut dyn FnMut(usize, Result<Record>, &str) -> Result<()>;

/// How to read an experiment's files.
#[derive(Clone, Default)]
pub struct Reader {
    pub columns: Option<Columns>,
    pub skips: bool,
}

impl Reader {
    pub const ENDINGS: [&str; 7] = ["jsonl", "ndjson", "json", "csv", "tsv", "parquet", "txt"];

    pub fn new(config: &TrainConfig) -> Self {
        Self { columns: config.columns.clone(), skips: config.bad_rows == BadRows::Skip }
    }

    pub fn ending(path: &Path) -> Option<&'static str> {
        Self::ENDINGS
            .into_iter()
            .find(|known| path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case(known)))
    }

    /// Gives `each` every row, or why it is bad, with the share of the file read so far, until it returns false.
    pub fn read(&self, path: &Path, each: &mut dyn FnMut(Result<Row>, f64) -> Result<bool>) -> Result<()> {
        let file = File::open(path).reading(path)?;
        let size = file.metadata().reading(path)?.len().max(1) as f64;
        let share = Cell::new(0.0);
        // The readers stop only for an error, so the visitor's own verdict waits here.
        let mut verdict = None;
        let mut hand_over = |line: usize, row: Result<Row>, text: &str| match each(
            row.map_err(|error| at_line(error, path, line, text)),
            share.get(),
        ) {
            Ok(true) => Ok(()),
            last => {
                verdict = Some(last.map(drop));
                Err(Error::cancelled())
            }
        };
        let counted =
            Counted { inner: &file, count: |bytes: &[u8]| share.set(share.get() + bytes.len() as f64 / size) };
        let decoded = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(counted);
        let mut text = BufReader::with_capacity(1 << 16, decoded);
        let columns = self.columns.as_ref();
        let mut visit = |line, record: Result<Record>, text: &str| {
            hand_over(line, record.and_then(|record| Row::of(record, line, columns)), text)
        };
        let outcome = match Self::ending(path) {
            Some("jsonl" | "ndjson" | "json") => json::read(path, &mut text, &mut visit),
            Some("csv" | "tsv") => table::read(path, &mut text, columns, &mut visit),
            Some("parquet") => parquet::read(path, &share, &mut visit),
            // A spreadsheet's "Unicode Text" is a table.
            Some(_) if table::has_tabbed_header(text.fill_buf().reading(path)?, columns) => {
                table::read(path, &mut text, columns, &mut visit)
            }
            Some(_) => lines(path, &mut text, &mut |line, text| {
                let row = |text: &str| Row {
                    line,
                    content: Content::Text(text.trim_end().into()),
                    ops: Vec::new(),
                    unread: Vec::new(),
                };
                hand_over(line, text.map(row), "")
            }),
            None => {
                bail!("{} is of no kind that can be read; the endings are {}", display_path(path), list(Self::ENDINGS))
            }
        };
        verdict.unwrap_or(outcome)
    }
}

/// Puts the file and line before an error, and the line's text after it.
pub fn at_line(error: Error, path: &Path, line: usize, text: &str) -> Error {
    let error = error.in_file(path, Some(line));
    if text.is_empty() { error } else { error.note(format_args!("{line} | {}", one_line(&clip(text.trim_end(), 160)))) }
}

fn too_large() -> Error {
    input_error!("the row is larger than the limit of {} MiB", LARGEST_ROW >> 20)
}

fn utf8(bytes: &[u8]) -> Result<&str> {
    // UTF-16 with no byte-order mark would pass for UTF-8 with a NUL after each letter.
    let text = std::str::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    text.ok_or_else(|| input_error!("this is not UTF-8 text; save the file as UTF-8"))
}

/// Each line that is not blank, with its number. A line ends in LF, CRLF or CR.
fn lines(path: &Path, text: &mut dyn BufRead, each: &mut dyn FnMut(usize, Result<&str>) -> Result<()>) -> Result<()> {
    let (mut bytes, mut number) = (Vec::new(), 1);
    loop {
        bytes.clear();
        match text.take(LARGEST_ROW as u64 + 1).read_until(b'\n', &mut bytes).reading(path)? {
            0 => return Ok(()),
            count if count > LARGEST_ROW => return Err(at_line(too_large(), path, number, "")),
            _ => {}
        }
        for line in bytes.trim_ascii_end().split(|&byte| byte == b'\r') {
            if !line.trim_ascii().is_empty() {
                // Files that were joined keep each one's byte-order mark.
                each(number, utf8(line).map(|text| text.trim_start_matches('\u{feff}')))?;
            }
            number += 1;
        }
    }
}

/// A second column of the same name stays apart, so that reading it is refused.
fn put(record: &mut Record, name: String, value: Value) {
    let name = if record.contains_key(&name) { name + " " } else { name };
    record.insert(name, value);
}

/// Shows `count` all that passes through it.
struct Counted<R, F> {
    inner: R,
    count: F,
}

impl<R: Read, F: FnMut(&[u8])> Read for Counted<R, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.inner.read(buffer).inspect(|&count| (self.count)(&buffer[..count]))
    }
}
