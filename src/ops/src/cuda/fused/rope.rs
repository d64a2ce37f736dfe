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
    /// The frequencies on the card. Each set is uploaded once.
    fn uploaded_frequencies(&self, frequencies: &[f32]) -> Result<Tensor> {
        let mut uploaded = self.frequencies.lock().unwrap_or_else(PoisonError::into_inner);
        let bits: &[u32] = bytemuck::cast_slice(frequencies);
        if let Some(known) = uploaded.get(bits) {
            return Ok(known.clone());
        }
        let on_device = Tensor::new(frequencies, &self.device)?;
        uploaded.insert(bits.into(), on_device.clone());
        Ok(on_device)
    }

    pub(super) fn launch_rope_angles(&self, rotary: Rotary, packing: &Packing) -> Result<Angles> {
        let Rotary { frequencies, amplitude, head_size } = rotary;
        let on_device = self.uploaded_frequencies(frequencies)?;
        let tokens = packing.tokens();
        let half = frequencies.len();
        let angles = Angles {
            cos: self.output((tokens, half), DType::F32)?,
            sin: self.output((tokens, half), DType::F32)?,
            head_size,
        };

        let positions = Span::new(packing.positions_on(&self.device)?, DType::U32, tokens)?;
        let frequencies = Span::new(&on_device, DType::F32, half)?;
        let cos = Span::whole(&angles.cos, DType::F32)?;
        let sin = Span::whole(&angles.sin, DType::F32)?;
        // SAFETY: these are the parameters in rope.cuh, and there is an angle for each token and frequency.
        unsafe {
            self.module.launch("rope_angles", [tokens, half, 1], &[&positions, &frequencies, &cos, &sin, &amplitude])
        }?;
        Ok(angles)
    }

    /// Rotates each head of the `parts` by its token's angles. `half` is the number of pairs that a head rotates.
    pub(super) fn launch_rope(&self, parts: &[Tensor], angles: &Angles, direction: Direction) -> Result<Vec<Tensor>> {
        let (tokens, half) = angles.cos.dims2()?;
        let size = angles.head_size;
        let parts = parts.iter().map(Tensor::contiguous).collect::<Result<Vec<_>>>()?;
        let rotated = parts.iter().map(|x| self.output(x.shape(), self.dtype)).collect::<Result<Vec<_>>>()?;
        // The parts are q, and then k if there is one.
        let query_heads = parts.first().map_or(0, |q| q.elem_count() / (tokens * size));
        let key_heads = parts.get(1).map_or(0, |k| k.elem_count() / (tokens * size));
        // A thread rotates one vector from the first half of a head against its partner in the second.
        let work = [tokens, (query_heads + key_heads) * half.div_ceil(VECTOR), 1];

        let q = Span::optional(parts.first(), self.dtype, tokens * query_heads * size)?;
        let k = Span::optional(parts.get(1), self.dtype, tokens * key_heads * size)?;
        let to_q = Span::optional(rotated.first(), self.dtype, tokens * query_heads * size)?;
        let to_k = Span::optional(rotated.get(1), self.dtype, tokens * key_heads * size)?;
        let cos = Span::new(&angles.cos, DType::F32, tokens * half)?;
        let sin = Span::new(&angles.sin, DType::F32, tokens * half)?;
        let query_heads = int(query_heads)?;
        let key_heads = int(key_heads)?;
        let size = int(size)?;
        let half = int(half)?;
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
