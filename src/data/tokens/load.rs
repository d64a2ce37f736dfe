//! Reads one source's rows in order and encodes them in parallel, a chunk at a time.

use std::ops::ControlFlow;

use rayon::{ThreadPool, ThreadPoolBuilder, prelude::*};

use super::{encoded_row::EncodedRow, encoder::Encoder};
use crate::{
    data::{
        read::{Reader, error_at_line},
        row::DataRow,
        source::{FilePart, Shards},
    },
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
    /// The split's name, if it is only some of the rows of its files.
    pub part: Option<&'a str>,
    pub weight: Option<Weight>,
}

/// How often each of a source's sequences is in an epoch.
#[derive(Clone, Copy)]
pub struct Weight {
    pub repeats: f64,
    /// The seed that chooses which sequences come once more, if `repeats` is not a whole number.
    pub key: Key,
}

/// A row with its tokens.
pub(super) struct LoadedRow {
    pub row: DataRow,
    pub encoded: EncodedRow,
}

impl SourceLoader<'_> {
    /// Calls `on_row` with each row and its tokens, or under `bad_rows: skip` with the reason why it is bad. A shard's
    /// line numbers continue from the last row of the shard before.
    pub(super) fn for_each_row(
        &self,
        reporter: &dyn Reporter,
        on_row: &mut dyn FnMut(Result<LoadedRow>),
    ) -> Result<()> {
        // For rayon, 0 threads means one on each core.
        let threads = self.workers.map_or(0, |extra| extra + 1);
        let pool = ThreadPoolBuilder::new().num_threads(threads).build().map_err(Error::failure)?;
        let mut loading = Loading { source: self, pool, reporter, on_row, seen: 0, taken: 0, last_line: 0 };

        for (index, part) in self.shards.parts().enumerate() {
            let shard = Shard { index, part: &part, lines_before: loading.last_line };
            loading.load_shard(shard)?;
            if loading.is_done() {
                break;
            }
        }
        Ok(())
    }
}

/// One of a source's files.
#[derive(Clone, Copy)]
struct Shard<'a> {
    index: usize,
    part: &'a FilePart<'a>,
    /// The line of the last row that was taken from the shards before it.
    lines_before: usize,
}

/// A pass over a source's files.
struct Loading<'a> {
    source: &'a SourceLoader<'a>,
    pool: ThreadPool,
    reporter: &'a dyn Reporter,
    on_row: &'a mut dyn FnMut(Result<LoadedRow>),
    /// How many rows of the files have been looked at.
    seen: usize,
    /// How many good rows have been passed on.
    taken: usize,
    /// The line of the last of those.
    last_line: usize,
}

impl Loading<'_> {
    fn is_done(&self) -> bool {
        self.taken >= self.source.limit || self.seen >= self.source.rows_read
    }

    /// How many rows to encode next. Chunks start at one row and grow, so that a template that never ends fails at
    /// once.
    fn chunk_size(&self) -> usize {
        let rows_left = self.source.limit - self.taken;
        let doubling_size = self.taken + 1;
        doubling_size.min(rows_left).min(ROWS_PER_CHUNK)
    }

    fn load_shard(&mut self, shard: Shard) -> Result<()> {
        let source = self.source;
        let mut chunk = Vec::new();
        shard.part.read(source.reader, &mut |row, fraction| {
            let is_bad = row.is_err();
            // Unless bad rows are skipped, one is an error whichever split it would be in.
            let is_fatal = is_bad && !source.reader.skips;
            if (source.keep)(self.seen) || is_fatal {
                chunk.push(row);
            }
            self.seen += 1;

            // A bad row ends its chunk, so that its error comes before any more of the file is read.
            if is_bad || chunk.len() >= self.chunk_size() {
                self.load_chunk(std::mem::take(&mut chunk), shard)?;
                self.report_progress(shard, fraction)?;
            }
            if self.is_done() { Ok(ControlFlow::Break(())) } else { Ok(ControlFlow::Continue(())) }
        })?;
        self.load_chunk(chunk, shard)
    }

    /// Encodes rows in parallel, and passes them on in order.
    fn load_chunk(&mut self, chunk: Vec<Result<DataRow>>, shard: Shard) -> Result<()> {
        let encoder = self.source.encoder;
        let loaded: Vec<_> =
            self.pool.install(|| chunk.into_par_iter().map(|row| encode(row?, encoder, shard)).collect());

        for result in loaded {
            match result {
                Ok(ref good) => {
                    self.taken += 1;
                    self.last_line = good.row.line;
                }
                Err(_) if self.source.reader.skips => {}
                // Skipping is suggested only once a good row has shown that the file is read in the right way.
                Err(error) if self.taken > 0 => return Err(error.note("`bad_rows: skip` passes over such rows.")),
                Err(error) => return Err(error),
            }
            (self.on_row)(result);
        }
        Ok(())
    }

    fn report_progress(&self, shard: Shard, fraction_of_shard: f64) -> Result<()> {
        let shards = self.source.shards;
        let fraction = (shard.index as f64 + fraction_of_shard) / shards.files.len() as f64;
        self.reporter.progress(ProgressReport::share(format!("reading {}", file_name(&shards.name)), fraction))
    }
}

fn encode(mut row: DataRow, encoder: &Encoder, shard: Shard) -> Result<LoadedRow> {
    let encoded = encoder.encode_row(&row).map_err(|error| error_at_line(error, shard.part.path, row.line, ""))?;
    row.line += shard.lines_before;
    Ok(LoadedRow { row, encoded })
}
