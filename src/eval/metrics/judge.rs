//! What the replies on one set are compared with.

use super::{Tally, Task};
use crate::{
    data::{LoadedSet, MAX_LABEL_BYTES, Reference},
    eval::{Outcome, spread},
};

/// The most rows that are read to tell the task of a sample.
const ROWS_THAT_TELL_THE_TASK: usize = 1024;

/// A set's references, and the kind of task that they are for.
pub struct Judge {
    /// Those of each of the set's sequences.
    pub references: Vec<Vec<Reference>>,
    pub task: Task,
}

impl Judge {
    /// `training_labels` is asked for the labels of the training rows that go with the references' contents, and only if
    /// those are short enough to be labels.
    pub fn new(set: &LoadedSet, training_labels: impl FnOnce(&[&str]) -> Vec<String>) -> Self {
        Self::of_sequences(set, 0..set.data.len(), training_labels)
    }

    /// The judge of the sequences that have these indices in the set. Other rows of the set help to tell its task.
    pub fn of_sample(set: &LoadedSet, sample: &[usize], training_labels: impl FnOnce(&[&str]) -> Vec<String>) -> Self {
        let mut others = spread(set.data.len(), ROWS_THAT_TELL_THE_TASK);
        others.retain(|index| !sample.contains(index));

        let mut judge = Self::of_sequences(set, sample.iter().copied().chain(others), training_labels);
        judge.references.truncate(sample.len());
        judge
    }

    fn of_sequences(
        set: &LoadedSet,
        sequences: impl Iterator<Item = usize>,
        training_labels: impl FnOnce(&[&str]) -> Vec<String>,
    ) -> Self {
        let references: Vec<_> = sequences.map(|index| set.data.references(index, &set.encoder)).collect();

        let with_text = references.iter().flatten().filter(|reference| reference.has_text());
        let texts: Vec<_> = with_text.map(|reference| reference.parts.content.as_str()).collect();
        if texts.is_empty() {
            return Self { references, task: Task::Text };
        }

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
            tally.add(self.references.get(index).map_or(&[], Vec::as_slice), outcome);
        }
        tally
    }
}
