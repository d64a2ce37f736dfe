//! Parses JSON Lines, or a single JSON array of rows.
//!
//! The first character decides which of the two a file is, whatever its extension. Fields are first read as raw text,
//! so that repeated keys can be refused and numbers keep their digits.
//! The "constants" that are replaced are `NaN` and the infinities, which Python writes and JSON does not have.

use std::{
    cell::Cell,
    io::{self, BufRead, Read},
    path::Path,
};

use serde::de::{self, Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::{Value, value::RawValue};

use super::{
    python_constants::{ReplacingReader, replace_constants},
    stream::{MAX_ROW_BYTES, RecordVisitor, error_at_line, for_each_line, is_code_fence, row_too_large},
};
use crate::{
    data::row::{CONTENT_KEYS, Record, parse_python},
    error::{Error, FileResult, Result, bail, input_error},
    text::{display_path, quote},
};

/// Passes each row of the file to `visit`.
pub fn read(path: &Path, contents: &mut dyn BufRead, visit: RecordVisitor) -> Result<()> {
    let start = contents.fill_buf().reading(path)?.trim_ascii_start();
    if start.starts_with(b"[") {
        return read_array(path, contents, visit);
    }
    let mut lines = start.split(|&byte| byte == b'\n');
    if lines.next().is_some_and(is_code_fence) && lines.next().is_some_and(|second| second.starts_with(b"[")) {
        bail!("{} has the ``` of Markdown around its array; remove those two lines", display_path(path));
    }

    for_each_line(path, contents, &mut |line, decoded| match decoded {
        Ok(source_text) if is_code_fence(source_text.as_bytes()) => Ok(()),
        Ok(source_text) if source_text.trim_start().starts_with("{'") => {
            visit(line, parse_printed_dict(source_text), source_text)
        }
        Ok(source_text) => visit(line, parse_record(&replace_constants(source_text)), source_text),
        Err(error) => visit(line, Err(error), ""),
    })
}

/// Parses a row that Python has written with `print` in place of `json.dumps`.
fn parse_printed_dict(text: &str) -> Result<Record> {
    let parsed = parse_python(text).map_err(|cause| input_error!("this is not JSON or Python: {cause}"))?;
    Ok(parsed.as_object().cloned().unwrap_or_default())
}

/// Parses one row. A number in a column, or as a message's content, becomes the text that was written, as in a CSV
/// file: 1.50 keeps its 0, and a long integer keeps its digits.
fn parse_record(text: &str) -> Result<Record> {
    parse_object(text, parse_column)
}

/// A row's columns with its numbers as numbers again: [`parse_record`] has made them text, so the row's `source_text`
/// is parsed anew. A whole number that is too long for 64 bits stays text, and so keeps its digits.
pub fn with_written_numbers(mut columns: Record, source_text: &str) -> Record {
    for (name, value) in serde_json::from_str::<Record>(&replace_constants(source_text)).unwrap_or_default() {
        let digits = columns.get(&name).and_then(Value::as_str);
        let is_long_integer = value.is_f64() && digits.is_some_and(|digits| !digits.contains(['.', 'e', 'E']));
        if !is_long_integer {
            columns.insert(name, value);
        }
    }
    columns
}

/// Parses a column's raw text. Objects in a list are taken for messages.
fn parse_column(name: &str, raw: &str) -> Result<Value> {
    if !raw.starts_with('[') {
        return parse_number_as_text(name, raw);
    }

    let mut items = Vec::new();
    for item in parse::<Vec<&RawValue>>(name, raw)? {
        let item = item.get();
        if item.starts_with('{') {
            items.push(Value::Object(parse_object(item, parse_message_field)?));
        } else {
            items.push(parse(name, item)?);
        }
    }
    Ok(Value::Array(items))
}

fn parse_message_field(name: &str, raw: &str) -> Result<Value> {
    if CONTENT_KEYS.contains(&name) { parse_number_as_text(name, raw) } else { parse(name, raw) }
}

/// Parses a JSON object, calling `read` with each field's name and raw text to get its value. A repeated key is an
/// error.
fn parse_object(text: &str, read: impl Fn(&str, &str) -> Result<Value>) -> Result<Record> {
    let fields = raw_fields(text).map_err(|error| object_error(text, error))?;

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

fn raw_fields(text: &str) -> serde_json::Result<Vec<(String, &RawValue)>> {
    let mut parser = serde_json::Deserializer::from_str(text);
    let fields = parser.deserialize_map(RawFieldsVisitor)?;
    parser.end()?;
    Ok(fields)
}

/// Explains why `text` is not an object.
fn object_error(text: &str, error: serde_json::Error) -> Error {
    // A brace alone on a line is the start of an object that was written over several lines.
    if text.trim() == "{" {
        return syntax_error(&error).note("Write one object on each line, or all of them in one array.");
    }
    // This is valid JSON of another type.
    if error.is_data() {
        return input_error!("a row must be an object, such as {{\"prompt\": …, \"completion\": …}}");
    }

    // When it skips a raw value, the parser does not recognize a trailing comma. A full parse names it.
    let full_error = serde_json::from_str::<Value>(text).err();
    syntax_error(&full_error.unwrap_or(error))
}

/// Parses a field's raw text, but keeps a number as a string.
fn parse_number_as_text(name: &str, raw: &str) -> Result<Value> {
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
        let mut entries = Vec::new();
        while let Some(entry) = fields.next_entry()? {
            entries.push(entry);
        }
        Ok(entries)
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

impl Position {
    fn advance(&self, byte: u8) {
        if byte == b'\n' {
            self.newlines.set(self.newlines.get() + 1);
        }
        if !byte.is_ascii_whitespace() {
            let [_, previous] = self.last_bytes.get();
            self.last_bytes.set([previous, byte]);
        }
        // A row starts at the first byte that is not one of those between rows.
        if self.row_line.get().is_none() && !b" \t\r\n,[".contains(&byte) {
            self.row_line.set(Some(self.newlines.get() + 1));
        }
    }

    fn is_after_trailing_comma(&self) -> bool {
        matches!(&self.last_bytes.get(), b",}" | b",]")
    }
}

/// A reader that keeps a [`Position`] up to date, and fails when a row is too large.
struct PositionReader<'a> {
    inner: ReplacingReader<&'a mut dyn BufRead>,
    position: &'a Position,
}

impl Read for PositionReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.inner.read(buffer)?;
        for &byte in &buffer[..count] {
            self.position.advance(byte);
        }

        self.position.row_bytes.update(|row_bytes| row_bytes + count);
        if self.position.row_bytes.get() > MAX_ROW_BYTES {
            return Err(io::Error::other(row_too_large()));
        }
        Ok(count)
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
            // This row has been read, so both of its counts are cleared for the next.
            self.position.row_bytes.set(0);
            let line = self.position.row_line.take().unwrap_or(1);
            let text = row.get();
            (self.visit)(line, parse_record(text), text).map_err(de::Error::custom)?;
        }
        Ok(())
    }
}

/// Streams the rows of a file that is one JSON array.
fn read_array(path: &Path, contents: &mut dyn BufRead, visit: RecordVisitor) -> Result<()> {
    let position = Position::default();
    let reader = PositionReader { inner: ReplacingReader::new(contents), position: &position };
    let mut parser = serde_json::Deserializer::from_reader(reader);

    let rows = RowsVisitor { visit, position: &position };
    parser.deserialize_seq(rows).map_err(|error| array_error(error, path, &position))?;
    parser.end().map_err(|error| array_error(error, path, &position))
}

/// Explains why the parser of an array file has stopped at `position`.
/// The file is streamed, so the line's text is not at hand, and `error_at_line` is given none to quote.
fn array_error(error: serde_json::Error, path: &Path, position: &Position) -> Error {
    // The parser gives no line for an error of its reader, such as a row that is too large, so the row's own is used.
    if error.is_io() {
        let line = position.row_line.get().unwrap_or(1);
        return error_at_line(input_error!("{}", io::Error::from(error)), path, line, "");
    }
    if position.is_after_trailing_comma() {
        return error_at_line(input_error!("this is not JSON: trailing comma"), path, error.line(), "");
    }
    error_at_line(syntax_error(&error), path, error.line(), "")
}
