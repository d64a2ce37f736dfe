//! Element-wise products, soft-capping, and gated activations of one projection, in plain candle calls.

use candle_core::{DType, Result, Tensor};
use candle_nn::ops::sigmoid;

use super::activation::{activate, derivative, one_minus};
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

/// `cap · tanh(x / cap)`, or with `dy` the gradient of `x` in that.
pub fn soft_cap(x: &Tensor, cap: f32, dy: Option<&Tensor>) -> Result<Tensor> {
    let tanh = (x.to_dtype(DType::F32)? / f64::from(cap))?.tanh()?;
    match dy {
        Some(dy) => dy * one_minus(&tanh.sqr()?)?.to_dtype(x.dtype())?,
        None => (tanh * f64::from(cap))?.to_dtype(x.dtype()),
    }
}

/// The two inputs of a gated activation, each `[tokens, inner]`.
struct GateAndUp {
    gate: Tensor,
    up: Tensor,
}

/// The axis along which the gate and up values lie, in `[tokens, 2, inner]` or `[tokens, inner, 2]`.
fn pair_axis(glu: Glu) -> usize {
    match glu {
        Glu::Halves(_) => 1,
        Glu::Clamped { .. } => 2,
    }
}

fn gate_and_up(glu: Glu, x: &Tensor) -> Result<GateAndUp> {
    let tokens = x.dim(0)?;
    let pairs = match glu {
        Glu::Halves(_) => x.reshape((tokens, 2, ()))?,
        Glu::Clamped { .. } => x.to_dtype(DType::F32)?.reshape((tokens, (), 2))?,
    };
    let gate = pairs.get_on_dim(pair_axis(glu), 0)?.contiguous()?;
    let up = pairs.get_on_dim(pair_axis(glu), 1)?.contiguous()?;
    Ok(GateAndUp { gate, up })
}

/// The three factors of gpt-oss's activation.
struct ClampedFactors {
    /// The clamped gate.
    g: Tensor,
    /// σ(α·g)
    s: Tensor,
    /// The clamped up values, plus 1.
    u: Tensor,
}

fn clamped(gate: &Tensor, up: &Tensor, alpha: f32, limit: f32) -> Result<ClampedFactors> {
    let g = gate.minimum(limit)?;
    let s = sigmoid(&(&g * f64::from(alpha))?)?;
    let u = (up.clamp(-limit, limit)? + 1.0)?;
    Ok(ClampedFactors { g, s, u })
}

pub fn glu(glu: Glu, x: &Tensor) -> Result<Tensor> {
    let GateAndUp { gate, up } = gate_and_up(glu, x)?;
    match glu {
        Glu::Halves(f) => activate(f, &gate, Some(&up)),
        Glu::Clamped { alpha, limit } => {
            let ClampedFactors { g, s, u } = clamped(&gate, &up, alpha, limit)?;
            (g * s * u)?.to_dtype(x.dtype())
        }
    }
}

pub fn glu_backward(glu: Glu, x: &Tensor, dy: &Tensor) -> Result<Tensor> {
    let GateAndUp { gate, up } = gate_and_up(glu, x)?;
    let dy = dy.to_dtype(gate.dtype())?;

    let gradients = match glu {
        Glu::Halves(f) => {
            let d_gate = (&dy * derivative(f, &gate)? * up)?;
            let d_up = activate(f, &gate, Some(&dy))?;
            [d_gate, d_up]
        }
        Glu::Clamped { alpha, limit } => {
            let ClampedFactors { g, s, u } = clamped(&gate, &up, alpha, limit)?;
            // The derivative of g·s by g is s·(1 + α·g·(1 − s)).
            let derivative = (&s * (&g * one_minus(&s)?)?.affine(alpha.into(), 1.0)?)?;
            let d_gate = (where_unclamped(&dy, &gate, limit)? * derivative * u)?;
            let d_up = (where_unclamped(&dy, &up.abs()?, limit)? * g * s)?;
            [d_gate, d_up]
        }
    };
    Tensor::stack(&gradients, pair_axis(glu))?.reshape(x.shape())?.to_dtype(x.dtype())
}

/// `dy` where `value` is at most `limit`, and 0 elsewhere.
fn where_unclamped(dy: &Tensor, value: &Tensor, limit: f32) -> Result<Tensor> {
    dy * value.le(limit)?.to_dtype(DType::F32)?
}
