//! Launches the kernels that treat a tensor as a flat list: activations, adds, sums and AdamW.

use candle_core::{DType, Result, Tensor};

use super::state::Fused;
use crate::{
    Activation, AdamStep, Moments,
    cuda::launch::{Span, arguments},
    optimizer::AdamFactors,
};

/// `AdamStep` in optimizer.cuh.
#[repr(C)]
struct AdamArguments {
    /// How many of the first values have weight decay.
    decayed: u64,
    factors: AdamFactors,
}

arguments!(AdamArguments);

/// What a sum over a tensor adds up.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Summed {
    Values,
    Squares,
}

impl Fused {
    pub(super) fn launch_add(&self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        let a = a.contiguous()?;
        let b = b.contiguous()?;
        let y = self.output(a.shape(), self.dtype)?;

        let span = |tensor| Span::new(tensor, self.dtype, y.elem_count());
        // SAFETY: these are the parameters in rows.cuh, and all have one size.
        unsafe { self.module.launch("add", [y.elem_count(), 1, 1], &[&span(&a)?, &span(&b)?, &span(&y)?]) }?;
        Ok(y)
    }

    /// `f(x)`, times `up` if that is given.
    pub(super) fn launch_activation(&self, f: Activation, x: &Tensor, up: Option<&Tensor>) -> Result<Tensor> {
        let x = x.contiguous()?;
        let up = up.map(Tensor::contiguous).transpose()?;
        let y = self.output(x.shape(), self.dtype)?;
        let size = x.elem_count();

        let f = f as i32;
        let span = |tensor| Span::new(tensor, self.dtype, size);
        let up = Span::optional(up.as_ref(), self.dtype, size)?;
        // SAFETY: these are the parameters in activation.cuh, and all have one size.
        unsafe { self.module.launch("activation", [size, 1, 1], &[&f, &span(&x)?, &up, &span(&y)?]) }?;
        Ok(y)
    }

    pub(super) fn launch_activation_backward(&self, f: Activation, x: &Tensor, dy: &Tensor) -> Result<Tensor> {
        let x = x.contiguous()?;
        let dy = dy.contiguous()?;
        let dx = self.output(x.shape(), self.dtype)?;
        let size = x.elem_count();

        let f = f as i32;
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
        let gate = gate.contiguous()?;
        let up = up.contiguous()?;
        let dy = dy.contiguous()?;
        let size = gate.elem_count();

        let f = f as i32;
        let span = |tensor| Span::new(tensor, self.dtype, size);
        // SAFETY: these are the parameters in activation.cuh, and all have one size.
        unsafe { self.module.launch("gated_backward", [size, 1, 1], &[&f, &span(&gate)?, &span(&up)?, &span(&dy)?]) }?;
        Ok([gate, up])
    }

    pub(super) fn launch_accumulate(&self, sum: &Tensor, term: &Tensor) -> Result<()> {
        let term = term.contiguous()?;
        let size = sum.elem_count();
        let span = |tensor| Span::new(tensor, DType::F32, size);
        // SAFETY: these are the parameters in optimizer.cuh, and both have one size.
        unsafe { self.module.launch("accumulate", [size, 1, 1], &[&span(sum)?, &span(&term)?]) }
    }

    /// Σx or Σx². Each launch leaves one sum for each of its blocks, until one is left.
    pub(super) fn launch_sum(&self, x: &Tensor, summed: Summed) -> Result<Tensor> {
        let x = x.contiguous()?;
        let size = x.elem_count();
        // An empty tensor still needs one block, to write its sum of 0.
        let work = size.max(1);
        let [elements_in_block, _, _] = self.module.tile("partial_sums")?;
        let blocks = work.div_ceil(elements_in_block);
        let sums = self.output(blocks, DType::F32)?;

        let from = Span::new(&x, DType::F32, size)?;
        let to = Span::new(&sums, DType::F32, blocks)?;
        let squares = i32::from(summed == Summed::Squares);
        // SAFETY: these are the parameters in optimizer.cuh, and there is a sum for each block.
        unsafe { self.module.launch("partial_sums", [work, 1, 1], &[&from, &to, &squares]) }?;

        if blocks == 1 { Ok(sums) } else { self.launch_sum(&sums, Summed::Values) }
    }

    pub(super) fn launch_adamw(&self, state: &Moments, gradient: &Tensor, step: &AdamStep) -> Result<()> {
        let size = state.values.elem_count();
        let values = Span::new(&state.values, DType::F32, size)?;
        let first = Span::new(&state.first, DType::F32, size)?;
        let second = Span::new(&state.second, DType::F32, size)?;
        let gradient = Span::new(gradient, DType::F32, size)?;
        let step = AdamArguments { decayed: step.decayed as u64, factors: step.factors() };
        // SAFETY: these are the parameters in optimizer.cuh, and all have one size.
        unsafe { self.module.launch("adamw", [size, 1, 1], &[&values, &first, &second, &gradient, &step]) }
    }
}
