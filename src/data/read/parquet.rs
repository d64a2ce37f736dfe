//! Reads Parquet files a row at a time, through the `parquet` crate's row interface.

use std::{cell::Cell, collections::HashSet, fmt::Display, fs::File, path::Path};

use parquet::{
    basic::ConvertedType,
    file::reader::{FileReader, SerializedFileReader},
    record::{Field, Row},
    schema::types::{ColumnDescriptor, SchemaDescriptor},
};
use serde_json::{Value, json};

use super::stream::{MAX_ROW_BYTES, RecordVisitor, insert_column, row_too_large};
use crate::{
    data::row::Record,
    error::{Error, FileResult, Result, catch_panic, input_error},
    text::display_path,
};

/// Passes each row to `visit`, with its number in place of a line, and keeps `fraction_read` up to date.
pub fn read(path: &Path, fraction_read: &Cell<f64>, visit: RecordVisitor) -> Result<()> {
    let file = File::open(path).reading(path)?;
    let file = SerializedFileReader::new(file).map_err(|error| read_error(path, error))?;
    let metadata = file.metadata().file_metadata();
    let total = metadata.num_rows().max(1) as f64;
    let converter = Converter::for_schema(metadata.schema_descr());

    let mut rows = guarded(path, || file.get_row_iter(None))?;
    let mut number = 0;
    while let Some(row) = guarded(path, || rows.next().transpose())? {
        number += 1;
        fraction_read.set(number as f64 / total);

        let bytes: usize = row.get_column_iter().map(|(_, field)| size_of_field(field)).sum();
        let record = if bytes > MAX_ROW_BYTES { Err(row_too_large()) } else { Ok(converter.record(&row, "")) };
        visit(number, record, "")?;
    }
    Ok(())
}

/// Calls the crate's row reader, which panics on types that it does not support, and on some corrupt files.
fn guarded<T>(path: &Path, read: impl FnOnce() -> parquet::errors::Result<T>) -> Result<T> {
    let outcome = catch_panic(read).map_err(|cause| read_error(path, cause))?;
    outcome.map_err(|error| read_error(path, error))
}

fn read_error(path: &Path, cause: impl Display) -> Error {
    let file = display_path(path);
    // Brotli is the one codec of the crate's that is not compiled in.
    if cause.to_string().contains("Disabled feature") {
        return input_error!("{file} is compressed with Brotli; save it with Snappy, gzip, LZ4 or Zstandard");
    }
    input_error!("{file} is damaged, or is not a Parquet file: {cause}")
}

/// The names that lead to a column, each after a dot, without the two groups in which Parquet wraps a list's items. So
/// `messages.list.element.content` becomes `.messages.content`.
fn field_path(column: &ColumnDescriptor) -> String {
    let mut parts = column.path().parts().iter().peekable();
    let mut path = String::new();
    while let Some(part) = parts.next() {
        let is_before_element = parts.peek().is_some_and(|next| *next == "element" || *next == "item");
        if part == "list" && is_before_element && !path.is_empty() {
            parts.next();
        } else {
            path.push('.');
            path.push_str(part);
        }
    }
    path
}

/// About how many bytes a field would take as text.
fn size_of_field(field: &Field) -> usize {
    match field {
        Field::Str(text) => text.len(),
        Field::Bytes(bytes) => bytes.as_utf8().map_or(0, str::len),
        Field::Group(row) => row.get_column_iter().map(|(_, field)| 1 + size_of_field(field)).sum(),
        Field::ListInternal(list) => list.elements().iter().map(|field| 1 + size_of_field(field)).sum(),
        Field::MapInternal(map) => {
            map.entries().iter().map(|(key, value)| 1 + size_of_field(key) + size_of_field(value)).sum()
        }
        _ => 1,
    }
}

/// Converts fields to JSON. The crate's own conversion would write bytes in base64, and an f32 0.1 as
/// 0.10000000149011612.
struct Converter {
    /// The [`field_path`] of each column whose type says that its text is JSON.
    json_columns: HashSet<String>,
}

impl Converter {
    fn for_schema(schema: &SchemaDescriptor) -> Self {
        let mut json_columns = HashSet::new();
        for column in schema.columns() {
            if column.converted_type() == ConvertedType::JSON {
                json_columns.insert(field_path(column));
            }
        }
        Self { json_columns }
    }

    /// Converts a row, or a struct inside one. `path` is the struct's [`field_path`], and is empty for a whole row.
    fn record(&self, row: &Row, path: &str) -> Record {
        let mut record = Record::new();
        for (name, field) in row.get_column_iter() {
            // A path serves only to find the JSON columns, so none is built if there are none.
            let inner_path = if self.json_columns.is_empty() { String::new() } else { format!("{path}.{name}") };
            insert_column(&mut record, name.clone(), self.value(field, &inner_path));
        }
        record
    }

    fn value(&self, field: &Field, path: &str) -> Value {
        match field {
            Field::Str(text) if self.json_columns.contains(path) => {
                serde_json::from_str(text).unwrap_or_else(|_| text.as_str().into())
            }
            // Bytes that are no text become an object with their size, which makes the row bad only if that column is
            // read.
            Field::Bytes(bytes) => match bytes.as_utf8() {
                Ok(text) => text.into(),
                Err(_) => json!({"bytes": bytes.len()}),
            },
            // By way of its shortest text, an f32 becomes the f64 with the same digits.
            Field::Float(number) => number.to_string().parse::<f64>().map_or(Value::Null, Value::from),
            // A struct has every field in every row, so here a null stands for a field that the row does not have.
            Field::Group(row) => self.record(row, path).into_iter().filter(|(_, value)| !value.is_null()).collect(),
            Field::ListInternal(list) => list.elements().iter().map(|field| self.value(field, path)).collect(),
            // The crate panics on a date or a time that it cannot write, such as the largest there is.
            other => catch_panic(|| other.to_json_value()).unwrap_or_else(|_| format!("{other:?}").into()),
        }
    }
}
