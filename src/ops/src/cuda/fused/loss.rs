//! Launches the kernels of loss.cuh.

use candle_core::{DType, Result, Tensor};

use super::state::Fused;
use crate::cuda::launch::{Span, int};

impl Fused {
    /// With a `weight`, the gradient is written over the logits.
    pub(super) fn launch_cross_entropy(
        &self,
        logits: &Tensor,
        targets: &Tensor,
        weight: Option<f32>,
    ) -> Result<(Tensor, Option<Tensor>)> {
        let (logits, (rows, width)) = (logits.contiguous()?, logits.dims2()?);
        let losses = self.output(rows, DType::F32)?;
        let (values, to) = (Span::new(&logits, self.dtype, rows * width)?, Span::new(&losses, DType::F32, rows)?);
        let (targets, width, work) = (Span::new(targets, DType::U32, rows)?, int(width)?, [rows, 1, 1]);
        // SAFETY: these are the parameters in loss.cuh, and the kernels check each target against the width.
        unsafe {
            match weight {
                Some(weight) => {
                    self.module.launch("cross_entropy_gradient", work, &[&values, &targets, &to, &width, &weight])
                }
                None => self.module.launch("cross_entropy", work, &[&values, &targets, &to, &width]),
            }
        }?;
        Ok((losses, weight.map(|_| logits)))
    }
}
