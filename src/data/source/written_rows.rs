//! Reads the rows of splits with their columns as the files have them, so that they can be written to other files.

use std::ops::ControlFlow;

use super::{shards::Split, splits::Splits};
use crate::{
    config::DataSource,
    data::{
        read::{ROWS_PER_PROGRESS_REPORT, RawRow, Replies},
        row::{DataRow, Record},
    },
    error::Result,
    files::file_name,
    report::{ProgressReport, Reporter},
};

/// A good row of one of several sources.
pub struct WrittenRow {
    /// The index of its source in `data_dir`.
    pub source: usize,
    /// All its columns.
    pub record: Record,
    /// What training makes of it.
    pub row: DataRow,
}

impl Splits<'_> {
    /// Each source with the `columns` and the system prompt that it is read with, whether it has set those or not.
    pub fn sources_as_read(&self) -> Vec<DataSource> {
        let mut sources = Vec::new();
        for source in &self.sources {
            let columns = source.reader.columns.clone();
            let of_config = self.experiment.train.system_prompt.clone();
            let system_prompt = source.settings.system_prompt.clone().unwrap_or(of_config);
            sources.push(DataSource { columns, system_prompt: Some(system_prompt), ..source.settings.clone() });
        }
        sources
    }

    /// Calls `visit` with each good row of a split. `train_rows` and `val_rows` do not limit them.
    pub fn visit_written_rows(
        &self,
        split: Split,
        reporter: &dyn Reporter,
        mut visit: impl FnMut(WrittenRow),
    ) -> Result<()> {
        for (index, source) in self.sources.iter().enumerate() {
            let Some(shards) = source.shards(split) else { continue };
            let reader = source.reader_of(split);
            let convert = |raw: RawRow, line: usize, _: &str| {
                Ok(WrittenRow { source: index, record: raw.columns(), row: reader.row(raw, line)? })
            };

            // This counts on through the source's files, and counts bad rows too.
            let mut row_index = 0;
            for part in shards.parts() {
                let mut index_in_file = 0;
                reader.read_as(part.path, Replies::ByObjective, convert, &mut |row, fraction| {
                    if index_in_file % ROWS_PER_PROGRESS_REPORT == 0 {
                        let what = format!("reading {}", file_name(part.path));
                        reporter.progress(ProgressReport::share(what, fraction))?;
                    }
                    if part.has_row(index_in_file) {
                        if let Ok(row) = row
                            && source.has_row(split, row_index)
                        {
                            visit(row);
                        }
                        row_index += 1;
                    }

                    index_in_file += 1;
                    if row_index < source.rows_read(split) {
                        Ok(ControlFlow::Continue(()))
                    } else {
                        Ok(ControlFlow::Break(()))
                    }
                })?;
            }
        }
        Ok(())
    }
}
