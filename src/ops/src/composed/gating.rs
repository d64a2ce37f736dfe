//! Element-wise products, soft-capping, and gated activations of one projection, in plain candle calls.

use candle_core::{DType, Result, Tensor};
use candle_nn::ops::sigmoid;

use super::activation::{activate, derivative};
use crate::Glu;

pub fn multiply(a: &Tensor, b: Option<&Tensor>, factor: f32) -> Result<Tensor> {
    match b {
        Some(b) if factor == 1.0 => a.broadcast_mul(b),
        Some(b) => a.broadcast_mul(b)?.affine(factor.into(), 0.0),
        // candle would round the factor to the tensor's type.
        None => a.to_dtype(DType::F32)?.affine(factor.into(), 0.0)?.to_dtype(a.dtype()),
    }
}

pub fn row_dots(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    (a.to_dtype(DType::F32)? * b.to_dtype(DType::F32)?)?.sum_keepdim(1)?.to_dtype(a.dtype())
}

pub fn soft_cap(x: &Tensor, cap: f32, dy: Option<&Tensor>) -> Result<Tensor> {
    let tanh = (x.to_dtype(DType::F32)? / f64::from(cap))?.tanh()?;
    match dy {
        Some(dy) => dy * tanh.sqr()?.affine(-1.0, 1.0)?.to_dtype(x.dtype())?,
        None => (tanh * f64::from(cap))?.to_dtype(x.dtype()),
    }
}

/// The axis along which the gate and up values lie in `[tokens, 2, inner]` or `[tokens, inner, 2]`, and those values.
fn gate_and_up(glu: Glu, x: &Tensor) -> Result<(usize, Tensor, Tensor)> {
    let (axis, pairs) = match glu {
        Glu::Halves(_) => (1, x.reshape((x.dim(0)?, 2, ()))?),
        Glu::Clamped { .. } => (2, x.to_dtype(DType::F32)?.reshape((x.dim(0)?, (), 2))?),
    };
    Ok((axis, pairs.get_on_dim(axis, 0)?.contiguous()?, pairs.get_on_dim(axis, 1)?.contiguous()?))
}

/// gpt-oss's g, σ(α·g) and u + 1.
fn clamped(gate: &Tensor, up: &Tensor, alpha: f32, limit: f32) -> Result<[Tensor; 3]> {
    let g = gate.minimum(limit)?;
    Ok([g.clone(), sigmoid(&(g * f64::from(alpha))?)?, (up.clamp(-limit, limit)? + 1.0)?])
}

pub fn glu(glu: Glu, x: &Tensor) -> Result<Tensor> {
    let (_, gate, up) = gate_and_up(glu, x)?;
    match glu {
        Glu::Halves(f) => activate(f, &gate, Some(&up)),
        Glu::Clamped { alpha, limit } => {
            let [g, s, u] = clamped(&gate, &up, alpha, limit)?;
            (g * s * u)?.to_dtype(x.dtype())
        }
    }
}

pub fn glu_backward(glu: Glu, x: &Tensor, dy: &Tensor) -> Result<Tensor> {
    let (axis, gate, up) = gate_and_up(glu, x)?;
    let dy = dy.to_dtype(gate.dtype())?;
    let gradients = match glu {
        Glu::Halves(f) => [(&dy * derivative(f, &gate)? * up)?, activate(f, &gate, Some(&dy))?],
        Glu::Clamped { alpha, limit } => {
            let [g, s, u] = clamped(&gate, &up, alpha, limit)?;
            let where_unclamped = |value: &Tensor| &dy * value.le(limit)?.to_dtype(DType::F32)?;
            let derivative = (&s * (&g * s.affine(-1.0, 1.0)?)?.affine(alpha.into(), 1.0)?)?;
            [(where_unclamped(&gate)? * derivative * u)?, (where_unclamped(&up.abs()?)? * g * s)?]
        }
    };
    Tensor::stack(&gradients, axis)?.reshape(x.shape())?.to_dtype(x.dtype())
}
