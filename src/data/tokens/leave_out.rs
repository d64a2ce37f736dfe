//! Leaves out of a held-out dataset the rows that were trained on, whose scores would flatter the model.
//!
//! Such a row keeps its place and loses its sequences, as a dropped row does. So the rows still line up with the file.

use std::collections::HashMap;

use super::dataset::Dataset;

impl Dataset {
    /// The sorted ids of its rows, in the form that the methods below take.
    pub fn sorted_row_ids(&self) -> Vec<u64> {
        let mut ids = self.row_ids.clone();
        ids.sort_unstable();
        ids
    }

    /// How many of its rows that have a sequence have one of these ids, which are sorted.
    pub fn count_among(&self, ids: &[u64]) -> usize {
        self.rows_in_use().filter(|&row| self.is_among(row, ids)).count()
    }

    fn is_among(&self, row: usize, ids: &[u64]) -> bool {
        ids.binary_search(&self.row_ids[row]).is_ok()
    }

    /// This dataset without the sequences of the rows that have one of these ids, which are sorted. It is `None` if no
    /// sequence is left. Only training rows have weights, so this has none.
    pub fn without_trained_rows(&self, ids: &[u64]) -> Option<Self> {
        let mut kept = self.without_sequences();
        let mut new_indices = HashMap::new();
        for index in 0..self.len() {
            if !self.is_among(self.row_of(index), ids) {
                new_indices.insert(index, kept.len());
                kept.copy_sequence(self, index);
            }
        }
        if new_indices.is_empty() {
            return None;
        }

        for sample in &self.samples {
            let mut sample = sample.clone();
            if let Some(index) = sample.sequence {
                let Some(&new_index) = new_indices.get(&index) else { continue };
                sample.sequence = Some(new_index);
            }
            kept.samples.push(sample);
        }
        kept.stats.also_in_train += self.count_among(ids);
        Some(kept)
    }

    /// A dataset with the same rows, and with no sequence or sample.
    fn without_sequences(&self) -> Self {
        Self {
            path: self.path.clone(),
            part: self.part.clone(),
            sources: self.sources.clone(),
            text_rows: self.text_rows,
            first_unpaired_line: self.first_unpaired_line,
            first_line_without_reply: self.first_line_without_reply,
            first_line_with_only_calls: self.first_line_with_only_calls,
            tools: self.tools.clone(),
            lines: self.lines.clone(),
            skipped: self.skipped.clone(),
            row_ids: self.row_ids.clone(),
            problems: self.problems.clone(),
            stats: self.stats.without_sequences(),
            ..Self::default()
        }
    }

    /// Adds and counts the sequence that has this index in `other`, whose rows are the same.
    fn copy_sequence(&mut self, other: &Self, index: usize) {
        if let Some(whole) = other.whole_replies.get(&index) {
            self.whole_replies.insert(self.len(), whole.clone());
        }

        if other.is_unanswered(index) {
            self.lessons.unanswered.push(self.len() as u32);
        }
        for lesson in other.lessons_of(&[index]) {
            self.lessons.push_prompt(other.teacher_prompt(lesson));
        }

        let sequence = other.sequence(index);
        self.push_sequence(sequence, other.row_of(index));
        self.stats.count_sequence(sequence);
        if let Some(rejected) = other.rejected(index) {
            self.push_rejected(rejected);
            self.stats.count_pair(sequence, rejected);
        }
    }
}
