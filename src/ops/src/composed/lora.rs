//! The thin products of a LoRA branch, composed of a backend's own matrix product, dropout and add.

use candle_core::{DType, Result, Tensor, bail};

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
    for term in &job.terms {
        let factor = Matrix::Dense(term.factor.t()?);
        y = Some(match term.mask {
            None => backend.matmul(term.u, &factor, 1.0, y)?,
            Some(mask) => {
                let own = backend.dropout(&backend.matmul(term.u, &factor, 1.0, None)?, mask)?;
                y.map_or(Ok(own.clone()), |y| backend.add(&y, &own))?
            }
        });
    }
    let Some(y) = y else { bail!("an expansion needs a bias or a term") };
    Ok(y)
}

pub fn lora_gradient(backend: &(impl Backend + ?Sized), job: &LoraGradient) -> Result<()> {
    let x = dropped(backend, job.x, job.mask)?;
    // The product is taken the way round in which the sum is stored.
    let (left, right, sum) =
        if job.sum.is_contiguous() { (&x, job.u, job.sum.clone()) } else { (job.u, &x, job.sum.t()?) };
    backend.accumulate(&sum, &backend.matmul(&left.t()?, &right.into(), 1.0, None)?.to_dtype(DType::F32)?)
}
