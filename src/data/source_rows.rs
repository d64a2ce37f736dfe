//! Finds a dataset's rows in their files again. A dataset keeps only tokens, and showing or writing a row needs its text.

use std::path::Path;

use super::{
    Dataset,
    cells::Record,
    prompt_rows::written_columns,
    read::Source,
    row::{Content, Row},
};
use crate::{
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

impl Dataset {
    /// Calls `on_row` with each of the dataset's rows, in order. It is an error if the files no longer have them.
    pub fn read_again<'a>(&'a self, on_row: &mut dyn FnMut(SourceRow<'a>)) -> Result<()> {
        let mut found = 0;
        for file in self.files.iter().filter(|file| file.is_file()) {
            let lines_before = usize::checked_sub(found, 1).map_or(0, |last| self.line_of_row(last));
            let convert = |source: Source, line, written: &str| {
                let columns = written_columns(source.columns(), file, written);
                Ok((self.reader.row(source, line)?, columns))
            };
            self.reader.read_as(file, false, convert, &mut |row: Result<(Row, Record)>, _| {
                let is_next = |(row, _): &(Row, Record)| {
                    self.row_ids().get(found) == Some(&row.id()) && self.line_of_row(found) == lines_before + row.line
                };
                if let Some((Row { line, content, .. }, columns)) = row.ok().filter(is_next) {
                    on_row(SourceRow { file, line, columns, content });
                    found += 1;
                }
                Ok(found < self.stats.rows)
            })?;
        }
        if found < self.stats.rows {
            bail!("{} does not give the same rows when it is read again", display_path(&self.path));
        }
        Ok(())
    }
}
