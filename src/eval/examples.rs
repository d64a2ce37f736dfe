//! A set's sequences as text, with where each is in its file.

use std::path::PathBuf;

use super::metrics::{Judge, Task, reference_text};
use crate::{
    data::{Content, LoadedSet},
    error::Result,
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
    /// Reads the set's files again.
    pub fn read(set: &LoadedSet, Judge { references, task }: Judge) -> Result<Self> {
        let data = &set.data;
        let mut references = references.into_iter();
        let mut all: Vec<Example> = Vec::with_capacity(data.len());
        let mut files: Vec<PathBuf> = Vec::new();
        let mut row = 0;

        data.read_again(&mut |source| {
            if files.last().is_none_or(|last| last != source.file) {
                files.push(source.file.into());
            }

            let is_of_row = |sequence: usize| sequence < data.len() && data.row_of(sequence) == row;
            // A row may have several sequences. The next one's index is the number of examples so far.
            while is_of_row(all.len()) {
                let sequence = all.len();
                // A row gives only the message before its last reply, and a plain text has none.
                let is_last_of_row = !is_of_row(sequence + 1);
                let has_message = is_last_of_row && !matches!(source.content, Content::Text(_));
                all.push(Example {
                    input: if has_message { source.content.input().into() } else { end_of_prompt(set, sequence) },
                    reference: references.next().unwrap_or_default(),
                    rejected: data.rejected(sequence).map(|rejected| reference_text(&set.encoder, rejected)),
                    file: files.len() - 1,
                    line: source.line,
                });
            }
            row += 1;
        })?;
        Ok(Self { all, files, task })
    }
}

fn end_of_prompt(set: &LoadedSet, index: usize) -> String {
    let sequence = set.data.sequence(index);
    let end = sequence.reply().start;
    set.encoder.tokenizer.decode(&sequence.ids()[end.saturating_sub(PROMPT_TOKENS_SHOWN)..end])
}
