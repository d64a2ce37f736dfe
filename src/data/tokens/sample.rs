//! One of a dataset's first rows, as text that shows what the model is trained on.

use serde::{Deserialize, Serialize};

use super::{encoded_row::EncodedRow, encoder::Encoder, sequence::Sequence};
use crate::{
    data::{Content, DataRow},
    text::clip,
};

/// The most sequences of a row that are shown.
const MAX_SEQUENCES: usize = 8;
const MAX_INPUT_CHARS: usize = 2000;
/// What is shown in place of the blank reply of a row that has only a prompt.
const REPLY_TO_BE_WRITTEN: &str = "(a reply that a model will write)";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    pub line: usize,
    /// The user's message before the last reply, or the first half of a text row.
    pub input: String,
    /// The index in the dataset of its last sequence, unless the row was dropped.
    pub sequence: Option<usize>,
    /// For each of its first eight sequences, consecutive runs of text.
    pub runs: Vec<Vec<TextRun>>,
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

/// A stretch of a sequence's text that is all trained or all untrained. A rows file stores it as a pair.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "(String, bool)", into = "(String, bool)")]
pub struct TextRun {
    pub text: String,
    pub is_trained: bool,
}

impl From<(String, bool)> for TextRun {
    fn from((text, is_trained): (String, bool)) -> Self {
        Self { text, is_trained }
    }
}

impl From<TextRun> for (String, bool) {
    fn from(run: TextRun) -> Self {
        (run.text, run.is_trained)
    }
}

impl Sample {
    /// What the sequence with this index in `runs` is called, if that needs saying.
    pub fn side(&self, index: usize) -> Option<&'static str> {
        if !self.is_pair {
            return None;
        }
        Some(if index == 0 { "chosen" } else { "rejected" })
    }

    /// What the flagged runs of text are.
    pub fn flag_name(&self) -> &'static str {
        if self.is_reference { "reference" } else { "trained" }
    }

    pub(super) fn new(
        row: &DataRow,
        encoded: &EncodedRow,
        last_sequence: Option<usize>,
        source: usize,
        encoder: &Encoder,
    ) -> Self {
        let mut runs: Vec<Vec<TextRun>> = Vec::new();
        for sequence in encoded.sequences().take(MAX_SEQUENCES) {
            runs.push(runs_of(sequence, encoder));
        }
        if encoded.is_unanswered
            && let Some(of_last_sequence) = runs.get_mut(encoded.sequences.len().saturating_sub(1))
            && let Some(placeholder) = of_last_sequence.iter_mut().rfind(|run| run.is_trained)
        {
            placeholder.text = REPLY_TO_BE_WRITTEN.into();
        }
        if let Some(rejected) = encoded.rejected() {
            runs.push(runs_of(rejected, encoder));
        }

        Self {
            line: row.line,
            input: clip(&input_of(row, encoded, encoder), MAX_INPUT_CHARS).into(),
            sequence: last_sequence,
            runs,
            is_pair: encoded.rejected.is_some(),
            is_reference: encoder.has_reference_replies(),
            tokens: encoded.sequences().map(Sequence::len).sum(),
            cut: encoded.cut,
            source,
            ops: row.ops.clone(),
        }
    }
}

fn input_of(row: &DataRow, encoded: &EncodedRow, encoder: &Encoder) -> String {
    if matches!(row.content, Content::Text(_))
        && let Some(sequence) = encoded.sequences().last()
    {
        return encoder.text_with_markers(&sequence.ids()[..sequence.reply().start]);
    }
    row.content.input().into()
}

/// A sequence as consecutive runs of text, each with whether it is trained.
fn runs_of(sequence: Sequence, encoder: &Encoder) -> Vec<TextRun> {
    let mut runs: Vec<TextRun> = Vec::new();
    for (position, piece) in encoder.tokenizer.pieces(&sequence.ids()).into_iter().enumerate() {
        let is_trained = sequence.is_trained(position);
        match runs.last_mut() {
            Some(run) if run.is_trained == is_trained => run.text.push_str(&piece),
            _ => runs.push(TextRun { text: piece, is_trained }),
        }
    }
    runs
}
