//! Counts a file's rows as the datasets library does, so that a slice such as `train[:10%]` takes the same ones.

use std::{fs::File, ops::ControlFlow, path::Path};

use parquet::file::metadata::ParquetMetaDataReader;

use super::{
    extension::data_extension,
    reader::{ROWS_PER_PROGRESS_REPORT, RawRow, Reader, Replies},
};
use crate::{
    error::Result,
    files::file_name,
    report::{ProgressReport, Reporter},
};

/// How many rows a file has. Bad rows count, and so do the blank lines of a text file, which a reader passes over.
#[derive(Default)]
pub struct CountedRows {
    /// The rows that a reader gives.
    read: usize,
    /// The index of each blank line among all the rows.
    blank: Vec<usize>,
}

impl CountedRows {
    pub fn total(&self) -> usize {
        self.read + self.blank.len()
    }

    /// How many of the first `rows` a reader gives.
    pub fn read_among_first(&self, rows: usize) -> usize {
        let blank_among_them = self.blank.partition_point(|&index| index < rows);
        rows.min(self.total()) - blank_among_them
    }
}

impl Reader {
    /// Counts a file's rows. It may stop once it has found `enough`.
    pub fn count_rows(&self, path: &Path, enough: usize, reporter: &dyn Reporter) -> Result<CountedRows> {
        if let Some(read) = rows_in_footer(path) {
            return Ok(CountedRows { read, blank: Vec::new() });
        }

        let mut count = CountedRows::default();
        // A row of a text file is read as its line number, and any other row as `None`.
        let line_if_text = |raw, line, _: &str| Ok(matches!(raw, RawRow::Line(_)).then_some(line));
        self.read_as(path, Replies::Optional, line_if_text, &mut |row, fraction| {
            if let Ok(Some(line)) = row {
                // Lines count from 1. Those before this one that have not been counted are blank.
                let index = line - 1;
                count.blank.extend(count.total()..index);
            }
            count.read += 1;

            if count.read % ROWS_PER_PROGRESS_REPORT == 0 {
                let what = format!("counting the rows of {}", file_name(path));
                reporter.progress(ProgressReport::share(what, fraction))?;
            }
            if count.total() < enough { Ok(ControlFlow::Continue(())) } else { Ok(ControlFlow::Break(())) }
        })?;
        Ok(count)
    }
}

/// The count that a Parquet file states. A damaged one is left to the reader, which says what is wrong with it.
fn rows_in_footer(path: &Path) -> Option<usize> {
    if data_extension(path) != Some("parquet") {
        return None;
    }
    let metadata = ParquetMetaDataReader::new().parse_and_finish(&File::open(path).ok()?).ok()?;
    usize::try_from(metadata.file_metadata().num_rows()).ok()
}
