//! Rows from a file, one at a time, so that a file never has to fit in memory.

mod json;
mod table;

use std::{
    cell::Cell,
    fs::File,
    io::{self, BufRead, BufReader, Read},
    path::Path,
};

use encoding_rs_io::DecodeReaderBytesBuilder;
use parquet::file::reader::SerializedFileReader;
use serde_json::Value;

use super::row::{Content, Record, Row};
use crate::{
    config::{BadRows, Columns, TrainConfig},
    error::{Error, FileResult, Result, bad, refuse},
    text::{clip, list, near, one_line},
};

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
            Some("parquet") => parquet(path, &share, &mut visit),
            Some(_) => lines(path, &mut text, 0, &mut |line, text| {
                hand_over(
                    line,
                    text.map(|text| Row {
                        line,
                        content: Content::Text(text.trim_end().into()),
                        ops: Vec::new(),
                        unread: Vec::new(),
                    }),
                    "",
                )
            }),
            None => refuse!("{} is of no kind that can be read; the endings are {}", near(path), list(Self::ENDINGS)),
        };
        verdict.unwrap_or(outcome)
    }
}

/// Puts the file and line before an error, and the line's text after it.
pub fn at_line(error: Error, path: &Path, line: usize, text: &str) -> Error {
    let error = error.within(format_args!("{}:{line}", near(path)));
    if text.is_empty() { error } else { error.note(format_args!("{line} | {}", one_line(&clip(text.trim_end(), 160)))) }
}

fn too_large() -> Error {
    bad!("the row is larger than the limit of {} MiB", LARGEST_ROW >> 20)
}

fn utf8(bytes: &[u8]) -> Result<&str> {
    std::str::from_utf8(bytes).map_err(|_| bad!("this is not UTF-8 text; save the file as UTF-8"))
}

/// Each line that is not blank, numbered after the `before` that have been read.
fn lines(
    path: &Path,
    text: &mut dyn BufRead,
    before: usize,
    each: &mut dyn FnMut(usize, Result<&str>) -> Result<()>,
) -> Result<()> {
    let mut bytes = Vec::new();
    for line in before + 1.. {
        bytes.clear();
        match text.take(LARGEST_ROW as u64 + 1).read_until(b'\n', &mut bytes).reading(path)? {
            0 => break,
            count if count > LARGEST_ROW => return Err(at_line(too_large(), path, line, "")),
            _ if bytes.trim_ascii().is_empty() => {}
            // Files that were joined keep each one's byte-order mark.
            _ => each(line, utf8(&bytes).map(|text| text.trim_start_matches('\u{feff}')))?,
        }
    }
    Ok(())
}

fn parquet(path: &Path, share: &Cell<f64>, visit: Visit) -> Result<()> {
    use parquet::file::reader::FileReader;
    let damaged = |cause: &dyn std::fmt::Display| bad!("{} is damaged, or is not a Parquet file: {cause}", near(path));
    let file = SerializedFileReader::new(File::open(path).reading(path)?).map_err(|error| damaged(&error))?;
    let total = file.metadata().file_metadata().num_rows().max(1) as f64;
    let mut rows = None;
    for number in 1.. {
        // The crate's row reader panics on types that it lacks, and on some damage.
        let next = std::panic::AssertUnwindSafe(|| match &mut rows {
            Some(rows) => Iterator::next(rows),
            None => file.get_row_iter(None).map_or_else(|error| Some(Err(error)), |all| rows.insert(all).next()),
        });
        let Some(row) = crate::error::contain(next).map_err(|cause| damaged(&cause))? else { break };
        share.set(number as f64 / total);
        visit(number, record(row.map_err(|error| damaged(&error))?.to_json_value()), "")?;
    }
    Ok(())
}

fn record(value: Value) -> Result<Record> {
    match value {
        Value::Object(record) => Ok(record),
        _ => refuse!("a row must be an object, such as {{\"prompt\": …, \"completion\": …}}"),
    }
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
