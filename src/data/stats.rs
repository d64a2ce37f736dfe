//! The counts that a user should see of their rows.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{Encoder, Row, encode::Encoded};
use crate::text::{list, plural};

const MOST_UNREAD: usize = 100;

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
    pub oddities: BTreeMap<Oddity, usize>,
    /// Columns that hold something and are not read.
    pub unread: BTreeSet<String>,
    /// How many rows each inject op touched.
    pub injected: BTreeMap<String, usize>,
}

/// What is trained as it is written, and is seldom meant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Oddity {
    EmptyReply,
    DoubledEnd,
    UnpromptedReply,
}

impl Stats {
    pub(super) fn count(&mut self, row: &Row, encoded: &Encoded, encoder: &Encoder) {
        fn tally<T: Ord>(counts: &mut BTreeMap<T, usize>, things: impl Iterator<Item = T>) {
            for thing in things.collect::<BTreeSet<_>>() {
                *counts.entry(thing).or_default() += 1;
            }
        }
        for sequence in encoded.sequences() {
            self.sequences += 1;
            self.tokens += sequence.len();
            self.trained_tokens += sequence.trained().count();
            self.longest = self.longest.max(sequence.len());
            self.unstopped += usize::from(!encoder.stops.contains(&sequence.id(sequence.reply().end - 1)));
        }
        self.rows += 1;
        self.cut += usize::from(encoded.cut);
        self.dropped += usize::from(encoded.sequences.is_empty());
        self.count_unread(row);
        tally(&mut self.left_out, encoded.left_out.iter().map(|what| what.to_string()));
        tally(&mut self.oddities, encoded.oddities.iter().copied());
        tally(&mut self.injected, row.ops.iter().cloned());
    }

    pub(super) fn count_unread(&mut self, row: &Row) {
        self.unread.extend(row.unread.iter().take(MOST_UNREAD - self.unread.len()).cloned());
    }

    pub(super) fn count_skipped(&mut self, why: &crate::Error) {
        self.skipped += 1;
        self.first_skipped.get_or_insert_with(|| why.headline());
    }

    /// What went differently than a user may assume, in sentences.
    pub fn warnings(&self, split: &str) -> Vec<String> {
        let rows = |count| plural(count, &format!("{split} row"));
        let first = self.first_skipped.as_deref().unwrap_or_default();
        let counted = [
            (self.cut, "cut at max_seq_length".into()),
            (self.dropped, "dropped, with nothing to train".into()),
            (self.skipped, format!("skipped as bad; the first is {first}")),
        ];
        let odd = self.oddities.iter().map(|(oddity, &count)| {
            let what = match oddity {
                Oddity::EmptyReply => "with an empty reply, which teaches the model to say nothing",
                Oddity::DoubledEnd => "with a first or last token twice: leave BOS and the stop out of the text",
                Oddity::UnpromptedReply => "opening with a reply, which has no prompt and is not trained",
            };
            (count, what.into())
        });
        let present = counted.into_iter().chain(odd).filter(|(count, _)| *count > 0);
        let mut warnings: Vec<_> = present.map(|(count, what)| format!("{} {what}", rows(count))).collect();
        for (what, &count) in &self.left_out {
            warnings.push(format!("the chat template leaves {what} out of {}", rows(count)));
        }
        if !self.unread.is_empty() {
            warnings.push(format!("these {split} columns are not read: {}", list(&self.unread)));
        }
        warnings
    }
}
