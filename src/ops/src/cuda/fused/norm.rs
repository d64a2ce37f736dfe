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

    /// The elements in all its rows. A tensor of another size is not made of whole rows.
    fn size(&self) -> usize {
        self.rows as usize * self.width as usize
    }
}

impl Fused {
    /// The norm of `x`. Given `[residual, sum]`, it is the norm of `x + residual`, which is also written to `sum`.
    pub(super) fn launch_norm(&self, x: &Tensor, add: Option<[&Tensor; 2]>, weights: &NormWeights) -> Result<Tensor> {
        let (x, y, norm) = (x.contiguous()?, self.output(x.shape(), self.dtype)?, Norm::of(x, weights)?);
        let bias = Span::optional(weights.bias.as_ref(), DType::F32, norm.width as usize)?;
        let span = |tensor| Span::optional(tensor, self.dtype, norm.size());
        let (residual, sum) = (span(add.map(|add| add[0]))?, span(add.map(|add| add[1]))?);
        let (from, to) = (span(Some(&x))?, span(Some(&y))?);
        // SAFETY: these are the parameters in norm.cuh, and each tensor has the norm's rows.
        unsafe {
            self.module.launch("norm", [norm.rows as usize, 1, 1], &[&norm, &bias, &from, &residual, &sum, &to])
        }?;
        Ok(y)
    }

    pub(super) fn launch_norm_backward(
        &self,
        x: &Tensor,
        weights: &NormWeights,
        dy: &Tensor,
        earlier: Option<&Tensor>,
    ) -> Result<Tensor> {
        let (x, dy, earlier) = (x.contiguous()?, dy.contiguous()?, earlier.map(Tensor::contiguous).transpose()?);
        let (dx, norm) = (self.output(x.shape(), self.dtype)?, Norm::of(&x, weights)?);
        let span = |tensor| Span::optional(tensor, self.dtype, norm.size());
        let [x, dy, earlier, to] = [span(Some(&x))?, span(Some(&dy))?, span(earlier.as_ref())?, span(Some(&dx))?];
        // SAFETY: these are the parameters in norm.cuh, and each tensor has the norm's rows.
        unsafe { self.module.launch("norm_backward", [norm.rows as usize, 1, 1], &[&norm, &x, &dy, &earlier, &to]) }?;
        Ok(dx)
    }
}
