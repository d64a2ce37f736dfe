//! The operations composed of candle calls, for any device and precision. These are the backend's default bodies.
//!
//! Except for the experts' routing, nothing here reads a value back to the host. On CUDA, candle's matmul takes a matrix
//! or its transpose but no other strides, and its fused kernels take contiguous tensors only. Norms, softmax and the loss
//! are in f32.

mod activation;
pub mod attention;
pub mod convolution;
pub mod divergence;
pub mod experts;
pub mod gating;
pub mod lora;
mod primitives;
pub mod scan;
pub mod scan_steps;

use candle_core::{D, DType, Device, Result, Tensor};
use candle_nn::ops::softmax_last_dim;

use self::primitives::{ZERO_ROW, add_to, dense_matmul};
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
    add_to(accumulator.as_ref(), y)
}

/// For each row of a selection's input, the sum of the rows of `dy` that came from it.
///
/// CUDA's `index_add` takes its indices one after another, so it gets only the repeats. Each other row of the gradient
/// is looked up: the first that selected it, or a row of zeros.
pub fn select_rows_backward(dy: &Tensor, selection: &Selection) -> Result<Tensor> {
    // The rows of `dy` that came from row r are `places[starts[r]..starts[r + 1]]`.
    let [starts, places] = &*selection.reverse_map()?;
    let mut first_places = Vec::new();
    let mut later_places: Vec<u32> = Vec::new();
    let mut repeated_rows = Vec::new();
    for (row, bounds) in (0u32..).zip(starts.windows(2)) {
        let places = &places[bounds[0] as usize..bounds[1] as usize];
        let Some((&first, later)) = places.split_first() else {
            first_places.push(ZERO_ROW);
            continue;
        };
        first_places.push(first);
        later_places.extend(later);
        repeated_rows.extend(std::iter::repeat_n(row, later.len()));
    }

    let dy = dy.contiguous()?;
    let dx = dy.index_select(&Tensor::new(first_places, dy.device())?, 0)?;
    if repeated_rows.is_empty() {
        return Ok(dx);
    }

    let repeated_rows = Tensor::new(repeated_rows, dy.device())?;
    let repeats = dy.index_select(&Tensor::new(later_places, dy.device())?, 0)?;
    dx.index_add(&repeated_rows, &repeats, 0)
}

/// Normalises each run of the weight's length in `x`: a whole row, or one head of it.
pub fn norm(x: &Tensor, norm: &NormWeights) -> Result<Tensor> {
    let runs = x.reshape(((), norm.weight.elem_count()))?.to_dtype(DType::F32)?;
    let mut y = if norm.spec.centred {
        normalize(&runs, norm.spec)?.rows.broadcast_mul(&norm.gain()?)?
    } else {
        candle_nn::ops::rms_norm(&runs.contiguous()?, &norm.gain()?, norm.spec.epsilon)?
    };
    if let Some(bias) = &norm.bias {
        y = y.broadcast_add(bias)?;
    }
    y.to_dtype(x.dtype())?.reshape(x.shape())
}

/// With n the normalised x, r the factor that made it, and g = dy·gain: dx = r·(g − n·mean(g·n) − mean(g)). Only a
/// centred norm has the last term. Any gradient that `x` has had `earlier` is added to the result.
pub fn norm_backward(x: &Tensor, norm: &NormWeights, dy: &Tensor, earlier: Option<&Tensor>) -> Result<Tensor> {
    let runs = x.reshape(((), norm.weight.elem_count()))?;
    let Normalized { rows: n, factors } = normalize(&runs, norm.spec)?;
    let g = dy.reshape(n.shape())?.to_dtype(DType::F32)?.broadcast_mul(&norm.gain()?)?;

    let mean_product = (&g * &n)?.mean_keepdim(1)?;
    let mut dx = (&g - n.broadcast_mul(&mean_product)?)?;
    if norm.spec.centred {
        dx = dx.broadcast_sub(&g.mean_keepdim(1)?)?;
    }
    dx = dx.broadcast_mul(&factors)?.to_dtype(x.dtype())?.reshape(x.shape())?;
    add_to(earlier, dx)
}

pub fn rope_angles(rotary: Rotary, packing: &Packing, device: &Device) -> Result<Angles> {
    let Rotary { frequencies, amplitude, head_size } = rotary;
    let mut cosines = Vec::with_capacity(packing.tokens() * frequencies.len());
    let mut sines = Vec::with_capacity(packing.tokens() * frequencies.len());
    for position in packing.positions() {
        for frequency in frequencies {
            // The product is rounded to f32, as transformers rounds it.
            let (sin, cos) = (position as f32 * frequency).sin_cos();
            cosines.push(amplitude * cos);
            sines.push(amplitude * sin);
        }
    }

    let shape = (packing.tokens(), frequencies.len());
    let cos = Tensor::from_vec(cosines, shape, device)?;
    let sin = Tensor::from_vec(sines, shape, device)?;
    Ok(Angles { cos, sin, head_size })
}

pub fn rope(parts: &[Tensor], angles: &Angles, direction: Direction) -> Result<Vec<Tensor>> {
    let cos = angles.cos.to_dtype(parts[0].dtype())?;
    let sin = angles.sin.affine(direction.sign().into(), 0.0)?.to_dtype(cos.dtype())?;
    parts.iter().map(|x| rotate(x, &cos, &sin, angles.head_size)).collect()
}

/// Rotates the first elements of each head, two for each angle, and leaves any others as they are.
fn rotate(x: &Tensor, cos: &Tensor, sin: &Tensor, head_size: usize) -> Result<Tensor> {
    let (tokens, half) = cos.dims2()?;
    let heads = x.contiguous()?.reshape((1, tokens, (), head_size))?;
    let mut y = candle_nn::rotary_emb::rope_thd(&heads.narrow(3, 0, 2 * half)?.contiguous()?, cos, sin)?;

    if head_size > 2 * half {
        let unrotated = heads.narrow(3, 2 * half, head_size - 2 * half)?.contiguous()?;
        y = Tensor::cat(&[y, unrotated], 3)?;
    }
    y.reshape(x.shape())
}

/// Each row's loss. With a `weight`, also the gradient of `weight · Σ loss` by the logits.
pub fn cross_entropy(logits: &Tensor, targets: &Tensor, weight: Option<f32>) -> Result<(Tensor, Option<Tensor>)> {
    let logits = logits.contiguous()?;
    let targets = targets.force_contiguous()?.unsqueeze(1)?;
    let mut p = softmax_last_dim(&logits.to_dtype(DType::F32)?)?;

    // log Σeˡ = max l − log max p, which cannot underflow as log p(target) can.
    let largest = logits.max_keepdim(1)?.to_dtype(DType::F32)?;
    let log_sum = (largest - p.max_keepdim(1)?.log()?)?;
    let of_targets = logits.gather(&targets, 1)?.to_dtype(DType::F32)?;
    let losses = (log_sum - of_targets)?.squeeze(1)?;
    let Some(weight) = weight else { return Ok((losses, None)) };

    // The gradient is weight·p, with 1 taken from each target's p first.
    let minus_ones = Tensor::full(-1f32, targets.shape(), p.device())?.contiguous()?;
    p.scatter_add_set(&targets, &minus_ones, 1)?;
    p = p.affine(weight.into(), 0.0)?;
    Ok((losses, Some(p.to_dtype(logits.dtype())?)))
}

pub fn sum_of_squares(x: &Tensor) -> Result<Tensor> {
    // CUDA gives each sum only one block of threads. So runs of this length are summed first, and then their sums.
    const RUN: usize = 4096;
    let x = x.flatten_all()?;
    let padding = x.elem_count().next_multiple_of(RUN) - x.elem_count();
    let padded = x.sqr()?.pad_with_zeros(0, 0, padding)?;
    padded.reshape(((), RUN))?.sum(D::Minus1)?.sum_keepdim(0)
}

pub fn adamw(state: &Moments, gradient: &Tensor, step: &AdamStep) -> Result<()> {
    let (beta1, beta2) = step.betas;
    let g = gradient.affine(step.gradient_scale, 0.0)?;
    update_mean(&state.first, &g, beta1)?;
    update_mean(&state.second, &g.sqr()?, beta2)?;

    // √v / √bias_correction2 + ε. The step size already has the first moment's bias correction.
    let denominator = state.second.sqrt()?.affine(step.bias_correction2.sqrt().recip(), step.epsilon)?;
    let change = (state.first.affine(step.step_size, 0.0)? / denominator)?;

    // Weight decay applies only to the first `decayed` values of the buffer.
    if step.decayed > 0 {
        let decayed = state.values.narrow(0, 0, step.decayed)?.affine(step.decay_factor, 0.0)?;
        state.values.slice_set(&decayed, 0, 0)?;
    }
    let values = (&state.values - change)?;
    state.values.slice_set(&values, 0, 0)
}

/// mean ← β·mean + (1−β)·value, in place.
fn update_mean(mean: &Tensor, value: &Tensor, beta: f64) -> Result<()> {
    let updated = (mean.affine(beta, 0.0)? + value.affine(1.0 - beta, 0.0)?)?;
    mean.slice_set(&updated, 0, 0)
}

struct Normalized {
    /// In f32.
    rows: Tensor,
    /// Each row's 1/√(mean(x²) + ε).
    factors: Tensor,
}

fn normalize(x: &Tensor, spec: NormSpec) -> Result<Normalized> {
    let mut x = x.to_dtype(DType::F32)?;
    if spec.centred {
        x = x.broadcast_sub(&x.mean_keepdim(1)?)?;
    }
    let variances = x.sqr()?.mean_keepdim(1)?;
    let factors = variances.affine(1.0, spec.epsilon.into())?.sqrt()?.recip()?;
    Ok(Normalized { rows: x.broadcast_mul(&factors)?, factors })
}
