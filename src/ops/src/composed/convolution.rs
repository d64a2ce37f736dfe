//! The causal convolution of each column, in plain candle calls: one selection of rows for each tap.

use candle_core::{DType, Result, Tensor};

use super::primitives::ZERO_ROW;
use crate::Packing;

/// For each token, the row of the input that lies `distance` before it.
fn sources(packing: &Packing, distance: usize, earlier: usize) -> impl Iterator<Item = Option<u32>> {
    let source = move |(token, segment)| Some(packing.predecessor(token, segment, distance, earlier)? as u32);
    packing.token_segments().enumerate().map(source)
}

pub fn forward(x: &Tensor, taps: &Tensor, bias: Option<&Tensor>, packing: &Packing) -> Result<Tensor> {
    let (size, earlier, x_f32) = (taps.dim(0)?, x.dim(0)? - packing.tokens(), x.to_dtype(DType::F32)?.contiguous()?);
    let term = |distance: usize| {
        let rows =
            Tensor::from_iter(sources(packing, distance, earlier).map(|row| row.unwrap_or(ZERO_ROW)), x.device())?;
        x_f32.index_select(&rows, 0)?.broadcast_mul(&taps.get(size - 1 - distance)?)
    };
    let y = (1..size).try_fold(term(0)?, |sum, distance| sum + term(distance)?)?;
    bias.map_or(Ok(y.clone()), |bias| y.broadcast_add(bias))?.to_dtype(x.dtype())
}

pub fn backward(dy: &Tensor, taps: &Tensor, packing: &Packing) -> Result<Tensor> {
    let (size, dy_f32) = (taps.dim(0)?, dy.to_dtype(DType::F32)?);
    let mut dx = dy_f32.broadcast_mul(&taps.get(size - 1)?)?;
    for distance in 1..size {
        let pairs = (0u32..).zip(sources(packing, distance, 0)).filter_map(|(token, source)| Some((token, source?)));
        let (tokens, rows): (Vec<_>, Vec<_>) = pairs.unzip();
        if !tokens.is_empty() {
            let terms = dy_f32.contiguous()?.index_select(&Tensor::new(tokens, dy.device())?, 0)?;
            dx = dx.index_add(
                &Tensor::new(rows, dy.device())?,
                &terms.broadcast_mul(&taps.get(size - 1 - distance)?)?,
                0,
            )?;
        }
    }
    dx.to_dtype(dy.dtype())
}
