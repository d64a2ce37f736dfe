//! Implements DoRA: W′ = m ⊙ (W + s·B·A) / ‖W + s·B·A‖, with a magnitude m and a norm for each output.
//!
//! s stays at its initial value, and a slider multiplies the whole of W′ − W. No gradient flows through the norm.

use std::sync::{Mutex, OnceLock, PoisonError};

use candle_core::{DType, Tensor};

use super::tensors::values_beside;
use crate::{
    error::Result,
    graph::{Context, Parameter},
    nn::{AdapterScale, Delta, Factors, Merged, TargetModule},
    ops::{Compute, LowRank, get_or_try_init, to_host},
};

/// A DoRA on one linear layer.
pub struct Dora {
    factors: Factors,
    /// m, `[out]`.
    magnitude: Parameter,
    /// s, the scale at load time.
    initial_scale: f32,
    /// ‖Wᵢ‖², `[out]`. It is computed once, since W is frozen.
    base_squared_norms: OnceLock<Tensor>,
    /// The cached result of [`Self::norms`], with the version of B that it was computed for.
    norms: Mutex<Option<(u64, Tensor)>>,
}

impl Dora {
    pub fn new(factors: Factors, magnitude: Parameter, initial_scale: f32) -> Self {
        Self { factors, magnitude, initial_scale, base_squared_norms: OnceLock::new(), norms: Mutex::default() }
    }

    fn base_squared_norms(&self, weight: &Parameter, compute: &Compute) -> Result<&Tensor> {
        get_or_try_init(&self.base_squared_norms, || Ok(compute.backend.squared_row_norms(&weight.matrix()?)?))
    }

    /// The row norms of W + s·B·A, `[out]`.
    ///
    /// They come from ‖Wᵢ + s·Bᵢ·A‖² = ‖Wᵢ‖² + Bᵢ·(2s·A·Wᵢᵀ + s²·A·Aᵀ·Bᵢᵀ), which needs no temporary as large as W.
    fn norms(&self, weight: &Parameter, compute: &Compute) -> Result<Tensor> {
        let mut cached = self.norms.lock().unwrap_or_else(PoisonError::into_inner);
        let version = self.factors.b.version();
        if let Some((_, norms)) = cached.as_ref().filter(|(cached_version, _)| *cached_version == version) {
            return Ok(norms.clone());
        }
        let backend = &compute.backend;
        let s = self.initial_scale;
        let a = self.factors.a.values()?;
        let b = self.factors.b.values()?;
        let cross_term = backend.matmul(&a.to_dtype(compute.dtype)?, &weight.matrix()?.t()?, 2.0 * s, None)?;
        let gram = backend.matmul(&a, &(&a.t()?).into(), s * s, None)?;
        let terms = backend.matmul(&gram, &(&b.t()?).into(), 1.0, Some(cross_term.to_dtype(DType::F32)?))?;
        let norms = ((terms.t()? * b)?.sum(1)? + self.base_squared_norms(weight, compute)?)?.sqrt()?;
        Ok(cached.insert((version, norms)).1.clone())
    }
}

impl Delta for Dora {
    /// With g = m / norm and x̃ the dropped input: (g − 1) ⊙ x̃·Wᵀ + g ⊙ s·x̃·Aᵀ·Bᵀ.
    fn difference(&self, site: &TargetModule, strength: AdapterScale, cx: &mut Context) -> Result<Tensor> {
        let dtype = site.x.dtype();
        let slider = f64::from(strength.scale / self.initial_scale);
        let gain = (self.magnitude.tensor()? / self.norms(site.weight, cx.compute())?)?;
        let (x, unbiased) = match (cx.mask(site.x, strength.dropout)?, site.bias) {
            (Some(mask), _) => {
                let x = cx.tape.dropout(site.x, mask)?;
                (x.clone(), cx.tape.linear(&x, Some(&site.weight.matrix()?), None, Vec::new())?)
            }
            (None, Some(bias)) => (site.x.clone(), site.base.broadcast_sub(&bias.tensor()?.to_dtype(dtype)?)?),
            (None, None) => (site.x.clone(), site.base.clone()),
        };
        // The gain goes into B, which is far smaller than the output.
        let b = self.factors.b.tensor()?.broadcast_mul(&gain.unsqueeze(1)?)?;
        let term = LowRank { a: self.factors.a.operand()?, b, scale: strength.scale, mask: None };
        let low_rank = cx.tape.linear(&x, None, None, vec![term])?;
        let rescaled = gain.affine(slider, -slider)?;
        let rescaled = cx.tape.scale_columns(&unbiased, &rescaled)?;
        cx.tape.add(&rescaled, &low_rank)
    }

    /// With n the norm of a row of W + s·B·A, g = m / n and q = ‖s·Bᵢ·A‖², that row changes by
    /// (g − 1)²·n² + (g − 1)·(n² − ‖Wᵢ‖² + q) + q.
    fn squared_change(&self, weight: &Parameter, scale: f32, compute: &Compute) -> Result<Option<f32>> {
        let a = self.factors.a.values()?;
        let b = (self.factors.b.values()? * f64::from(self.initial_scale))?;
        let low_rank = to_host(&(b.matmul(&a.matmul(&a.t()?)?)? * &b)?.sum(1)?)?;
        let norms = to_host(&self.norms(weight, compute)?)?;
        // In training they are a view of the optimiser's buffer, all of which candle would transfer.
        let magnitudes = to_host(&self.magnitude.values()?.force_contiguous()?)?;
        let base = to_host(self.base_squared_norms(weight, compute)?)?;
        let mut sum = 0.0;
        for (row, q) in low_rank.into_iter().enumerate() {
            let squared = norms[row].powi(2);
            let gain = magnitudes[row] / norms[row] - 1.0;
            sum += gain.powi(2) * squared + gain * (squared - base[row] + q) + q;
        }
        Ok(Some(sum.max(0.0) * (scale / self.initial_scale).powi(2)))
    }

    fn merged(&self, weight: &Tensor, _: Option<&Tensor>, scale: f32) -> Result<Merged> {
        let adapted = self
            .factors
            .merged(weight, None, self.initial_scale)?
            .weight
            .map_or(Ok(weight.clone()), |change| weight + change)?;
        let gain = (values_beside(&self.magnitude, weight)?.unsqueeze(1)? / adapted.sqr()?.sum_keepdim(1)?.sqrt()?)?;
        Ok(Merged::weight(((adapted.broadcast_mul(&gain)? - weight)? * f64::from(scale / self.initial_scale))?))
    }

    fn parameters(&self) -> Vec<Parameter> {
        [self.factors.parameters(), vec![self.magnitude.clone()]].concat()
    }
}
