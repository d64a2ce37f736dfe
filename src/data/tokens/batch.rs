//! Packs sequences for one forward pass, and lists the tokens that the loss is computed on. There is no padding: the
//! sequences are joined, with what they begin with in common stored once.

use std::sync::Arc;

use candle_core::Device;

use super::Sequence;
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
    /// Sequences on both sides of a model's `rope_switch_length` share no prefix, since its tokens would differ for them.
    pub fn new<'a>(sequences: impl IntoIterator<Item = Sequence<'a>>, rope_switch_length: Option<usize>) -> Self {
        let sequences: Vec<_> = sequences.into_iter().collect();
        Self::of_groups(&sequences, &vec![1; sequences.len()], rope_switch_length)
    }

    /// A batch in which neighbouring sequences also share their group's prompt. `groups` has the size of each group.
    pub fn of_groups(sequences: &[Sequence], groups: &[usize], rope_switch_length: Option<usize>) -> Self {
        let rows: Vec<_> = sequences.iter().map(|sequence| (sequence, sequence.ids())).collect();
        // The last trained token and those after it predict nothing that is trained, so they are not inputs.
        let inputs: Vec<_> =
            rows.iter().map(|(sequence, ids)| &ids[..sequence.trained().next_back().unwrap_or(0)]).collect();
        let lengths: Vec<_> = rows.iter().map(|(_, ids)| ids.len()).collect();
        let may_share = rope_switch_length
            .is_none_or(|switch| lengths.windows(2).all(|pair| (pair[0] > switch) == (pair[1] > switch)));
        let (packing, ids) = Packing::of_groups(&inputs, groups, lengths, may_share);
        let mut sources = Vec::new();
        let mut targets = Vec::new();
        let mut target_sequences = Vec::new();
        for (row, (sequence, ids)) in rows.iter().enumerate() {
            for position in sequence.trained() {
                sources.push(packing.index(row, position - 1) as u32);
                targets.push(ids[position]);
                target_sequences.push(row);
            }
        }
        Self { ids, packing: Arc::new(packing), sources, targets, target_sequences }
    }

    /// A batch of at most `tokens` tokens that end at the sequence's last trained one. `tokens` is at least 2.
    pub fn of_excerpt(sequence: Sequence, tokens: usize) -> Self {
        let end = sequence.trained().next_back().map_or(0, |last| last + 1);
        let mut excerpt = sequence.0[end.saturating_sub(tokens)..end].to_vec();
        if let Some(first) = excerpt.first_mut() {
            *first &= !super::sequence::TRAINED;
        }
        Self::new([Sequence(&excerpt)], None)
    }

    /// Splits a value for each trained token into those of each sequence.
    pub fn by_sequence<'v, T>(&self, mut values: &'v [T]) -> Vec<&'v [T]> {
        let mut counts = vec![0; self.packing.rows().len()];
        self.target_sequences.iter().for_each(|&sequence| counts[sequence] += 1);
        counts.into_iter().map(|count| values.split_off(..count).unwrap_or_default()).collect()
    }

    /// Copies all its indices to a device in one transfer.
    pub fn upload(&self, device: &Device) -> Result<BatchIndices> {
        Ok(BatchIndices::upload(&self.packing, &self.ids, &self.sources, &self.targets, device)?)
    }
}
