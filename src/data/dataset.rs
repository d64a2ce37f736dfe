//! Holds one split's rows as tokens.
//!
//! Rows are read in order and encoded in parallel, a chunk at a time. All the tokens are kept in one flat buffer, and
//! only the first rows are also kept as text, to be shown to the user.

use std::{
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    path::PathBuf,
};

use rayon::prelude::*;
use serde::Serialize;

use super::{
    Content, Encoder, Reader, Row, Sample, Sequence, Stats, encode::EncodedRow, labels::LabelCounter, layout::Shards,
    read::error_at_line,
};
use crate::{
    error::{Error, Result, input_error},
    files::{Progress, ProgressReport, file_name},
    random::Key,
    text::{display_path, list, plural},
};

/// The most rows that are encoded in parallel at once.
const ROWS_PER_CHUNK: usize = 2048;
/// How many of the first rows are kept as samples.
const MAX_SAMPLES: usize = 100;

/// The token sequences of one split. A row gives any number of sequences, so row and sequence indices differ.
#[derive(Default)]
pub struct Dataset {
    /// Its file or folder, or a pattern for its shards.
    pub path: PathBuf,
    /// The split's name, if it is only some of the rows of its file.
    pub part: Option<&'static str>,
    /// Where its rows are from, in their order.
    pub sources: Vec<SourcePart>,
    /// If a source has a weight: for each sequence of an epoch, its index in `sequences`. They are in order.
    weighted: Option<Vec<u32>>,
    /// How many of its rows are plain text, with no prompt.
    pub text_rows: usize,
    /// All the sequences one after another, in the representation of [`Sequence`].
    tokens: Vec<u32>,
    /// For each sequence, where it ends in `tokens` and the index of its row.
    sequences: Vec<(usize, u32)>,
    /// The rejected sides of preference pairs, and for each sequence where its own ends. The sequences are the chosen sides.
    rejected_tokens: Vec<u32>,
    rejected_ends: Vec<usize>,
    /// The line of the first row that is not a pair, if there is one.
    pub first_unpaired_line: Option<usize>,
    /// The line of the first row whose reply is empty, if there is one.
    pub first_line_without_reply: Option<usize>,
    /// Each row's line in the file. A shard's numbers continue from the last row of the shard before.
    lines: Vec<u32>,
    /// For each bad row that was skipped, how many rows came before it.
    skipped: Vec<u32>,
    /// A hash of each row that has tokens, sorted, for finding duplicates. These are never stored.
    row_hashes: Vec<u64>,
    /// Each row's [`Row::id`].
    row_ids: Vec<u64>,
    label_counter: LabelCounter,
    pub stats: Stats,
    pub samples: Vec<Sample>,
}

/// The rows of a dataset that come from one source. `loradeck check --json` prints the counts.
#[derive(Serialize)]
pub struct SourcePart {
    /// The source's file, folder or id on the hub.
    pub path: PathBuf,
    #[serde(skip)]
    pub(super) files: Vec<PathBuf>,
    #[serde(skip)]
    pub(super) reader: Reader,
    /// The source's index in `data_dir`.
    #[serde(skip)]
    pub index: usize,
    pub rows: usize,
    pub tokens: usize,
    pub trained_tokens: usize,
    /// How many sequences it gives an epoch, after its weight.
    pub in_an_epoch: usize,
}

/// Which of a source's rows [`Dataset::add`] takes, and how it reads and encodes them.
pub struct LoadOptions<'a> {
    pub reader: &'a Reader,
    pub encoder: &'a Encoder,
    /// How many threads to use besides one, or `None` for one on each core.
    pub workers: Option<usize>,
    /// The most rows that the dataset may have in all.
    pub limit: Option<usize>,
    /// How many rows of the files to look at.
    pub rows_read: usize,
    /// Whether to take the row at this index in the file.
    pub keep: &'a dyn Fn(usize) -> bool,
    /// The source's index in `data_dir`, and how many sources share the samples.
    pub source: (usize, usize),
    /// How often each sequence is in an epoch, and the seed that chooses those for a fraction.
    pub weight: Option<(f64, Key)>,
}

impl Dataset {
    /// Reads and encodes the rows of one more source. [`Self::finish`] must follow the last.
    pub(super) fn add(&mut self, shards: &Shards, options: &LoadOptions, progress: Progress) -> Result<()> {
        let Stats { rows, tokens, trained_tokens, .. } = self.stats;
        let (stored, in_an_epoch) = (self.sequences.len(), self.len());
        self.read_rows(shards, options, progress)?;
        self.apply_weight(stored, options.weight);
        self.sources.push(SourcePart {
            path: shards.name.clone(),
            files: shards.files.clone(),
            reader: options.reader.clone(),
            index: options.source.0,
            rows: self.stats.rows - rows,
            tokens: self.stats.tokens - tokens,
            trained_tokens: self.stats.trained_tokens - trained_tokens,
            in_an_epoch: self.len() - in_an_epoch,
        });
        Ok(())
    }

    /// Puts the sequences from `first` on into an epoch as often as a weight says, and at least one of them.
    fn apply_weight(&mut self, first: usize, weight: Option<(f64, Key)>) {
        if weight.is_none() && self.weighted.is_none() {
            return;
        }
        let (weight, key) = weight.unwrap_or((1.0, Key::default()));
        let mut own = Vec::from_iter(first as u32..self.sequences.len() as u32);
        key.draws().shuffle(&mut own);
        // The margin keeps 0.29 × 100, which is a little below 29 in binary, at 29.
        let count = ((own.len() as f64 * weight + 1e-9) as usize).max(1);
        let weighted = self.weighted.get_or_insert_with(|| (0..first as u32).collect());
        weighted.extend(own.iter().cycle().take(count));
        weighted.sort();
    }

    fn read_rows(&mut self, shards: &Shards, options: &LoadOptions, progress: Progress) -> Result<()> {
        let threads = options.workers.map_or(0, |extra| extra + 1);
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().map_err(Error::failure)?;
        let limit = options.limit.unwrap_or(usize::MAX);
        let (first_row, most_samples) = (self.stats.rows, self.samples.len() + MAX_SAMPLES.div_ceil(options.source.1));
        let dataset = self;
        let mut index = 0;
        for (shard_index, path) in shards.files.iter().enumerate() {
            let lines_before = dataset.lines[first_row..].last().map_or(0, |&line| line as usize);
            let encode_chunk = |dataset: &mut Self, rows: Vec<Result<Row>>| {
                let encode = |row: Result<Row>| {
                    let row = row?;
                    let encoded =
                        options.encoder.encode_row(&row).map_err(|error| error_at_line(error, path, row.line, ""))?;
                    Ok((Row { line: lines_before + row.line, ..row }, encoded))
                };
                for row in pool.install(|| rows.into_par_iter().map(encode).collect::<Vec<_>>()) {
                    match row {
                        Ok((row, encoded)) => dataset.push(row, &encoded, options.encoder, most_samples),
                        Err(error) if options.reader.skips => {
                            dataset.skipped.push(dataset.stats.rows as u32);
                            dataset.stats.count_skipped(&error);
                        }
                        Err(error) if dataset.stats.rows > first_row => {
                            return Err(error.note("`bad_rows: skip` passes over such rows."));
                        }
                        Err(error) => return Err(error),
                    }
                }
                Ok(())
            };
            let mut pending = Vec::new();
            options.reader.read(path, &mut |row, fraction| {
                let is_bad = row.is_err();
                if (options.keep)(index) || is_bad && !options.reader.skips {
                    pending.push(row);
                }
                index += 1;
                // Chunks start at one row and grow, so that a template that never ends fails at once.
                if is_bad || pending.len() >= ROWS_PER_CHUNK.min(limit - dataset.stats.rows).min(dataset.stats.rows + 1)
                {
                    encode_chunk(dataset, std::mem::take(&mut pending))?;
                    let fraction = (shard_index as f64 + fraction) / shards.files.len() as f64;
                    progress(ProgressReport::share(format!("reading {}", file_name(&shards.name)), fraction))?;
                }
                Ok(dataset.stats.rows < limit && index < options.rows_read)
            })?;
            encode_chunk(dataset, pending)?;
            if dataset.stats.rows >= limit || index >= options.rows_read {
                break;
            }
        }
        Ok(())
    }

    fn push(&mut self, row: Row, encoded: &EncodedRow, encoder: &Encoder, most_samples: usize) {
        for sequence in encoded.sequences() {
            self.tokens.extend(sequence.0);
            self.sequences.push((self.tokens.len(), self.stats.rows as u32));
        }
        if let Some(rejected) = &encoded.rejected {
            self.rejected_tokens.extend(rejected);
            self.rejected_ends.push(self.rejected_tokens.len());
        }
        self.first_unpaired_line = self.first_unpaired_line.or(row.rejected.is_none().then_some(row.line));
        self.first_line_without_reply =
            self.first_line_without_reply.or(row.content.reply().is_empty().then_some(row.line));
        let is_dropped = encoded.sequences.is_empty();
        if !is_dropped {
            self.row_hashes
                .push(BuildHasherDefault::<DefaultHasher>::default().hash_one((&encoded.sequences, &encoded.rejected)));
        }
        self.lines.push(row.line as u32);
        self.row_ids.push(row.id());
        self.text_rows += usize::from(matches!(row.content, Content::Text(_)));
        self.label_counter.add(&row);
        self.stats.count_row(&row, encoded, encoder);
        if self.samples.len() < most_samples {
            let sample = Sample::new(row, encoded, (!is_dropped).then(|| self.sequences.len() - 1), encoder);
            self.samples.push(Sample { source: self.sources.len(), ..sample });
        }
    }

    /// Counts duplicates, and explains why if no row gave a sequence.
    pub(super) fn finish(mut self) -> Result<Self> {
        self.path = match &self.sources[..] {
            [only] => only.path.clone(),
            several => list(several.iter().map(|source| display_path(&source.path))).into(),
        };
        if let Some(weighted) = &self.weighted {
            let place = |stored: &mut usize| weighted.binary_search(&(*stored as u32)).map(|at| *stored = at).is_ok();
            self.samples.retain_mut(|sample| sample.sequence.as_mut().is_none_or(place));
        }
        self.row_hashes.sort_unstable();
        self.tokens.shrink_to_fit();
        let stats = &mut self.stats;
        (stats.labels, stats.unread_label_column) = std::mem::take(&mut self.label_counter).finish();
        stats.duplicates = self.row_hashes.windows(2).filter(|pair| pair[0] == pair[1]).count();
        let file = display_path(&self.path);
        let rows = plural(stats.rows, "row");
        match (stats.sequences, stats.cut + stats.too_long, &stats.first_skipped) {
            (1.., ..) => Ok(self),
            (_, 1.., _) => Err(input_error!("{file}: `max_seq_length` cuts all that would be trained from its {rows}")
                .at_key("max_seq_length")),
            (.., Some(first)) if stats.rows == 0 => Err(input_error!("{file} has only bad rows, such as {first}")),
            _ if stats.rows == 0 => Err(input_error!("{file} has no rows")),
            _ => Err(input_error!("{file} has nothing to train: its {rows} have no assistant turn")),
        }
    }

    /// Its size and file for a message, such as "16 train rows of data.csv".
    pub fn describe(&self) -> String {
        format!(
            "{} of {}",
            plural(self.stats.rows, &self.part.map_or("row".into(), |part| format!("{part} row"))),
            display_path(&self.path)
        )
    }

    /// Each row's [`Row::id`].
    pub fn row_ids(&self) -> &[u64] {
        &self.row_ids
    }

    /// How many of its rows have one of these ids, which are sorted.
    pub fn count_among(&self, ids: &[u64]) -> usize {
        self.row_ids.iter().filter(|id| ids.binary_search(id).is_ok()).count()
    }

    /// Adds its tokens, their loss mask and the ends of its sequences to a hash. Runs store the result.
    pub(super) fn hash_tokens(&self, hash: &mut sha2::Sha256) {
        use sha2::Digest;
        hash.update((self.len() as u64).to_le_bytes());
        for sequence in (0..self.len()).flat_map(|index| [self.sequence(index)].into_iter().chain(self.rejected(index)))
        {
            hash.update((sequence.len() as u64).to_le_bytes());
            hash.update(sequence.0.iter().flat_map(|token| token.to_le_bytes()).collect::<Vec<_>>());
        }
    }

    /// How many sequences it has, each counted as often as it is in an epoch.
    pub fn len(&self) -> usize {
        self.weighted.as_ref().map_or(self.sequences.len(), Vec::len)
    }

    fn stored_index(&self, index: usize) -> usize {
        self.weighted.as_ref().map_or(index, |weighted| weighted[index] as usize)
    }

    pub fn sequence(&self, index: usize) -> Sequence<'_> {
        let index = self.stored_index(index);
        let start = index.checked_sub(1).map_or(0, |before| self.sequences[before].0);
        Sequence(&self.tokens[start..self.sequences[index].0])
    }

    /// The rejected side that goes with a sequence, if all the rows are preference pairs.
    pub fn rejected(&self, index: usize) -> Option<Sequence<'_>> {
        let index = self.stored_index(index);
        let end = *self.rejected_ends.get(index).filter(|_| self.first_unpaired_line.is_none())?;
        Some(Sequence(&self.rejected_tokens[index.checked_sub(1).map_or(0, |before| self.rejected_ends[before])..end]))
    }

    /// The chosen and the rejected side of a pair. A sequence that is no pair is both.
    pub fn sides(&self, index: usize) -> [Sequence<'_>; 2] {
        [self.sequence(index), self.rejected(index).unwrap_or(self.sequence(index))]
    }

    /// The index of the row that a sequence comes from.
    pub fn row_of(&self, sequence: usize) -> usize {
        self.sequences[self.stored_index(sequence)].1 as usize
    }

    /// Takes a value for each loaded row, and inserts `None` where a bad row was skipped, so that the result lines up
    /// with the file.
    pub fn in_file_order<T: Clone>(&self, values: impl Iterator<Item = Option<T>>) -> Vec<Option<T>> {
        let mut all = vec![None; self.stats.rows + self.skipped.len()];
        for (row, value) in values.enumerate() {
            all[row + self.skipped.partition_point(|&before| before as usize <= row)] = value;
        }
        all
    }

    /// The line on which a sequence's row starts.
    pub fn line_of(&self, sequence: usize) -> usize {
        self.line_of_row(self.row_of(sequence))
    }

    pub(super) fn line_of_row(&self, row: usize) -> usize {
        self.lines[row] as usize
    }

    /// How many of its rows are also in `other`.
    pub fn overlap(&self, other: &Self) -> usize {
        self.row_hashes.iter().filter(|hash| other.row_hashes.binary_search(hash).is_ok()).count()
    }

    /// How many sequences fall in each of `bins` equal ranges of length, from 1 to the longest.
    pub fn histogram(&self, bins: usize) -> Vec<usize> {
        let mut counts = vec![0; bins];
        for index in 0..self.len() {
            counts[(self.sequence(index).len() - 1) * bins / self.stats.longest] += 1;
        }
        counts
    }
}
