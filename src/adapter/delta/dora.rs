//! DoRA: W′ = m ⊙ (W + s·B·A) / ‖W + s·B·A‖, with a magnitude m and a norm for each output.
//!
//! s stays at its initial value, and a slider multiplies the whole of W′ − W. No gradient flows through the norm.

use std::sync::{Mutex, OnceLock, PoisonError};

use candle_core::{DType, Tensor};

use super::{row_squares, values};
use crate::{
    error::Result,
    graph::{Context, Parameter},
    nn::{Delta, Factors, Merged, Site, Strength},
    ops::LowRank,
};

pub struct Dora {
    factors: Factors,
    magnitude: Parameter,
    initial: f32,
    base_squares: OnceLock<Tensor>,
    /// The norms, and the version of B that they are for.
    norms: Mutex<Option<(u64, Tensor)>>,
}

impl Dora {
    pub fn new(factors: Factors, magnitude: Parameter, initial: f32) -> Self {
        Self { factors, magnitude, initial, base_squares: OnceLock::new(), norms: Mutex::default() }
    }

    /// ‖Wᵢ + s·Bᵢ·A‖² = ‖Wᵢ‖² + Bᵢ·(2s·A·Wᵢᵀ + s²·A·Aᵀ·Bᵢᵀ), which needs nothing as large as W.
    fn norms(&self, weight: &Parameter, cx: &Context) -> Result<Tensor> {
        let mut kept = self.norms.lock().unwrap_or_else(PoisonError::into_inner);
        let version = self.factors.b.version();
        if let Some((_, norms)) = kept.as_ref().filter(|(kept, _)| *kept == version) {
            return Ok(norms.clone());
        }
        let squares = self.base_squares.get().cloned().map_or_else(|| row_squares(weight), Ok)?;
        let backend = &cx.compute().backend;
        let s = self.initial;
        let a = self.factors.a.values()?;
        let b = self.factors.b.values()?;
        let crossed = backend.matmul(&a.to_dtype(cx.compute().dtype)?, &weight.matrix()?.t()?, 2.0 * s, None)?;
        let gram = backend.matmul(&a, &(&a.t()?).into(), s * s, None)?;
        let terms = backend.matmul(&gram, &(&b.t()?).into(), 1.0, Some(crossed.to_dtype(DType::F32)?))?;
        let norms = ((terms.t()? * b)?.sum(1)? + self.base_squares.get_or_init(|| squares))?.sqrt()?;
        Ok(kept.insert((version, norms)).1.clone())
    }
}

impl Delta for Dora {
    /// With g = m / norm and x̃ the dropped input: (g − 1) ⊙ x̃·Wᵀ + g ⊙ s·x̃·Aᵀ·Bᵀ.
    fn difference(&self, site: &Site, strength: Strength, cx: &mut Context) -> Result<Tensor> {
        let dtype = site.x.dtype();
        let slider = f64::from(strength.scale / self.initial);
        let gain = (self.magnitude.tensor()? / self.norms(site.weight, cx)?)?;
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

    fn merged(&self, weight: &Tensor, _: Option<&Tensor>, scale: f32) -> Result<Merged> {
        let moved = self
            .factors
            .merged(weight, None, self.initial)?
            .weight
            .map_or(Ok(weight.clone()), |change| weight + change)?;
        let gain = (values(&self.magnitude, weight)?.unsqueeze(1)? / moved.sqr()?.sum_keepdim(1)?.sqrt()?)?;
        Ok(Merged::weight(((moved.broadcast_mul(&gain)? - weight)? * f64::from(scale / self.initial))?))
    }

    fn parameters(&self) -> Vec<Parameter> {
        [self.factors.parameters(), vec![self.magnitude.clone()]].concat()
    }
}
