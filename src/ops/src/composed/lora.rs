//! The thin products of a LoRA branch, composed of a backend's own matrix product, dropout and add.

use candle_core::{Context, DType, Result, Tensor};

use crate::{
    Backend, Mask, Matrix,
    lora::{LoraExpansion, LoraGradient, LoraProjection},
};

fn dropped(backend: &(impl Backend + ?Sized), x: &Tensor, mask: Option<&Mask>) -> Result<Tensor> {
    mask.map_or(Ok(x.clone()), |mask| backend.dropout(x, mask))
}

pub fn lora_project(backend: &(impl Backend + ?Sized), job: &LoraProjection) -> Result<Tensor> {
    backend.matmul(&dropped(backend, job.x, job.mask)?, &job.factor.into(), job.scale, None)
}

pub fn lora_expand(
    backend: &(impl Backend + ?Sized),
    tokens: usize,
    dtype: DType,
    job: &LoraExpansion,
) -> Result<Tensor> {
    let mut y = job.bias.map(|bias| backend.repeat(&bias.to_dtype(dtype)?, tokens)).transpose()?;
    // A product adds itself to what is there at no cost, and a masked term does not, so those terms come first.
    for (term, mask) in job.terms.iter().filter_map(|term| Some((term, term.mask?))) {
        let own = backend.dropout(&backend.matmul(term.u, &Matrix::Dense(term.factor.t()?), 1.0, None)?, mask)?;
        y = Some(y.map_or(Ok(own.clone()), |y| backend.add(&y, &own))?);
    }
    let mut y = add_products(backend, job, y)?;
    for term in job.terms.iter().filter(|term| term.mask.is_none()) {
        y = Some(backend.matmul(term.u, &Matrix::Dense(term.factor.t()?), 1.0, y)?);
    }
    y.context("a linear layer needs a weight, a bias or an adapter")
}

/// Adds a job's base products to `y`.
pub fn add_products(
    backend: &(impl Backend + ?Sized),
    job: &LoraExpansion,
    y: Option<Tensor>,
) -> Result<Option<Tensor>> {
    job.products.iter().try_fold(y, |y, (x, weight)| backend.matmul(x, weight, 1.0, y).map(Some))
}

pub fn lora_gradient(backend: &(impl Backend + ?Sized), job: &LoraGradient) -> Result<()> {
    let x = dropped(backend, job.x, job.mask)?;
    // The product is taken the way round in which the sum is stored.
    let (left, right, sum) =
        if job.sum.is_contiguous() { (&x, job.u, job.sum.clone()) } else { (job.u, &x, job.sum.t()?) };
    backend.accumulate(&sum, &backend.matmul(&left.t()?, &right.into(), 1.0, None)?.to_dtype(DType::F32)?)
}
