//! Reads one source's rows in order and encodes them in parallel, a chunk at a time.

use rayon::prelude::*;

use super::{
    encode::{EncodedRow, Encoder},
    layout::Shards,
    read::{Reader, error_at_line},
    row::DataRow,
};
use crate::{
    error::{Error, Result},
    files::file_name,
    random::Key,
    report::{ProgressReport, Reporter},
};

/// The most rows that are encoded in parallel at once.
const ROWS_PER_CHUNK: usize = 2048;

/// Which of a source's rows to load, and how to read and encode them.
pub struct SourceLoader<'a> {
    /// The source's index in `data_dir`.
    pub index: usize,
    pub shards: &'a Shards,
    pub reader: &'a Reader,
    pub encoder: &'a Encoder,
    /// How many threads to use besides one, or `None` for one on each core.
    pub workers: Option<usize>,
    /// The most rows to take. Bad rows do not count.
    pub limit: usize,
    /// How many rows of the files to look at.
    pub rows_read: usize,
    /// Whether to take the row at this index in the files.
    pub keep: &'a dyn Fn(usize) -> bool,
    /// How often each sequence is in an epoch, and the seed that chooses those for a fraction.
    pub weight: Option<(f64, Key)>,
}

impl SourceLoader<'_> {
    /// Calls `on_row` with each row and its tokens, or under `bad_rows: skip` with the reason why it is bad. A shard's
    /// line numbers continue from the last row of the shard before.
    pub fn for_each_row(
        &self,
        on_row: &mut dyn FnMut(Result<(DataRow, EncodedRow)>),
        reporter: &dyn Reporter,
    ) -> Result<()> {
        let threads = self.workers.map_or(0, |extra| extra + 1);
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().map_err(Error::failure)?;
        let (encoder, shards) = (self.encoder, self.shards);
        let (mut seen, mut taken, mut last_line) = (0, 0, 0);
        for (shard_index, path) in shards.files.iter().enumerate() {
            let lines_before = last_line;
            let encode = |row: Result<DataRow>| {
                let row = row?;
                let encoded = encoder.encode_row(&row).map_err(|error| error_at_line(error, path, row.line, ""))?;
                Ok((DataRow { line: lines_before + row.line, ..row }, encoded))
            };
            let mut encode_chunk = |rows: Vec<Result<DataRow>>, taken: &mut usize| {
                for row in pool.install(|| rows.into_par_iter().map(encode).collect::<Vec<Result<_>>>()) {
                    match row {
                        Ok((DataRow { line, .. }, _)) => (*taken, last_line) = (*taken + 1, line),
                        Err(_) if self.reader.skips => {}
                        Err(error) if *taken > 0 => return Err(error.note("`bad_rows: skip` passes over such rows.")),
                        Err(error) => return Err(error),
                    }
                    on_row(row);
                }
                Ok(())
            };
            let mut pending = Vec::new();
            self.reader.read(path, &mut |row, fraction| {
                let is_bad = row.is_err();
                if (self.keep)(seen) || is_bad && !self.reader.skips {
                    pending.push(row);
                }
                seen += 1;
                // Chunks start at one row and grow, so that a template that never ends fails at once.
                if is_bad || pending.len() >= ROWS_PER_CHUNK.min(self.limit - taken).min(taken + 1) {
                    encode_chunk(std::mem::take(&mut pending), &mut taken)?;
                    let fraction = (shard_index as f64 + fraction) / shards.files.len() as f64;
                    reporter
                        .progress(ProgressReport::share(format!("reading {}", file_name(&shards.name)), fraction))?;
                }
                Ok(taken < self.limit && seen < self.rows_read)
            })?;
            encode_chunk(pending, &mut taken)?;
            if taken >= self.limit || seen >= self.rows_read {
                break;
            }
        }
        Ok(())
    }
}
