//! RMS and layer normalisation.

use candle_core::{DType, Tensor};

use super::Tape;
use crate::error::Result;

#[derive(Clone, Copy, Debug)]
pub struct NormSpec {
    pub epsilon: f32,
    /// Subtract the mean first, as layer norm does.
    pub centred: bool,
}

impl Tape {
    /// y = x / √(mean(x²) + ε) · weight, over each run of `weight`'s length: a whole row, or one head of it.
    pub fn norm(&mut self, x: &Tensor, weight: &Tensor, spec: NormSpec) -> Result<Tensor> {
        let kernels = self.kernels;
        let (x, to_x) = self.input(x);
        let (weight, to_weight) = self.input(weight);
        let y = kernels.norm(&x, &weight, spec)?;
        self.output(y, to_x.wanted() || to_weight.wanted(), move |dy, gradients| {
            if to_weight.wanted() {
                let unit = kernels.norm(&x, &weight.ones_like()?.contiguous()?, spec)?;
                let terms = unit.to_dtype(DType::F32)?.mul(&dy.to_dtype(DType::F32)?)?;
                let sums = gradients.column_sums(&terms.reshape(((), weight.elem_count()))?)?;
                gradients.add(to_weight, || Ok(sums))?;
            }
            gradients.add(to_x, || kernels.norm_backward(&x, &weight, spec, &dy))
        })
    }
}
