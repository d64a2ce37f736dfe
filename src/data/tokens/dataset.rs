//! Holds one split's rows as tokens.
//!
//! All the tokens are kept in one flat buffer. Only the first rows are also kept as text, to be shown to the user.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    ops::Range,
    path::PathBuf,
};

use serde::Serialize;
use sha2::{Digest, Sha256};

use super::{
    Content, DataRow, Encoder, Problem, Reader, Sample, Sequence, Stats, encode::EncodedRow, labels::LabelCounter,
    load::SourceLoader,
};
use crate::{
    error::{Result, input_error},
    files::hex,
    random::Key,
    report::Reporter,
    text::{display_path, list, plural},
};

/// How many rows are kept as samples. Each source gives an equal share, from its first rows.
const MAX_SAMPLES: usize = 100;

/// The token sequences of one split. A row gives any number of sequences, so row and sequence indices differ.
#[derive(Default)]
pub struct Dataset {
    /// Its file or folder, or a pattern for its shards.
    pub path: PathBuf,
    /// The split's name, if it is only some of the rows of its file.
    pub part: Option<String>,
    /// Where its rows are from, in their order.
    pub sources: Vec<SourcePart>,
    /// If a source has a weight: for each sequence of an epoch, its index in `sequences`. They are in order.
    pub(super) weighted: Option<Vec<u32>>,
    /// How many of its rows are plain text, with no prompt.
    pub text_rows: usize,
    /// All the sequences one after another, in the representation of [`Sequence`].
    pub(super) tokens: Vec<u32>,
    /// For each sequence, where it ends in `tokens`.
    pub(super) sequence_ends: Vec<u64>,
    /// For each sequence, the index of its row.
    pub(super) sequence_rows: Vec<u32>,
    /// The rejected sides of preference pairs, and for each sequence where its own ends. The sequences are the chosen sides.
    pub(super) rejected_tokens: Vec<u32>,
    pub(super) rejected_ends: Vec<u64>,
    /// The line of the first row that is not a pair, if there is one.
    pub first_unpaired_line: Option<usize>,
    /// The line of the first row whose reply is empty, if there is one.
    pub first_line_without_reply: Option<usize>,
    /// Each row's line in the file. A shard's numbers continue from the last row of the shard before.
    pub(super) lines: Vec<u32>,
    /// For each bad row that was skipped, how many rows came before it.
    pub(super) skipped: Vec<u32>,
    /// Each row's [`DataRow::id`].
    pub(super) row_ids: Vec<u64>,
    /// Each row as text, if rewards are to be computed from it. Otherwise this is empty.
    pub problems: Vec<Problem>,
    pub(super) label_counter: LabelCounter,
    pub(super) samples_per_source: usize,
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

/// The size of a dataset before a source is added.
struct Size {
    rows: usize,
    tokens: usize,
    trained_tokens: usize,
    stored_sequences: usize,
    in_an_epoch: usize,
    samples: usize,
}

/// Where the sequence with this index lies in a buffer whose sequences end at `ends`.
fn span(ends: &[u64], index: usize) -> Range<usize> {
    let start = if index == 0 { 0 } else { ends[index - 1] };
    start as usize..ends[index] as usize
}

impl Dataset {
    /// An empty dataset, to which at most this many sources will be added.
    pub(super) fn for_sources(count: usize) -> Self {
        Self { samples_per_source: MAX_SAMPLES.div_ceil(count), ..Self::default() }
    }

    /// Encodes the rows of one more source once, and adds them to each of `datasets`. [`Self::finish`] must follow a
    /// dataset's last source.
    pub(super) fn add_source(datasets: &mut [&mut Self], source: &SourceLoader, reporter: &dyn Reporter) -> Result<()> {
        let sizes: Vec<_> = datasets.iter().map(|data| data.size()).collect();
        let mut add_row = |row: Result<(DataRow, EncodedRow)>| {
            for (data, before) in datasets.iter_mut().zip(&sizes) {
                match &row {
                    Ok((row, encoded)) => data.push(row, encoded, source.encoder, before),
                    Err(error) => {
                        data.skipped.push(data.stats.rows as u32);
                        data.stats.count_skipped(error);
                    }
                }
            }
        };
        source.for_each_row(&mut add_row, reporter)?;
        for (data, before) in datasets.iter_mut().zip(&sizes) {
            data.end_source(source, before);
        }
        Ok(())
    }

    fn size(&self) -> Size {
        let Stats { rows, tokens, trained_tokens, .. } = self.stats;
        let (stored_sequences, samples) = (self.sequence_ends.len(), self.samples.len());
        Size { rows, tokens, trained_tokens, stored_sequences, in_an_epoch: self.len(), samples }
    }

    /// Applies the weight of the source whose rows have just been added, and records its counts.
    fn end_source(&mut self, source: &SourceLoader, before: &Size) {
        self.apply_weight(before.stored_sequences, source.weight);
        self.sources.push(SourcePart {
            path: source.shards.name.clone(),
            files: source.shards.files.clone(),
            reader: source.reader.clone(),
            index: source.index,
            rows: self.stats.rows - before.rows,
            tokens: self.stats.tokens - before.tokens,
            trained_tokens: self.stats.trained_tokens - before.trained_tokens,
            in_an_epoch: self.len() - before.in_an_epoch,
        });
    }

    /// Puts the sequences from `first` on into an epoch as often as a weight says, and at least one of them.
    fn apply_weight(&mut self, first: usize, weight: Option<(f64, Key)>) {
        if weight.is_none() && self.weighted.is_none() {
            return;
        }
        let (weight, key) = weight.unwrap_or((1.0, Key::default()));
        let mut own = Vec::from_iter(first as u32..self.sequence_ends.len() as u32);
        key.draws().shuffle(&mut own);
        // The margin keeps 0.29 × 100, which is a little below 29 in binary, at 29.
        let count = ((own.len() as f64 * weight + 1e-9) as usize).max(1);
        let weighted = self.weighted.get_or_insert_with(|| (0..first as u32).collect());
        weighted.extend(own.iter().cycle().take(count));
        weighted.sort();
    }

    fn push(&mut self, row: &DataRow, encoded: &EncodedRow, encoder: &Encoder, before_source: &Size) {
        for sequence in encoded.sequences() {
            self.tokens.extend(sequence.0);
            self.sequence_ends.push(self.tokens.len() as u64);
            self.sequence_rows.push(self.stats.rows as u32);
        }
        if let Some(rejected) = &encoded.rejected {
            self.rejected_tokens.extend(rejected);
            self.rejected_ends.push(self.rejected_tokens.len() as u64);
        }
        self.first_unpaired_line = self.first_unpaired_line.or(row.rejected.is_none().then_some(row.line));
        self.first_line_without_reply =
            self.first_line_without_reply.or(row.content.reply().is_empty().then_some(row.line));
        let is_dropped = encoded.sequences.is_empty();
        self.lines.push(row.line as u32);
        self.row_ids.push(row.id());
        self.text_rows += usize::from(matches!(row.content, Content::Text(_)));
        self.label_counter.add(row);
        self.stats.count_row(row, encoded, encoder);
        if self.samples.len() < before_source.samples + self.samples_per_source {
            let sample = Sample::new(row, encoded, (!is_dropped).then(|| self.sequence_ends.len() - 1), encoder);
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
        let row_hashes = self.row_hashes();
        self.tokens.shrink_to_fit();
        let stats = &mut self.stats;
        (stats.labels, stats.unread_label_column) = std::mem::take(&mut self.label_counter).finish();
        stats.duplicates = row_hashes.windows(2).filter(|pair| pair[0] == pair[1]).count();
        let file = display_path(&self.path);
        let rows = plural(stats.rows, "row");
        match (stats.sequences, stats.cut + stats.too_long, &stats.first_skipped) {
            (1.., ..) => Ok(self),
            (_, 1.., _) => {
                Err(input_error!("{file}: `max_seq_length` cuts all that would be trained from its {rows}; raise it")
                    .at_key("max_seq_length"))
            }
            (.., Some(first)) if stats.rows == 0 => Err(input_error!("{file} has only bad rows, such as {first}")),
            _ if stats.rows == 0 => Err(input_error!("{file} has no rows")),
            _ => Err(input_error!("{file} has nothing to train: its {rows} have no assistant turn")),
        }
    }

    /// Its size and file for a message, such as "16 train rows of data.csv".
    pub fn describe(&self) -> String {
        format!(
            "{} of {}",
            plural(self.stats.rows, &self.part.as_ref().map_or("row".into(), |part| format!("{part} row"))),
            display_path(&self.path)
        )
    }

    /// Each row's [`DataRow::id`].
    pub fn row_ids(&self) -> &[u64] {
        &self.row_ids
    }

    /// How many of its rows have one of these ids, which are sorted.
    pub fn count_among(&self, ids: &[u64]) -> usize {
        self.row_ids.iter().filter(|id| ids.binary_search(id).is_ok()).count()
    }

    /// Adds its tokens, their loss mask and the ends of its sequences to a hash. Runs store the result.
    pub fn hash_tokens(&self, hash: &mut Sha256) {
        hash.update((self.len() as u64).to_le_bytes());
        for sequence in (0..self.len()).flat_map(|index| [self.sequence(index)].into_iter().chain(self.rejected(index)))
        {
            hash.update((sequence.len() as u64).to_le_bytes());
            hash.update(sequence.0.iter().flat_map(|token| token.to_le_bytes()).collect::<Vec<_>>());
        }
    }

    /// How many sequences it has, each counted as often as it is in an epoch.
    pub fn len(&self) -> usize {
        self.weighted.as_ref().map_or(self.sequence_ends.len(), Vec::len)
    }

    fn stored_index(&self, index: usize) -> usize {
        self.weighted.as_ref().map_or(index, |weighted| weighted[index] as usize)
    }

    pub fn sequence(&self, index: usize) -> Sequence<'_> {
        Sequence(&self.tokens[span(&self.sequence_ends, self.stored_index(index))])
    }

    /// The rejected side that goes with a sequence, if all the rows are preference pairs.
    pub fn rejected(&self, index: usize) -> Option<Sequence<'_>> {
        let index = self.stored_index(index);
        if self.first_unpaired_line.is_some() || index >= self.rejected_ends.len() {
            return None;
        }
        Some(Sequence(&self.rejected_tokens[span(&self.rejected_ends, index)]))
    }

    /// The chosen and the rejected side of a pair. A sequence that is no pair is both.
    pub fn sides(&self, index: usize) -> [Sequence<'_>; 2] {
        [self.sequence(index), self.rejected(index).unwrap_or(self.sequence(index))]
    }

    /// The index of the row that a sequence comes from.
    pub fn row_of(&self, sequence: usize) -> usize {
        self.sequence_rows[self.stored_index(sequence)] as usize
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
        let others = other.row_hashes();
        self.row_hashes().iter().filter(|hash| others.binary_search(hash).is_ok()).count()
    }

    /// A hash of the tokens of each row that has any, sorted, for finding duplicates. These are never stored.
    fn row_hashes(&self) -> Vec<u64> {
        let has_only_pairs = self.first_unpaired_line.is_none();
        let mut hashes = Vec::new();
        let mut first = 0;
        for of_one_row in self.sequence_rows.chunk_by(|a, b| a == b) {
            let mut hasher = DefaultHasher::new();
            for index in first..first + of_one_row.len() {
                self.tokens[span(&self.sequence_ends, index)].hash(&mut hasher);
                if has_only_pairs {
                    self.rejected_tokens[span(&self.rejected_ends, index)].hash(&mut hasher);
                }
            }
            hashes.push(hasher.finish());
            first += of_one_row.len();
        }
        hashes.sort_unstable();
        hashes
    }

    /// The SHA-256 of its tokens.
    pub fn token_hash(&self) -> String {
        let mut hash = Sha256::new();
        self.hash_tokens(&mut hash);
        hex(&hash.finalize())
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
