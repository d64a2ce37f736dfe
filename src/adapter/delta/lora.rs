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
    fn difference(&self, site: &TargetModule, strength: AdapterScale, cx: &mut Context) -> Result<Tensor> {
        let term = self.term(site.x, strength, cx)?;
        cx.tape.linear(site.x, None, None, vec![term])
    }

    fn factors(&self) -> Option<&Factors> {
        Some(self)
    }

    fn merged(&self, weight: &Tensor, _: Option<&Tensor>, scale: f32) -> Result<Merged> {
        let (a, b) = (values_beside(&self.a, weight)?, (values_beside(&self.b, weight)? * f64::from(scale))?);
        Ok(Merged::weight(match *weight.dims() {
            [experts, _, _] => by_expert(&a, &b, experts).and_then(|[a, b]| b.matmul(&a))?,
            _ => b.matmul(&a)?,
        }))
    }

    fn parameters(&self) -> Vec<Parameter> {
        vec![self.a.clone(), self.b.clone()]
    }
}

/// The factors of a layer of experts as `[experts, rank, in]` and `[experts, out, rank]`.
fn by_expert(a: &Tensor, b: &Tensor, experts: usize) -> candle_core::Result<[Tensor; 2]> {
    Ok([a.reshape((experts, (), a.dim(1)?))?, b.reshape((b.dim(0)?, (), experts))?.permute((2, 0, 1))?.contiguous()?])
}

/// ‖B·A‖² = Σ (BᵀB ⊙ A·Aᵀ), summed over the experts. That needs only `[rank, rank]` matrices.
pub fn squared_product(factors: &Factors, experts: usize, compute: &Compute) -> Result<f32> {
    let [a, b] = by_expert(&factors.a.values()?, &factors.b.values()?, experts)?;
    let of_a = a.matmul(&a.t()?)?.reshape((1, ()))?;
    let of_b = b.t()?.matmul(&b)?.reshape(((), 1))?;
    Ok(to_host(&compute.backend.sum(&of_a.matmul(&of_b)?)?)?[0])
}
