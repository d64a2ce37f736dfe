//! The KV cache and the recurrent states of the rows that are being generated, so that each step computes only new tokens.
//!
//! All rows keep their keys and values in one [`KvPool`]. A [`RowState`] names a row's slots there, and holds its
//! convolution windows and recurrent states. A pass gives new states and changes none that it was given, so a clone is a
//! row that shares the same beginning, and a pass can be abandoned at any point.

use std::{
    collections::HashMap,
    ops::Range,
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

/// What one call of a recurrent module remembers of a row.
#[derive(Clone)]
enum LayerState {
    /// The last inputs of a convolution, `[at most its size − 1, channels]`.
    Window(Tensor),
    /// A scan's state in f32.
    Recurrent(Tensor),
}

/// What the model remembers of one row.
#[derive(Clone, Default)]
pub struct RowState {
    slots: Vec<Arc<Slot>>,
    /// The keys tell apart nodes and loop passes.
    layers: HashMap<Key, LayerState>,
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

    /// Returns `new: [count, channels]` with the window's rows before it, and keeps the last `size` as the next window.
    pub(super) fn slide_window(&mut self, place: Key, new: &Tensor, size: usize) -> Result<Tensor> {
        let all = match self.layers.get(&place) {
            Some(LayerState::Window(earlier)) => Tensor::cat(&[earlier, new], 0)?,
            _ => new.clone(),
        };
        let (rows, size) = (all.dim(0)?, size.min(all.dim(0)?));
        if size > 0 {
            self.layers.insert(place, LayerState::Window(all.narrow(0, rows - size, size)?.force_contiguous()?));
        }
        Ok(all)
    }

    pub(super) fn recurrent_state(&self, place: Key) -> Option<Tensor> {
        if let Some(LayerState::Recurrent(state)) = self.layers.get(&place) { Some(state.clone()) } else { None }
    }

    pub(super) fn set_recurrent_state(&mut self, place: Key, state: Tensor) {
        self.layers.insert(place, LayerState::Recurrent(state));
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

    /// Joins what `compute` gives for each row, from its state, its own packing and its packed tokens.
    pub(super) fn by_row(
        &mut self,
        mut compute: impl FnMut(&mut RowState, &Packing, Range<usize>) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let rows = self.rows.iter_mut().zip(&self.slots.rows);
        let parts = rows.map(|(state, (packing, tokens))| compute(state, packing, tokens.clone()));
        Ok(Tensor::cat(&parts.collect::<Result<Vec<_>>>()?, 0)?)
    }
}
