//! Reads files as their data set's card declares them, in place of detecting their form.

mod delimited;

use std::{collections::HashMap, io::BufRead, path::Path};

pub use delimited::{Delimited, WideRows};
use encoding_rs::Encoding;
use indexmap::IndexMap;
use serde_json::{Value, value::RawValue};

use super::{
    json,
    stream::{MAX_ROW_BYTES, RecordVisitor, row_too_large, utf8},
    written::written_columns,
};
use crate::{
    data::row::Record,
    error::{FileResult, Result, bail},
    text::{display_path, list, quote},
};

/// What a card says of its files. The default says nothing.
#[derive(Clone, Default)]
pub struct Declared {
    /// Their encoding, unless it is UTF-8.
    pub encoding: Option<&'static Encoding>,
    pub syntax: Option<Syntax>,
    /// The only columns that the data set has, whatever else is in its files.
    pub columns: Option<Vec<String>>,
    /// For each column of numbered classes, their names in order.
    pub class_names: IndexMap<String, Vec<String>>,
}

/// How a file's text is divided into rows.
#[derive(Clone)]
pub enum Syntax {
    Delimited(Delimited),
    /// The file is one JSON object, and this field of it has the rows.
    JsonField(String),
    /// A blank line ends each row.
    Paragraphs,
    /// The file is one row.
    Document,
}

impl Declared {
    /// Leaves out the columns that are not declared, and gives classes their names, since those are what a model is to write.
    pub(super) fn apply(&self, mut record: Record, path: &Path, source_text: &str) -> Record {
        if let Some(columns) = &self.columns {
            record.retain(|name, _| columns.contains(name));
        }
        if self.class_names.is_empty() {
            return record;
        }

        // A class may have a number for its name, so it matters whether the file has a number or a text.
        let written = written_columns(record.clone(), path, source_text);
        for (column, names) in &self.class_names {
            if let Some(value) = record.get_mut(column)
                && let Some(name) = written.get(column).and_then(|class| class_name(class, names))
            {
                *value = name;
            }
        }
        record
    }
}

/// The name of a class that is given by its number. A negative number, such as -1, means that the row has no class, and
/// gives null. It is `None` for a value that is to stay as it is: a name already, or no class's number.
fn class_name(class: &Value, names: &[String]) -> Option<Value> {
    let number = match class {
        Value::String(text) if names.contains(text) => return None,
        Value::String(text) => text.parse().ok()?,
        other => other.as_i64()?,
    };
    match usize::try_from(number) {
        Ok(index) => Some(names.get(index)?.as_str().into()),
        Err(_) => Some(Value::Null),
    }
}

impl Syntax {
    /// Passes each row of the file to `visit`.
    /// That takes the row's line, its record and its source text, which is left empty for a row of plain text.
    pub(super) fn read(&self, path: &Path, contents: &mut dyn BufRead, visit: RecordVisitor) -> Result<()> {
        match self {
            Self::Delimited(table) => table.read(path, contents, visit),
            Self::JsonField(field) => read_field(path, &whole_text(path, contents)?, field, visit),
            Self::Paragraphs => read_paragraphs(&whole_text(path, contents)?, visit),
            Self::Document => visit(1, text_record(&whole_text(path, contents)?), ""),
        }
    }
}

/// All of a file, with each line ending in LF, as Python reads it.
fn whole_text(path: &Path, contents: &mut dyn BufRead) -> Result<String> {
    let mut bytes = Vec::new();
    contents.read_to_end(&mut bytes).reading(path)?;
    let text = utf8(&bytes).map_err(|error| error.in_file(path, None))?;
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

fn text_record(text: &str) -> Result<Record> {
    if text.len() > MAX_ROW_BYTES {
        return Err(row_too_large());
    }
    let mut record = Record::new();
    record.insert("text".into(), text.into());
    Ok(record)
}

fn read_paragraphs(text: &str, visit: RecordVisitor) -> Result<()> {
    let mut line = 1;
    for paragraph in text.split("\n\n") {
        if !paragraph.trim().is_empty() {
            visit(line, text_record(paragraph), "")?;
        }
        // Two more line breaks end the paragraph.
        line += paragraph.matches('\n').count() + 2;
    }
    Ok(())
}

fn read_field(path: &Path, text: &str, field: &str, visit: RecordVisitor) -> Result<()> {
    let file = display_path(path);
    let fields: HashMap<String, &RawValue> = match serde_json::from_str(text) {
        Ok(fields) => fields,
        Err(error) => bail!("its card's `field` needs {file} to be one JSON object, and it is not: {error}"),
    };
    let Some(rows) = fields.get(field).map(|rows| rows.get()) else {
        bail!("its card's `field` is {}, and {file} has only {}", quote(field), list(fields.keys()));
    };
    if !rows.starts_with('[') {
        bail!("its card's `field` is {}, which in {file} is not a list of rows", quote(field));
    }

    // In a list of plain texts, a row's number stands in for its line.
    if let Ok(texts) = serde_json::from_str::<Vec<String>>(rows) {
        for (index, text) in texts.iter().enumerate() {
            visit(index + 1, text_record(text), "")?;
        }
        return Ok(());
    }

    // `rows` is a part of `text`, and the parser counts lines from its start.
    let offset = rows.as_ptr().addr() - text.as_ptr().addr();
    let lines_before = text[..offset].matches('\n').count();
    json::read(path, &mut rows.as_bytes(), &mut |line, record, source| visit(lines_before + line, record, source))
}
