//! JSON Lines, or one JSON array.

use std::{
    cell::Cell,
    io::{self, BufRead, Read},
    path::Path,
};

use serde::de::{self, Deserializer, SeqAccess, Visitor};
use serde_json::Value;

use super::{LARGEST_ROW, Visit, at_line, lines, record, too_large};
use crate::error::{Error, FileResult, Result, bad};

pub fn read(path: &Path, text: &mut dyn BufRead, visit: Visit) -> Result<()> {
    if text.fill_buf().reading(path)?.trim_ascii_start().starts_with(b"[") {
        return array(path, text, visit);
    }
    lines(path, text, &mut |line, text| match text {
        Ok(text) => {
            let parsed = serde_json::from_str(text).map_err(|error| {
                let error = syntax(&error);
                if text.trim() == "{" {
                    error.note("Write one object on each line, or all of them in one array.")
                } else {
                    error
                }
            });
            visit(line, parsed.and_then(record), text)
        }
        Err(error) => visit(line, Err(error), ""),
    })
}

fn syntax(error: &serde_json::Error) -> Error {
    let message = error.to_string();
    bad!("this is not JSON: {} at column {}", message.split(" at line ").next().unwrap_or_default(), error.column())
}

/// Where the parser is. It reads a byte at a time, so this is exact.
#[derive(Default)]
struct Position {
    newlines: Cell<usize>,
    /// The present element's first line, and its bytes so far.
    start: Cell<Option<usize>>,
    bytes: Cell<usize>,
}

struct Tracked<'a>(&'a mut dyn BufRead, &'a Position);

impl Read for Tracked<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let (count, at) = (self.0.read(buffer)?, self.1);
        for byte in &buffer[..count] {
            at.newlines.update(|newlines| newlines + usize::from(*byte == b'\n'));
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
        while let Some(value) = elements.next_element::<Value>()? {
            self.1.bytes.set(0);
            (self.0)(self.1.start.take().unwrap_or(1), record(value), "").map_err(de::Error::custom)?;
        }
        Ok(())
    }
}

fn array(path: &Path, text: &mut dyn BufRead, visit: Visit) -> Result<()> {
    let position = Position::default();
    let mut parser = serde_json::Deserializer::from_reader(Tracked(text, &position));
    parser.deserialize_seq(Elements(visit, &position)).and_then(|()| parser.end()).map_err(|error| {
        match error.is_io() {
            true => at_line(bad!("{}", io::Error::from(error)), path, position.start.get().unwrap_or(1), ""),
            false => at_line(syntax(&error), path, error.line(), ""),
        }
    })
}
