//! Reads Parquet files a row at a time, through the `parquet` crate's row interface.

use std::{cell::Cell, collections::HashSet, fmt::Display, fs::File, path::Path};

use parquet::{
    basic::ConvertedType,
    file::reader::{FileReader, SerializedFileReader},
    record::{Field, Row},
    schema::types::{ColumnDescPtr, ColumnDescriptor},
};
use serde_json::{Value, json};

use super::stream::{MAX_ROW_BYTES, RecordVisitor, insert_column, row_too_large};
use crate::{
    data::cells::Record,
    error::{FileResult, Result, catch_panic, input_error},
    text::display_path,
};

/// Passes each row to `visit`, with its number in place of a line, and keeps `fraction_read` up to date.
pub fn read(path: &Path, fraction_read: &Cell<f64>, visit: RecordVisitor) -> Result<()> {
    let read_error = |cause: &dyn Display| match cause.to_string() {
        cause if cause.contains("Disabled feature") => {
            input_error!(
                "{} is compressed with Brotli; save it with Snappy, gzip, LZ4 or Zstandard",
                display_path(path)
            )
        }
        cause => input_error!("{} is damaged, or is not a Parquet file: {cause}", display_path(path)),
    };
    let file = SerializedFileReader::new(File::open(path).reading(path)?).map_err(|error| read_error(&error))?;
    let total = file.metadata().file_metadata().num_rows().max(1) as f64;
    let columns = file.metadata().file_metadata().schema_descr().columns().iter();
    let is_json = |column: &&ColumnDescPtr| column.converted_type() == ConvertedType::JSON;
    let converter = Converter { json_columns: columns.filter(is_json).map(|column| field_path(column)).collect() };
    let mut rows = None;
    for number in 1.. {
        // The crate's row reader panics on types that it does not support, and on some corrupt files.
        let next = || match &mut rows {
            Some(rows) => Iterator::next(rows),
            None => file.get_row_iter(None).map_or_else(|error| Some(Err(error)), |all| rows.insert(all).next()),
        };
        let Some(row) = catch_panic(next).map_err(|cause| read_error(&cause))? else { break };
        fraction_read.set(number as f64 / total);
        let row = row.map_err(|error| read_error(&error))?;
        let bytes: usize = row.get_column_iter().map(|(_, field)| size_of_field(field)).sum();
        visit(number, if bytes > MAX_ROW_BYTES { Err(row_too_large()) } else { Ok(converter.record(&row, "")) }, "")?;
    }
    Ok(())
}

/// The dotted names that lead to a column, without those of the groups that only make a list.
fn field_path(column: &ColumnDescriptor) -> String {
    let mut parts = column.path().parts().iter();
    let mut path = String::new();
    while let Some(part) = parts.next() {
        match (part.as_str(), parts.as_slice().first().map(String::as_str)) {
            ("list", Some("element" | "item")) if !path.is_empty() => drop(parts.next()),
            _ => path += &format!(".{part}"),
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
    fn record(&self, row: &Row, path: &str) -> Record {
        let mut record = Record::new();
        for (name, field) in row.get_column_iter() {
            let own_path = if self.json_columns.is_empty() { String::new() } else { format!("{path}.{name}") };
            insert_column(&mut record, name.clone(), self.value(field, &own_path));
        }
        record
    }

    fn value(&self, field: &Field, path: &str) -> Value {
        match field {
            Field::Str(text) if self.json_columns.contains(path) => {
                serde_json::from_str(text).unwrap_or_else(|_| text.as_str().into())
            }
            Field::Bytes(bytes) => bytes.as_utf8().map_or_else(|_| json!({"bytes": bytes.len()}), Value::from),
            Field::Float(number) => number.to_string().parse::<f64>().map_or(Value::Null, Value::from),
            // A struct has every field in every row, so here a null stands for a field that the row does not have.
            Field::Group(row) => self.record(row, path).into_iter().filter(|(_, value)| !value.is_null()).collect(),
            Field::ListInternal(list) => list.elements().iter().map(|field| self.value(field, path)).collect(),
            // The crate panics on a date or a time that it cannot write, such as the largest there is.
            other => catch_panic(|| other.to_json_value()).unwrap_or_else(|_| format!("{other:?}").into()),
        }
    }
}
