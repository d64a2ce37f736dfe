//! Launches the kernels of gating.cuh.

use candle_core::{D, Result, Tensor};

use super::state::Fused;
use crate::{
    Glu,
    cuda::launch::{Span, arguments, int},
};

/// `Glu` in gating.cuh.
#[repr(C)]
struct GluArguments<'a> {
    x: Span<'a>,
    inner: i32,
    f: i32,
    is_clamped: i32,
    alpha: f32,
    limit: f32,
}

arguments!(GluArguments<'_>);

impl Fused {
    pub(super) fn launch_multiply(&self, a: &Tensor, b: Option<&Tensor>, factor: f32) -> Result<Tensor> {
        let (a, b, y) = (a.contiguous()?, b.map(Tensor::contiguous).transpose()?, self.output(a.shape(), self.dtype)?);
        let (size, width) = (a.elem_count(), a.dim(D::Minus1)?);
        let others = if b.as_ref().is_some_and(|b| b.shape() == a.shape()) { size } else { size / width };
        let (from, to) = (Span::new(&a, self.dtype, size)?, Span::new(&y, self.dtype, size)?);
        let b = Span::optional(b.as_ref(), self.dtype, others)?;
        // SAFETY: these are the parameters in gating.cuh, and b has a value for each element or for each row.
        unsafe { self.module.launch("multiply", [size / width, width, 1], &[&from, &b, &to, &int(width)?, &factor]) }?;
        Ok(y)
    }

    pub(super) fn launch_row_dots(&self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        let (a, b, (rows, width)) = (a.contiguous()?, b.contiguous()?, a.dims2()?);
        let y = self.output((rows, 1), self.dtype)?;
        let (span, to) = (|tensor| Span::new(tensor, self.dtype, rows * width), Span::new(&y, self.dtype, rows)?);
        // SAFETY: these are the parameters in gating.cuh, and both inputs have these rows.
        unsafe { self.module.launch("row_dots", [rows, 1, 1], &[&span(&a)?, &span(&b)?, &to, &int(width)?]) }?;
        Ok(y)
    }

    pub(super) fn launch_soft_cap(&self, x: &Tensor, cap: f32, dy: Option<&Tensor>) -> Result<Tensor> {
        let (x, dy, y) =
            (x.contiguous()?, dy.map(Tensor::contiguous).transpose()?, self.output(x.shape(), self.dtype)?);
        let span = |tensor| Span::optional(tensor, self.dtype, x.elem_count());
        let [from, dy, to] = [span(Some(&x))?, span(dy.as_ref())?, span(Some(&y))?];
        // SAFETY: these are the parameters in gating.cuh, and all have one size.
        unsafe { self.module.launch("soft_cap", [x.elem_count(), 1, 1], &[&from, &dy, &to, &cap]) }?;
        Ok(y)
    }

    /// The gated activation of `x`, or with `dy` the gradient of `x`.
    pub(super) fn launch_glu(&self, glu: Glu, x: &Tensor, dy: Option<&Tensor>) -> Result<Tensor> {
        let (x, dy, rows, inner) = (x.contiguous()?, dy.map(Tensor::contiguous).transpose()?, x.dim(0)?, x.dim(1)? / 2);
        let (f, is_clamped, alpha, limit) = match glu {
            Glu::Halves(f) => (f as i32, 0, 0.0, 0.0),
            Glu::Clamped { alpha, limit } => (0, 1, alpha, limit),
        };
        let from = Span::new(&x, self.dtype, rows * 2 * inner)?;
        let glu = GluArguments { x: from, inner: int(inner)?, f, is_clamped, alpha, limit };
        let y = self.output((rows, if dy.is_some() { 2 * inner } else { inner }), self.dtype)?;
        let (to, work) = (Span::new(&y, self.dtype, y.elem_count())?, [rows, inner, 1]);
        // SAFETY: these are the parameters in gating.cuh, and each tensor has these rows.
        unsafe {
            match &dy {
                Some(dy) => {
                    self.module.launch("glu_backward", work, &[&glu, &Span::new(dy, self.dtype, rows * inner)?, &to])
                }
                None => self.module.launch("glu", work, &[&glu, &to]),
            }
        }?;
        Ok(y)
    }
}
