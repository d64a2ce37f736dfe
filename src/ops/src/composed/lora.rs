//! The three products of a LoRA branch, composed of a backend's own matmul, dropout and add.

use candle_core::{Context, DType, Result, Tensor};

use crate::{
    Backend, Mask, Matrix,
    lora::{LoraExpansion, LoraGradient, LoraProjection, LoraTerm},
};

pub const NOTHING_TO_EXPAND: &str = "a linear layer needs a weight, a bias or an adapter";

fn dropped(backend: &(impl Backend + ?Sized), x: &Tensor, mask: Option<&Mask>) -> Result<Tensor> {
    match mask {
        Some(mask) => backend.dropout(x, mask),
        None => Ok(x.clone()),
    }
}

/// u = scale · dropout(x)·factor
pub fn project(backend: &(impl Backend + ?Sized), job: &LoraProjection) -> Result<Tensor> {
    let x = dropped(backend, job.x, job.mask)?;
    backend.matmul(&x, &job.factor.into(), job.scale, None)
}

/// `accumulator + u·factorᵀ`, without the term's dropout.
fn term_product(backend: &(impl Backend + ?Sized), term: &LoraTerm, accumulator: Option<Tensor>) -> Result<Tensor> {
    backend.matmul(term.u, &Matrix::Dense(term.factor.t()?), 1.0, accumulator)
}

/// bias + Σ x·weight + Σ dropout(u·factorᵀ), as `[tokens, width]`.
pub fn expand(backend: &(impl Backend + ?Sized), tokens: usize, dtype: DType, job: &LoraExpansion) -> Result<Tensor> {
    let mut y = None;
    if let Some(bias) = job.bias {
        y = Some(backend.repeat(&bias.to_dtype(dtype)?, tokens)?);
    }

    // A matmul accumulates into `y` at no cost. A term with dropout cannot, so those terms come first.
    for term in &job.terms {
        let Some(mask) = term.mask else { continue };
        let part = backend.dropout(&term_product(backend, term, None)?, mask)?;
        y = match y {
            Some(sum) => Some(backend.add(&sum, &part)?),
            None => Some(part),
        };
    }

    y = add_products(backend, job, y)?;
    for term in &job.terms {
        if term.mask.is_none() {
            y = Some(term_product(backend, term, y)?);
        }
    }
    y.context(NOTHING_TO_EXPAND)
}

/// Adds the matmuls of a job's base layers to `y`.
pub fn add_products(
    backend: &(impl Backend + ?Sized),
    job: &LoraExpansion,
    mut y: Option<Tensor>,
) -> Result<Option<Tensor>> {
    for (x, weight) in &job.products {
        y = Some(backend.matmul(x, weight, 1.0, y)?);
    }
    Ok(y)
}

/// sum += dropout(x)ᵀ·u
pub fn add_gradient(backend: &(impl Backend + ?Sized), job: &LoraGradient) -> Result<()> {
    let x = dropped(backend, job.x, job.mask)?;
    // The product is taken the way round in which the sum is stored.
    if job.sum.is_contiguous() {
        accumulate_product(backend, &job.sum, &x, job.u)
    } else {
        accumulate_product(backend, &job.sum.t()?, job.u, &x)
    }
}

/// `sum += leftᵀ·right`
fn accumulate_product(backend: &(impl Backend + ?Sized), sum: &Tensor, left: &Tensor, right: &Tensor) -> Result<()> {
    let product = backend.matmul(&left.t()?, &right.into(), 1.0, None)?;
    backend.accumulate(sum, &product.to_dtype(DType::F32)?)
}
