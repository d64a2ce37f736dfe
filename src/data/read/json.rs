//! Parses JSON Lines, or a single JSON array of rows.
//!
//! The first character decides which of the two a file is, whatever its extension. Fields are first read as raw text,
//! so that repeated keys can be refused and numbers keep their digits.

use std::{
    cell::Cell,
    io::{self, BufRead, Read},
    path::Path,
};

use serde::de::{self, Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::{Value, value::RawValue};

use super::stream::{MAX_ROW_BYTES, RecordVisitor, error_at_line, for_each_line, row_too_large};
use crate::{
    data::{cells::Record, messages::CONTENT_KEYS},
    error::{Error, FileResult, Result, bail, input_error},
    text::quote,
};

/// Passes each row of the file to `visit`.
pub fn read(path: &Path, text: &mut dyn BufRead, visit: RecordVisitor) -> Result<()> {
    if text.fill_buf().reading(path)?.trim_ascii_start().starts_with(b"[") {
        return read_array(path, text, visit);
    }
    for_each_line(path, text, &mut |line, text| match text {
        Ok(text) => visit(line, parse_record(text), text),
        Err(error) => visit(line, Err(error), ""),
    })
}

/// Parses one row. A number in a column, or as a message's content, becomes the text that was written, as in a CSV
/// file: 1.50 keeps its 0, and a long integer keeps its digits.
fn parse_record(text: &str) -> Result<Record> {
    let in_message =
        |name: &str, raw: &str| if CONTENT_KEYS.contains(&name) { parse_cell(name, raw) } else { parse(name, raw) };
    parse_object(text, |name, raw| {
        if !raw.starts_with('[') {
            return parse_cell(name, raw);
        }
        let item = |item: &RawValue| match item.get() {
            message if message.starts_with('{') => parse_object(message, in_message).map(Value::Object),
            other => parse(name, other),
        };
        parse::<Vec<_>>(name, raw)?.into_iter().map(item).collect()
    })
}

/// Parses a JSON object, calling `read` with each field's name and raw text to get its value. A repeated key is an
/// error.
fn parse_object(text: &str, read: impl Fn(&str, &str) -> Result<Value>) -> Result<Record> {
    let mut parser = serde_json::Deserializer::from_str(text);
    let fields = parser.deserialize_map(RawFieldsVisitor).and_then(|fields| parser.end().map(|()| fields));
    let fields = fields.map_err(|error| match text.trim() {
        "{" => syntax_error(&error).note("Write one object on each line, or all of them in one array."),
        _ if error.is_data() => input_error!("a row must be an object, such as {{\"prompt\": …, \"completion\": …}}"),
        // When it skips a raw value, the parser does not recognize a trailing comma. A full parse names it.
        _ => syntax_error(&serde_json::from_str::<Value>(text).err().unwrap_or(error)),
    })?;
    let mut record = Record::new();
    for (name, raw) in fields {
        if record.contains_key(&name) {
            bail!("{} is in one object twice", quote(&name));
        }
        let value = read(&name, raw.get())?;
        record.insert(name, value);
    }
    Ok(record)
}

/// Parses a field's raw text, but keeps a number as a string.
fn parse_cell(name: &str, raw: &str) -> Result<Value> {
    let is_number = raw.starts_with(|first: char| first == '-' || first.is_ascii_digit());
    if is_number { Ok(raw.into()) } else { parse(name, raw) }
}

fn parse<'a, T: Deserialize<'a>>(name: &str, raw: &'a str) -> Result<T> {
    serde_json::from_str(raw)
        .map_err(|error| input_error!("{} is not JSON: {}", quote(name), message_without_position(&error)))
}

/// Collects an object's fields as raw text, including those with repeated names.
struct RawFieldsVisitor;

impl<'de> Visitor<'de> for RawFieldsVisitor {
    type Value = Vec<(String, &'de RawValue)>;

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<Self::Value, A::Error> {
        std::iter::from_fn(|| fields.next_entry().transpose()).collect()
    }
}

/// serde_json's message without its line and column, which are relative to the fragment that was parsed.
fn message_without_position(error: &serde_json::Error) -> String {
    error.to_string().split(" at line ").next().unwrap_or_default().into()
}

fn syntax_error(error: &serde_json::Error) -> Error {
    input_error!("this is not JSON: {} at column {}", message_without_position(error), error.column())
}

/// Where the parser is in an array file. serde_json reads a byte at a time, so this is exact.
#[derive(Default)]
struct Position {
    newlines: Cell<usize>,
    /// The line on which the current row starts.
    row_line: Cell<Option<usize>>,
    /// How many bytes of the current row have been read.
    row_bytes: Cell<usize>,
    /// The last two bytes that are not white space, by which a trailing comma is recognized.
    last_bytes: Cell<[u8; 2]>,
}

/// A reader that keeps a [`Position`] up to date, and fails when a row is too large.
struct PositionReader<'a> {
    inner: &'a mut dyn BufRead,
    position: &'a Position,
}

impl Read for PositionReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let (count, position) = (self.inner.read(buffer)?, self.position);
        for byte in &buffer[..count] {
            position.newlines.update(|newlines| newlines + usize::from(*byte == b'\n'));
            position
                .last_bytes
                .update(|last_bytes| if byte.is_ascii_whitespace() { last_bytes } else { [last_bytes[1], *byte] });
            position
                .row_line
                .update(|row_line| row_line.or((!b" \t\r\n,[".contains(byte)).then_some(position.newlines.get() + 1)));
        }
        position.row_bytes.update(|row_bytes| row_bytes + count);
        if position.row_bytes.get() > MAX_ROW_BYTES { Err(io::Error::other(row_too_large())) } else { Ok(count) }
    }
}

/// Passes each element of the top-level array to `visit` as soon as it is parsed.
struct RowsVisitor<'a, 'b> {
    visit: RecordVisitor<'a>,
    position: &'b Position,
}

impl<'de> Visitor<'de> for RowsVisitor<'_, '_> {
    type Value = ();

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("an array of rows")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut elements: A) -> Result<(), A::Error> {
        while let Some(row) = elements.next_element::<Box<RawValue>>()? {
            self.position.row_bytes.set(0);
            (self.visit)(self.position.row_line.take().unwrap_or(1), parse_record(row.get()), row.get())
                .map_err(de::Error::custom)?;
        }
        Ok(())
    }
}

/// Streams the rows of a file that is one JSON array.
fn read_array(path: &Path, text: &mut dyn BufRead, visit: RecordVisitor) -> Result<()> {
    let position = Position::default();
    let mut parser = serde_json::Deserializer::from_reader(PositionReader { inner: text, position: &position });
    parser.deserialize_seq(RowsVisitor { visit, position: &position }).and_then(|()| parser.end()).map_err(|error| {
        match error.is_io() {
            true => error_at_line(
                input_error!("{}", io::Error::from(error)),
                path,
                position.row_line.get().unwrap_or(1),
                "",
            ),
            false if matches!(&position.last_bytes.get(), b",}" | b",]") => {
                error_at_line(input_error!("this is not JSON: trailing comma"), path, error.line(), "")
            }
            false => error_at_line(syntax_error(&error), path, error.line(), ""),
        }
    })
}
