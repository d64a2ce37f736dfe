//! Dropout masks that are a function of step, place and token.
//!
//! A step draws one table of uniform noise. A token's mask is the window of that table at an offset hashed from its
//! place, so a mask costs one lookup on any device and is made again in the backward pass instead of being kept.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, OnceLock, PoisonError},
};

use candle_core::Tensor;

use super::Tape;
use crate::{error::Result, random::Key};

/// How many different masks a step has for each width.
const WINDOWS: usize = 2048;

/// One step's noise.
pub struct Noise {
    key: Key,
    /// By width and rate.
    tables: Mutex<HashMap<(usize, u32), Arc<Table>>>,
}

pub(super) struct Table {
    /// `WINDOWS + width` factors, each 0 or 1/(1 − rate).
    pub factors: Vec<f32>,
    /// The same as `[WINDOWS, width]` on the device, for the portable form.
    windows: OnceLock<Tensor>,
}

pub struct Mask {
    pub(super) table: Arc<Table>,
    /// Each token's window.
    pub(super) offsets: Vec<u32>,
    /// For the portable form: the same on the device, and the factors that they pick.
    uploaded: OnceLock<Tensor>,
    factors: OnceLock<Tensor>,
}

impl Mask {
    /// `[tokens, width]` on the device of `x` and in its type. It is kept until [`Self::shrink`].
    pub(super) fn factors_like(&self, x: &Tensor) -> candle_core::Result<&Tensor> {
        once(&self.factors, || {
            let windows = once(&self.table.windows, || {
                let factors = Tensor::new(self.table.factors.as_slice(), x.device())?.to_dtype(x.dtype())?;
                factors.unfold(0, x.dim(1)?, 1)?.narrow(0, 0, WINDOWS)?.force_contiguous()
            })?;
            windows.index_select(once(&self.uploaded, || Tensor::new(self.offsets.as_slice(), x.device()))?, 0)
        })
    }

    /// Lets go of what is as large as an activation, between the forward and the backward pass.
    pub(super) fn shrink(&mut self) {
        self.factors.take();
    }
}

fn once(cell: &OnceLock<Tensor>, make: impl FnOnce() -> candle_core::Result<Tensor>) -> candle_core::Result<&Tensor> {
    cell.get().map_or_else(|| make().map(|made| cell.get_or_init(|| made)), Ok)
}

impl Noise {
    pub fn new(key: Key) -> Self {
        Self { key, tables: Mutex::default() }
    }

    /// The mask at one place in the model, for tokens with the given keys.
    pub fn mask(&self, place: Key, tokens: &[Key], width: usize, rate: f32) -> Mask {
        let mut tables = self.tables.lock().unwrap_or_else(PoisonError::into_inner);
        let table = tables.entry((width, rate.to_bits())).or_insert_with(|| {
            let mut draws = self.key.with(width as u64).draws();
            let factor = |_| if draws.unit() < rate { 0.0 } else { 1.0 / (1.0 - rate) };
            Arc::new(Table { factors: (0..WINDOWS + width).map(factor).collect(), windows: Default::default() })
        });
        let place = self.key.with(place.0);
        let offsets = tokens.iter().map(|token| (place.with(token.0).0 % WINDOWS as u64) as u32).collect();
        Mask { table: table.clone(), offsets, uploaded: OnceLock::new(), factors: OnceLock::new() }
    }
}

impl Tape {
    pub fn dropout(&mut self, x: &Tensor, mut mask: Mask) -> Result<Tensor> {
        let kernels = self.kernels;
        let (x, to_x) = self.input(x);
        let y = kernels.dropout(&x, &mask)?;
        mask.shrink();
        self.output(y, to_x.wanted(), move |dy, gradients| gradients.add(to_x, || kernels.dropout(&dy, &mask)))
    }
}
