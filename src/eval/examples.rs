//! A set's sequences as text, with where each is in its file.

use std::path::PathBuf;

use super::metrics::{Judge, Task};
use crate::{
    data::{Content, LoadedSet, Reference, ReplyParts},
    error::Result,
};

/// Of a prompt that has no user's message to show, this many last tokens are shown.
const PROMPT_TOKENS_SHOWN: usize = 96;

/// One sequence, of which a model must predict some replies.
pub struct Example {
    /// What is shown as the prompt of each reference.
    pub inputs: Vec<String>,
    /// There is at least one.
    pub references: Vec<Reference>,
    /// For a preference pair, the reply that is not wanted.
    pub rejected: Option<ReplyParts>,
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
                let references = references.next().unwrap_or_else(|| data.references(sequence, &set.encoder));
                let mut inputs = Vec::with_capacity(references.len());
                for (index, reference) in references.iter().enumerate() {
                    let is_last_of_row = index + 1 == references.len() && !is_of_row(sequence + 1);
                    let message = message_before(&source.content, is_last_of_row);
                    inputs.push(message.map_or_else(|| end_of_prompt(set, sequence, reference), String::from));
                }

                all.push(Example {
                    inputs,
                    references,
                    rejected: data.rejected_reply(sequence, &set.encoder),
                    file: files.len() - 1,
                    line: source.line,
                });
            }
            row += 1;
        })?;
        Ok(Self { all, files, task })
    }
}

/// The user's message before one of a row's replies, if it is known which that is. A plain text has none.
fn message_before(content: &Content, is_last_reply: bool) -> Option<&str> {
    let is_known = match content {
        Content::Text(_) => false,
        Content::Pair { .. } => is_last_reply,
        Content::Chat { messages, .. } => {
            is_last_reply || messages.iter().filter(|message| message["role"] == "user").count() == 1
        }
    };
    is_known.then(|| content.input())
}

fn end_of_prompt(set: &LoadedSet, sequence: usize, reference: &Reference) -> String {
    let end = reference.prompt_tokens;
    set.encoder.text_with_markers(&set.data.sequence(sequence).ids()[end.saturating_sub(PROMPT_TOKENS_SHOWN)..end])
}
