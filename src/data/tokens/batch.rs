//! Packs sequences for one forward pass, and lists the tokens that the loss is computed on. There is no padding: the
//! sequences are joined, with what they begin with in common stored once.

use std::sync::Arc;

use candle_core::Device;

use super::sequence::{Sequence, TRAINED};
use crate::{
    error::Result,
    ops::{BatchIndices, Packing},
};

/// The inputs and targets of one forward pass, on the CPU.
pub struct Batch {
    /// The packed input ids, `[tokens]`.
    pub ids: Vec<u32>,
    /// Where each sequence is in `ids`.
    pub packing: Arc<Packing>,
    /// For each trained token, the index in `ids` of the token that predicts it, `[targets]`.
    pub sources: Vec<u32>,
    /// The id of each trained token, `[targets]`.
    pub targets: Vec<u32>,
    /// For each trained token, the index of its sequence in the batch, `[targets]`.
    pub target_sequences: Vec<usize>,
}

impl Batch {
    /// Packs sequences, with their common prefix stored once. Some models use other rotary frequencies for a sequence
    /// that is longer than `rope_switch_length`, so nothing is shared if the lengths are on both sides of that.
    pub fn new<'a>(sequences: impl IntoIterator<Item = Sequence<'a>>, rope_switch_length: Option<usize>) -> Self {
        let sequences: Vec<_> = sequences.into_iter().collect();
        let groups_of_one = vec![1; sequences.len()];
        Self::of_groups(&sequences, &groups_of_one, rope_switch_length)
    }

    /// A batch in which neighbouring sequences also share their group's prompt. `groups` has the size of each group.
    pub fn of_groups(sequences: &[Sequence], groups: &[usize], rope_switch_length: Option<usize>) -> Self {
        let sequence_ids: Vec<_> = sequences.iter().map(|sequence| sequence.ids()).collect();
        let mut inputs = Vec::with_capacity(sequences.len());
        for (sequence, ids) in sequences.iter().zip(&sequence_ids) {
            // The last trained token and those after it predict nothing that is trained, so they are not inputs.
            let last_trained = sequence.trained().next_back().unwrap_or(0);
            inputs.push(&ids[..last_trained]);
        }

        // The rotary frequencies go by the whole lengths, and not by those of the inputs.
        let lengths: Vec<_> = sequence_ids.iter().map(Vec::len).collect();
        let may_share = rope_switch_length.is_none_or(|switch| are_on_one_side(&lengths, switch));
        let (packing, ids) = Packing::of_groups(&inputs, groups, lengths, may_share);

        let mut sources = Vec::new();
        let mut targets = Vec::new();
        let mut target_sequences = Vec::new();
        for (row, sequence) in sequences.iter().enumerate() {
            for position in sequence.trained() {
                sources.push(packing.index(row, position - 1) as u32);
                targets.push(sequence.id(position));
                target_sequences.push(row);
            }
        }
        Self { ids, packing: Arc::new(packing), sources, targets, target_sequences }
    }

    /// A batch of at most `tokens` tokens that end at the sequence's last trained one. `tokens` is at least 2.
    pub fn of_excerpt(sequence: Sequence, tokens: usize) -> Self {
        let end = sequence.trained().next_back().map_or(0, |last| last + 1);
        let mut excerpt = sequence.0[end.saturating_sub(tokens)..end].to_vec();
        // Nothing comes before the first token to predict it.
        if let Some(first) = excerpt.first_mut() {
            *first &= !TRAINED;
        }
        Self::new([Sequence(&excerpt)], None)
    }

    /// Splits a value for each trained token into those of each sequence.
    pub fn by_sequence<'v, T>(&self, mut values: &'v [T]) -> Vec<&'v [T]> {
        let mut counts = vec![0; self.packing.rows().len()];
        for &sequence in &self.target_sequences {
            counts[sequence] += 1;
        }

        let mut parts = Vec::with_capacity(counts.len());
        for count in counts {
            parts.push(values.split_off(..count).unwrap_or_default());
        }
        parts
    }

    /// Copies all its indices to a device in one transfer.
    pub fn upload(&self, device: &Device) -> Result<BatchIndices> {
        Ok(BatchIndices::upload(&self.packing, &self.ids, &self.sources, &self.targets, device)?)
    }
}

/// Whether all the lengths are above `switch`, or none is.
fn are_on_one_side(lengths: &[usize], switch: usize) -> bool {
    lengths.windows(2).all(|pair| (pair[0] > switch) == (pair[1] > switch))
}
