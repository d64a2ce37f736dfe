//! Implements LoHa and LoKr, the Hadamard-product and Kronecker-product adapters from LyCORIS. They can be loaded and
//! scaled, but not trained.

use candle_core::Tensor;

use super::tensors::values_beside;
use crate::{
    error::Result,
    graph::{Context, Parameter},
    nn::{AdapterScale, Delta, Factors, Merged, TargetModule},
    ops::Matrix,
};

/// LoHa: ΔW = scale · (B₁·A₁) ⊙ (B₂·A₂), held in whichever form is smaller.
pub enum LoHa {
    /// ΔW as a LoRA of rank r². The elementwise product of two rank-r matrices has one term for each pair of theirs.
    Factored(Factors),
    /// ΔW itself, `[out, in]`, without the scale.
    Dense(Parameter),
}

impl LoHa {
    /// Takes B₁, A₁, B₂ and A₂, where each B is `[out, r]` and each A is `[r, in]`.
    pub fn new([b1, a1, b2, a2]: [Tensor; 4]) -> Result<Self> {
        let (output, rank) = b1.dims2()?;
        let input = a1.dim(1)?;
        let frozen = |tensor: Tensor| Parameter::holding("loha", &tensor, false);
        if rank * rank * (input + output) >= input * output {
            return Ok(Self::Dense(frozen((b1.matmul(&a1)? * b2.matmul(&a2)?)?)?));
        }
        let a = a1.unsqueeze(1)?.broadcast_mul(&a2.unsqueeze(0)?)?.flatten_to(1)?;
        let b = b1.unsqueeze(2)?.broadcast_mul(&b2.unsqueeze(1)?)?.flatten_from(1)?;
        Ok(Self::Factored(Factors { a: frozen(a)?, b: frozen(b)? }))
    }
}

impl Delta for LoHa {
    fn difference(&self, site: &TargetModule, strength: AdapterScale, cx: &mut Context) -> Result<Tensor> {
        match self {
            Self::Factored(factors) => factors.difference(site, strength, cx),
            Self::Dense(change) => {
                Ok((cx.tape.linear(site.x, Some(&change.matrix()?), None, Vec::new())? * f64::from(strength.scale))?)
            }
        }
    }

    fn merged(&self, weight: &Tensor, _: Option<&Tensor>, scale: f32) -> Result<Merged> {
        match self {
            Self::Factored(factors) => factors.merged(weight, None, scale),
            Self::Dense(change) => Ok(Merged::weight((values_beside(change, weight)? * f64::from(scale))?)),
        }
    }

    fn parameters(&self) -> Vec<Parameter> {
        match self {
            Self::Factored(factors) => factors.parameters(),
            Self::Dense(change) => vec![change.clone()],
        }
    }
}

/// LoKr: ΔW = scale · outer ⊗ inner, for `outer: [a, b]` and `inner: [c, d]`.
pub struct LoKr {
    pub outer: Parameter,
    pub inner: Parameter,
}

impl Delta for LoKr {
    /// With a row of x as the matrix X: `[b, d]`, the output is outer·X·innerᵀ: `[a, c]`.
    fn difference(&self, site: &TargetModule, strength: AdapterScale, cx: &mut Context) -> Result<Tensor> {
        let tokens = site.x.dim(0)?;
        let outer = self.outer.tensor()?;
        let inner = self.inner.tensor()?;
        let (a, b) = outer.dims2()?;
        let (c, d) = inner.dims2()?;
        let after_inner =
            cx.tape.linear(&site.x.reshape((tokens * b, d))?, Some(&Matrix::Dense(inner)), None, Vec::new())?;
        let transposed = after_inner.reshape((tokens, b, c))?.t()?.reshape((tokens * c, b))?;
        let after_outer = cx.tape.linear(
            &transposed,
            Some(&Matrix::Dense((outer * f64::from(strength.scale))?)),
            None,
            Vec::new(),
        )?;
        Ok(after_outer.reshape((tokens, c, a))?.t()?.reshape((tokens, a * c))?)
    }

    fn merged(&self, weight: &Tensor, _: Option<&Tensor>, scale: f32) -> Result<Merged> {
        let outer = (values_beside(&self.outer, weight)? * f64::from(scale))?.unsqueeze(1)?.unsqueeze(3)?;
        let inner = values_beside(&self.inner, weight)?.unsqueeze(0)?.unsqueeze(2)?;
        Ok(Merged::weight(outer.broadcast_mul(&inner)?.reshape(weight.shape())?))
    }

    fn parameters(&self) -> Vec<Parameter> {
        vec![self.outer.clone(), self.inner.clone()]
    }
}
