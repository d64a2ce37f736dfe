//! Launches the kernels of rope.cuh.

use std::sync::PoisonError;

use candle_core::{DType, Result, Tensor};

use super::Fused;
use crate::{
    Angles, Packing,
    cuda::launch::{Span, int},
    rope::Direction,
};

/// The elements that a thread takes: `VECTOR` in common.cuh.
const VECTOR: usize = 8;

impl Fused {
    pub(super) fn launch_rope_angles(&self, frequencies: &[f32], packing: &Packing) -> Result<Angles> {
        let mut uploaded = self.frequencies.lock().unwrap_or_else(PoisonError::into_inner);
        let bits: &[u32] = bytemuck::cast_slice(frequencies);
        let on_device = match uploaded.get(bits) {
            Some(known) => known,
            None => uploaded.entry(bits.into()).or_insert(Tensor::new(frequencies, &self.device)?),
        };
        let (tokens, half) = (packing.tokens(), frequencies.len());
        let angles =
            Angles { cos: self.output((tokens, half), DType::F32)?, sin: self.output((tokens, half), DType::F32)? };
        let positions = Span::new(packing.positions_on(&self.device)?, DType::U32, tokens)?;
        let (frequencies, [cos, sin]) = (Span::new(on_device, DType::F32, half)?, angle_spans(&angles)?);
        // SAFETY: these are the parameters in rope.cuh, and there is an angle for each token and frequency.
        unsafe { self.module.launch("rope_angles", [tokens, half, 1], &[&positions, &frequencies, &cos, &sin]) }?;
        Ok(angles)
    }

    pub(super) fn launch_rope(
        &self,
        [q, k]: [&Tensor; 2],
        angles: &Angles,
        direction: Direction,
    ) -> Result<[Tensor; 2]> {
        let (q, k, (tokens, half)) = (q.contiguous()?, k.contiguous()?, angles.cos.dims2()?);
        let turned = [self.output(q.shape(), self.dtype)?, self.output(k.shape(), self.dtype)?];
        let [query_heads, key_heads] = [q.dim(1)?, k.dim(1)?].map(|width| width / (2 * half).max(1));
        let span = |tensor, heads: usize| Span::new(tensor, self.dtype, tokens * heads * 2 * half);
        let [q, to_q] = [span(&q, query_heads)?, span(&turned[0], query_heads)?];
        let [k, to_k] = [span(&k, key_heads)?, span(&turned[1], key_heads)?];
        let [cos, sin] = angle_spans(angles)?;
        let work = [tokens, (query_heads + key_heads) * half.div_ceil(VECTOR), 1];
        let (query_heads, key_heads, half, sign) = (int(query_heads)?, int(key_heads)?, int(half)?, direction.sign());
        // SAFETY: these are the parameters in rope.cuh, and the tensors are whole heads of the angles' tokens.
        unsafe {
            self.module.launch(
                "rope",
                work,
                &[&q, &k, &to_q, &to_k, &cos, &sin, &query_heads, &key_heads, &half, &sign],
            )
        }?;
        Ok(turned)
    }
}

fn angle_spans(Angles { cos, sin }: &Angles) -> Result<[Span<'_>; 2]> {
    Ok([Span::new(cos, DType::F32, cos.elem_count())?, Span::new(sin, DType::F32, cos.elem_count())?])
}
