//! Causal attention in plain candle calls, as matmuls that are batched over sequences and heads.
//!
//! The packed tokens are unpacked into a padded grid `[rows, length]`, in which each row has its own copy of shared tokens
//! and is padded on the right. Causality then hides the padding, so one mask serves all rows. The query heads that
//! share a key head are a group, and are stacked into one matrix. In shapes, `group` is their number.
//!
//! On long rows most time goes into passes over the scores, so as much work as possible is folded into the matmuls.

use std::{
    ops::Range,
    sync::{Mutex, PoisonError},
};

use candle_core::{D, DType, Device, Result, Tensor};

use super::primitives::{ZERO_ROW, add_to, dense_matmul};
use crate::{
    Heads, Packing,
    attention::AttentionOutput,
    once::get_or_try_init,
    padded_grid::{GridIndices, MaskShape, PaddedGrid},
};

/// How many query positions to score at once, when each has `scores_each` scores over all rows and heads. It is
/// as many as fit a budget of scores, as a multiple of 16 from 16 to 256.
pub fn queries_at_once(scores_each: usize) -> usize {
    // These take 128 MiB in f32.
    const SCORES_BUDGET: usize = 1 << 25;
    let fitting = SCORES_BUDGET / scores_each.max(1);
    let in_whole_sixteens = fitting / 16 * 16;
    in_whole_sixteens.clamp(16, 256)
}

/// What the cells of a shared token get in the rows after its first.
#[derive(Clone, Copy)]
enum SharedTokens {
    Copied,
    Zeroed,
}

impl PaddedGrid {
    /// The packing's grid, which is built on first use.
    fn for_packing<'a>(packing: &'a Packing, device: &Device) -> Result<&'a Self> {
        get_or_try_init(&packing.grid, || Self::new(packing, device))
    }

    fn new(packing: &Packing, device: &Device) -> Result<Self> {
        let rows = packing.rows().len();
        let length = packing.longest_row();
        let indices = if rows > 1 { Some(GridIndices::new(packing, length, device)?) } else { None };
        Ok(Self { rows, length, indices, masks: Mutex::default() })
    }

    /// Unpacks `[tokens, key heads · n]` into `[rows, key heads, length, n]`.
    fn unpack(&self, x: &Tensor, heads: Heads, shared: SharedTokens) -> Result<Tensor> {
        let width = x.dim(1)? / heads.key_value;
        let mut cells = x.clone();
        if let Some(indices) = &self.indices {
            let tokens = match shared {
                SharedTokens::Copied => &indices.tokens,
                SharedTokens::Zeroed => &indices.originals,
            };
            cells = x.contiguous()?.index_select(tokens, 0)?;
        }
        cells.reshape((self.rows, (), heads.key_value, width))?.transpose(1, 2)
    }

    /// Packs `[rows, key heads, length, n]` into `[tokens, key heads · n]`, reading shared tokens from their first row.
    fn pack(&self, x: &Tensor) -> Result<Tensor> {
        let cells = x.transpose(1, 2)?.force_contiguous()?.reshape((self.rows * self.length, ()))?;
        match &self.indices {
            Some(indices) => cells.index_select(&indices.cells, 0),
            None => Ok(cells),
        }
    }

    /// Puts −∞ in `scores: [rows, key heads, queries · group, keys]` where a query does not see a key. Unless a sliding
    /// window applies, only the last `queries` keys need masking.
    fn apply_causal_mask(&self, scores: Tensor, queries: usize, heads: Heads) -> Result<Tensor> {
        let all_keys = scores.dim(3)?;
        let group = heads.group();
        let shape = match heads.window {
            Some(window) if window < all_keys => MaskShape { queries, group, keys: all_keys, window },
            _ => MaskShape { queries, group, keys: queries, window: queries },
        };
        let mask = self.mask_like(&scores, shape)?;

        let first_key = all_keys - shape.keys;
        let masked = scores.narrow(3, first_key, shape.keys)?.broadcast_add(&mask)?;
        if first_key == 0 {
            return Ok(masked);
        }
        scores.slice_set(&masked, 3, first_key)?;
        Ok(scores)
    }

    /// The mask of this shape, which is made on first use, on the device of `scores` and in their type.
    fn mask_like(&self, scores: &Tensor, shape: MaskShape) -> Result<Tensor> {
        let mut masks = self.masks.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(mask) = masks.get(&shape) {
            return Ok(mask.clone());
        }
        let mask = shape.mask(scores.device())?.to_dtype(scores.dtype())?;
        masks.insert(shape, mask.clone());
        Ok(mask)
    }

    /// Adds a block's gradient for some `keys` to the sum over the blocks before it, which is in f32.
    fn add_key_gradient(&self, sum: Option<Tensor>, part: Tensor, keys: &Range<usize>) -> Result<Option<Tensor>> {
        let padded = part.to_dtype(DType::F32)?.pad_with_zeros(2, keys.start, self.length - keys.end)?;
        Ok(Some(add_to(sum.as_ref(), padded)?))
    }

    /// Packs the gradient of the keys or of the values. Every row's copy of a shared token has gathered some of it.
    fn pack_key_gradient(&self, sum: Tensor, packing: &Packing) -> Result<Tensor> {
        let packed = self.pack(&sum)?;
        // A segment without children ends one row of the grid, so this counts the rows before the current segment.
        let mut rows_before = 0;
        for (index, segment) in packing.segments().iter().enumerate() {
            let is_prefix = index == 0;
            let sharing_rows = if is_prefix { self.rows } else { packing.children(index).count() };
            // A row's own tokens have only one copy, which `pack` has read.
            if sharing_rows == 0 {
                rows_before += 1;
                continue;
            }
            if segment.tokens.is_empty() {
                continue;
            }

            // Segments are stored depth first, so the rows that share this one are the next rows of the grid.
            let copies = sum.narrow(0, rows_before, sharing_rows)?.narrow(2, segment.depth, segment.tokens.len())?;
            let total = copies.sum(0)?.transpose(0, 1)?.reshape((segment.tokens.len(), ()))?;
            packed.slice_set(&total, 0, segment.tokens.start)?;
        }
        Ok(packed)
    }
}

impl GridIndices {
    fn new(packing: &Packing, length: usize, device: &Device) -> Result<Self> {
        // `tokens` gives each cell its token, and `originals` does so only for the first copy of a token. `cells` gives
        // each token the cell of that copy. An index that stays `ZERO_ROW` selects zeros.
        let mut tokens = vec![ZERO_ROW; packing.rows().len() * length];
        let mut originals = tokens.clone();
        let mut cells = vec![ZERO_ROW; packing.tokens()];
        for row in 0..packing.rows().len() {
            for position in 0..packing.row_length(row) {
                let cell = row * length + position;
                let token = packing.index(row, position);
                tokens[cell] = token as u32;
                let is_first_copy = cells[token] == ZERO_ROW;
                if is_first_copy {
                    cells[token] = cell as u32;
                    originals[cell] = token as u32;
                }
            }
        }

        Ok(Self {
            tokens: Tensor::new(tokens, device)?,
            originals: Tensor::new(originals, device)?,
            cells: Tensor::new(cells, device)?,
        })
    }
}

impl MaskShape {
    /// The additive mask `[queries · group, keys]`: 0 where a key is visible, and −∞ elsewhere.
    fn mask(self, device: &Device) -> Result<Tensor> {
        let mut mask = vec![f32::NEG_INFINITY; self.queries * self.group * self.keys];
        for (row, scores) in mask.chunks_exact_mut(self.keys).enumerate() {
            // The queries are at the last keys' positions, and each sees the keys up to its own.
            let position = self.keys - self.queries + row / self.group;
            let end = position + 1;
            scores[end.saturating_sub(self.window)..end].fill(0.0);
        }
        Tensor::from_vec(mask, (self.queries * self.group, self.keys), device)
    }
}

/// A layer's queries, keys and values on the grid.
struct PaddedQkv<'a> {
    grid: &'a PaddedGrid,
    heads: Heads,
    /// How many cached keys come before the first query. It is 0 except when decoding.
    past: usize,
    /// For each query head, a score that joins the softmax and has no value.
    sinks: Option<&'a Tensor>,
    /// Already multiplied by the attention scale.
    q: Tensor,
    /// k and v are contiguous, so that a matmul can take any range of their positions without a copy.
    k: Tensor,
    v: Tensor,
}

/// One block of queries, with its attention weights.
struct QueryBlock {
    /// The queries' positions in the grid.
    queries: Range<usize>,
    keys: Range<usize>,
    /// `[rows, key heads, queries · group, size]`
    q: Tensor,
    /// `[rows, key heads, queries · group, keys]`: the softmax of the scores, which was taken in f32.
    p: Tensor,
}

impl<'a> PaddedQkv<'a> {
    fn new([q, k, v]: [&Tensor; 3], heads: Heads, sinks: Option<&'a Tensor>, packing: &'a Packing) -> Result<Self> {
        let grid = PaddedGrid::for_packing(packing, q.device())?;
        let q = grid.unpack(&q.affine(heads.scale.into(), 0.0)?, heads, SharedTokens::Copied)?;
        let k = grid.unpack(k, heads, SharedTokens::Copied)?.contiguous()?;
        let v = grid.unpack(v, heads, SharedTokens::Copied)?.contiguous()?;
        Ok(Self { grid, heads, past: packing.past(), sinks, q, k, v })
    }

    fn blocks(&self) -> impl Iterator<Item = Result<QueryBlock>> {
        let PaddedGrid { rows, length, .. } = *self.grid;
        let size = queries_at_once(rows * self.heads.query * (self.past + length));
        (0..length).step_by(size).map(move |start| self.block(start..length.min(start + size)))
    }

    fn block(&self, queries: Range<usize>) -> Result<QueryBlock> {
        let keys = self.heads.seen(self.past + queries.start..self.past + queries.end);
        let q = self.stacked(&self.q, &queries)?;
        let k = narrow_positions(&self.k, &keys)?;

        let mut scores = dense_matmul(&q, &k.t()?)?;
        // A single query sees all of these keys.
        if queries.len() > 1 {
            scores = self.grid.apply_causal_mask(scores, queries.len(), self.heads)?;
        }
        scores = scores.to_dtype(DType::F32)?;
        if let Some(sinks) = self.sinks {
            scores = Tensor::cat(&[scores, self.sink_column(sinks, queries.len())?], 3)?;
        }

        // A sink has no value, so its column is dropped after the softmax.
        scores = candle_nn::ops::softmax_last_dim(&scores)?.narrow(3, 0, keys.len())?.contiguous()?;
        let p = scores.to_dtype(q.dtype())?;
        Ok(QueryBlock { queries, keys, q, p })
    }

    /// The sinks as one more column of a block's scores: `[rows, key heads, queries · group, 1]`.
    fn sink_column(&self, sinks: &Tensor, queries: usize) -> Result<Tensor> {
        let rows = self.grid.rows;
        let key_heads = self.heads.key_value;
        let group = self.heads.group();
        let by_query = sinks.reshape((1, key_heads, 1, group))?.broadcast_as((rows, key_heads, queries, group))?;
        by_query.contiguous()?.reshape((rows, key_heads, (), 1))
    }

    /// Some positions of an unpacked tensor, as contiguous `[rows, key heads, positions · group, size]`.
    fn stacked(&self, x: &Tensor, positions: &Range<usize>) -> Result<Tensor> {
        let part = narrow_positions(x, positions)?.contiguous()?;
        part.reshape((self.grid.rows, self.heads.key_value, (), self.heads.size))
    }

    /// Concatenates the blocks' stacked query rows, and packs them as `[tokens, query heads · size]`.
    fn concat_and_pack(&self, blocks: &[Tensor]) -> Result<Tensor> {
        let joined = Tensor::cat(blocks, 2)?;
        let unpacked = joined.reshape((self.grid.rows, self.heads.key_value, self.grid.length, ()))?;
        self.grid.pack(&unpacked)
    }
}

fn narrow_positions(x: &Tensor, positions: &Range<usize>) -> Result<Tensor> {
    x.narrow(2, positions.start, positions.len())
}

/// softmax(scale · Q·Kᵀ)·V for packed tokens, as `[tokens, query heads · size]`.
pub fn forward(qkv: [&Tensor; 3], heads: Heads, sinks: Option<&Tensor>, packing: &Packing) -> Result<Tensor> {
    let layer = PaddedQkv::new(qkv, heads, sinks, packing)?;
    let mut outputs = Vec::new();
    for block in layer.blocks() {
        let block = block?;
        let v = narrow_positions(&layer.v, &block.keys)?;
        outputs.push(dense_matmul(&block.p, &v)?);
    }
    layer.concat_and_pack(&outputs)
}

/// dV = Pᵀ·dY; dP = dY·Vᵀ; dS = P ⊙ (dP − Σ P ⊙ dP); dQ = scale · dS·K; dK = dSᵀ·(scale · Q).
///
/// A query's Σ P ⊙ dP equals its Σ dY ⊙ Y, so the whole bracket is one product: [dY, dY ⊙ Y]·[V, −1]ᵀ.
pub fn backward(
    qkv: [&Tensor; 3],
    heads: Heads,
    packing: &Packing,
    attended: &AttentionOutput,
    dy: &Tensor,
) -> Result<[Tensor; 3]> {
    let layer = PaddedQkv::new(qkv, heads, attended.sinks.as_ref(), packing)?;
    let grid = layer.grid;
    let dtype = dy.dtype();
    // A shared token's output was read from its first copy, so only that copy gets its gradient.
    let dy_y = grid.unpack(&(dy * &attended.y)?, heads, SharedTokens::Zeroed)?;
    let dy = grid.unpack(dy, heads, SharedTokens::Zeroed)?;
    // 0·V − 1 is a tensor of −1 in the shape of V.
    let v_and_minus_one = Tensor::cat(&[&layer.v, &layer.v.affine(0.0, -1.0)?], D::Minus1)?;

    let mut dq_blocks = Vec::new();
    let mut dk = None;
    let mut dv = None;
    for block in layer.blocks() {
        let QueryBlock { queries, keys, q, p } = block?;
        let dy = layer.stacked(&dy, &queries)?;
        let left = Tensor::cat(&[&dy, &layer.stacked(&dy_y, &queries)?], D::Minus1)?;
        let right = narrow_positions(&v_and_minus_one, &keys)?;
        let ds = (&p * dense_matmul(&left, &right.t()?)?)?;

        dq_blocks.push(dense_matmul(&ds, &narrow_positions(&layer.k, &keys)?)?);
        dk = grid.add_key_gradient(dk, dense_matmul(&ds.t()?, &q)?, &keys)?;
        dv = grid.add_key_gradient(dv, dense_matmul(&p.t()?, &dy)?, &keys)?;
    }

    let dq = layer.concat_and_pack(&dq_blocks)?.affine(heads.scale.into(), 0.0)?;
    let (Some(dk), Some(dv)) = (dk, dv) else { candle_core::bail!("attention over no tokens") };
    let dk = grid.pack_key_gradient(dk, packing)?.to_dtype(dtype)?;
    let dv = grid.pack_key_gradient(dv, packing)?.to_dtype(dtype)?;
    Ok([dq, dk, dv])
}
