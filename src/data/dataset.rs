//! A file's rows as tokens, in one flat buffer, with the counts that a user should see.

use std::{
    collections::BTreeMap,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    path::{Path, PathBuf},
};

use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::{Content, Encoder, Reader, Row, Sequence, encode::Encoded, read::at_line};
use crate::{
    error::{Error, Result, bad},
    files::{Progress, Transfer, file_name},
    text::{near, plural},
};

/// Rows that are tokenised together, and the first rows that are kept to be shown.
const CHUNK: usize = 2048;
const SAMPLES: usize = 100;

#[derive(Default)]
pub struct Dataset {
    pub path: PathBuf,
    /// Which part of the file it is, if not all.
    pub part: Option<&'static str>,
    tokens: Vec<u32>,
    /// Where each sequence ends in `tokens`, and its row.
    sequences: Vec<(usize, u32)>,
    /// Each row's line in the file.
    lines: Vec<u32>,
    /// A hash of each row that has tokens, sorted.
    hashes: Vec<u64>,
    pub stats: Stats,
    pub samples: Vec<Sample>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Stats {
    pub rows: usize,
    /// More than the rows where a template rewrites earlier turns, and fewer where rows are dropped.
    pub sequences: usize,
    pub tokens: usize,
    pub trained_tokens: usize,
    pub longest: usize,
    /// Rows that were cut at `max_seq_length`.
    pub cut: usize,
    /// Rows with nothing to train.
    pub dropped: usize,
    /// Bad rows under `bad_rows: skip`, and why the first was bad.
    pub skipped: usize,
    pub first_skipped: Option<String>,
    /// Rows that repeat an earlier one.
    pub duplicates: usize,
    /// Sequences whose last trained token does not stop generation.
    pub unstopped: usize,
    /// How many rows lost each thing to the template.
    pub left_out: BTreeMap<String, usize>,
    /// The first row's columns that are not read.
    pub unread: Vec<String>,
    /// How many rows each inject op touched.
    pub injected: BTreeMap<String, usize>,
}

/// One of the first rows, as the model sees it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    pub line: usize,
    /// The user's last words in it, or the first half of its text.
    pub input: String,
    /// Its last sequence, unless it was dropped.
    pub sequence: Option<usize>,
    /// For each of its sequences, runs of text with whether they are trained.
    pub runs: Vec<Vec<(String, bool)>>,
    pub tokens: usize,
    pub cut: bool,
    pub ops: Vec<String>,
}

/// Which of a file's rows to take, and how.
pub struct Selection<'a> {
    pub reader: &'a Reader,
    pub encoder: &'a Encoder,
    /// Threads beside the calling one.
    pub workers: Option<usize>,
    pub limit: Option<usize>,
    /// By a row's index in the file.
    pub keep: &'a dyn Fn(usize) -> bool,
}

impl Dataset {
    pub fn load(path: &Path, selection: &Selection, progress: Progress) -> Result<Self> {
        let Selection { reader, encoder, workers, limit, keep } = *selection;
        let pool = rayon::ThreadPoolBuilder::new()
            .num_threads(workers.map_or(0, |extra| extra + 1))
            .build()
            .map_err(Error::failure)?;
        let mut dataset = Self { path: path.into(), ..Self::default() };
        let mut waiting = Vec::new();
        let mut index = 0;
        let take_in = |dataset: &mut Self, rows: Vec<Result<Row>>| {
            let encode = |row: Result<Row>| {
                let row = row?;
                encoder
                    .encode(&row.content)
                    .map_err(|error| at_line(error, path, row.line, ""))
                    .map(|encoded| (row, encoded))
            };
            pool.install(|| rows.into_par_iter().map(encode).collect::<Vec<_>>()).into_iter().try_for_each(|row| {
                match row {
                    Ok((row, encoded)) => {
                        dataset.push(row, &encoded, encoder);
                        Ok(())
                    }
                    Err(error) if reader.skips => {
                        dataset.stats.skipped += 1;
                        dataset.stats.first_skipped.get_or_insert_with(|| error.headline().into());
                        Ok(())
                    }
                    Err(error) => Err(error),
                }
            })
        };
        reader.read(path, &mut |row, share| {
            let is_bad = row.is_err();
            let limit = limit.unwrap_or(usize::MAX);
            waiting.extend(Some(row).filter(|_| keep(index) || is_bad && !reader.skips));
            index += 1;
            // The first row goes alone, so that a template that never ends is found out at once.
            if is_bad || waiting.len() >= CHUNK.min(limit - dataset.stats.rows).min(dataset.stats.rows + 1) {
                take_in(&mut dataset, std::mem::take(&mut waiting))?;
                progress(Transfer {
                    what: format!("reading {}", file_name(path)),
                    done: (share * 1000.0) as u64,
                    total: 1000,
                    in_bytes: false,
                })?;
            }
            Ok(dataset.stats.rows < limit)
        })?;
        take_in(&mut dataset, waiting)?;
        dataset.finish()
    }

    fn push(&mut self, row: Row, encoded: &Encoded, encoder: &Encoder) {
        let stats = &mut self.stats;
        for sequence in encoded.sequences() {
            self.tokens.extend(sequence.0);
            self.sequences.push((self.tokens.len(), stats.rows as u32));
            stats.trained_tokens += sequence.trained().count();
            stats.longest = stats.longest.max(sequence.len());
            stats.unstopped += usize::from(!encoder.stops.contains(&sequence.ids()[sequence.reply().end - 1]));
        }
        let is_dropped = encoded.sequences.is_empty();
        if !is_dropped {
            self.hashes.push(BuildHasherDefault::<DefaultHasher>::default().hash_one(&encoded.sequences));
        }
        self.lines.push(row.line as u32);
        if stats.rows == 0 {
            stats.unread.clone_from(&row.unread);
        }
        stats.rows += 1;
        stats.cut += usize::from(encoded.cut);
        stats.dropped += usize::from(is_dropped);
        let left_out: Vec<_> = encoded.left_out.iter().map(|what| what.to_string()).collect();
        for (counts, names) in [(&mut stats.left_out, &left_out), (&mut stats.injected, &row.ops)] {
            for name in names.iter().collect::<std::collections::BTreeSet<_>>() {
                *counts.entry(name.clone()).or_default() += 1;
            }
        }
        if self.samples.len() < SAMPLES {
            self.samples.push(Sample::of(row, encoded, (!is_dropped).then(|| self.sequences.len() - 1), encoder));
        }
    }

    fn finish(mut self) -> Result<Self> {
        self.hashes.sort_unstable();
        self.tokens.shrink_to_fit();
        let stats = &mut self.stats;
        stats.sequences = self.sequences.len();
        stats.tokens = self.tokens.len();
        stats.duplicates = self.hashes.windows(2).filter(|pair| pair[0] == pair[1]).count();
        let file = near(&self.path);
        let rows = plural(stats.rows, "row");
        match (stats.sequences, stats.cut, &stats.first_skipped) {
            (1.., ..) => Ok(self),
            (_, 1.., _) => Err(bad!("{file}: `max_seq_length` cuts all that would be trained from its {rows}")
                .at_key("max_seq_length")),
            (.., Some(first)) if stats.rows == 0 => Err(bad!("{file} has only bad rows, such as {first}")),
            _ if stats.rows == 0 => Err(bad!("{file} has no rows")),
            _ => Err(bad!("{file} has nothing to train: its {rows} have no assistant turn")),
        }
    }

    /// Its rows, as a message names them.
    pub fn describe(&self) -> String {
        format!(
            "{} of {}",
            plural(self.stats.rows, &self.part.map_or("row".into(), |part| format!("{part} row"))),
            near(&self.path)
        )
    }

    /// How many sequences it has.
    pub fn len(&self) -> usize {
        self.sequences.len()
    }

    pub fn sequence(&self, index: usize) -> Sequence<'_> {
        let start = index.checked_sub(1).map_or(0, |before| self.sequences[before].0);
        Sequence(&self.tokens[start..self.sequences[index].0])
    }

    pub fn row_of(&self, sequence: usize) -> usize {
        self.sequences[sequence].1 as usize
    }

    pub fn line_of(&self, sequence: usize) -> usize {
        self.lines[self.row_of(sequence)] as usize
    }

    /// How many of its rows are also in `other`.
    pub fn overlap(&self, other: &Self) -> usize {
        self.hashes.iter().filter(|hash| other.hashes.binary_search(hash).is_ok()).count()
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

impl Sample {
    fn of(row: Row, encoded: &Encoded, sequence: Option<usize>, encoder: &Encoder) -> Self {
        let runs = |sequence: Sequence| {
            let mut runs: Vec<(String, bool)> = Vec::new();
            for (position, piece) in encoder.lexicon.pieces(&sequence.ids()).into_iter().enumerate() {
                match runs.last_mut().filter(|(_, trained)| *trained == sequence.is_trained(position)) {
                    Some((text, _)) => text.push_str(&piece),
                    None => runs.push((piece, sequence.is_trained(position))),
                }
            }
            runs
        };
        let input = match (row.content, encoded.sequences().last()) {
            (Content::Text(_), Some(sequence)) => {
                encoder.lexicon.decode(&sequence.ids()[..sequence.reply().start], false)
            }
            (Content::Text(text) | Content::Pair { prompt: text, .. }, _) => text,
            (Content::Chat { messages, .. }, _) => {
                let asked = messages
                    .iter()
                    .rev()
                    .skip_while(|message| message["role"] != "assistant")
                    .find(|message| message["role"] == "user");
                asked.and_then(|message| message["content"].as_str()).unwrap_or_default().into()
            }
        };
        let input = crate::text::clip(&input, 2000).into();
        let tokens = encoded.sequences().map(Sequence::len).sum();
        Self {
            line: row.line,
            input,
            sequence,
            runs: encoded.sequences().take(8).map(runs).collect(),
            tokens,
            cut: encoded.cut,
            ops: row.ops,
        }
    }
}

impl Stats {
    /// What went differently than a user may assume, in sentences.
    pub fn warnings(&self, split: &str) -> Vec<String> {
        let rows = |count| plural(count, &format!("{split} row"));
        let first = self.first_skipped.as_deref().unwrap_or_default();
        let counted = [
            (self.cut, format!("{} cut at max_seq_length", rows(self.cut))),
            (self.dropped, format!("{} dropped, with nothing to train", rows(self.dropped))),
            (self.skipped, format!("{} skipped as bad; the first is {first}", rows(self.skipped))),
        ];
        let unread = (!self.unread.is_empty())
            .then(|| format!("these {split} columns are not read: {}", crate::text::list(&self.unread)));
        let left_out = self
            .left_out
            .iter()
            .map(|(what, count)| format!("the chat template leaves {what} out of {}", rows(*count)));
        counted
            .into_iter()
            .filter(|(count, _)| *count > 0)
            .map(|(_, sentence)| sentence)
            .chain(left_out)
            .chain(unread)
            .collect()
    }
}
