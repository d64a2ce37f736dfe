//! Finds a dataset's rows in their files again. A dataset keeps only tokens, and showing or writing a row needs its
//! text.

use std::{
    ops::{ControlFlow, Range},
    path::Path,
};

use super::{dataset::Dataset, problem::Problem};
use crate::{
    data::{
        read::{RawRow, Reader, Replies, written_columns},
        row::{Content, DataRow, Record},
    },
    error::{Result, bail},
    text::display_path,
};

/// A row as its file has it.
pub struct SourceRow<'a> {
    pub file: &'a Path,
    /// The line in that file, counting from 1.
    pub line: usize,
    pub columns: Record,
    pub content: Content,
}

/// A row, with the columns that it was made from.
struct WrittenRow {
    row: DataRow,
    columns: Record,
}

impl WrittenRow {
    fn read(reader: &Reader, file: &Path, raw: RawRow, line: usize, text: &str) -> Result<Self> {
        let columns = written_columns(raw.columns(), file, text);
        Ok(Self { row: reader.row(raw, line)?, columns })
    }
}

impl Dataset {
    /// Fills in its `problems`.
    pub(in crate::data) fn read_problems(&mut self) -> Result<()> {
        self.problems = self.problems_in_files()?;
        Ok(())
    }

    /// Each row as rewards see it.
    pub fn problems_in_files(&self) -> Result<Vec<Problem>> {
        let mut problems = Vec::new();
        self.read_again(&mut |row| problems.push(Problem::new(&row.content, row.columns)))?;
        Ok(problems)
    }

    /// Calls `on_row` with each of the dataset's rows, in order. It is an error if the files no longer have them.
    pub fn read_again<'a>(&'a self, on_row: &mut dyn FnMut(SourceRow<'a>)) -> Result<()> {
        // Rows are found in order, so this count is also the index of the next row to look for.
        let mut found = 0;
        let mut first_of_source = 0;
        for source in &self.sources {
            let source_rows = first_of_source..first_of_source + source.rows;
            first_of_source = source_rows.end;

            for file in &source.files {
                if !file.is_file() || !source_rows.contains(&found) {
                    continue;
                }
                // In a dataset, a shard's line numbers continue from the last row of the source's shard before it.
                let lines_before = if found > source_rows.start { self.line_of_row(found - 1) } else { 0 };
                found += self.find_rows(file, &source.reader, found..source_rows.end, lines_before, on_row)?;
            }
        }

        if found < self.stats.rows {
            bail!(
                "{} no longer has the rows that were loaded from it; try again once it has stopped changing",
                display_path(&self.path)
            );
        }
        Ok(())
    }

    /// Calls `on_row` with as many of the `wanted` rows as one file has, from the first on, and returns how many that
    /// is. The dataset's line numbers for this file start after `lines_before`.
    fn find_rows<'a>(
        &self,
        file: &'a Path,
        reader: &Reader,
        wanted: Range<usize>,
        lines_before: usize,
        on_row: &mut dyn FnMut(SourceRow<'a>),
    ) -> Result<usize> {
        let mut next = wanted.start;
        let convert = |raw, line, text: &str| WrittenRow::read(reader, file, raw, line, text);
        reader.read_as(file, Replies::ByObjective, convert, &mut |written, _| {
            // The file may also have bad rows and those of another split, which are passed over.
            if let Ok(WrittenRow { row, columns }) = written
                && self.row_ids().get(next) == Some(&row.id())
                && self.line_of_row(next) == lines_before + row.line
            {
                on_row(SourceRow { file, line: row.line, columns, content: row.content });
                next += 1;
            }
            if next < wanted.end { Ok(ControlFlow::Continue(())) } else { Ok(ControlFlow::Break(())) }
        })?;
        Ok(next - wanted.start)
    }
}
