//! Launches flash attention.

use candle_core::{DType, Result, Tensor, bail};

use super::state::Fused;
use crate::{
    Heads, Kernel, Packing,
    attention::AttentionOutput,
    cuda::launch::{Span, arguments, int},
};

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
        // The kernels find a row's largest product before they scale it.
        all.into_iter().find(|variant| heads.size <= variant.size && heads.scale > 0.0)
    }
}

/// `Attention` in attention.cuh.
#[repr(C)]
struct Attention<'a> {
    positions: Span<'a>,
    row_ends: Span<'a>,
    gaps: Span<'a>,
    sinks: Span<'a>,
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

/// `KeyGradients` in attention_backward.cuh: dk and dv, and their partial sums.
#[repr(C)]
struct KeyGradients<'a>([Span<'a>; 4]);

/// `KeyParts` in attention_backward.cuh: how many blocks share the queries of each tile of keys.
#[repr(C)]
struct KeyParts {
    tile_rows: i32,
    shared_tiles: i32,
    shared_parts: i32,
    own_parts: i32,
}

arguments!(Attention<'_>, BackwardInputs<'_>, KeyGradients<'_>, KeyParts);

impl KeyParts {
    fn new(tile_rows: usize, heads: Heads, packing: &Packing) -> Result<Self> {
        /// A few for each multiprocessor of a large card. It is a constant so that sums do not depend on the card.
        const ENOUGH_BLOCKS: usize = 512;
        const MAX_PARTS: usize = 64;
        let tokens = packing.tokens();
        let blocks = heads.key_value * tokens.div_ceil(tile_rows);
        let own_parts = (ENOUGH_BLOCKS / blocks).clamp(1, heads.group().div_ceil(2));
        // A block for the prefix then has no more queries than the one for the start of the longest row.
        let shared_parts = own_parts * tokens.div_ceil(packing.longest_row().max(1)).min(MAX_PARTS);
        Ok(Self {
            tile_rows: int(tile_rows)?,
            shared_tiles: int(packing.prefix().div_ceil(tile_rows))?,
            shared_parts: int(shared_parts)?,
            own_parts: int(own_parts)?,
        })
    }

    /// The rows of all the blocks that have the tiles of the first `keys` keys.
    fn block_rows(&self, keys: usize) -> usize {
        let tiles = keys.div_ceil(self.tile_rows as usize);
        let shared = tiles.min(self.shared_tiles as usize);
        (shared * self.shared_parts as usize + (tiles - shared) * self.own_parts as usize) * self.tile_rows as usize
    }

    /// How many of the first keys are in tiles that have several blocks.
    fn split_keys(&self, tokens: usize) -> usize {
        match (self.shared_parts, self.own_parts) {
            (1, _) => 0,
            (_, 1) => tokens.min(self.shared_tiles as usize * self.tile_rows as usize),
            _ => tokens,
        }
    }
}

impl Fused {
    fn attention_problem<'a>(
        &self,
        heads: Heads,
        sinks: Option<&'a Tensor>,
        packing: &'a Packing,
    ) -> Result<Attention<'a>> {
        if heads.key_value == 0 || !heads.query.is_multiple_of(heads.key_value) {
            bail!("{} query heads cannot share {} key heads evenly", heads.query, heads.key_value);
        }
        let (indices, tokens) = (packing.indices(&self.device)?, packing.tokens());
        let keys = packing.past() + tokens;
        Ok(Attention {
            positions: Span::new(&indices.positions, DType::U32, tokens)?,
            row_ends: Span::new(&indices.row_ends, DType::U32, tokens)?,
            gaps: Span::optional(Some(&indices.gaps).filter(|_| packing.has_stems()), DType::U32, 2 * tokens)?,
            sinks: Span::optional(sinks, DType::F32, heads.query)?,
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
        sinks: Option<&Tensor>,
        packing: &Packing,
    ) -> Result<AttentionOutput> {
        let (q, k, v, tokens) = (q.contiguous()?, k.contiguous()?, v.contiguous()?, packing.tokens());
        let (y, log_sums) = (self.output(q.shape(), self.dtype)?, self.output((heads.query, tokens), DType::F32)?);
        let problem = self.attention_problem(heads, sinks, packing)?;
        let queries = |tensor| Span::new(tensor, self.dtype, tokens * heads.query * heads.size);
        let keys = |tensor| Span::new(tensor, self.dtype, (packing.past() + tokens) * heads.key_value * heads.size);
        let [q, k, v, to] = [queries(&q)?, keys(&k)?, keys(&v)?, queries(&y)?];
        let sums = Span::new(&log_sums, DType::F32, heads.query * tokens)?;
        // SAFETY: these are the parameters in attention_forward.cuh, and the tensors have the problem's sizes.
        unsafe { self.module.launch(variant.forward, [heads.query, tokens, 1], &[&problem, &q, &k, &v, &to, &sums]) }?;
        Ok(AttentionOutput { y, sinks: sinks.cloned(), log_sums: Some(log_sums) })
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
        // The sinks are in the sums already.
        let problem = self.attention_problem(heads, None, packing)?;
        let queries = |tensor| Span::new(tensor, self.dtype, tokens * heads.query * heads.size);
        let keys = |tensor| Span::new(tensor, self.dtype, tokens * heads.key_value * heads.size);
        let per_head = |tensor| Span::new(tensor, DType::F32, heads.query * tokens);
        let inputs = BackwardInputs([queries(&q)?, keys(&k)?, keys(&v)?, queries(&dy)?, per_head(log_sums)?]);
        let [y, to_q, deltas] = [queries(y)?, queries(&dq)?, per_head(&deltas)?];
        let work = [heads.query, tokens, 1];
        // SAFETY: these are the parameters in attention_backward.cuh, and the tensors have the problem's sizes.
        unsafe { self.module.launch(variant.query_gradient, work, &[&problem, &inputs, &y, &to_q, &deltas]) }?;

        let split = KeyParts::new(self.module.tile(variant.key_gradient)?[1], heads, packing)?;
        let (split_keys, width) = (split.split_keys(tokens), heads.key_value * heads.size);
        let partial_size = split.block_rows(split_keys) * width;
        let partial = || (split_keys > 0).then(|| self.output(partial_size, DType::F32)).transpose();
        let (partial_dk, partial_dv) = (partial()?, partial()?);
        let partial = |sums| Span::optional(sums, DType::F32, partial_size);
        let [from_k, from_v] = [partial(partial_dk.as_ref())?, partial(partial_dv.as_ref())?];
        let out = KeyGradients([keys(&dk)?, keys(&dv)?, from_k, from_v]);
        let work = [heads.key_value, split.block_rows(tokens), 1];
        // SAFETY: as above, and the partial sums have a row for each row of each block that writes them.
        unsafe { self.module.launch(variant.key_gradient, work, &[&problem, &inputs, &deltas, &split, &out]) }?;

        let (first_dk, first_dv) = (dk.narrow(0, 0, split_keys)?, dv.narrow(0, 0, split_keys)?);
        let first = |tensor| Span::new(tensor, self.dtype, split_keys * width);
        let (to_k, to_v, work) = (first(&first_dk)?, first(&first_dv)?, [split_keys, width, 2]);
        // SAFETY: as above, and the work is the keys that have partial sums.
        unsafe {
            self.module.launch("attention_dkv_sum", work, &[&split, &from_k, &from_v, &to_k, &to_v, &int(width)?])
        }?;
        Ok([dq, dk, dv])
    }
}
