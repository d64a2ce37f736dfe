//! Undoes what reading has done to a row's values, for commands that write the row out again.

use std::path::Path;

use super::{
    extension::{data_extension, is_workbook},
    json,
};
use crate::data::row::{Record, shown_text};

/// A row's `columns` as its `file` has them.
pub fn written_columns(mut columns: Record, file: &Path, source_text: &str) -> Record {
    if matches!(data_extension(file), Some("jsonl" | "ndjson" | "json")) {
        return json::with_written_numbers(columns, source_text);
    }

    // Only a cell with an error is not text already.
    if is_workbook(file) {
        for value in columns.values_mut().filter(|value| value.is_object()) {
            *value = shown_text(value).into();
        }
    }
    columns
}
