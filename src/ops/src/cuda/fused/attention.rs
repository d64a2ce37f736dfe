//! Launches flash attention and the rotary embedding before it.

use std::sync::PoisonError;

use candle_core::{DType, Result, Tensor, bail};

use super::Fused;
use crate::{
    Angles, Heads, Packing,
    agreement::Kernel,
    attention::Attended,
    cuda::launch::{Span, arguments, int},
    rope::Direction,
};

/// The elements that a thread takes: `VECTOR` in common.cuh.
const VECTOR: usize = 8;

/// The attention kernels that are compiled for one head size. They also take any smaller head.
#[derive(Clone, Copy)]
pub struct Variant {
    pub kernel: Kernel,
    size: usize,
    forward: &'static str,
    query_gradient: &'static str,
    key_gradient: &'static str,
}

impl Variant {
    pub fn for_heads(heads: Heads) -> Option<Self> {
        macro_rules! variants {
            ($($kernel:ident $size:literal),*) => {[$(Self {
                kernel: Kernel::$kernel,
                size: $size,
                forward: concat!("attention_", $size),
                query_gradient: concat!("attention_dq_", $size),
                key_gradient: concat!("attention_dkv_", $size),
            }),*]};
        }
        let all = variants!(Attention64 64, Attention96 96, Attention128 128, Attention256 256, Attention512 512);
        all.into_iter().find(|variant| heads.size <= variant.size)
    }
}

/// `Attention` in attention.cuh.
#[repr(C)]
struct Attention<'a> {
    positions: Span<'a>,
    row_ends: Span<'a>,
    tokens: i32,
    past: i32,
    shared: i32,
    query_heads: i32,
    key_heads: i32,
    size: i32,
    window: i32,
    scale: f32,
}

/// `BackwardInputs` in attention_backward.cuh: q, k, v, dy and the logarithms of the sums.
#[repr(C)]
struct BackwardInputs<'a>([Span<'a>; 5]);

arguments!(Attention<'_>, BackwardInputs<'_>);

impl Fused {
    fn attention_problem<'a>(&self, heads: Heads, packing: &'a Packing) -> Result<Attention<'a>> {
        if heads.key_value == 0 || !heads.query.is_multiple_of(heads.key_value) {
            bail!("{} query heads cannot share {} key heads evenly", heads.query, heads.key_value);
        }
        let (indices, tokens) = (packing.indices(&self.device)?, packing.tokens());
        let keys = packing.past() + tokens;
        Ok(Attention {
            positions: Span::new(&indices.positions, DType::U32, tokens)?,
            row_ends: Span::new(&indices.row_ends, DType::U32, tokens)?,
            tokens: int(tokens)?,
            past: int(packing.past())?,
            shared: int(packing.past() + packing.prefix())?,
            query_heads: int(heads.query)?,
            key_heads: int(heads.key_value)?,
            size: int(heads.size)?,
            window: int(heads.window.unwrap_or(keys).clamp(1, keys))?,
            scale: heads.scale,
        })
    }

    pub(super) fn launch_attention(
        &self,
        variant: Variant,
        [q, k, v]: [&Tensor; 3],
        heads: Heads,
        packing: &Packing,
    ) -> Result<Attended> {
        let (q, k, v, tokens) = (q.contiguous()?, k.contiguous()?, v.contiguous()?, packing.tokens());
        let (y, log_sums) = (self.output(q.shape(), self.dtype)?, self.output((heads.query, tokens), DType::F32)?);
        let problem = self.attention_problem(heads, packing)?;
        let queries = |tensor| Span::new(tensor, self.dtype, tokens * heads.query * heads.size);
        let keys = |tensor| Span::new(tensor, self.dtype, (packing.past() + tokens) * heads.key_value * heads.size);
        let [q, k, v, to] = [queries(&q)?, keys(&k)?, keys(&v)?, queries(&y)?];
        let sums = Span::new(&log_sums, DType::F32, heads.query * tokens)?;
        // SAFETY: these are the parameters in attention_forward.cuh, and the tensors have the problem's sizes.
        unsafe { self.module.launch(variant.forward, [heads.query, tokens, 1], &[&problem, &q, &k, &v, &to, &sums]) }?;
        Ok(Attended { y, log_sums: Some(log_sums) })
    }

    pub(super) fn launch_attention_backward(
        &self,
        variant: Variant,
        [q, k, v]: [&Tensor; 3],
        heads: Heads,
        packing: &Packing,
        [y, log_sums, dy]: [&Tensor; 3],
    ) -> Result<[Tensor; 3]> {
        if packing.past() > 0 {
            bail!("attention has no backward pass over cached keys");
        }
        let (q, k, v, dy, tokens) =
            (q.contiguous()?, k.contiguous()?, v.contiguous()?, dy.contiguous()?, packing.tokens());
        let like = |tensor: &Tensor| self.output(tensor.shape(), tensor.dtype());
        let (dq, dk, dv, deltas) = (like(&q)?, like(&k)?, like(&v)?, like(log_sums)?);
        let problem = self.attention_problem(heads, packing)?;
        let queries = |tensor| Span::new(tensor, self.dtype, tokens * heads.query * heads.size);
        let keys = |tensor| Span::new(tensor, self.dtype, tokens * heads.key_value * heads.size);
        let figures = |tensor| Span::new(tensor, DType::F32, heads.query * tokens);
        let inputs = BackwardInputs([queries(&q)?, keys(&k)?, keys(&v)?, queries(&dy)?, figures(log_sums)?]);
        let [y, to_q, to_k, to_v, deltas] = [queries(y)?, queries(&dq)?, keys(&dk)?, keys(&dv)?, figures(&deltas)?];
        // SAFETY: these are the parameters in attention_backward.cuh, and the tensors have the problem's sizes.
        unsafe {
            self.module.launch(
                variant.query_gradient,
                [heads.query, tokens, 1],
                &[&problem, &inputs, &y, &to_q, &deltas],
            )?;
            self.module.launch(
                variant.key_gradient,
                [heads.key_value, tokens, 1],
                &[&problem, &inputs, &deltas, &to_k, &to_v],
            )
        }?;
        Ok([dq, dk, dv])
    }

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
