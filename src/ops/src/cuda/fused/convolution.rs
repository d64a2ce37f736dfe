//! Launches the kernels of convolution.cuh: the causal convolution of each column, within each row of a packed batch.

use candle_core::{DType, Result, Tensor};

use super::state::Fused;
use crate::{
    Packing,
    cuda::launch::{Span, arguments, int},
};

/// `Convolution` in convolution.cuh.
#[repr(C)]
struct Convolution<'a> {
    /// These four are the packing's lists, as `TokenIndices` describes them.
    positions: Span<'a>,
    row_ends: Span<'a>,
    bounds: Span<'a>,
    gaps: Span<'a>,
    /// `[size, channels]`. The last row weighs the token itself.
    taps: Span<'a>,
    size: i32,
    channels: i32,
    /// How many cached tokens come before the packing's.
    past: i32,
    /// How many tokens all the rows share.
    prefix: i32,
}

arguments!(Convolution<'_>);

impl Fused {
    fn convolution<'a>(&self, taps: &'a Tensor, packing: &'a Packing) -> Result<Convolution<'a>> {
        let indices = packing.indices(&self.device)?;
        let (size, channels) = taps.dims2()?;
        Ok(Convolution {
            positions: Span::new(&indices.positions, DType::U32, packing.tokens())?,
            row_ends: Span::new(&indices.row_ends, DType::U32, packing.tokens())?,
            bounds: Span::new(&indices.bounds, DType::U32, packing.segments().len() + 1)?,
            gaps: self.gaps(packing)?,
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
        let x = x.contiguous()?;
        let tokens = packing.tokens();
        let channels = taps.dim(1)?;
        // In generation, `x` begins with the inputs of a few tokens from before the packing's.
        let earlier_tokens = x.dim(0)?.saturating_sub(tokens);
        let y = self.output((tokens, channels), self.dtype)?;

        let from = Span::new(&x, self.dtype, (earlier_tokens + tokens) * channels)?;
        let bias = Span::optional(bias, DType::F32, channels)?;
        let to = Span::new(&y, self.dtype, tokens * channels)?;
        let problem = self.convolution(taps, packing)?;
        // SAFETY: these are the parameters in convolution.cuh, and the tensors have the problem's sizes.
        unsafe {
            self.module.launch("convolve", [tokens, channels, 1], &[&problem, &from, &bias, &to, &int(earlier_tokens)?])
        }?;
        Ok(y)
    }

    pub(super) fn launch_convolve_backward(&self, dy: &Tensor, taps: &Tensor, packing: &Packing) -> Result<Tensor> {
        let dy = dy.contiguous()?;
        let dx = self.output(dy.shape(), self.dtype)?;
        let tokens = packing.tokens();
        let channels = taps.dim(1)?;

        let problem = self.convolution(taps, packing)?;
        let from = Span::new(&dy, self.dtype, tokens * channels)?;
        let to = Span::new(&dx, self.dtype, tokens * channels)?;
        // SAFETY: these are the parameters in convolution.cuh, and the tensors have the problem's sizes.
        unsafe { self.module.launch("convolve_backward", [tokens, channels, 1], &[&problem, &from, &to]) }?;
        Ok(dx)
    }
}
