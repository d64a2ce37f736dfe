//! Dropout masks that are a function of step, place and token.
//!
//! A step draws one table of uniform noise. A token's mask is the window of that table at an offset hashed from its
//! place, so a mask costs one lookup on any device and is made again in the backward pass instead of being kept.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, PoisonError},
};

use candle_core::Tensor;

use super::Tape;
use crate::{error::Result, random::Key};

/// How many different masks a step has for each width.
pub(super) const WINDOWS: usize = 2048;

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
    pub windows: std::sync::OnceLock<Tensor>,
}

#[derive(Clone)]
pub struct Mask {
    pub(super) table: Arc<Table>,
    /// Each token's window.
    pub(super) offsets: Arc<[u32]>,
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
        Mask { table: table.clone(), offsets }
    }
}

impl Tape {
    pub fn dropout(&mut self, x: &Tensor, mask: Mask) -> Result<Tensor> {
        let kernels = self.kernels;
        let (x, to_x) = self.input(x);
        self.output(kernels.dropout(&x, &mask)?, to_x.wanted(), move |dy, gradients| {
            gradients.add(to_x, || kernels.dropout(&dy, &mask))
        })
    }
}
