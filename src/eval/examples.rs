//! A set's sequences as text, with where each is in its file.

use std::path::PathBuf;

use super::task::Task;
use crate::{
    data::{Content, LoadedSet},
    error::Result,
    infer::reference_text,
};

/// Of a prompt that has no user's message to show, this many last tokens are shown.
const PROMPT_TOKENS_SHOWN: usize = 96;

/// One sequence, of which a model must predict the last reply.
pub struct Example {
    pub input: String,
    pub reference: String,
    /// For a preference pair, the reply that is not wanted.
    pub rejected: Option<String>,
    /// An index in [`Examples::files`].
    pub file: usize,
    pub line: usize,
}

/// An example for each of a dataset's sequences.
pub struct Examples {
    pub all: Vec<Example>,
    pub files: Vec<PathBuf>,
    pub task: Task,
}

impl Examples {
    /// Reads the set's files again. `known_labels` is as for [`Task::of`].
    pub fn read(LoadedSet { data, encoder, .. }: &LoadedSet, known_labels: &[&str]) -> Result<Self> {
        let (mut all, mut files, mut row) = (Vec::with_capacity(data.len()), Vec::<PathBuf>::new(), 0);
        data.read_again(&mut |source| {
            if files.last().is_none_or(|last| last != source.file) {
                files.push(source.file.into());
            }
            let is_of_row = |index: usize| index < data.len() && data.row_of(index) == row;
            while is_of_row(all.len()) {
                let sequence = data.sequence(all.len());
                let input = if is_of_row(all.len() + 1) || matches!(source.content, Content::Text(_)) {
                    let end = sequence.reply().start;
                    encoder.tokenizer.decode(&sequence.ids()[end.saturating_sub(PROMPT_TOKENS_SHOWN)..end])
                } else {
                    source.content.input().into()
                };
                let reference = reference_text(encoder, sequence);
                let rejected = data.rejected(all.len()).map(|rejected| reference_text(encoder, rejected));
                all.push(Example { input, reference, rejected, file: files.len() - 1, line: source.line });
            }
            row += 1;
        })?;
        let references: Vec<_> = all.iter().map(|example| example.reference.as_str()).collect();
        let task = Task::of(&references, known_labels.iter().copied());
        Ok(Self { all, files, task })
    }
}
