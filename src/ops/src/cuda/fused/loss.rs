//! Launches the kernels of loss.cuh and divergence.cuh.

use candle_core::{DType, Result, Tensor};

use super::state::Fused;
use crate::{
    Divergence,
    cuda::launch::{Span, arguments, int},
};

/// `Divergence` in divergence.cuh.
#[repr(C)]
struct DivergenceProblem<'a> {
    teacher: Span<'a>,
    width: i32,
    beta: f32,
    student_weight: f32,
}

arguments!(DivergenceProblem<'_>);

impl Fused {
    /// Each row's loss. With a `weight`, it also gives that times the gradient, which is written over the logits.
    pub(super) fn launch_cross_entropy(
        &self,
        logits: &Tensor,
        targets: &Tensor,
        weight: Option<f32>,
    ) -> Result<(Tensor, Option<Tensor>)> {
        let logits = logits.contiguous()?;
        let (rows, width) = logits.dims2()?;
        let losses = self.output(rows, DType::F32)?;

        let values = Span::whole(&logits, self.dtype)?;
        let to = Span::whole(&losses, DType::F32)?;
        let targets = Span::new(targets, DType::U32, rows)?;
        let width = int(width)?;
        let work = [rows, 1, 1];
        // SAFETY: these are the parameters in loss.cuh, and the kernels check each target against the width.
        unsafe {
            match weight {
                Some(weight) => {
                    self.module.launch("cross_entropy_gradient", work, &[&values, &targets, &to, &width, &weight])
                }
                None => self.module.launch("cross_entropy", work, &[&values, &targets, &to, &width]),
            }
        }?;

        let gradient = if weight.is_some() { Some(logits) } else { None };
        Ok((losses, gradient))
    }

    /// Each row's divergence from the teacher's. With a `weight`, it also gives the gradient, as above.
    pub(super) fn launch_divergence(
        &self,
        logits: &Tensor,
        teacher_logits: &Tensor,
        divergence: Divergence,
        weight: Option<f32>,
    ) -> Result<(Tensor, Option<Tensor>)> {
        let logits = logits.contiguous()?;
        let teacher_logits = teacher_logits.contiguous()?;
        let (rows, width) = logits.dims2()?;
        let losses = self.output(rows, DType::F32)?;

        let problem = DivergenceProblem {
            teacher: Span::new(&teacher_logits, self.dtype, rows * width)?,
            width: int(width)?,
            beta: divergence.beta,
            student_weight: divergence.student_weight(),
        };
        let values = Span::whole(&logits, self.dtype)?;
        let to = Span::whole(&losses, DType::F32)?;
        let work = [rows, 1, 1];
        // SAFETY: these are the parameters in divergence.cuh, and both logits have the problem's sizes.
        unsafe {
            match weight {
                Some(weight) => self.module.launch("divergence_gradient", work, &[&problem, &values, &to, &weight]),
                None => self.module.launch("divergence", work, &[&problem, &values, &to]),
            }
        }?;

        let gradient = if weight.is_some() { Some(logits) } else { None };
        Ok((losses, gradient))
    }
}
