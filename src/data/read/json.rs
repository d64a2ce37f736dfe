//! JSON Lines, or one JSON array.

use std::{
    cell::Cell,
    io::{self, BufRead, Read},
    path::Path,
};

use serde::de::{self, Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::{Value, value::RawValue};

use super::{LARGEST_ROW, Visit, at_line, lines, too_large};
use crate::{
    data::row::{Record, SAID},
    error::{Error, FileResult, Result, bail, input_error},
    text::quote,
};

pub fn read(path: &Path, text: &mut dyn BufRead, visit: Visit) -> Result<()> {
    if text.fill_buf().reading(path)?.trim_ascii_start().starts_with(b"[") {
        return array(path, text, visit);
    }
    lines(path, text, &mut |line, text| match text {
        Ok(text) => visit(line, record(text), text),
        Err(error) => visit(line, Err(error), ""),
    })
}

/// A number is text as it was written, as in a table: 1.50 keeps its 0, and a long one its digits.
fn record(text: &str) -> Result<Record> {
    let in_message =
        |name: &str, written: &str| if SAID.contains(&name) { cell(name, written) } else { parse(name, written) };
    object(text, |name, written| {
        if !written.starts_with('[') {
            return cell(name, written);
        }
        let item = |item: &RawValue| match item.get() {
            message if message.starts_with('{') => object(message, in_message).map(Value::Object),
            other => parse(name, other),
        };
        parse::<Vec<_>>(name, written)?.into_iter().map(item).collect()
    })
}

/// Each field as `read` makes it from its name and text.
fn object(text: &str, read: impl Fn(&str, &str) -> Result<Value>) -> Result<Record> {
    let mut parser = serde_json::Deserializer::from_str(text);
    let fields = parser.deserialize_map(Fields).and_then(|fields| parser.end().map(|()| fields));
    let fields = fields.map_err(|error| match text.trim() {
        "{" => syntax(&error).note("Write one object on each line, or all of them in one array."),
        _ if error.is_data() => input_error!("a row must be an object, such as {{\"prompt\": …, \"completion\": …}}"),
        // Passing over a value, the parser has no word for a trailing comma.
        _ => syntax(&serde_json::from_str::<Value>(text).err().unwrap_or(error)),
    })?;
    let mut record = Record::new();
    for (name, written) in fields {
        if record.contains_key(&name) {
            bail!("{} is in one object twice", quote(&name));
        }
        let value = read(&name, written.get())?;
        record.insert(name, value);
    }
    Ok(record)
}

fn cell(name: &str, written: &str) -> Result<Value> {
    let is_number = written.starts_with(|first: char| first == '-' || first.is_ascii_digit());
    if is_number { Ok(written.into()) } else { parse(name, written) }
}

fn parse<'a, T: Deserialize<'a>>(name: &str, written: &'a str) -> Result<T> {
    serde_json::from_str(written).map_err(|error| input_error!("{} is not JSON: {}", quote(name), cause(&error)))
}

/// Reads an object's fields as they were written, repeated names too.
struct Fields;

impl<'de> Visitor<'de> for Fields {
    type Value = Vec<(String, &'de RawValue)>;

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<Self::Value, A::Error> {
        std::iter::from_fn(|| fields.next_entry().transpose()).collect()
    }
}

fn cause(error: &serde_json::Error) -> String {
    error.to_string().split(" at line ").next().unwrap_or_default().into()
}

fn syntax(error: &serde_json::Error) -> Error {
    input_error!("this is not JSON: {} at column {}", cause(error), error.column())
}

/// Where the parser is. It reads a byte at a time, so this is exact.
#[derive(Default)]
struct Position {
    newlines: Cell<usize>,
    /// The present element's first line, and its bytes so far.
    start: Cell<Option<usize>>,
    bytes: Cell<usize>,
    /// The last two bytes that are not blank.
    tail: Cell<[u8; 2]>,
}

struct Tracked<'a>(&'a mut dyn BufRead, &'a Position);

impl Read for Tracked<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let (count, at) = (self.0.read(buffer)?, self.1);
        for byte in &buffer[..count] {
            at.newlines.update(|newlines| newlines + usize::from(*byte == b'\n'));
            at.tail.update(|tail| if byte.is_ascii_whitespace() { tail } else { [tail[1], *byte] });
            at.start.update(|start| start.or((!b" \t\r\n,[".contains(byte)).then_some(at.newlines.get() + 1)));
        }
        at.bytes.update(|bytes| bytes + count);
        if at.bytes.get() > LARGEST_ROW { Err(io::Error::other(too_large())) } else { Ok(count) }
    }
}

struct Elements<'a, 'b>(Visit<'a>, &'b Position);

impl<'de> Visitor<'de> for Elements<'_, '_> {
    type Value = ();

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("an array of rows")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut elements: A) -> Result<(), A::Error> {
        while let Some(row) = elements.next_element::<Box<RawValue>>()? {
            self.1.bytes.set(0);
            (self.0)(self.1.start.take().unwrap_or(1), record(row.get()), row.get()).map_err(de::Error::custom)?;
        }
        Ok(())
    }
}

fn array(path: &Path, text: &mut dyn BufRead, visit: Visit) -> Result<()> {
    let position = Position::default();
    let mut parser = serde_json::Deserializer::from_reader(Tracked(text, &position));
    parser.deserialize_seq(Elements(visit, &position)).and_then(|()| parser.end()).map_err(|error| {
        match error.is_io() {
            true => at_line(input_error!("{}", io::Error::from(error)), path, position.start.get().unwrap_or(1), ""),
            false if matches!(&position.tail.get(), b",}" | b",]") => {
                at_line(input_error!("this is not JSON: trailing comma"), path, error.line(), "")
            }
            false => at_line(syntax(&error), path, error.line(), ""),
        }
    })
}
