//! Implements DoRA: W′ = m ⊙ (W + s·B·A) / ‖W + s·B·A‖, with a magnitude m and a norm for each output.
//!
//! W is the frozen `[out, in]` weight, and A `[rank, in]` and B `[out, rank]` are LoRA's factors. Their scale s stays
//! at its initial value. The slider is the adapter's current scale over s, and multiplies the whole of W′ − W. No
//! gradient flows through the norm.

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
    cached_norms: Mutex<Option<CachedNorms>>,
}

/// A result of [`Dora::norms`].
struct CachedNorms {
    /// The version of B that it was computed for.
    version: u64,
    norms: Tensor,
}

impl Dora {
    pub fn new(factors: Factors, magnitude: Parameter, initial_scale: f32) -> Self {
        Self { factors, magnitude, initial_scale, base_squared_norms: OnceLock::new(), cached_norms: Mutex::default() }
    }

    fn base_squared_norms(&self, weight: &Parameter, compute: &Compute) -> Result<&Tensor> {
        get_or_try_init(&self.base_squared_norms, || Ok(compute.backend.squared_row_norms(&weight.matrix()?)?))
    }

    /// The row norms of W + s·B·A, `[out]`.
    ///
    /// They come from ‖Wᵢ + s·Bᵢ·A‖² = ‖Wᵢ‖² + Bᵢ·(2s·A·Wᵢᵀ + s²·A·Aᵀ·Bᵢᵀ), which needs no temporary as large as W.
    fn norms(&self, weight: &Parameter, compute: &Compute) -> Result<Tensor> {
        let mut cache = self.cached_norms.lock().unwrap_or_else(PoisonError::into_inner);
        // An update changes A and B together, so B's version stands for both.
        let version = self.factors.b.version();
        if let Some(cached) = cache.as_ref()
            && cached.version == version
        {
            return Ok(cached.norms.clone());
        }

        let backend = &compute.backend;
        let s = self.initial_scale;
        let a = self.factors.a.values()?;
        let b = self.factors.b.values()?;
        // These are 2s·A·Wᵀ and s²·A·Aᵀ. `matmul` takes two operands, a scale, and anything to add the product to.
        let cross_term = backend.matmul(&a.to_dtype(compute.dtype)?, &weight.matrix()?.t()?, 2.0 * s, None)?;
        let gram = backend.matmul(&a, &(&a.t()?).into(), s * s, None)?;
        // `[rank, out]`: its column i is the bracket in the formula.
        let brackets = backend.matmul(&gram, &(&b.t()?).into(), 1.0, Some(cross_term.to_dtype(DType::F32)?))?;

        // Bᵢ times its bracket, for every row at once.
        let added_squares = (brackets.t()? * b)?.sum(1)?;
        let squared_norms = (added_squares + self.base_squared_norms(weight, compute)?)?;
        let norms = squared_norms.sqrt()?;
        *cache = Some(CachedNorms { version, norms: norms.clone() });
        Ok(norms)
    }
}

impl Delta for Dora {
    /// What the adapter adds to the layer's output. With the gain g = m / norm and x̃ the input after dropout, it is
    /// the slider times (g − 1) ⊙ x̃·Wᵀ + g ⊙ s·x̃·Aᵀ·Bᵀ.
    fn difference(&self, target: &TargetModule, scaling: AdapterScale, cx: &mut Context) -> Result<Tensor> {
        let slider = f64::from(scaling.scale / self.initial_scale);
        let gain = (self.magnitude.tensor()? / self.norms(target.weight, cx.compute())?)?;

        // Without dropout, x̃·Wᵀ is the base's output less its bias, and needs no second product.
        let mut dropped = target.x.clone();
        let frozen_product = if let Some(mask) = cx.mask(target.x, scaling.dropout)? {
            dropped = cx.tape.dropout(target.x, mask)?;
            cx.tape.linear(&dropped, Some(&target.weight.matrix()?), None, Vec::new())?
        } else if let Some(bias) = target.bias {
            target.base.broadcast_sub(&bias.tensor()?.to_dtype(target.x.dtype())?)?
        } else {
            target.base.clone()
        };

        // The gain goes into B, which is far smaller than the output. The term's scale is slider · s.
        let b = self.factors.b.tensor()?.broadcast_mul(&gain.unsqueeze(1)?)?;
        let term = LowRank { a: self.factors.a.operand()?, b, scale: scaling.scale, mask: None };
        // With no weight and no bias, `linear` gives the low-rank term alone.
        let low_rank = cx.tape.linear(&dropped, None, None, vec![term])?;

        // slider · (g − 1)
        let column_scales = gain.affine(slider, -slider)?;
        let rescaled = cx.tape.scale_columns(&frozen_product, &column_scales)?;
        cx.tape.add(&rescaled, &low_rank)
    }

    /// ‖ΔW‖² at this scale, which is summed by rows so that ΔW is never made.
    ///
    /// With n the norm of a row of W + s·B·A, g = m / n and q = ‖s·Bᵢ·A‖², the squared length of that row's change
    /// is (g − 1)²·n² + (g − 1)·(n² − ‖Wᵢ‖² + q) + q.
    fn squared_change(&self, weight: &Parameter, scale: f32, compute: &Compute) -> Result<Option<f32>> {
        let a = self.factors.a.values()?;
        let b = (self.factors.b.values()? * f64::from(self.initial_scale))?;
        let gram = a.matmul(&a.t()?)?;
        let low_rank_squares = to_host(&(b.matmul(&gram)? * &b)?.sum(1)?)?;
        let norms = to_host(&self.norms(weight, compute)?)?;
        // In training the magnitudes are a view of the optimiser's buffer, all of which candle would transfer.
        let magnitudes = to_host(&self.magnitude.values()?.force_contiguous()?)?;
        let base_squares = to_host(self.base_squared_norms(weight, compute)?)?;

        let mut sum = 0.0;
        for (row, q) in low_rank_squares.into_iter().enumerate() {
            let squared_norm = norms[row].powi(2);
            let gain_less_one = magnitudes[row] / norms[row] - 1.0;
            sum += gain_less_one.powi(2) * squared_norm + gain_less_one * (squared_norm - base_squares[row] + q) + q;
        }

        let slider = scale / self.initial_scale;
        // Rounding may leave the sum just below 0.
        Ok(Some(sum.max(0.0) * slider.powi(2)))
    }

    fn merged(&self, weight: &Tensor, _: Option<&Tensor>, scale: f32) -> Result<Merged> {
        let adapted = match self.factors.merged(weight, None, self.initial_scale)?.weight_change {
            Some(low_rank) => (weight + low_rank)?,
            None => weight.clone(),
        };

        let magnitude = values_beside(&self.magnitude, weight)?.unsqueeze(1)?;
        let norms = adapted.sqr()?.sum_keepdim(1)?.sqrt()?;
        let gain = (magnitude / norms)?;

        let change = (adapted.broadcast_mul(&gain)? - weight)?;
        let slider = f64::from(scale / self.initial_scale);
        Ok(Merged::of_weight_change((change * slider)?))
    }

    fn parameters(&self) -> Vec<Parameter> {
        let mut parameters = self.factors.parameters();
        parameters.push(self.magnitude.clone());
        parameters
    }
}
