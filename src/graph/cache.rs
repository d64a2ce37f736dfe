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

/// The keys and the values of one attention layer, each as `[tokens or slots, width]`.
#[derive(Clone)]
pub struct KeysAndValues {
    pub keys: Tensor,
    pub values: Tensor,
}

/// The keys and values of any number of rows.
#[derive(Default)]
pub struct KvPool {
    /// For each call of an attention layer, its keys and its values as `[at least size, width]`.
    layers: HashMap<Key, KeysAndValues>,
    /// The most slots that have been in use at once.
    size: usize,
    free: FreeSlots,
}

impl KvPool {
    fn take_slot(&mut self) -> Arc<Slot> {
        let reused = self.free.lock().unwrap_or_else(PoisonError::into_inner).pop();
        let index = match reused {
            Some(index) => index,
            None => {
                self.size += 1;
                self.size as u32 - 1
            }
        };
        Arc::new(Slot { index, free: self.free.clone() })
    }
}

/// What the model remembers of one row.
#[derive(Clone, Default)]
pub struct RowState {
    slots: Vec<Arc<Slot>>,
    /// For each call of a recurrent module, a convolution's last inputs or a scan's state. The keys tell apart nodes
    /// and loop passes.
    recurrent: HashMap<Key, Tensor>,
}

impl RowState {
    /// How many tokens it has seen.
    pub fn tokens(&self) -> usize {
        self.slots.len()
    }

    /// How many of its first `wanted` tokens a new row can take over. A recurrent state cannot go back, so it gives all
    /// that it has seen or nothing.
    pub fn reusable(&self, wanted: usize) -> usize {
        let has_recurrent_state = !self.recurrent.is_empty();
        if has_recurrent_state && self.tokens() > wanted {
            return 0;
        }
        self.tokens().min(wanted)
    }

    /// The state after as many of its first `wanted` tokens as are [`reusable`](Self::reusable).
    pub fn beginning(&self, wanted: usize) -> Self {
        let count = self.reusable(wanted);
        if count == 0 {
            return Self::default();
        }
        Self { slots: self.slots[..count].into(), recurrent: self.recurrent.clone() }
    }

    /// Where in the pool each of its tokens is.
    fn slot_indices(&self) -> Vec<u32> {
        self.slots.iter().map(|slot| slot.index).collect()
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
            row.slots.reserve(tokens.len());
            for _ in 0..tokens.len() {
                row.slots.push(pool.take_slot());
            }
        }

        let indices: Vec<_> = rows.iter().map(RowState::slot_indices).collect();
        let slots = CacheSlots::upload(packing, &indices, &compute.device)?;
        Ok(Self { pool, rows, slots })
    }

    /// Writes the packed tokens' keys and values to their slots, and returns that layer's whole pools.
    /// `place` tells this call of an attention layer from all others in the pass.
    pub(super) fn write(&mut self, place: Key, new: KeysAndValues, compute: &Compute) -> Result<KeysAndValues> {
        let old = self.pool.layers.get(&place);
        let keys = with_room(old.map(|old| &old.keys), self.pool.size, &new.keys)?;
        let values = with_room(old.map(|old| &old.values), self.pool.size, &new.values)?;

        compute.backend.write_cache([&keys, &values], [&new.keys.detach(), &new.values.detach()], &self.slots)?;

        let pools = KeysAndValues { keys, values };
        self.pool.layers.insert(place, pools.clone());
        Ok(pools)
    }

    /// Lets `step` replace what each row remembers of the recurrent module at `place`, and returns its result.
    pub(super) fn advance_states(
        &mut self,
        place: Key,
        step: impl FnOnce(&CacheSlots, &mut [Option<Tensor>]) -> candle_core::Result<Tensor>,
    ) -> Result<Tensor> {
        let mut states = Vec::with_capacity(self.rows.len());
        for row in &mut self.rows {
            // These rows are the pass's own, so the states that they were cloned from lose nothing.
            states.push(row.recurrent.remove(&place));
        }

        let y = step(&self.slots, &mut states)?;

        for (row, state) in self.rows.iter_mut().zip(states) {
            if let Some(state) = state {
                row.recurrent.insert(place, state);
            }
        }
        Ok(y)
    }
}

/// A matrix of at least `slot_count` rows that begins with those of `old`. It is `old` itself if that is large
/// enough, and otherwise has the width, type and device of `like`.
fn with_room(old: Option<&Tensor>, slot_count: usize, like: &Tensor) -> Result<Tensor> {
    if let Some(old) = old
        && old.dims()[0] >= slot_count
    {
        return Ok(old.clone());
    }

    // The spare rows let many more tokens be generated before the next copy.
    let capacity = slot_count + slot_count / 2 + 64;
    let grown = Tensor::zeros((capacity, like.dim(1)?), like.dtype(), like.device())?;
    if let Some(old) = old {
        grown.slice_set(old, 0, 0)?;
    }
    Ok(grown)
}
