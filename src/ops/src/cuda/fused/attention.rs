//! Launches flash attention.
//!
//! `crate::packing` describes a batch's prefix, stems and rows. A `Span` is a tensor's elements as a kernel's argument.
//! A launch's work is its extent in x, y and z, and each block takes one tile of that.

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
    /// The smallest variant that takes these heads, if any does.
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
        // The kernels find a row's largest product before they scale it, so the scale must be positive.
        all.into_iter().find(|variant| heads.size <= variant.size && heads.scale > 0.0)
    }
}

/// What the backward pass needs of the fused forward pass.
#[derive(Clone, Copy)]
pub struct ForwardResults<'a> {
    pub y: &'a Tensor,
    /// The logarithm of each softmax's denominator, `[query heads, tokens]`.
    pub log_sums: &'a Tensor,
}

/// `Attention` in attention.cuh.
#[repr(C)]
struct Attention<'a> {
    /// Each token's position in its row.
    positions: Span<'a>,
    /// For each token, the end of the tokens that can see it.
    row_ends: Span<'a>,
    /// For each token, the range of other rows' tokens between its stem and its own. It is absent without stems.
    gaps: Span<'a>,
    /// For each query head, a score that joins its softmax and has no value. It may be absent.
    sinks: Span<'a>,
    tokens: i32,
    /// How many cached keys come before the tokens' own.
    past: i32,
    /// How many of the first keys every row sees: the cached ones, or the prefix.
    shared: i32,
    query_heads: i32,
    key_heads: i32,
    /// The size of a head.
    size: i32,
    /// How many keys a query sees at most. Without a sliding window, it is all of them.
    window: i32,
    scale: f32,
}

/// `BackwardInputs` in attention_backward.cuh.
#[repr(C)]
struct BackwardInputs<'a> {
    q: Span<'a>,
    k: Span<'a>,
    v: Span<'a>,
    dy: Span<'a>,
    log_sums: Span<'a>,
}

/// `KeyGradients` in attention_backward.cuh.
#[repr(C)]
struct KeyGradients<'a> {
    dk: Span<'a>,
    dv: Span<'a>,
    /// The f32 sums of blocks that share a tile, `[blocks, tile rows, key heads · size]`, as is `partial_dv`.
    partial_dk: Span<'a>,
    partial_dv: Span<'a>,
}

/// What the launches of one backward pass share.
struct BackwardPass<'a> {
    variant: Variant,
    heads: Heads,
    packing: &'a Packing,
    problem: Attention<'a>,
    inputs: BackwardInputs<'a>,
    /// y·dy for each query head and token, which the softmax's gradient subtracts. The queries' launch writes these,
    /// and the keys' reads them.
    deltas: Span<'a>,
}

/// `KeyParts` in attention_backward.cuh: how many blocks share the queries of each tile of keys.
#[repr(C)]
struct KeyParts {
    /// The keys in a tile.
    tile_rows: i32,
    /// How many of the first tiles have keys of the prefix, which the whole batch sees.
    shared_tiles: i32,
    /// The blocks for each of those tiles.
    shared_parts: i32,
    /// The blocks for each later tile.
    own_parts: i32,
}

arguments!(Attention<'_>, BackwardInputs<'_>, KeyGradients<'_>, KeyParts);

impl KeyParts {
    fn new(tile_rows: usize, heads: Heads, packing: &Packing) -> Result<Self> {
        /// A few for each multiprocessor of a large card. It is a constant so that sums do not depend on the card.
        const ENOUGH_BLOCKS: usize = 512;
        /// The most by which the blocks of a tile are multiplied in the prefix. Each block needs its own partial sums.
        const MAX_PARTS: usize = 64;
        let tokens = packing.tokens();
        let unsplit_blocks = heads.key_value * tokens.div_ceil(tile_rows);
        // Outside the prefix, a tile gets as many blocks as fill the card, and at most one for two of its query heads.
        let own_parts = (ENOUGH_BLOCKS / unsplit_blocks).clamp(1, heads.group().div_ceil(2));
        // Every token sees the prefix, so its tiles get more blocks. One of those then has no more queries than the one
        // for the start of the longest row.
        // The factor is how many times the longest row goes into the batch.
        let longest_rows_in_batch = tokens.div_ceil(packing.longest_row().max(1));
        let shared_parts = own_parts * longest_rows_in_batch.min(MAX_PARTS);
        Ok(Self {
            tile_rows: int(tile_rows)?,
            shared_tiles: int(packing.prefix().div_ceil(tile_rows))?,
            shared_parts: int(shared_parts)?,
            own_parts: int(own_parts)?,
        })
    }

    /// How many blocks the first `keys` keys take, times the rows of a tile.
    fn block_rows(&self, keys: usize) -> usize {
        let tile_rows = self.tile_rows as usize;
        let tiles = keys.div_ceil(tile_rows);
        let shared_tiles = tiles.min(self.shared_tiles as usize);
        let blocks = shared_tiles * self.shared_parts as usize + (tiles - shared_tiles) * self.own_parts as usize;
        blocks * tile_rows
    }

    /// How many of the first keys are in tiles that have several blocks: none, the prefix's tiles, or all.
    /// `shared_parts` is never less than `own_parts`.
    fn split_keys(&self, tokens: usize) -> usize {
        if self.shared_parts == 1 {
            0
        } else if self.own_parts == 1 {
            tokens.min(self.shared_tiles as usize * self.tile_rows as usize)
        } else {
            tokens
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

        let indices = packing.indices(&self.device)?;
        let tokens = packing.tokens();
        let keys = packing.past() + tokens;
        Ok(Attention {
            positions: Span::new(&indices.positions, DType::U32, tokens)?,
            row_ends: Span::new(&indices.row_ends, DType::U32, tokens)?,
            gaps: self.gaps(packing)?,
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
        let q = q.contiguous()?;
        let k = k.contiguous()?;
        let v = v.contiguous()?;
        let tokens = packing.tokens();
        let y = self.output(q.shape(), self.dtype)?;
        let log_sums = self.output((heads.query, tokens), DType::F32)?;

        let problem = self.attention_problem(heads, sinks, packing)?;
        let q_size = tokens * heads.query * heads.size;
        let k_size = (packing.past() + tokens) * heads.key_value * heads.size;
        let q = Span::new(&q, self.dtype, q_size)?;
        let k = Span::new(&k, self.dtype, k_size)?;
        let v = Span::new(&v, self.dtype, k_size)?;
        let to = Span::new(&y, self.dtype, q_size)?;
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
        forward: ForwardResults,
        dy: &Tensor,
    ) -> Result<[Tensor; 3]> {
        if packing.past() > 0 {
            bail!("attention has no backward pass over cached keys");
        }
        let q = q.contiguous()?;
        let k = k.contiguous()?;
        let v = v.contiguous()?;
        let dy = dy.contiguous()?;
        let dq = self.output(q.shape(), q.dtype())?;
        let dk = self.output(k.shape(), k.dtype())?;
        let dv = self.output(v.shape(), v.dtype())?;
        let deltas = self.output(forward.log_sums.shape(), forward.log_sums.dtype())?;

        // The forward pass has put the sinks into `log_sums`, so they are not needed again.
        let problem = self.attention_problem(heads, None, packing)?;
        let tokens = packing.tokens();
        let q_size = tokens * heads.query * heads.size;
        let k_size = tokens * heads.key_value * heads.size;
        let inputs = BackwardInputs {
            q: Span::new(&q, self.dtype, q_size)?,
            k: Span::new(&k, self.dtype, k_size)?,
            v: Span::new(&v, self.dtype, k_size)?,
            dy: Span::new(&dy, self.dtype, q_size)?,
            log_sums: Span::new(forward.log_sums, DType::F32, heads.query * tokens)?,
        };
        let y = Span::new(forward.y, self.dtype, q_size)?;
        let to_q = Span::new(&dq, self.dtype, q_size)?;
        let deltas = Span::new(&deltas, DType::F32, heads.query * tokens)?;
        let work = [heads.query, tokens, 1];
        // SAFETY: these are the parameters in attention_backward.cuh, and the tensors have the problem's sizes.
        unsafe { self.module.launch(variant.query_gradient, work, &[&problem, &inputs, &y, &to_q, &deltas]) }?;

        self.launch_key_gradients(&BackwardPass { variant, heads, packing, problem, inputs, deltas }, &dk, &dv)?;
        Ok([dq, dk, dv])
    }

    /// Fills `dk` and `dv`, by way of partial sums for the tiles that have several blocks.
    fn launch_key_gradients(&self, pass: &BackwardPass, dk: &Tensor, dv: &Tensor) -> Result<()> {
        let BackwardPass { variant, heads, packing, problem, inputs, deltas } = pass;
        let tokens = packing.tokens();
        let width = heads.key_value * heads.size;
        let [_, tile_rows, _] = self.module.tile(variant.key_gradient)?;
        let key_parts = KeyParts::new(tile_rows, *heads, packing)?;
        let split_keys = key_parts.split_keys(tokens);

        let partial_size = key_parts.block_rows(split_keys) * width;
        let mut partial_dk = None;
        let mut partial_dv = None;
        if split_keys > 0 {
            partial_dk = Some(self.output(partial_size, DType::F32)?);
            partial_dv = Some(self.output(partial_size, DType::F32)?);
        }

        let out = KeyGradients {
            dk: Span::new(dk, self.dtype, tokens * width)?,
            dv: Span::new(dv, self.dtype, tokens * width)?,
            partial_dk: Span::optional(partial_dk.as_ref(), DType::F32, partial_size)?,
            partial_dv: Span::optional(partial_dv.as_ref(), DType::F32, partial_size)?,
        };
        let work = [heads.key_value, key_parts.block_rows(tokens), 1];
        // SAFETY: these are the parameters in attention_backward.cuh, the tensors have the problem's sizes, and the
        // partial sums have a row for each row of each block that writes them.
        unsafe { self.module.launch(variant.key_gradient, work, &[problem, inputs, deltas, &key_parts, &out]) }?;

        // A tile with one block has written dk and dv itself. The other tiles have the first `split_keys` keys, whose
        // partial sums are added up now.
        let first_dk = dk.narrow(0, 0, split_keys)?;
        let first_dv = dv.narrow(0, 0, split_keys)?;
        let to_k = Span::new(&first_dk, self.dtype, split_keys * width)?;
        let to_v = Span::new(&first_dv, self.dtype, split_keys * width)?;
        // SAFETY: as above, and the work is the keys that have partial sums, once for dk and once for dv.
        unsafe {
            self.module.launch(
                "attention_dkv_sum",
                [split_keys, width, 2],
                &[&key_parts, &out.partial_dk, &out.partial_dv, &to_k, &to_v, &int(width)?],
            )
        }
    }
}
