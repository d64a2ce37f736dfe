//! Launches the kernels of rope.cuh.

use std::sync::PoisonError;

use candle_core::{DType, Result, Tensor};

use super::state::Fused;
use crate::{
    Angles, Packing, Rotary,
    cuda::launch::{Span, VECTOR, int},
    direction::Direction,
};

impl Fused {
    pub(super) fn launch_rope_angles(&self, rotary: Rotary, packing: &Packing) -> Result<Angles> {
        let Rotary { frequencies, amplitude, head_size } = rotary;
        let mut uploaded = self.frequencies.lock().unwrap_or_else(PoisonError::into_inner);
        let bits: &[u32] = bytemuck::cast_slice(frequencies);
        let on_device = match uploaded.get(bits) {
            Some(known) => known,
            None => uploaded.entry(bits.into()).or_insert(Tensor::new(frequencies, &self.device)?),
        };
        let (tokens, half) = (packing.tokens(), frequencies.len());
        let angles = Angles {
            cos: self.output((tokens, half), DType::F32)?,
            sin: self.output((tokens, half), DType::F32)?,
            head_size,
        };
        let positions = Span::new(packing.positions_on(&self.device)?, DType::U32, tokens)?;
        let (frequencies, [cos, sin]) = (Span::new(on_device, DType::F32, half)?, angle_spans(&angles)?);
        // SAFETY: these are the parameters in rope.cuh, and there is an angle for each token and frequency.
        unsafe {
            self.module.launch("rope_angles", [tokens, half, 1], &[&positions, &frequencies, &cos, &sin, &amplitude])
        }?;
        Ok(angles)
    }

    pub(super) fn launch_rope(&self, parts: &[Tensor], angles: &Angles, direction: Direction) -> Result<Vec<Tensor>> {
        let ((tokens, half), size) = (angles.cos.dims2()?, angles.head_size);
        let parts = parts.iter().map(Tensor::contiguous).collect::<Result<Vec<_>>>()?;
        let rotated = parts.iter().map(|x| self.output(x.shape(), self.dtype)).collect::<Result<Vec<_>>>()?;
        let heads = [0, 1].map(|index| parts.get(index).map_or(0, |x| x.elem_count() / (tokens * size)));
        let span = |tensor, index: usize| Span::optional(tensor, self.dtype, tokens * heads[index] * size);
        let [q, k, to_q, to_k] =
            [span(parts.first(), 0)?, span(parts.get(1), 1)?, span(rotated.first(), 0)?, span(rotated.get(1), 1)?];
        let [cos, sin] = angle_spans(angles)?;
        let work = [tokens, (heads[0] + heads[1]) * half.div_ceil(VECTOR), 1];
        let [query_heads, key_heads, size, half] = [int(heads[0])?, int(heads[1])?, int(size)?, int(half)?];
        // SAFETY: these are the parameters in rope.cuh, and the tensors are whole heads of the angles' tokens.
        unsafe {
            self.module.launch(
                "rope",
                work,
                &[&q, &k, &to_q, &to_k, &cos, &sin, &query_heads, &key_heads, &size, &half, &direction.sign()],
            )
        }?;
        Ok(rotated)
    }
}

fn angle_spans(Angles { cos, sin, .. }: &Angles) -> Result<[Span<'_>; 2]> {
    Ok([Span::new(cos, DType::F32, cos.elem_count())?, Span::new(sin, DType::F32, cos.elem_count())?])
}
