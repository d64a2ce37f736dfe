//! A file's rows as tokens, in one flat buffer, with its first rows as a user is shown them.

use std::{
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    path::PathBuf,
};

use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::{Content, Encoder, Reader, Row, Sequence, Stats, encode::Encoded, layout::Shards, read::at_line};
use crate::{
    error::{Error, Result, input_error},
    files::{Progress, Transfer, file_name},
    text::{display_path, plural},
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
    /// Each row's line in the file. Shards count on from one another.
    lines: Vec<u32>,
    /// For each bad row that was skipped, how many rows came before it.
    skipped: Vec<u32>,
    /// A hash of each row that has tokens, sorted.
    hashes: Vec<u64>,
    pub stats: Stats,
    pub samples: Vec<Sample>,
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
    pub fn load(shards: &Shards, selection: &Selection, progress: Progress) -> Result<Self> {
        let threads = selection.workers.map_or(0, |extra| extra + 1);
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().map_err(Error::failure)?;
        let limit = selection.limit.unwrap_or(usize::MAX);
        let mut dataset = Self { path: shards.name.clone(), ..Self::default() };
        let mut index = 0;
        for (done, path) in shards.files.iter().enumerate() {
            let lines_before = dataset.lines.last().map_or(0, |&line| line as usize);
            let take_in = |dataset: &mut Self, rows: Vec<Result<Row>>| {
                let encode = |row: Result<Row>| {
                    let row = row?;
                    let encoded =
                        selection.encoder.encode(&row.content).map_err(|error| at_line(error, path, row.line, ""))?;
                    Ok((Row { line: lines_before + row.line, ..row }, encoded))
                };
                for row in pool.install(|| rows.into_par_iter().map(encode).collect::<Vec<_>>()) {
                    match row {
                        Ok((row, encoded)) => dataset.push(row, &encoded, selection.encoder),
                        Err(error) if selection.reader.skips => {
                            dataset.skipped.push(dataset.stats.rows as u32);
                            dataset.stats.count_skipped(&error);
                        }
                        Err(error) if dataset.stats.rows > 0 => {
                            return Err(error.note("`bad_rows: skip` passes over such rows."));
                        }
                        Err(error) => return Err(error),
                    }
                }
                Ok(())
            };
            let mut waiting = Vec::new();
            selection.reader.read(path, &mut |row, share| {
                let is_bad = row.is_err();
                if (selection.keep)(index) || is_bad && !selection.reader.skips {
                    waiting.push(row);
                }
                index += 1;
                // The first row goes alone, so that a template that never ends is found out at once.
                if is_bad || waiting.len() >= CHUNK.min(limit - dataset.stats.rows).min(dataset.stats.rows + 1) {
                    take_in(&mut dataset, std::mem::take(&mut waiting))?;
                    let share = (done as f64 + share) / shards.files.len() as f64;
                    progress(Transfer::share(format!("reading {}", file_name(&dataset.path)), share))?;
                }
                Ok(dataset.stats.rows < limit)
            })?;
            take_in(&mut dataset, waiting)?;
            if dataset.stats.rows >= limit {
                break;
            }
        }
        dataset.finish()
    }

    fn push(&mut self, row: Row, encoded: &Encoded, encoder: &Encoder) {
        for sequence in encoded.sequences() {
            self.tokens.extend(sequence.0);
            self.sequences.push((self.tokens.len(), self.stats.rows as u32));
        }
        let is_dropped = encoded.sequences.is_empty();
        if !is_dropped {
            self.hashes.push(BuildHasherDefault::<DefaultHasher>::default().hash_one(&encoded.sequences));
        }
        self.lines.push(row.line as u32);
        self.stats.count(&row, encoded, encoder);
        if self.samples.len() < SAMPLES {
            self.samples.push(Sample::of(row, encoded, (!is_dropped).then(|| self.sequences.len() - 1), encoder));
        }
    }

    fn finish(mut self) -> Result<Self> {
        self.hashes.sort_unstable();
        self.tokens.shrink_to_fit();
        let stats = &mut self.stats;

        stats.duplicates = self.hashes.windows(2).filter(|pair| pair[0] == pair[1]).count();
        let file = display_path(&self.path);
        let rows = plural(stats.rows, "row");
        match (stats.sequences, stats.cut, &stats.first_skipped) {
            (1.., ..) => Ok(self),
            (_, 1.., _) => Err(input_error!("{file}: `max_seq_length` cuts all that would be trained from its {rows}")
                .at_key("max_seq_length")),
            (.., Some(first)) if stats.rows == 0 => Err(input_error!("{file} has only bad rows, such as {first}")),
            _ if stats.rows == 0 => Err(input_error!("{file} has no rows")),
            _ => Err(input_error!("{file} has nothing to train: its {rows} have no assistant turn")),
        }
    }

    /// Its rows, as a message names them.
    pub fn describe(&self) -> String {
        format!(
            "{} of {}",
            plural(self.stats.rows, &self.part.map_or("row".into(), |part| format!("{part} row"))),
            display_path(&self.path)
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

    /// A value for each row, in the file's order, with none for each row that was skipped.
    pub fn in_file_order<T: Clone>(&self, values: impl Iterator<Item = Option<T>>) -> Vec<Option<T>> {
        let mut all = vec![None; self.stats.rows + self.skipped.len()];
        for (row, value) in values.enumerate() {
            all[row + self.skipped.partition_point(|&before| before as usize <= row)] = value;
        }
        all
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
            for (position, piece) in encoder.tokenizer.pieces(&sequence.ids()).into_iter().enumerate() {
                match runs.last_mut().filter(|(_, trained)| *trained == sequence.is_trained(position)) {
                    Some((text, _)) => text.push_str(&piece),
                    None => runs.push((piece, sequence.is_trained(position))),
                }
            }
            runs
        };
        let input = match (row.content, encoded.sequences().last()) {
            (Content::Text(_), Some(sequence)) => {
                encoder.tokenizer.decode(&sequence.ids()[..sequence.reply().start], false)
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
