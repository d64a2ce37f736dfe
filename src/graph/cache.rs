//! The KV cache and the recurrent states of the rows that are being generated, so that each step computes only new tokens.
//!
//! All rows keep their keys and values in one [`KvPool`]. A [`RowState`] names a row's slots there, and holds its
//! convolution windows and recurrent states. A pass gives new states and changes none that it was given, so a clone is a
//! row that shares the same beginning, and a pass can be abandoned at any point.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, PoisonError},
};

use candle_core::Tensor;

use crate::{
    error::Result,
    ops::{CacheSlots, Compute, Packing},
    random::Key,
};

type FreeSlots = Arc<Mutex<Vec<u32>>>;

/// One token's row in the pool's matrices. It is free again once no row's state has it.
struct Slot {
    index: u32,
    free: FreeSlots,
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.free.lock().unwrap_or_else(PoisonError::into_inner).push(self.index);
    }
}

/// The keys and values of any number of rows.
#[derive(Default)]
pub struct KvPool {
    /// For each call of an attention layer, its keys and its values as `[at least size, width]`.
    layers: HashMap<Key, [Tensor; 2]>,
    /// The most slots that have been in use at once.
    size: usize,
    free: FreeSlots,
}

impl KvPool {
    fn take_slot(&mut self) -> Arc<Slot> {
        let reused = self.free.lock().unwrap_or_else(PoisonError::into_inner).pop();
        self.size += usize::from(reused.is_none());
        Arc::new(Slot { index: reused.unwrap_or(self.size as u32 - 1), free: self.free.clone() })
    }
}

/// What the model remembers of one row.
#[derive(Clone, Default)]
pub struct RowState {
    slots: Vec<Arc<Slot>>,
    /// For each call of a recurrent module, a convolution's last inputs or a scan's state. The keys tell apart nodes
    /// and loop passes.
    layers: HashMap<Key, Tensor>,
}

impl RowState {
    /// How many tokens it has seen.
    pub fn tokens(&self) -> usize {
        self.slots.len()
    }

    /// How many of its first `wanted` tokens a new row can take over. A recurrent state cannot go back, so it gives all
    /// that it has seen or nothing.
    pub fn reusable(&self, wanted: usize) -> usize {
        if self.layers.is_empty() || self.tokens() <= wanted { self.tokens().min(wanted) } else { 0 }
    }

    /// The state after as many of its first `wanted` tokens as are [`reusable`](Self::reusable).
    pub fn beginning(&self, wanted: usize) -> Self {
        match self.reusable(wanted) {
            0 => Self::default(),
            count => Self { slots: self.slots[..count].into(), layers: self.layers.clone() },
        }
    }
}

/// The cache as one pass reads and extends it.
pub struct CachedPass<'a> {
    pool: &'a mut KvPool,
    /// The states of the packing's rows. They are complete once the pass has gone through every layer.
    pub rows: Vec<RowState>,
    pub(super) slots: CacheSlots,
}

impl<'a> CachedPass<'a> {
    /// Gives each of the packing's tokens a slot. `rows` are the states that the packing's rows continue from.
    pub fn new(
        pool: &'a mut KvPool,
        mut rows: Vec<RowState>,
        packing: &Arc<Packing>,
        compute: &Compute,
    ) -> Result<Self> {
        for (row, tokens) in rows.iter_mut().zip(packing.rows()) {
            row.slots.extend(tokens.clone().map(|_| pool.take_slot()));
        }
        let indices: Vec<_> = rows.iter().map(|row| row.slots.iter().map(|slot| slot.index).collect()).collect();
        Ok(Self { slots: CacheSlots::upload(packing, &indices, &compute.device)?, pool, rows })
    }

    /// Writes the packed tokens' keys and values to their slots, and returns that layer's whole pools.
    pub(super) fn write(&mut self, place: Key, [k, v]: [Tensor; 2], compute: &Compute) -> Result<[Tensor; 2]> {
        let (old, size) = (self.pool.layers.get(&place), self.pool.size);
        let with_room = |index: usize| -> Result<Tensor> {
            let old = old.map(|old| &old[index]);
            if let Some(old) = old.filter(|old| old.dims()[0] >= size) {
                return Ok(old.clone());
            }
            let grown = Tensor::zeros((size + size / 2 + 64, k.dim(1)?), k.dtype(), k.device())?;
            old.map_or(Ok(()), |old| grown.slice_set(old, 0, 0))?;
            Ok(grown)
        };
        let pools = [with_room(0)?, with_room(1)?];
        compute.backend.write_cache(pools.each_ref(), [&k.detach(), &v.detach()], &self.slots)?;
        self.pool.layers.insert(place, pools.clone());
        Ok(pools)
    }

    /// Lets `step` replace what each row remembers of the recurrent module at `place`, and returns its result.
    pub(super) fn advance_states(
        &mut self,
        place: Key,
        step: impl FnOnce(&CacheSlots, &mut [Option<Tensor>]) -> candle_core::Result<Tensor>,
    ) -> Result<Tensor> {
        let mut states: Vec<_> = self.rows.iter_mut().map(|row| row.layers.remove(&place)).collect();
        let y = step(&self.slots, &mut states)?;
        for (row, state) in self.rows.iter_mut().zip(states) {
            if let Some(state) = state {
                row.layers.insert(place, state);
            }
        }
        Ok(y)
    }
}
