//! Finds a dataset's rows in their files again. A dataset keeps only tokens, and showing or writing a row needs its text.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::{
    Dataset, Layout, Reader,
    cells::Record,
    hub_dataset,
    prompt_rows::written_columns,
    read::RawRow,
    row::{Content, DataRow},
};
use crate::{
    config::DataSource,
    error::{Result, bail},
    report::Reporter,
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

/// A row as rewards see it.
#[derive(Serialize, Deserialize)]
pub struct Problem {
    /// The user's last message.
    pub input: String,
    /// The right answer, or nothing if the row has none.
    pub reference: String,
    /// The row as its file has it.
    pub columns: Record,
}

/// The columns of a source's first training row, which show what kind of data it is.
pub fn first_record(source: &DataSource, reporter: &dyn Reporter) -> Result<Record> {
    let file = match source.hub_id() {
        Some(id) => hub_dataset::fetch(&id, source, false, reporter)?.train.files.remove(0),
        None if source.path.is_dir() => Layout::of(&source.path)?.first_file().into(),
        None => source.path.clone(),
    };
    let (reader, mut first) = (Reader { columns: source.columns.clone(), ..Reader::default() }, Record::new());
    reader.read_as(&file, true, |raw, _, _| Ok(raw.columns()), &mut |record, _| {
        first = record?;
        Ok(false)
    })?;
    Ok(first)
}

impl Dataset {
    /// Fills in its `problems`.
    pub(super) fn read_problems(&mut self) -> Result<()> {
        let mut problems = Vec::new();
        self.read_again(&mut |row| {
            let input = row.content.input().into();
            let reference = row.content.reply().into();
            problems.push(Problem { input, reference, columns: row.columns });
        })?;
        self.problems = problems;
        Ok(())
    }

    /// Calls `on_row` with each of the dataset's rows, in order. It is an error if the files no longer have them.
    pub fn read_again<'a>(&'a self, on_row: &mut dyn FnMut(SourceRow<'a>)) -> Result<()> {
        let mut found = 0;
        let files = self.sources.iter().scan(0, |rows, source| {
            let own = *rows..*rows + source.rows;
            *rows = own.end;
            Some(source.files.iter().map(move |file| (file, &source.reader, own.clone())))
        });
        for (file, reader, rows) in files.flatten().filter(|(file, ..)| file.is_file()) {
            if !rows.contains(&found) {
                continue;
            }
            let lines_before = if found > rows.start { self.line_of_row(found - 1) } else { 0 };
            let convert = |raw: RawRow, line, written: &str| {
                let columns = written_columns(raw.columns(), file, written);
                Ok((reader.row(raw, line)?, columns))
            };
            reader.read_as(file, false, convert, &mut |row: Result<(DataRow, Record)>, _| {
                let is_next = |(row, _): &(DataRow, Record)| {
                    self.row_ids().get(found) == Some(&row.id()) && self.line_of_row(found) == lines_before + row.line
                };
                if let Some((DataRow { line, content, .. }, columns)) = row.ok().filter(is_next) {
                    on_row(SourceRow { file, line, columns, content });
                    found += 1;
                }
                Ok(found < rows.end)
            })?;
        }
        if found < self.stats.rows {
            bail!(
                "{} no longer has the rows that were loaded from it; try again once it has stopped changing",
                display_path(&self.path)
            );
        }
        Ok(())
    }
}
