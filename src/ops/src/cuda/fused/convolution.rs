//! Launches the kernels of convolution.cuh.

use candle_core::{DType, Result, Tensor};

use super::state::Fused;
use crate::{
    Packing,
    cuda::launch::{Span, arguments, int},
};

/// `Convolution` in convolution.cuh.
#[repr(C)]
struct Convolution<'a> {
    positions: Span<'a>,
    row_ends: Span<'a>,
    bounds: Span<'a>,
    gaps: Span<'a>,
    taps: Span<'a>,
    size: i32,
    channels: i32,
    past: i32,
    prefix: i32,
}

arguments!(Convolution<'_>);

impl Fused {
    fn convolution<'a>(&self, taps: &'a Tensor, packing: &'a Packing) -> Result<Convolution<'a>> {
        let (indices, (size, channels)) = (packing.indices(&self.device)?, taps.dims2()?);
        Ok(Convolution {
            positions: Span::new(&indices.positions, DType::U32, packing.tokens())?,
            row_ends: Span::new(&indices.row_ends, DType::U32, packing.tokens())?,
            bounds: Span::new(&indices.bounds, DType::U32, packing.segments().len() + 1)?,
            gaps: Span::optional(
                Some(&indices.gaps).filter(|_| packing.has_stems()),
                DType::U32,
                2 * packing.tokens(),
            )?,
            taps: Span::new(taps, DType::F32, size * channels)?,
            size: int(size)?,
            channels: int(channels)?,
            past: int(packing.past())?,
            prefix: int(packing.prefix())?,
        })
    }

    pub(super) fn launch_convolve(
        &self,
        x: &Tensor,
        taps: &Tensor,
        bias: Option<&Tensor>,
        packing: &Packing,
    ) -> Result<Tensor> {
        let (x, tokens, channels) = (x.contiguous()?, packing.tokens(), taps.dim(1)?);
        let (y, earlier) = (self.output((tokens, channels), self.dtype)?, x.dim(0)?.saturating_sub(tokens));
        let from = Span::new(&x, self.dtype, (earlier + tokens) * channels)?;
        let (bias, to) = (Span::optional(bias, DType::F32, channels)?, Span::new(&y, self.dtype, tokens * channels)?);
        let problem = self.convolution(taps, packing)?;
        // SAFETY: these are the parameters in convolution.cuh, and the tensors have the problem's sizes.
        unsafe {
            self.module.launch("convolve", [tokens, channels, 1], &[&problem, &from, &bias, &to, &int(earlier)?])
        }?;
        Ok(y)
    }

    pub(super) fn launch_convolve_backward(&self, dy: &Tensor, taps: &Tensor, packing: &Packing) -> Result<Tensor> {
        let (dy, dx, tokens, channels) =
            (dy.contiguous()?, self.output(dy.shape(), self.dtype)?, packing.tokens(), taps.dim(1)?);
        let (problem, span) =
            (self.convolution(taps, packing)?, |tensor| Span::new(tensor, self.dtype, tokens * channels));
        // SAFETY: these are the parameters in convolution.cuh, and the tensors have the problem's sizes.
        unsafe {
            self.module.launch("convolve_backward", [tokens, channels, 1], &[&problem, &span(&dy)?, &span(&dx)?])
        }?;
        Ok(dx)
    }
}
