//! Sequences packed for one pass, with the tokens to be predicted.

use std::sync::Arc;

use candle_core::Device;

use super::Sequence;
use crate::{
    error::Result,
    ops::{BatchIndices, Packing},
};

pub struct Batch {
    pub ids: Vec<u32>,
    pub packing: Arc<Packing>,
    /// For each trained token: the packed token that predicts it, its id, and its sequence's place in the batch.
    pub sources: Vec<u32>,
    pub targets: Vec<u32>,
    pub owners: Vec<usize>,
}

impl Batch {
    pub fn new<'a>(sequences: impl IntoIterator<Item = Sequence<'a>>) -> Self {
        let rows: Vec<_> = sequences.into_iter().map(|sequence| (sequence, sequence.ids())).collect();
        // The last trained token, and all after it, predict nothing.
        let inputs: Vec<_> =
            rows.iter().map(|(sequence, ids)| &ids[..sequence.trained().next_back().unwrap_or(0)]).collect();
        let (packing, ids) = Packing::of(&inputs);
        let mut sources = Vec::new();
        let mut targets = Vec::new();
        let mut owners = Vec::new();
        for (row, (sequence, ids)) in rows.iter().enumerate() {
            for position in sequence.trained() {
                sources.push(packing.index(row, position - 1) as u32);
                targets.push(ids[position]);
                owners.push(row);
            }
        }
        Self { ids, packing: Arc::new(packing), sources, targets, owners }
    }

    /// All its indices on a device, in one upload.
    pub fn upload(&self, device: &Device) -> Result<BatchIndices> {
        Ok(BatchIndices::upload(&self.packing, &self.ids, &self.sources, &self.targets, device)?)
    }
}
