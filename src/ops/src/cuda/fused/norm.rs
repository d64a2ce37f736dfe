//! Launches the kernels of norm.cuh.

use candle_core::{DType, Result, Tensor};

use super::state::Fused;
use crate::{
    NormWeights,
    cuda::launch::{Span, arguments, int},
};

/// `Norm` in norm.cuh.
#[repr(C)]
struct Norm<'a> {
    weight: Span<'a>,
    rows: i32,
    width: i32,
    epsilon: f32,
    /// What is added to each weight to give the gain.
    gain_offset: f32,
    is_centred: i32,
}

arguments!(Norm<'_>);

impl<'a> Norm<'a> {
    /// The norm of `x`, whose rows are as long as the weight.
    fn of(x: &Tensor, norm: &'a NormWeights) -> Result<Self> {
        let width = norm.weight.elem_count();
        Ok(Self {
            weight: Span::new(&norm.weight, DType::F32, width)?,
            rows: int(x.elem_count() / width.max(1))?,
            width: int(width)?,
            epsilon: norm.spec.epsilon,
            gain_offset: if norm.spec.adds_one { 1.0 } else { 0.0 },
            is_centred: norm.spec.centred.into(),
        })
    }

    /// The elements in all its rows. If `x` is not made of whole rows it has more, and `Span::new` then refuses it.
    fn size(&self) -> usize {
        self.rows as usize * self.width as usize
    }
}

/// A residual that is added to a norm's input first, and the tensor that this sum is written to.
#[derive(Clone, Copy)]
pub struct ResidualAdd<'a> {
    pub residual: &'a Tensor,
    pub sum: &'a Tensor,
}

impl Fused {
    /// The norm of `x`, or with `add` that of `x + residual`.
    pub(super) fn launch_norm(&self, x: &Tensor, add: Option<ResidualAdd>, weights: &NormWeights) -> Result<Tensor> {
        let x = x.contiguous()?;
        let y = self.output(x.shape(), self.dtype)?;

        let norm = Norm::of(&x, weights)?;
        let bias = Span::optional(weights.bias.as_ref(), DType::F32, norm.width as usize)?;
        let residual = Span::optional(add.map(|add| add.residual), self.dtype, norm.size())?;
        let sum = Span::optional(add.map(|add| add.sum), self.dtype, norm.size())?;
        let from = Span::new(&x, self.dtype, norm.size())?;
        let to = Span::new(&y, self.dtype, norm.size())?;
        // SAFETY: these are the parameters in norm.cuh, and each tensor has the norm's rows.
        unsafe {
            self.module.launch("norm", [norm.rows as usize, 1, 1], &[&norm, &bias, &from, &residual, &sum, &to])
        }?;
        Ok(y)
    }

    /// The gradient of `x`, plus any gradient that `x` has had `earlier`.
    pub(super) fn launch_norm_backward(
        &self,
        x: &Tensor,
        weights: &NormWeights,
        dy: &Tensor,
        earlier: Option<&Tensor>,
    ) -> Result<Tensor> {
        let x = x.contiguous()?;
        let dy = dy.contiguous()?;
        let earlier = earlier.map(Tensor::contiguous).transpose()?;
        let dx = self.output(x.shape(), self.dtype)?;

        let norm = Norm::of(&x, weights)?;
        let x = Span::new(&x, self.dtype, norm.size())?;
        let dy = Span::new(&dy, self.dtype, norm.size())?;
        let earlier = Span::optional(earlier.as_ref(), self.dtype, norm.size())?;
        let to = Span::new(&dx, self.dtype, norm.size())?;
        // SAFETY: these are the parameters in norm.cuh, and each tensor has the norm's rows.
        unsafe { self.module.launch("norm_backward", [norm.rows as usize, 1, 1], &[&norm, &x, &dy, &earlier, &to]) }?;
        Ok(dx)
    }
}
