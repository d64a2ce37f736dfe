//! What the replies on one set are compared with.

use super::{Tally, Task};
use crate::{
    data::{Encoder, LoadedSet, MAX_LABEL_BYTES, Sequence},
    eval::Outcome,
};

/// A set's references, and the kind of task that they are for.
pub struct Judge {
    /// One for each of the set's sequences.
    pub references: Vec<String>,
    pub task: Task,
}

/// The text of a sequence's last reply.
pub fn reference_text(encoder: &Encoder, sequence: Sequence) -> String {
    encoder.tokenizer.decode(&sequence.ids()[sequence.reply()])
}

impl Judge {
    /// `training_labels` is asked for the labels of the training rows that go with these references, and only if they are
    /// short enough to be labels.
    pub fn new(set: &LoadedSet, training_labels: impl FnOnce(&[&str]) -> Vec<String>) -> Self {
        let mut references = Vec::with_capacity(set.data.len());
        for index in 0..set.data.len() {
            references.push(set.data.reference(index, &set.encoder));
        }

        let texts: Vec<_> = references.iter().map(String::as_str).collect();
        let may_be_labels = texts.iter().all(|text| text.trim().len() <= MAX_LABEL_BYTES);
        let labels = if may_be_labels { training_labels(&texts) } else { Vec::new() };
        let task = Task::of(&texts, labels.iter().map(String::as_str));
        Self { references, task }
    }

    /// The judge of outcomes that have no replies.
    pub fn of_losses() -> Self {
        Self { references: Vec::new(), task: Task::Text }
    }

    /// Counts the outcomes of the set's sequences, which are in order.
    pub fn tally(&self, outcomes: &[Outcome]) -> Tally {
        let mut tally = Tally::new(&self.task);
        for (index, outcome) in outcomes.iter().enumerate() {
            tally.add(self.references.get(index).map_or("", String::as_str), outcome);
        }
        tally
    }
}
