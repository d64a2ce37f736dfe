//! Reads Parquet files a row at a time, through the `parquet` crate's row interface.

use std::{cell::Cell, fmt::Display, fs::File, path::Path};

use parquet::{
    file::reader::{FileReader, SerializedFileReader},
    record::{Field, Row},
};
use serde_json::{Value, json};

use super::stream::{RecordVisitor, insert_column};
use crate::{
    data::row::Record,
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
    let mut rows = None;
    for number in 1.. {
        // The crate's row reader panics on types that it does not support, and on some corrupt files.
        let next = std::panic::AssertUnwindSafe(|| match &mut rows {
            Some(rows) => Iterator::next(rows),
            None => file.get_row_iter(None).map_or_else(|error| Some(Err(error)), |all| rows.insert(all).next()),
        });
        let Some(row) = catch_panic(next).map_err(|cause| read_error(&cause))? else { break };
        fraction_read.set(number as f64 / total);
        visit(number, Ok(to_record(&row.map_err(|error| read_error(&error))?)), "")?;
    }
    Ok(())
}

fn to_record(row: &Row) -> Record {
    let mut record = Record::new();
    row.get_column_iter().for_each(|(name, field)| insert_column(&mut record, name.clone(), to_json(field)));
    record
}

/// Converts a field to JSON. The crate's own conversion would write bytes in base64, and an f32 0.1 as
/// 0.10000000149011612.
fn to_json(field: &Field) -> Value {
    match field {
        Field::Bytes(bytes) => bytes.as_utf8().map_or_else(|_| json!({"bytes": bytes.len()}), Value::from),
        Field::Float(number) => number.to_string().parse::<f64>().map_or(Value::Null, Value::from),
        Field::Group(row) => to_record(row).into(),
        Field::ListInternal(list) => list.elements().iter().map(to_json).collect(),
        other => other.to_json_value(),
    }
}
