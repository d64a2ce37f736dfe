//! A scan's log-decays g and strengths β from their projections, in plain candle calls and in f32.
//!
//! The projections a and b are `[tokens, value heads]`. With the step Δ = clamp(softplus(a + bias)), g = −e^log_rate·Δ,
//! and β is σ(b), or Δ if there is no b. `crate::scan` says what the scan does with them.

use candle_core::{DType, Result, Tensor};
use candle_nn::ops::sigmoid;

use super::activation::one_minus;
use crate::StepWeights;

struct Steps {
    /// a + bias
    x: Tensor,
    /// softplus(x)
    unclamped: Tensor,
    /// Δ
    clamped: Tensor,
    /// −e^log_rate, `[value heads]`.
    rates: Tensor,
}

impl Steps {
    fn new(a: &Tensor, weights: &StepWeights) -> Result<Self> {
        let x = a.to_dtype(DType::F32)?.broadcast_add(&weights.bias)?;
        let unclamped = softplus(&x)?;
        let (least, greatest) = weights.limits;
        let clamped = unclamped.clamp(least, greatest)?;
        let rates = weights.log_rate.exp()?.neg()?;
        Ok(Self { x, unclamped, clamped, rates })
    }
}

/// log(1 + eˣ), in a form that cannot overflow.
fn softplus(x: &Tensor) -> Result<Tensor> {
    let small = x.abs()?.neg()?.exp()?;
    x.relu()? + (small + 1.0)?.log()?
}

/// Returns g and β.
pub fn forward(a: &Tensor, b: Option<&Tensor>, weights: &StepWeights) -> Result<[Tensor; 2]> {
    let Steps { clamped, rates, .. } = Steps::new(a, weights)?;
    let g = clamped.broadcast_mul(&rates)?;
    let beta = match b {
        Some(b) => sigmoid(&b.to_dtype(DType::F32)?)?,
        None => clamped,
    };
    Ok([g, beta])
}

/// Returns the gradients of a and b, from those of g and β.
pub fn backward(
    a: &Tensor,
    b: Option<&Tensor>,
    weights: &StepWeights,
    [dg, d_beta]: [&Tensor; 2],
) -> Result<(Tensor, Option<Tensor>)> {
    let Steps { x, unclamped, clamped, rates } = Steps::new(a, weights)?;

    let mut d_steps = dg.broadcast_mul(&rates)?;
    let mut db = None;
    if let Some(b) = b {
        let s = sigmoid(&b.to_dtype(DType::F32)?)?;
        db = Some((d_beta * one_minus(&s)? * s)?.to_dtype(b.dtype())?);
    } else {
        // Without b, β is the step itself.
        d_steps = (d_steps + d_beta)?;
    }

    // The derivative of softplus is σ, and that of the clamp is 0 wherever it changed the step.
    let is_unclamped = unclamped.eq(&clamped)?.to_dtype(DType::F32)?;
    let da = (d_steps * is_unclamped * sigmoid(&x)?)?.to_dtype(a.dtype())?;
    Ok((da, db))
}
