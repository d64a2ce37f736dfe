//! Launches the kernels that treat a tensor as a flat list: activations, adds, sums and AdamW.

use candle_core::{DType, Result, Tensor};

use super::state::Fused;
use crate::{
    Activation, AdamStep, Moments,
    cuda::launch::{Span, arguments},
};

/// `AdamStep` in optimizer.cuh.
#[repr(C)]
struct AdamArguments {
    decayed: u64,
    /// Its nine floats, in order.
    factors: [f32; 9],
}

arguments!(AdamArguments);

impl Fused {
    pub(super) fn launch_add(&self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        let (a, b, y) = (a.contiguous()?, b.contiguous()?, self.output(a.shape(), self.dtype)?);
        let span = |tensor| Span::new(tensor, self.dtype, y.elem_count());
        // SAFETY: these are the parameters in rows.cuh, and all have one size.
        unsafe { self.module.launch("add", [y.elem_count(), 1, 1], &[&span(&a)?, &span(&b)?, &span(&y)?]) }?;
        Ok(y)
    }

    pub(super) fn launch_activation(&self, f: Activation, x: &Tensor, up: Option<&Tensor>) -> Result<Tensor> {
        let (x, up, y) =
            (x.contiguous()?, up.map(Tensor::contiguous).transpose()?, self.output(x.shape(), self.dtype)?);
        let (size, f) = (x.elem_count(), f as i32);
        let span = |tensor| Span::new(tensor, self.dtype, size);
        let up = Span::optional(up.as_ref(), self.dtype, size)?;
        // SAFETY: these are the parameters in activation.cuh, and all have one size.
        unsafe { self.module.launch("activation", [size, 1, 1], &[&f, &span(&x)?, &up, &span(&y)?]) }?;
        Ok(y)
    }

    pub(super) fn launch_activation_backward(&self, f: Activation, x: &Tensor, dy: &Tensor) -> Result<Tensor> {
        let (x, dy, dx) = (x.contiguous()?, dy.contiguous()?, self.output(x.shape(), self.dtype)?);
        let (size, f) = (x.elem_count(), f as i32);
        let span = |tensor| Span::new(tensor, self.dtype, size);
        // SAFETY: these are the parameters in activation.cuh, and all have one size.
        unsafe {
            self.module.launch("activation_backward", [size, 1, 1], &[&f, &span(&x)?, &span(&dy)?, &span(&dx)?])
        }?;
        Ok(dx)
    }

    /// The gradients are written over `gate` and `up`.
    pub(super) fn launch_gated_backward(
        &self,
        f: Activation,
        gate: &Tensor,
        up: &Tensor,
        dy: &Tensor,
    ) -> Result<[Tensor; 2]> {
        let (gate, up, dy) = (gate.contiguous()?, up.contiguous()?, dy.contiguous()?);
        let (size, f) = (gate.elem_count(), f as i32);
        let span = |tensor| Span::new(tensor, self.dtype, size);
        // SAFETY: these are the parameters in activation.cuh, and all have one size.
        unsafe { self.module.launch("gated_backward", [size, 1, 1], &[&f, &span(&gate)?, &span(&up)?, &span(&dy)?]) }?;
        Ok([gate, up])
    }

    pub(super) fn launch_accumulate(&self, sum: &Tensor, term: &Tensor) -> Result<()> {
        let (term, size) = (term.contiguous()?, sum.elem_count());
        let span = |tensor| Span::new(tensor, DType::F32, size);
        // SAFETY: these are the parameters in optimizer.cuh, and both have one size.
        unsafe { self.module.launch("accumulate", [size, 1, 1], &[&span(sum)?, &span(&term)?]) }
    }

    /// Σx or Σx². Each launch leaves one sum for each of its blocks, until one is left.
    pub(super) fn launch_sum(&self, x: &Tensor, squares: bool) -> Result<Tensor> {
        let (x, size) = (x.contiguous()?, x.elem_count());
        let work = [size.max(1), 1, 1];
        let blocks = work[0].div_ceil(self.module.tile("partial_sums")?[0]);
        let sums = self.output(blocks, DType::F32)?;
        let (from, to) = (Span::new(&x, DType::F32, size)?, Span::new(&sums, DType::F32, blocks)?);
        // SAFETY: these are the parameters in optimizer.cuh, and there is a sum for each block.
        unsafe { self.module.launch("partial_sums", work, &[&from, &to, &i32::from(squares)]) }?;
        if blocks == 1 { Ok(sums) } else { self.launch_sum(&sums, false) }
    }

    pub(super) fn launch_adamw(&self, state: &Moments, gradient: &Tensor, step: &AdamStep) -> Result<()> {
        let size = state.values.elem_count();
        let span = |tensor| Span::new(tensor, DType::F32, size);
        let [values, first, second] = [span(&state.values)?, span(&state.first)?, span(&state.second)?];
        let step = AdamArguments { decayed: step.decayed as u64, factors: step.factors() };
        // SAFETY: these are the parameters in optimizer.cuh, and all have one size.
        unsafe { self.module.launch("adamw", [size, 1, 1], &[&values, &first, &second, &span(gradient)?, &step]) }
    }
}
