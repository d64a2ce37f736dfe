//! Holds what the parsers of all file formats share: the size limit of a row, reading by lines, and errors that show
//! the offending line.

use std::{
    io::{self, BufRead, Read},
    path::Path,
};

use serde_json::Value;

use crate::{
    data::row::Record,
    error::{Error, FileResult, Result, bail, input_error},
    text::{clip, one_line},
};

/// The size limit of one row, which bounds the memory that a malformed file can take.
pub const MAX_ROW_BYTES: usize = 16 << 20;

/// Receives a line number, the record parsed there or the reason why it is bad, and the record's source text. If it
/// returns an error, the parser stops.
pub type RecordVisitor<'a> = &'a mut dyn FnMut(usize, Result<Record>, &str) -> Result<()>;

/// Adds the file and line to an error, and quotes the line's `text` below the message unless that is empty.
pub fn error_at_line(error: Error, path: &Path, line: usize, text: &str) -> Error {
    let error = error.in_file(path, Some(line));
    if text.is_empty() {
        return error;
    }
    let shown = one_line(&clip(text.trim_end(), 160));
    error.note(format_args!("{line} | {shown}"))
}

/// The error for a row of more than [`MAX_ROW_BYTES`].
pub fn row_too_large() -> Error {
    input_error!("the row is larger than the limit of {} MiB", MAX_ROW_BYTES >> 20)
}

/// Checks that bytes are UTF-8 text without NULs.
pub fn utf8(bytes: &[u8]) -> Result<&str> {
    // UTF-16 with no byte-order mark would pass for UTF-8 with a NUL after each letter.
    match std::str::from_utf8(bytes) {
        Ok(text) if !text.contains('\0') => Ok(text),
        Ok(_) => bail!("this is not UTF-8 text, or has a NUL character in it; save the file as UTF-8, without any"),
        Err(_) => bail!("this is not UTF-8 text; save the file as UTF-8"),
    }
}

/// Whether a line opens or closes a block of code in Markdown, as one around rows that were copied from a chat does.
pub fn is_code_fence(line: &[u8]) -> bool {
    let language = line.trim_ascii().strip_prefix(b"```");
    language.is_some_and(|language| language.iter().all(u8::is_ascii_alphabetic))
}

/// Calls `on_line` with the number and text of each line that is not blank. A line ends in LF, CRLF or CR.
pub fn for_each_line(
    path: &Path,
    contents: &mut dyn BufRead,
    on_line: &mut dyn FnMut(usize, Result<&str>) -> Result<()>,
) -> Result<()> {
    let mut bytes = Vec::new();
    let mut number = 1;
    loop {
        bytes.clear();
        // One byte more than the limit is enough to tell that a line is too large.
        let count = contents.take(MAX_ROW_BYTES as u64 + 1).read_until(b'\n', &mut bytes).reading(path)?;
        if count == 0 {
            return Ok(());
        }
        if count > MAX_ROW_BYTES {
            return Err(error_at_line(row_too_large(), path, number, ""));
        }

        // What was read ends at an LF, so it is several lines if they end in CR alone.
        for line in bytes.trim_ascii_end().split(|&byte| byte == b'\r') {
            if !line.trim_ascii().is_empty() {
                // Files that were joined keep each one's byte-order mark.
                on_line(number, utf8(line).map(|text| text.trim_start_matches('\u{feff}')))?;
            }
            number += 1;
        }
    }
}

/// Calls `on_text` with all of a text, with LF at the ends of its lines, unless it is blank.
pub fn for_whole_text(
    path: &Path,
    contents: &mut dyn BufRead,
    on_text: &mut dyn FnMut(Result<String>) -> Result<()>,
) -> Result<()> {
    let mut bytes = Vec::new();
    contents.take(MAX_ROW_BYTES as u64 + 1).read_to_end(&mut bytes).reading(path)?;
    if bytes.len() > MAX_ROW_BYTES {
        return on_text(Err(row_too_large()));
    }
    if bytes.trim_ascii().is_empty() {
        return Ok(());
    }
    on_text(utf8(&bytes).map(|text| text.trim_end().replace("\r\n", "\n").replace('\r', "\n")))
}

/// Adds a column to a record. A repeated name gets a trailing space, so that both columns are kept. Names are
/// compared without such spaces, so reading that column finds two, which is an error.
pub fn insert_column(record: &mut Record, name: String, value: Value) {
    let name = if record.contains_key(&name) { name + " " } else { name };
    record.insert(name, value);
}

/// A reader that calls `inspect` with all the bytes that are read through it.
pub struct InspectReader<R, F> {
    pub inner: R,
    pub inspect: F,
}

impl<R: Read, F: FnMut(&[u8])> Read for InspectReader<R, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.inner.read(buffer)?;
        (self.inspect)(&buffer[..count]);
        Ok(count)
    }
}
