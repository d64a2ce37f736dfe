//! Holds one split's rows as tokens.
//!
//! All the tokens are kept in one flat buffer. Only the first rows are also kept as text, to be shown to the user.
//! `builder` makes a dataset.

use std::{
    collections::{BTreeMap, BTreeSet},
    hash::{DefaultHasher, Hash, Hasher},
    ops::Range,
    path::PathBuf,
};

use serde::Serialize;
use sha2::{Digest, Sha256};

use super::{
    lesson::StoredLessons, problem::Problem, reference::WholeReply, row_tools::RowTools, sample::Sample,
    sequence::Sequence, stats::Stats,
};
use crate::{
    config::Reward,
    data::read::Reader,
    files::hex,
    text::{display_path, plural},
};

/// The token sequences of one split. A row gives any number of sequences, so row and sequence indices differ.
#[derive(Default)]
pub struct Dataset {
    /// Its file or folder, or a pattern for its shards.
    pub path: PathBuf,
    /// The split's name, if it is only some of the rows of its file.
    pub part: Option<String>,
    /// Where its rows are from, in their order.
    pub sources: Vec<SourcePart>,
    /// If a source has a weight: for each sequence of an epoch, its index in `sequence_ends`. They are in order.
    pub(super) weighted: Option<Vec<u32>>,
    /// How many of its rows are plain text, with no prompt.
    pub text_rows: usize,
    /// All the sequences one after another, in the representation of [`Sequence`].
    pub(super) tokens: Vec<u32>,
    /// For each sequence, where it ends in `tokens`.
    pub(super) sequence_ends: Vec<u64>,
    /// For each sequence, the index of its row.
    pub(super) sequence_rows: Vec<u32>,
    /// The rejected sides of preference pairs, and for each sequence where its own ends. The sequences are the chosen
    /// sides.
    pub(super) rejected_tokens: Vec<u32>,
    pub(super) rejected_ends: Vec<u64>,
    /// What a teacher needs of each sequence. It is empty if the objective has no teacher.
    pub(super) lessons: StoredLessons,
    /// The replies that have been cut, by the index in `sequence_ends` of the sequence that has their start.
    pub(super) whole_replies: BTreeMap<usize, WholeReply>,
    /// The tools that each row offers.
    pub(super) tools: RowTools,
    /// The line of the first row that is not a pair, if there is one.
    pub first_unpaired_line: Option<usize>,
    /// The line of the first row whose reply is empty, if there is one.
    pub(super) first_line_without_reply: Option<usize>,
    /// The line of the first row whose reply only calls tools, if there is one.
    pub(super) first_line_with_only_calls: Option<usize>,
    /// Each row's line in the file. A shard's numbers continue from the last row of the shard before.
    pub(super) lines: Vec<u32>,
    /// For each bad row that was skipped, how many rows came before it.
    pub(super) skipped: Vec<u32>,
    /// Each row's [`DataRow::id`](crate::data::DataRow::id).
    pub(super) row_ids: Vec<u64>,
    /// Each row as text, if rewards are to be computed from it. Otherwise this is empty.
    pub problems: Vec<Problem>,
    pub stats: Stats,
    pub samples: Vec<Sample>,
}

/// The rows of a dataset that come from one source. `loradeck check --json` prints the counts.
#[derive(Clone, Serialize)]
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

/// The two sequences of a preference pair.
pub struct Sides<'a> {
    pub chosen: Sequence<'a>,
    pub rejected: Sequence<'a>,
}

/// Where the sequence with this index lies in a buffer whose sequences end at `ends`.
pub(super) fn span(ends: &[u64], index: usize) -> Range<usize> {
    let start = if index == 0 { 0 } else { ends[index - 1] };
    start as usize..ends[index] as usize
}

fn hash_sequence(Sequence(tokens): Sequence, hash: &mut Sha256) {
    let bytes: Vec<u8> = tokens.iter().flat_map(|token| token.to_le_bytes()).collect();
    hash.update((tokens.len() as u64).to_le_bytes());
    hash.update(bytes);
}

impl Dataset {
    /// Its size and file for a message, such as "16 train rows of data.csv".
    pub fn describe(&self) -> String {
        let noun = match &self.part {
            Some(part) => format!("{part} row"),
            None => "row".into(),
        };
        format!("{} of {}", plural(self.rows_in_use().count(), &noun), display_path(&self.path))
    }

    /// The line of a row that has nothing with which a reward could compare a reply, if it needs that.
    pub fn line_without_reference(&self, reward: &Reward) -> Option<usize> {
        if !reward.needs_reference() {
            return None;
        }
        if reward.compares_calls() {
            return self.first_line_without_reply;
        }
        self.first_line_without_reply.or(self.first_line_with_only_calls)
    }

    /// The sheet of a workbook that its first source names.
    pub fn sheet(&self) -> Option<&str> {
        self.sources.first()?.reader.sheet.as_deref()
    }

    /// Each row's [`DataRow::id`](crate::data::DataRow::id).
    pub fn row_ids(&self) -> &[u64] {
        &self.row_ids
    }

    /// The indices of the rows that give an epoch a sequence, in order.
    pub fn rows_in_use(&self) -> impl Iterator<Item = usize> {
        let is_first_of_row = |&index: &usize| index == 0 || self.row_of(index - 1) != self.row_of(index);
        (0..self.len()).filter(is_first_of_row).map(|index| self.row_of(index))
    }

    /// Those of the `candidates` that are in one of its replies, in order.
    pub fn reply_tokens_among(&self, candidates: &BTreeSet<u32>) -> Vec<u32> {
        let (Some(&lowest), Some(&highest)) = (candidates.first(), candidates.last()) else { return Vec::new() };
        // There is a flag for each id from `lowest` to `highest`, so that no token needs a search of the set.
        let mut is_in_a_reply = vec![false; (highest - lowest) as usize + 1];

        let all = Sequence(&self.tokens);
        for position in (0..all.len()).filter(|&position| all.is_in_reply(position)) {
            let id = all.id(position);
            if (lowest..=highest).contains(&id) {
                is_in_a_reply[(id - lowest) as usize] = true;
            }
        }
        candidates.iter().copied().filter(|id| is_in_a_reply[(id - lowest) as usize]).collect()
    }

    /// Adds a sequence of the row with this index.
    pub(super) fn push_sequence(&mut self, Sequence(tokens): Sequence, row: usize) {
        self.tokens.extend(tokens);
        self.sequence_ends.push(self.tokens.len() as u64);
        self.sequence_rows.push(row as u32);
    }

    /// Adds the rejected side of the last sequence.
    pub(super) fn push_rejected(&mut self, Sequence(tokens): Sequence) {
        self.rejected_tokens.extend(tokens);
        self.rejected_ends.push(self.rejected_tokens.len() as u64);
    }

    /// Adds its tokens, their loss mask and the ends of its sequences to a hash. Runs store the result.
    pub fn hash_tokens(&self, hash: &mut Sha256) {
        hash.update((self.len() as u64).to_le_bytes());
        for index in 0..self.len() {
            hash_sequence(self.sequence(index), hash);
            if let Some(rejected) = self.rejected(index) {
                hash_sequence(rejected, hash);
            }
        }
        if !self.lessons.prompt_tokens.is_empty() {
            hash_sequence(Sequence(&self.lessons.prompt_tokens), hash);
        }
    }

    /// How many sequences it has, each counted as often as it is in an epoch.
    pub fn len(&self) -> usize {
        match &self.weighted {
            Some(weighted) => weighted.len(),
            None => self.sequence_ends.len(),
        }
    }

    /// The index in `sequence_ends` of the sequence with this index in an epoch.
    pub(super) fn stored_index(&self, index: usize) -> usize {
        match &self.weighted {
            Some(weighted) => weighted[index] as usize,
            None => index,
        }
    }

    /// The sequence with this index in an epoch.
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
    pub fn sides(&self, index: usize) -> Sides<'_> {
        let chosen = self.sequence(index);
        Sides { chosen, rejected: self.rejected(index).unwrap_or(chosen) }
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
            let skipped_before = self.skipped.partition_point(|&rows_before| rows_before as usize <= row);
            all[row + skipped_before] = value;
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

    /// A hash of the tokens of each row that has any, sorted, for finding duplicates. These are never stored.
    pub(super) fn row_hashes(&self) -> Vec<u64> {
        let has_only_pairs = self.first_unpaired_line.is_none();
        let mut hashes = Vec::new();
        let mut first_sequence = 0;

        // A row's index is in `sequence_rows` once for each of its sequences.
        for repeats_of_row in self.sequence_rows.chunk_by(|a, b| a == b) {
            let sequence_count = repeats_of_row.len();
            let mut hasher = DefaultHasher::new();
            for index in first_sequence..first_sequence + sequence_count {
                self.tokens[span(&self.sequence_ends, index)].hash(&mut hasher);
                if has_only_pairs {
                    self.rejected_tokens[span(&self.rejected_ends, index)].hash(&mut hasher);
                }
            }
            hashes.push(hasher.finish());
            first_sequence += sequence_count;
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
            let bin = (self.sequence(index).len() - 1) * bins / self.stats.longest;
            counts[bin] += 1;
        }
        counts
    }
}
