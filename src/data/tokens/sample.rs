//! One of a dataset's first rows, as text that shows what the model is trained on.

use serde::{Deserialize, Serialize};

use super::{Content, DataRow, Encoder, Sequence, encode::EncodedRow};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    pub line: usize,
    /// The user's message before the last reply, or the first half of a text row.
    pub input: String,
    /// The index in the dataset of its last sequence, unless the row was dropped.
    pub sequence: Option<usize>,
    /// For each of its first eight sequences, consecutive runs of text and whether each is trained.
    pub runs: Vec<Vec<(String, bool)>>,
    /// Whether it is a preference pair, whose two `runs` are the chosen and the rejected side.
    pub is_pair: bool,
    /// Whether its reply is not trained, but is the reference that rewards compare sampled replies with.
    pub is_reference: bool,
    /// The number of tokens in all its sequences.
    pub tokens: usize,
    /// Whether it was truncated at `max_seq_length`.
    pub cut: bool,
    /// The index of its source in the dataset's `sources`.
    pub source: usize,
    /// The inject ops that made its prompt.
    pub ops: Vec<String>,
}

impl Sample {
    /// What the sequence with this index in `runs` is called, if that needs saying.
    pub fn side(&self, index: usize) -> Option<&'static str> {
        self.is_pair.then_some(if index == 0 { "chosen" } else { "rejected" })
    }

    /// What the flagged runs of text are.
    pub fn flag_name(&self) -> &'static str {
        if self.is_reference { "reference" } else { "trained" }
    }

    pub(super) fn new(row: &DataRow, encoded: &EncodedRow, sequence: Option<usize>, encoder: &Encoder) -> Self {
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
        let input = match (&row.content, encoded.sequences().last()) {
            (Content::Text(_), Some(sequence)) => encoder.tokenizer.decode(&sequence.ids()[..sequence.reply().start]),
            (content, _) => content.input().into(),
        };
        let input = crate::text::clip(&input, 2000).into();
        let tokens = encoded.sequences().map(Sequence::len).sum();
        Self {
            line: row.line,
            input,
            sequence,
            runs: encoded.sequences().take(8).chain(encoded.rejected.as_deref().map(Sequence)).map(runs).collect(),
            is_pair: encoded.rejected.is_some(),
            is_reference: encoder.has_optional_replies,
            tokens,
            cut: encoded.cut,
            source: 0,
            ops: row.ops.clone(),
        }
    }
}
