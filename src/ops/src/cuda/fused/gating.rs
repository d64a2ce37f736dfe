//! Launches the kernels of gating.cuh: element-wise products, soft-capping, and gated activations.

use candle_core::{D, Result, Tensor};

use super::state::Fused;
use crate::{
    Glu,
    cuda::launch::{Span, arguments, int},
};

/// `Glu` in gating.cuh.
#[repr(C)]
struct GluArguments<'a> {
    /// `[rows, 2 · inner]`
    x: Span<'a>,
    inner: i32,
    /// The activation's number. It is not read if `is_clamped` is 1, and `alpha` and `limit` are read only then.
    f: i32,
    is_clamped: i32,
    alpha: f32,
    limit: f32,
}

arguments!(GluArguments<'_>);

impl Fused {
    /// `factor · a ⊙ b`, where `b` is absent, has the shape of `a`, or has one value for each row.
    pub(super) fn launch_multiply(&self, a: &Tensor, b: Option<&Tensor>, factor: f32) -> Result<Tensor> {
        let a = a.contiguous()?;
        let b = b.map(Tensor::contiguous).transpose()?;
        let y = self.output(a.shape(), self.dtype)?;
        let size = a.elem_count();
        let width = a.dim(D::Minus1)?;
        let rows = size / width;
        let is_elementwise = b.as_ref().is_some_and(|b| b.shape() == a.shape());
        let b_size = if is_elementwise { size } else { rows };

        let from = Span::new(&a, self.dtype, size)?;
        let to = Span::new(&y, self.dtype, size)?;
        let b = Span::optional(b.as_ref(), self.dtype, b_size)?;
        // SAFETY: these are the parameters in gating.cuh, and b has a value for each element or for each row.
        unsafe { self.module.launch("multiply", [rows, width, 1], &[&from, &b, &to, &int(width)?, &factor]) }?;
        Ok(y)
    }

    pub(super) fn launch_row_dots(&self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        let a = a.contiguous()?;
        let b = b.contiguous()?;
        let (rows, width) = a.dims2()?;
        let y = self.output((rows, 1), self.dtype)?;

        let a = Span::new(&a, self.dtype, rows * width)?;
        let b = Span::new(&b, self.dtype, rows * width)?;
        let to = Span::new(&y, self.dtype, rows)?;
        // SAFETY: these are the parameters in gating.cuh, and both inputs have these rows.
        unsafe { self.module.launch("row_dots", [rows, 1, 1], &[&a, &b, &to, &int(width)?]) }?;
        Ok(y)
    }

    /// `cap · tanh(x / cap)`, or with `dy` the gradient of `x` in that.
    pub(super) fn launch_soft_cap(&self, x: &Tensor, cap: f32, dy: Option<&Tensor>) -> Result<Tensor> {
        let x = x.contiguous()?;
        let dy = dy.map(Tensor::contiguous).transpose()?;
        let y = self.output(x.shape(), self.dtype)?;
        let size = x.elem_count();

        let from = Span::new(&x, self.dtype, size)?;
        let dy = Span::optional(dy.as_ref(), self.dtype, size)?;
        let to = Span::new(&y, self.dtype, size)?;
        // SAFETY: these are the parameters in gating.cuh, and all have one size.
        unsafe { self.module.launch("soft_cap", [size, 1, 1], &[&from, &dy, &to, &cap]) }?;
        Ok(y)
    }

    fn glu_arguments<'a>(&self, glu: Glu, x: &'a Tensor) -> Result<GluArguments<'a>> {
        let inner = x.dim(1)? / 2;
        let x = Span::new(x, self.dtype, x.dim(0)? * 2 * inner)?;
        let inner = int(inner)?;
        Ok(match glu {
            Glu::Halves(f) => GluArguments { x, inner, f: f as i32, is_clamped: 0, alpha: 0.0, limit: 0.0 },
            Glu::Clamped { alpha, limit } => GluArguments { x, inner, f: 0, is_clamped: 1, alpha, limit },
        })
    }

    pub(super) fn launch_glu(&self, glu: Glu, x: &Tensor) -> Result<Tensor> {
        let x = x.contiguous()?;
        let rows = x.dim(0)?;
        let inner = x.dim(1)? / 2;
        let glu = self.glu_arguments(glu, &x)?;
        let y = self.output((rows, inner), self.dtype)?;

        let to = Span::whole(&y, self.dtype)?;
        // SAFETY: these are the parameters in gating.cuh, and each tensor has these rows.
        unsafe { self.module.launch("glu", [rows, inner, 1], &[&glu, &to]) }?;
        Ok(y)
    }

    pub(super) fn launch_glu_backward(&self, glu: Glu, x: &Tensor, dy: &Tensor) -> Result<Tensor> {
        let x = x.contiguous()?;
        let dy = dy.contiguous()?;
        let rows = x.dim(0)?;
        let inner = x.dim(1)? / 2;
        let glu = self.glu_arguments(glu, &x)?;
        let dx = self.output((rows, 2 * inner), self.dtype)?;

        let dy = Span::new(&dy, self.dtype, rows * inner)?;
        let to = Span::whole(&dx, self.dtype)?;
        // SAFETY: these are the parameters in gating.cuh, and each tensor has these rows.
        unsafe { self.module.launch("glu_backward", [rows, inner, 1], &[&glu, &dy, &to]) }?;
        Ok(dx)
    }
}
