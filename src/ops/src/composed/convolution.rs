//! The causal convolution of each column, in plain candle calls: one selection of rows for each tap.

use candle_core::{DType, Result, Tensor};

use super::primitives::ZERO_ROW;
use crate::Packing;

/// For each token, the row of the input that lies `distance` before it, or else [`ZERO_ROW`].
/// `earlier` is the number of rows for cached tokens that the input begins with.
fn sources(packing: &Packing, distance: usize, earlier: usize) -> Vec<u32> {
    let mut rows = Vec::with_capacity(packing.tokens());
    for (token, segment) in packing.token_segments().enumerate() {
        let source = packing.predecessor(token, segment, distance, earlier);
        rows.push(source.map_or(ZERO_ROW, |row| row as u32));
    }
    rows
}

/// For each token, the row of `x` that lies `distance` before it, times the tap for that distance.
fn tap_term(x: &Tensor, taps: &Tensor, distance: usize, packing: &Packing) -> Result<Tensor> {
    let earlier = x.dim(0)? - packing.tokens();
    let rows = Tensor::new(sources(packing, distance, earlier), x.device())?;
    let tap = taps.get(taps.dim(0)? - 1 - distance)?;
    // Unlike PyTorch's, candle's `index_select` gives zeros for the index `ZERO_ROW`.
    x.index_select(&rows, 0)?.broadcast_mul(&tap)
}

pub fn forward(x: &Tensor, taps: &Tensor, bias: Option<&Tensor>, packing: &Packing) -> Result<Tensor> {
    let size = taps.dim(0)?;
    let x_f32 = x.to_dtype(DType::F32)?.contiguous()?;

    let mut y = tap_term(&x_f32, taps, 0, packing)?;
    for distance in 1..size {
        y = (y + tap_term(&x_f32, taps, distance, packing)?)?;
    }
    if let Some(bias) = bias {
        y = y.broadcast_add(bias)?;
    }
    y.to_dtype(x.dtype())
}

/// The gradient of the input: each token's `dy`, times each tap, goes to the row that this tap read.
pub fn backward(dy: &Tensor, taps: &Tensor, packing: &Packing) -> Result<Tensor> {
    let size = taps.dim(0)?;
    let dy_f32 = dy.to_dtype(DType::F32)?;
    // A backward pass has no cached tokens before the packed ones.
    let earlier = 0;

    // The last tap weighs the token itself.
    let mut dx = dy_f32.broadcast_mul(&taps.get(size - 1)?)?;
    for distance in 1..size {
        let mut tokens = Vec::new();
        let mut rows = Vec::new();
        for (token, source) in (0u32..).zip(sources(packing, distance, earlier)) {
            if source != ZERO_ROW {
                tokens.push(token);
                rows.push(source);
            }
        }
        if tokens.is_empty() {
            continue;
        }

        let tokens = Tensor::new(tokens, dy.device())?;
        let rows = Tensor::new(rows, dy.device())?;
        let tap = taps.get(size - 1 - distance)?;
        let terms = dy_f32.contiguous()?.index_select(&tokens, 0)?.broadcast_mul(&tap)?;
        dx = dx.index_add(&rows, &terms, 0)?;
    }
    dx.to_dtype(dy.dtype())
}
