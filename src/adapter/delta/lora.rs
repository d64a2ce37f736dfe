//! Implements LoRA: ΔW = scale · B·A, with A `[rank, in]` and B `[out, rank]`.

use candle_core::Tensor;

use super::tensors::values_beside;
use crate::{
    error::Result,
    graph::{Context, Parameter},
    nn::{AdapterScale, Delta, Factors, Merged, TargetModule},
    ops::{Compute, to_host},
};

impl Delta for Factors {
    fn difference(&self, target: &TargetModule, scaling: AdapterScale, cx: &mut Context) -> Result<Tensor> {
        let low_rank = self.term(target.x, scaling, cx)?;
        // With no weight and no bias, this gives the low-rank term alone.
        cx.tape.linear(target.x, None, None, vec![low_rank])
    }

    fn factors(&self) -> Option<&Factors> {
        Some(self)
    }

    fn merged(&self, weight: &Tensor, _: Option<&Tensor>, scale: f32) -> Result<Merged> {
        let a = values_beside(&self.a, weight)?;
        let b = (values_beside(&self.b, weight)? * f64::from(scale))?;
        let change = match *weight.dims() {
            [experts, _, _] => {
                let by_expert = ByExpert::new(&a, &b, experts)?;
                by_expert.b.matmul(&by_expert.a)?
            }
            _ => b.matmul(&a)?,
        };
        Ok(Merged::of_weight_change(change))
    }

    fn parameters(&self) -> Vec<Parameter> {
        vec![self.a.clone(), self.b.clone()]
    }
}

/// The factors of a layer of experts, with a matrix for each expert.
struct ByExpert {
    /// `[experts, rank, in]`.
    a: Tensor,
    /// `[experts, out, rank]`.
    b: Tensor,
}

impl ByExpert {
    /// Splits factors that are stored as `[experts · rank, in]` and `[out, rank · experts]`.
    fn new(a: &Tensor, b: &Tensor, experts: usize) -> Result<Self> {
        let input = a.dim(1)?;
        let output = b.dim(0)?;
        Ok(Self {
            a: a.reshape((experts, (), input))?,
            b: b.reshape((output, (), experts))?.permute((2, 0, 1))?.contiguous()?,
        })
    }
}

/// ‖B·A‖² = Σ (BᵀB ⊙ A·Aᵀ), summed over the experts. That needs only `[rank, rank]` matrices.
pub fn squared_product(factors: &Factors, experts: usize, compute: &Compute) -> Result<f32> {
    let ByExpert { a, b } = ByExpert::new(&factors.a.values()?, &factors.b.values()?, experts)?;
    // Flattened to a row and a column, the two have that sum as their product.
    let gram_a = a.matmul(&a.t()?)?.reshape((1, ()))?;
    let gram_b = b.t()?.matmul(&b)?.reshape(((), 1))?;

    let sum = compute.backend.sum(&gram_a.matmul(&gram_b)?)?;
    Ok(to_host(&sum)?[0])
}
