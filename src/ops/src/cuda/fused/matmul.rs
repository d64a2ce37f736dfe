//! The matmul by cuBLAS, which accumulates into its result in the same pass.

use candle_core::{Result, Tensor, bail};

use super::state::Fused;
use crate::cuda::{
    driver,
    launch::{Gemm, Span, int, is_dense},
};

impl Fused {
    /// `accumulator + scale·a·b`, in the storage of `accumulator` if that is given.
    pub(super) fn launch_gemm(
        &self,
        a: &Tensor,
        b: &Tensor,
        scale: f32,
        accumulator: Option<Tensor>,
    ) -> Result<Tensor> {
        let ((m, k), (depth, n)) = (a.dims2()?, b.dims2()?);
        if depth != k || accumulator.as_ref().is_some_and(|accumulator| accumulator.dims() != [m, n]) {
            bail!("cannot multiply [{m}, {k}] by [{depth}, {n}]");
        }
        let dense = |x: &Tensor| if is_dense(x) { Ok(x.clone()) } else { x.contiguous() };
        let (a, b) = (dense(a)?, dense(b)?);
        let keep = if accumulator.is_some() { 1.0 } else { 0.0 };
        let c = accumulator.map_or_else(|| self.output((m, n), self.dtype), |accumulator| accumulator.contiguous())?;
        let gemm = Gemm {
            dtype: self.dtype,
            size: [int(m)?, int(k)?, int(n)?],
            a: (Span::matrix(&a, self.dtype)?, !a.is_contiguous()),
            b: (Span::matrix(&b, self.dtype)?, !b.is_contiguous()),
            c: Span::new(&c, self.dtype, m * n)?,
            scale,
            keep,
        };
        // SAFETY: the sizes are the tensors' own.
        unsafe { driver::gemm(&self.device, &gemm) }?;
        Ok(c)
    }
}
