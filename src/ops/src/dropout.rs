//! Dropout masks that are a function of the training step, the place in the model and the token.
//!
//! A step draws one table of noise for each width. A token's mask is the window of that table at an offset hashed from
//! its place, so a mask costs one lookup on any device and is made again in the backward pass instead of being kept.
//! Released runs resume on these exact masks. kernels/dropout.cuh computes the same function on a card.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, OnceLock, PoisonError},
};

use candle_core::Tensor;

use crate::{Packing, once::get_or_try_init, random::Key};

/// How many different masks a step has for each width.
const WINDOWS: usize = 2048;

/// The source of one training step's dropout masks.
pub struct Noise {
    key: Key,
    /// By width and rate.
    tables: Mutex<HashMap<(usize, u32), Arc<Table>>>,
}

/// The noise for one width and rate. Each backend makes the form that it needs on first use.
pub(crate) struct Table {
    /// Element i is dropped if draw i at this key is below `rate`.
    pub key: Key,
    pub rate: f32,
    pub width: usize,
    /// Each element's factor, `[WINDOWS + width]`, on the host.
    factors: OnceLock<Vec<f32>>,
    /// For the backend of plain candle calls: every window of the factors, as `[WINDOWS, width]` on the device.
    windows: OnceLock<Tensor>,
    /// For our CUDA kernels: a bit for each element, set if it is kept, on the device.
    pub bits: OnceLock<Tensor>,
}

/// Which elements of a `[tokens, width]` tensor are dropped, at one place in the model.
pub struct Mask {
    pub(crate) table: Arc<Table>,
    /// A token's offset is a hash of this and of the token's key in the packing.
    pub(crate) place: Key,
    pub(crate) packing: Arc<Packing>,
}

impl Table {
    fn new(key: Key, width: usize, rate: f32) -> Self {
        Self { key, rate, width, factors: OnceLock::new(), windows: OnceLock::new(), bits: OnceLock::new() }
    }

    /// The number of its elements, which is enough for a window of `width` at every offset.
    pub fn len(&self) -> usize {
        WINDOWS + self.width
    }

    /// The factor on what is kept.
    pub fn kept_factor(&self) -> f32 {
        1.0 / (1.0 - self.rate)
    }

    /// Each element's factor: 0, or [`Self::kept_factor`].
    pub fn factors(&self) -> &[f32] {
        self.factors.get_or_init(|| self.draw_factors())
    }

    fn draw_factors(&self) -> Vec<f32> {
        let mut draws = self.key.draws();
        let mut factors = vec![self.kept_factor(); self.len()];
        for factor in &mut factors {
            if draws.unit() < self.rate {
                *factor = 0.0;
            }
        }
        factors
    }

    /// Every window of the factors as `[WINDOWS, width]`, on the device of `x` and in its type.
    fn windows_like(&self, x: &Tensor) -> candle_core::Result<Tensor> {
        let factors = Tensor::new(self.factors(), x.device())?.to_dtype(x.dtype())?;
        // `unfold` gives one window more than any offset reaches.
        factors.unfold(0, self.width, 1)?.narrow(0, 0, WINDOWS)?.force_contiguous()
    }
}

impl Mask {
    /// Where a packed token's mask begins in the table.
    pub(crate) fn offset(&self, token: usize) -> usize {
        let Key(token_key) = self.packing.keys()[token];
        let Key(hash) = self.place.with(token_key);
        (hash % WINDOWS as u64) as usize
    }

    /// The factors of a packed token's row.
    #[inline]
    pub(crate) fn factors(&self, token: usize) -> &[f32] {
        &self.table.factors()[self.offset(token)..][..self.table.width]
    }

    /// The factors as `[tokens, width]`, on the device of `x` and in its type.
    pub(crate) fn factors_like(&self, x: &Tensor) -> candle_core::Result<Tensor> {
        let windows = get_or_try_init(&self.table.windows, || self.table.windows_like(x))?;
        let offsets = (0..self.packing.tokens()).map(|token| self.offset(token) as u32);
        windows.index_select(&Tensor::from_iter(offsets, x.device())?, 0)
    }
}

impl Noise {
    pub fn new(key: Key) -> Self {
        Self { key, tables: Mutex::default() }
    }

    /// The mask at one place in the model, for a packing's tokens.
    pub fn mask(&self, place: Key, packing: &Arc<Packing>, width: usize, rate: f32) -> Mask {
        let mut tables = self.tables.lock().unwrap_or_else(PoisonError::into_inner);
        let entry = tables.entry((width, rate.to_bits()));
        // The draws depend only on the width. Each rate still needs a table, since that holds which draws are below it.
        let draws_key = self.key.with(width as u64);
        let table = entry.or_insert_with(|| Arc::new(Table::new(draws_key, width, rate)));
        Mask { table: table.clone(), place: self.key.with(place.0), packing: packing.clone() }
    }
}
