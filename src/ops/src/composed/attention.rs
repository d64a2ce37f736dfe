//! Causal attention in plain candle calls, as matmuls that are batched over sequences and heads.
//!
//! The packed tokens are unpacked into a padded grid `[rows, length]`, in which each row has its own copy of shared tokens
//! and is padded on the right. Causality then hides the padding, so one mask serves all rows. The query heads that
//! share a key head are stacked into one matrix.
//!
//! On long rows most time goes into passes over the scores, so as much work as possible is folded into the matmuls.

use std::{
    ops::Range,
    sync::{Mutex, PoisonError},
};

use candle_core::{D, DType, Device, Result, Tensor};

use super::primitives::{ZERO_ROW, dense_matmul};
use crate::{
    Heads, Packing,
    attention::AttentionOutput,
    once::get_or_try_init,
    padded_grid::{GridIndices, MaskShape, PaddedGrid},
};

/// How many query positions to score at once, when each has `scores_each` scores over all rows and heads.
pub fn queries_at_once(scores_each: usize) -> usize {
    const SCORES: usize = 1 << 25;
    (SCORES / scores_each.max(1) / 16 * 16).clamp(16, 256)
}

impl PaddedGrid {
    /// The packing's grid, which is built on first use.
    fn for_packing<'a>(packing: &'a Packing, device: &Device) -> Result<&'a Self> {
        get_or_try_init(&packing.grid, || {
            let (rows, length) = (packing.rows().len(), packing.longest_row());
            let indices = (rows > 1).then(|| GridIndices::new(packing, length, device)).transpose()?;
            Ok(Self { rows, length, indices, masks: Mutex::default() })
        })
    }

    /// Unpacks `[tokens, key heads · n]` into `[rows, key heads, length, n]`, by the indices that `which` picks.
    fn unpack(&self, x: &Tensor, heads: Heads, which: fn(&GridIndices) -> &Tensor) -> Result<Tensor> {
        let width = x.dim(1)? / heads.key_value;
        let cells = match &self.indices {
            Some(indices) => x.contiguous()?.index_select(which(indices), 0)?,
            None => x.clone(),
        };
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
        let all = scores.dim(3)?;
        let window = heads.window.filter(|&window| window < all);
        let keys = if window.is_some() { all } else { queries };
        let shape = MaskShape { queries, group: heads.group(), keys, window: window.unwrap_or(keys) };
        let mut masks = self.masks.lock().unwrap_or_else(PoisonError::into_inner);
        let mask = match masks.get(&shape) {
            Some(mask) => mask,
            None => masks.entry(shape).or_insert(shape.mask(scores.device())?.to_dtype(scores.dtype())?),
        };
        let masked = scores.narrow(3, all - keys, keys)?.broadcast_add(mask)?;
        if keys == all { Ok(masked) } else { scores.slice_set(&masked, 3, all - keys).map(|()| scores) }
    }
}

impl GridIndices {
    fn new(packing: &Packing, length: usize, device: &Device) -> Result<Self> {
        let mut tokens = vec![ZERO_ROW; packing.rows().len() * length];
        let mut originals = tokens.clone();
        let mut cells = vec![ZERO_ROW; packing.tokens()];
        for row in 0..packing.rows().len() {
            for position in 0..packing.row_length(row) {
                let cell = row * length + position;
                let token = packing.index(row, position);
                tokens[cell] = token as u32;
                if cells[token] == ZERO_ROW {
                    cells[token] = cell as u32;
                    originals[cell] = token as u32;
                }
            }
        }
        let upload = |indices| Tensor::new(indices, device);
        Ok(Self { tokens: upload(tokens)?, originals: upload(originals)?, cells: upload(cells)? })
    }
}

impl MaskShape {
    /// The additive mask `[queries · group, keys]`: 0 where a key is visible, and −∞ elsewhere.
    fn mask(self, device: &Device) -> Result<Tensor> {
        let mut mask = vec![f32::NEG_INFINITY; self.queries * self.group * self.keys];
        for (row, scores) in mask.chunks_exact_mut(self.keys).enumerate() {
            let end = self.keys - self.queries + row / self.group + 1;
            scores[end.saturating_sub(self.window)..end].fill(0.0);
        }
        Tensor::from_vec(mask, (self.queries * self.group, self.keys), device)
    }
}

/// A layer's queries, keys and values on the grid.
struct PaddedQkv<'a> {
    grid: &'a PaddedGrid,
    heads: Heads,
    past: usize,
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
        let unpack = |x: &Tensor| grid.unpack(x, heads, |indices| &indices.tokens);
        let q = unpack(&q.affine(heads.scale.into(), 0.0)?)?;
        Ok(Self {
            grid,
            heads,
            past: packing.past(),
            sinks,
            q,
            k: unpack(k)?.contiguous()?,
            v: unpack(v)?.contiguous()?,
        })
    }

    fn blocks(&self) -> impl Iterator<Item = Result<QueryBlock>> {
        let PaddedGrid { rows, length, .. } = *self.grid;
        let size = queries_at_once(rows * self.heads.query * (self.past + length));
        (0..length).step_by(size).map(move |start| self.block(start..length.min(start + size)))
    }

    fn block(&self, queries: Range<usize>) -> Result<QueryBlock> {
        let keys = self.heads.seen(self.past + queries.start..self.past + queries.end);
        let q = self.stacked(&self.q, &queries)?;
        let mut scores = dense_matmul(&q, &narrow_positions(&self.k, &keys)?.t()?)?;
        if queries.len() > 1 {
            scores = self.grid.apply_causal_mask(scores, queries.len(), self.heads)?;
        }
        scores = scores.to_dtype(DType::F32)?;
        if let Some(sinks) = self.sinks {
            let (rows, key_heads, group) = (self.grid.rows, self.heads.key_value, self.heads.group());
            let column =
                sinks.reshape((1, key_heads, 1, group))?.broadcast_as((rows, key_heads, queries.len(), group))?;
            scores = Tensor::cat(&[scores, column.contiguous()?.reshape((rows, key_heads, (), 1))?], 3)?;
        }
        scores = candle_nn::ops::softmax_last_dim(&scores)?.narrow(3, 0, keys.len())?.contiguous()?;
        Ok(QueryBlock { p: scores.to_dtype(q.dtype())?, queries, keys, q })
    }

    /// Some positions of an unpacked tensor, as contiguous `[rows, key heads, positions · group, size]`.
    fn stacked(&self, x: &Tensor, positions: &Range<usize>) -> Result<Tensor> {
        narrow_positions(x, positions)?.contiguous()?.reshape((
            self.grid.rows,
            self.heads.key_value,
            (),
            self.heads.size,
        ))
    }

    /// Concatenates the blocks' stacked query rows, and packs them as `[tokens, query heads · size]`.
    fn concat_and_pack(&self, blocks: &[Tensor]) -> Result<Tensor> {
        self.grid.pack(&Tensor::cat(blocks, 2)?.reshape((
            self.grid.rows,
            self.heads.key_value,
            self.grid.length,
            (),
        ))?)
    }
}

fn narrow_positions(x: &Tensor, positions: &Range<usize>) -> Result<Tensor> {
    x.narrow(2, positions.start, positions.len())
}

/// softmax(scale · Q·Kᵀ)·V for packed tokens, as `[tokens, query heads · size]`.
pub fn forward(qkv: [&Tensor; 3], heads: Heads, sinks: Option<&Tensor>, packing: &Packing) -> Result<Tensor> {
    let layer = PaddedQkv::new(qkv, heads, sinks, packing)?;
    let weighted = |block: QueryBlock| dense_matmul(&block.p, &narrow_positions(&layer.v, &block.keys)?);
    layer.concat_and_pack(&layer.blocks().map(|block| weighted(block?)).collect::<Result<Vec<_>>>()?)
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
    let (grid, dtype) = (layer.grid, dy.dtype());
    let dy_y = grid.unpack(&(dy * &attended.y)?, heads, |indices| &indices.originals)?;
    let dy = grid.unpack(dy, heads, |indices| &indices.originals)?;
    let v_and_minus_one = Tensor::cat(&[&layer.v, &layer.v.affine(0.0, -1.0)?], D::Minus1)?;
    let mut dq = Vec::new();
    let mut sums: [Option<Tensor>; 2] = [None, None];
    for block in layer.blocks() {
        let QueryBlock { queries, keys, q, p } = block?;
        let dy = layer.stacked(&dy, &queries)?;
        let both = Tensor::cat(&[&dy, &layer.stacked(&dy_y, &queries)?], D::Minus1)?;
        let ds = (&p * dense_matmul(&both, &narrow_positions(&v_and_minus_one, &keys)?.t()?)?)?;
        dq.push(dense_matmul(&ds, &narrow_positions(&layer.k, &keys)?)?);
        for (sum, part) in sums.iter_mut().zip([dense_matmul(&ds.t()?, &q)?, dense_matmul(&p.t()?, &dy)?]) {
            let part = part.to_dtype(DType::F32)?.pad_with_zeros(2, keys.start, grid.length - keys.end)?;
            *sum = Some(sum.take().map_or(Ok(part.clone()), |sum| sum + part)?);
        }
    }
    // Every row's copy of a shared token has gathered some of its gradient.
    let packed = |sum: Option<Tensor>| {
        let Some(sum) = sum else { candle_core::bail!("attention over no tokens") };
        let (all, mut rows_before) = (grid.pack(&sum)?, 0);
        for (index, segment) in packing.segments().iter().enumerate() {
            let rows = if index == 0 { grid.rows } else { packing.children(index).count() };
            if rows > 0 && !segment.tokens.is_empty() {
                let copies = sum.narrow(0, rows_before, rows)?.narrow(2, segment.depth, segment.tokens.len())?;
                let total = copies.sum(0)?.transpose(0, 1)?.reshape((segment.tokens.len(), ()))?;
                all.slice_set(&total, 0, segment.tokens.start)?;
            }
            rows_before += usize::from(rows == 0);
        }
        all.to_dtype(dtype)
    };
    let [dk, dv] = sums;
    Ok([layer.concat_and_pack(&dq)?.affine(heads.scale.into(), 0.0)?, packed(dk)?, packed(dv)?])
}
