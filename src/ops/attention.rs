//! Rotary positions and causal attention over a packed batch.
//!
//! Both forms of the kernel take queries a block at a time and compute the scores again in the backward pass, so
//! memory grows with a row's length and not with its square.

use std::{ops::Range, sync::Arc};

use candle_core::Tensor;

use super::{Compute, Packing, Tape};
use crate::error::Result;

#[derive(Clone, Copy, Debug)]
pub struct Heads {
    pub query: usize,
    /// Each key and value head serves `query / key_value` neighbouring query heads.
    pub key_value: usize,
    pub size: usize,
    /// The factor on q·k.
    pub scale: f32,
    /// A token sees this many positions, its own included.
    pub window: Option<usize>,
}

impl Heads {
    pub(super) fn group(self) -> usize {
        self.query / self.key_value
    }

    /// The positions that the queries at `positions` see between them.
    pub(super) fn seen(self, positions: Range<usize>) -> Range<usize> {
        self.window.map_or(0, |window| (positions.start + 1).saturating_sub(window))..positions.end
    }
}

/// For each token, the angles by which element i of a head turns with element i + size/2: `[tokens, size/2]`.
#[derive(Clone)]
pub struct Angles {
    pub(super) cos: Tensor,
    pub(super) sin: Tensor,
    opposite_sin: Tensor,
}

impl Angles {
    pub fn new(frequencies: &[f32], packing: &Packing, compute: &Compute) -> Result<Self> {
        // The product is rounded to f32, as transformers rounds it.
        let angles = packing.positions().flat_map(|at| frequencies.iter().map(move |frequency| at as f32 * frequency));
        let (sin, cos): (Vec<f32>, Vec<f32>) = angles.map(f32::sin_cos).unzip();
        let shape = (packing.tokens(), frequencies.len());
        let upload = |values| Tensor::from_vec(values, shape, &compute.device)?.to_dtype(compute.dtype);
        let sin = upload(sin)?;
        Ok(Self { cos: upload(cos)?, opposite_sin: sin.neg()?, sin })
    }

    fn opposite(&self) -> Self {
        Self { cos: self.cos.clone(), sin: self.opposite_sin.clone(), opposite_sin: self.sin.clone() }
    }
}

impl Tape {
    pub fn rotate(&mut self, x: &Tensor, angles: &Angles) -> Result<Tensor> {
        let kernels = self.kernels;
        let (x, to_x) = self.input(x);
        let back = angles.opposite();
        self.output(kernels.rotate(&x, angles)?, to_x.wanted(), move |dy, gradients| {
            gradients.add(to_x, || kernels.rotate(&dy, &back))
        })
    }

    /// y = softmax(scale · q·kᵀ)·v for each head, each token seeing its own row up to itself.
    pub fn attend(&mut self, qkv: [&Tensor; 3], heads: Heads, packing: &Arc<Packing>) -> Result<Tensor> {
        let kernels = self.kernels;
        let packing = packing.clone();
        let [(q, to_q), (k, to_k), (v, to_v)] = qkv.map(|x| self.input(x));
        let slots = [to_q, to_k, to_v];
        let y = kernels.attend([&q, &k, &v], heads, &packing)?;
        self.output_kept(y, slots.iter().any(|slot| slot.wanted()), move |y, dy, gradients| {
            let found = kernels.attend_backward([&q, &k, &v], heads, &packing, &y, &dy)?;
            slots.into_iter().zip(found).try_for_each(|(slot, gradient)| gradients.add(slot, || Ok(gradient)))
        })
    }
}
