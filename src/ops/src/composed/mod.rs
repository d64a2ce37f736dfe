//! The operations composed of candle calls, for any device and precision. These are the backend's default bodies.
//!
//! Except for the experts' routing, nothing here reads a value back to the host. On CUDA, candle's matmul takes a matrix
//! or its transpose but no other strides, and its fused kernels take contiguous tensors only. Norms, softmax and the loss
//! are in f32.

mod activation;
pub mod attention;
pub mod convolution;
pub mod experts;
pub mod gating;
mod primitives;
pub mod scan;

use candle_core::{D, DType, Device, Result, Tensor};
use candle_nn::ops::softmax_last_dim;

use self::primitives::{ZERO_ROW, dense_matmul};
pub use self::{
    activation::{activate, derivative},
    attention::queries_at_once,
};

use crate::{
    AdamStep, Angles, Matrix, Moments, NormSpec, NormWeights, Packing, Rotary, Selection, direction::Direction,
};

pub fn matmul(a: &Tensor, b: &Matrix, scale: f32, accumulator: Option<Tensor>) -> Result<Tensor> {
    let mut y = dense_matmul(a, &b.to_dtype(a.dtype())?)?;
    if scale != 1.0 {
        y = y.affine(scale.into(), 0.0)?;
    }
    accumulator.map_or(Ok(y.clone()), |accumulator| accumulator + &y)
}

/// CUDA's `index_add` takes its indices one after another, so it gets only the repeats. Each other row of the gradient
/// is looked up: the first that selected it, or a row of zeros.
pub fn select_rows_backward(dy: &Tensor, selection: &Selection) -> Result<Tensor> {
    let [starts, places] = &*selection.reverse_map()?;
    let (mut first, mut later_places, mut repeated_rows) = (Vec::new(), Vec::new(), Vec::new());
    for (row, range) in (0u32..).zip(starts.windows(2)) {
        let (place, later) = places[range[0] as usize..range[1] as usize].split_first().unwrap_or((&ZERO_ROW, &[]));
        first.push(*place);
        later_places.extend(later);
        repeated_rows.extend(later.iter().map(|_| row));
    }
    let (dy, indices) = (dy.contiguous()?, |values: Vec<u32>| Tensor::new(values, dy.device()));
    let dx = dy.index_select(&indices(first)?, 0)?;
    if repeated_rows.is_empty() {
        return Ok(dx);
    }
    dx.index_add(&indices(repeated_rows)?, &dy.index_select(&indices(later_places)?, 0)?, 0)
}

pub fn norm(x: &Tensor, norm: &NormWeights) -> Result<Tensor> {
    let runs = x.reshape(((), norm.weight.elem_count()))?.to_dtype(DType::F32)?;
    let y = if norm.spec.centred {
        normalize(&runs, norm.spec)?.0.broadcast_mul(&norm.gain()?)?
    } else {
        candle_nn::ops::rms_norm(&runs.contiguous()?, &norm.gain()?, norm.spec.epsilon)?
    };
    norm.bias.as_ref().map_or(Ok(y.clone()), |bias| y.broadcast_add(bias))?.to_dtype(x.dtype())?.reshape(x.shape())
}

/// With n the normalised x, r the factor that made it, and g = dy·gain: dx = r·(g − n·mean(g·n) − [mean g]).
pub fn norm_backward(x: &Tensor, norm: &NormWeights, dy: &Tensor, earlier: Option<&Tensor>) -> Result<Tensor> {
    let (normalized, factor) = normalize(&x.reshape(((), norm.weight.elem_count()))?, norm.spec)?;
    let g = dy.reshape(normalized.shape())?.to_dtype(DType::F32)?.broadcast_mul(&norm.gain()?)?;
    let mut dx = (&g - normalized.broadcast_mul(&(&g * &normalized)?.mean_keepdim(1)?)?)?;
    if norm.spec.centred {
        dx = dx.broadcast_sub(&g.mean_keepdim(1)?)?;
    }
    let dx = dx.broadcast_mul(&factor)?.to_dtype(x.dtype())?.reshape(x.shape())?;
    earlier.map_or(Ok(dx.clone()), |earlier| earlier + dx)
}

pub fn rope_angles(
    Rotary { frequencies, amplitude, head_size }: Rotary,
    packing: &Packing,
    device: &Device,
) -> Result<Angles> {
    // The product is rounded to f32, as transformers rounds it.
    let angles = packing.positions().flat_map(|at| frequencies.iter().map(move |frequency| at as f32 * frequency));
    let (sin, cos): (Vec<f32>, Vec<f32>) =
        angles.map(f32::sin_cos).map(|(sin, cos)| (amplitude * sin, amplitude * cos)).unzip();
    let upload = |values| Tensor::from_vec(values, (packing.tokens(), frequencies.len()), device);
    Ok(Angles { cos: upload(cos)?, sin: upload(sin)?, head_size })
}

pub fn rope(parts: &[Tensor], angles: &Angles, direction: Direction) -> Result<Vec<Tensor>> {
    let (tokens, half) = angles.cos.dims2()?;
    let cos = angles.cos.to_dtype(parts[0].dtype())?;
    let sin = angles.sin.affine(direction.sign().into(), 0.0)?.to_dtype(cos.dtype())?;
    let rotate = |x: &Tensor| {
        let heads = x.contiguous()?.reshape((1, tokens, (), angles.head_size))?;
        let rotated = candle_nn::rotary_emb::rope_thd(&heads.narrow(3, 0, 2 * half)?.contiguous()?, &cos, &sin)?;
        match angles.head_size - 2 * half {
            0 => rotated,
            rest => Tensor::cat(&[rotated, heads.narrow(3, 2 * half, rest)?.contiguous()?], 3)?,
        }
        .reshape(x.shape())
    };
    parts.iter().map(rotate).collect()
}

pub fn cross_entropy(logits: &Tensor, targets: &Tensor, weight: Option<f32>) -> Result<(Tensor, Option<Tensor>)> {
    let logits = logits.contiguous()?;
    let targets = targets.force_contiguous()?.unsqueeze(1)?;
    let mut p = softmax_last_dim(&logits.to_dtype(DType::F32)?)?;
    // log Σeˡ = max l − log max p, which cannot underflow as log p(target) can.
    let log_sum = (logits.max_keepdim(1)?.to_dtype(DType::F32)? - p.max_keepdim(1)?.log()?)?;
    let losses = (log_sum - logits.gather(&targets, 1)?.to_dtype(DType::F32)?)?.squeeze(1)?;
    let Some(weight) = weight else { return Ok((losses, None)) };
    p.scatter_add_set(&targets, &Tensor::full(-1f32, targets.shape(), p.device())?.contiguous()?, 1)?;
    p = p.affine(weight.into(), 0.0)?;
    Ok((losses, Some(p.to_dtype(logits.dtype())?)))
}

pub fn sum_of_squares(x: &Tensor) -> Result<Tensor> {
    // In two stages: CUDA gives each sum one block of threads.
    const RUN: usize = 4096;
    let x = x.flatten_all()?;
    let padded = x.sqr()?.pad_with_zeros(0, 0, x.elem_count().next_multiple_of(RUN) - x.elem_count())?;
    padded.reshape(((), RUN))?.sum(D::Minus1)?.sum_keepdim(0)
}

pub fn adamw(state: &Moments, gradient: &Tensor, step: &AdamStep) -> Result<()> {
    let (beta1, beta2) = step.betas;
    let g = gradient.affine(step.gradient_scale, 0.0)?;
    state.first.slice_set(&(state.first.affine(beta1, 0.0)? + g.affine(1.0 - beta1, 0.0)?)?, 0, 0)?;
    state.second.slice_set(&(state.second.affine(beta2, 0.0)? + g.sqr()?.affine(1.0 - beta2, 0.0)?)?, 0, 0)?;
    let denominator = state.second.sqrt()?.affine(step.bias_correction2.sqrt().recip(), step.epsilon)?;
    let change = (state.first.affine(step.step_size, 0.0)? / denominator)?;
    if step.decayed > 0 {
        state.values.slice_set(&state.values.narrow(0, 0, step.decayed)?.affine(step.decay_factor, 0.0)?, 0, 0)?;
    }
    state.values.slice_set(&(&state.values - change)?, 0, 0)
}

/// The normalised rows in f32, and each row's factor 1/√(mean(x²) + ε).
fn normalize(x: &Tensor, spec: NormSpec) -> Result<(Tensor, Tensor)> {
    let mut x = x.to_dtype(DType::F32)?;
    if spec.centred {
        x = x.broadcast_sub(&x.mean_keepdim(1)?)?;
    }
    let factor = x.sqr()?.mean_keepdim(1)?.affine(1.0, spec.epsilon.into())?.sqrt()?.recip()?;
    Ok((x.broadcast_mul(&factor)?, factor))
}
