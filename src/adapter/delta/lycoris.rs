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

/// One of the two products in a LoHa.
pub struct LoHaFactors {
    /// `[out, r]`.
    pub b: Tensor,
    /// `[r, in]`.
    pub a: Tensor,
}

impl LoHa {
    pub fn new(first: &LoHaFactors, second: &LoHaFactors) -> Result<Self> {
        let (output, rank) = first.b.dims2()?;
        let input = first.a.dim(1)?;

        let factored_size = rank * rank * (input + output);
        if factored_size >= input * output {
            let change = (first.b.matmul(&first.a)? * second.b.matmul(&second.a)?)?;
            return Ok(Self::Dense(frozen(&change)?));
        }

        // Each row of one A times each row of the other, `[r², in]`, and likewise the Bs' columns, `[out, r²]`.
        let a = first.a.unsqueeze(1)?.broadcast_mul(&second.a.unsqueeze(0)?)?.flatten_to(1)?;
        let b = first.b.unsqueeze(2)?.broadcast_mul(&second.b.unsqueeze(1)?)?.flatten_from(1)?;
        Ok(Self::Factored(Factors { a: frozen(&a)?, b: frozen(&b)? }))
    }
}

fn frozen(values: &Tensor) -> Result<Parameter> {
    Parameter::frozen_holding("loha", values)
}

impl Delta for LoHa {
    fn difference(&self, target: &TargetModule, scaling: AdapterScale, cx: &mut Context) -> Result<Tensor> {
        match self {
            Self::Factored(factors) => factors.difference(target, scaling, cx),
            Self::Dense(change) => {
                let output = cx.tape.linear(target.x, Some(&change.matrix()?), None, Vec::new())?;
                Ok((output * f64::from(scaling.scale))?)
            }
        }
    }

    fn merged(&self, weight: &Tensor, _: Option<&Tensor>, scale: f32) -> Result<Merged> {
        match self {
            Self::Factored(factors) => factors.merged(weight, None, scale),
            Self::Dense(change) => Ok(Merged::of_weight_change((values_beside(change, weight)? * f64::from(scale))?)),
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
    fn difference(&self, target: &TargetModule, scaling: AdapterScale, cx: &mut Context) -> Result<Tensor> {
        let tokens = target.x.dim(0)?;
        let outer = self.outer.tensor()?;
        let inner = self.inner.tensor()?;
        let (a, b) = outer.dims2()?;
        let (c, d) = inner.dims2()?;

        // X·innerᵀ for every token, as one product with the rows of all the Xs.
        let rows = target.x.reshape((tokens * b, d))?;
        let after_inner = cx.tape.linear(&rows, Some(&Matrix::Dense(inner)), None, Vec::new())?;

        // `linear` multiplies along the last axis, so each token's `[b, c]` is transposed for `outer`, and back again
        // after it.
        let transposed = after_inner.reshape((tokens, b, c))?.t()?.reshape((tokens * c, b))?;
        let scaled_outer = Matrix::Dense((outer * f64::from(scaling.scale))?);
        let after_outer = cx.tape.linear(&transposed, Some(&scaled_outer), None, Vec::new())?;

        Ok(after_outer.reshape((tokens, c, a))?.t()?.reshape((tokens, a * c))?)
    }

    fn merged(&self, weight: &Tensor, _: Option<&Tensor>, scale: f32) -> Result<Merged> {
        let outer = (values_beside(&self.outer, weight)? * f64::from(scale))?;
        let inner = values_beside(&self.inner, weight)?;

        // `[a, 1, b, 1]` times `[1, c, 1, d]` is the Kronecker product, as `[a, c, b, d]`.
        let outer = outer.unsqueeze(1)?.unsqueeze(3)?;
        let inner = inner.unsqueeze(0)?.unsqueeze(2)?;
        Ok(Merged::of_weight_change(outer.broadcast_mul(&inner)?.reshape(weight.shape())?))
    }

    fn parameters(&self) -> Vec<Parameter> {
        vec![self.outer.clone(), self.inner.clone()]
    }
}
