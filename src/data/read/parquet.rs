//! Parquet, a row at a time.

use std::{cell::Cell, fmt::Display, fs::File, path::Path};

use parquet::{
    file::reader::{FileReader, SerializedFileReader},
    record::{Field, Row},
};
use serde_json::{Value, json};

use super::{Visit, put};
use crate::{
    data::row::Record,
    error::{FileResult, Result, contain, input_error},
    text::display_path,
};

/// Keeps `share` at the share of the rows that has been read.
pub fn read(path: &Path, share: &Cell<f64>, visit: Visit) -> Result<()> {
    let damaged = |cause: &dyn Display| match cause.to_string() {
        cause if cause.contains("Disabled feature") => {
            input_error!(
                "{} is compressed with Brotli; save it with Snappy, gzip, LZ4 or Zstandard",
                display_path(path)
            )
        }
        cause => input_error!("{} is damaged, or is not a Parquet file: {cause}", display_path(path)),
    };
    let file = SerializedFileReader::new(File::open(path).reading(path)?).map_err(|error| damaged(&error))?;
    let total = file.metadata().file_metadata().num_rows().max(1) as f64;
    let mut rows = None;
    for number in 1.. {
        // The crate's row reader panics on types that it lacks, and on some damage.
        let next = std::panic::AssertUnwindSafe(|| match &mut rows {
            Some(rows) => Iterator::next(rows),
            None => file.get_row_iter(None).map_or_else(|error| Some(Err(error)), |all| rows.insert(all).next()),
        });
        let Some(row) = contain(next).map_err(|cause| damaged(&cause))? else { break };
        share.set(number as f64 / total);
        visit(number, Ok(record(&row.map_err(|error| damaged(&error))?)), "")?;
    }
    Ok(())
}

fn record(row: &Row) -> Record {
    let mut record = Record::new();
    row.get_column_iter().for_each(|(name, field)| put(&mut record, name.clone(), value(field)));
    record
}

/// As the crate's own conversion, which would write bytes in base64, and 0.1 in 32 bits as 0.10000000149011612.
fn value(field: &Field) -> Value {
    match field {
        Field::Bytes(bytes) => bytes.as_utf8().map_or_else(|_| json!({"bytes": bytes.len()}), Value::from),
        Field::Float(number) => number.to_string().parse::<f64>().map_or(Value::Null, Value::from),
        Field::Group(row) => record(row).into(),
        Field::ListInternal(list) => list.elements().iter().map(value).collect(),
        other => other.to_json_value(),
    }
}
