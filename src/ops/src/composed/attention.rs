//! Attention as products batched over rows and heads.
//!
//! Rows are laid out side by side, each with its own copy of the prefix and padded on the right. Causality then hides
//! the padding, so one mask serves all rows. The query heads that share a key head are stacked into one matrix.
//!
//! On long rows the cost is in passes over the scores, so as much as can be is left to the products.

use std::{
    collections::HashMap,
    ops::Range,
    sync::{Mutex, PoisonError},
};

use candle_core::{D, DType, Device, Result, Tensor};

use super::{NOTHING, dense_matmul};
use crate::{Heads, Packing};

/// The query positions that are scored at once, when each has this many scores over all rows and heads.
pub fn queries_at_once(scores_each: usize) -> usize {
    const SCORES: usize = 1 << 25;
    (SCORES / scores_each.max(1) / 16 * 16).clamp(16, 256)
}

/// How a packing maps to and from `[rows, length]`.
pub struct Grid {
    rows: usize,
    length: usize,
    /// `None` for a single row, which is its own grid.
    places: Option<Places>,
    masks: Mutex<HashMap<MaskShape, Tensor>>,
}

struct Places {
    /// For each cell, its packed token. Padding has none.
    tokens: Tensor,
    /// The same with none for the prefix's copies either.
    originals: Tensor,
    /// For each packed token, its first cell.
    cells: Tensor,
}

/// The last query is at the last key's position.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct MaskShape {
    queries: usize,
    group: usize,
    keys: usize,
    window: usize,
}

impl Grid {
    fn of<'a>(packing: &'a Packing, device: &Device) -> Result<&'a Self> {
        if let Some(grid) = packing.grid.get() {
            return Ok(grid);
        }
        let rows = packing.rows().len();
        let length = packing.prefix() + packing.rows().iter().map(Range::len).max().unwrap_or(0);
        let places = (rows > 1).then(|| Places::of(packing, length, device)).transpose()?;
        Ok(packing.grid.get_or_init(|| Self { rows, length, places, masks: Mutex::default() }))
    }

    /// `[tokens, key heads · n]` as a view of `[rows, key heads, length, n]`, taking the tokens that `which` picks.
    fn spread(&self, x: &Tensor, heads: Heads, which: fn(&Places) -> &Tensor) -> Result<Tensor> {
        let width = x.dim(1)? / heads.key_value;
        let cells = match &self.places {
            Some(places) => x.contiguous()?.index_select(which(places), 0)?,
            None => x.clone(),
        };
        cells.reshape((self.rows, (), heads.key_value, width))?.transpose(1, 2)
    }

    /// The reverse of [`Self::spread`], reading the prefix from the first row.
    fn pack(&self, x: &Tensor) -> Result<Tensor> {
        let cells = x.transpose(1, 2)?.force_contiguous()?.reshape((self.rows * self.length, ()))?;
        match &self.places {
            Some(places) => cells.index_select(&places.cells, 0),
            None => Ok(cells),
        }
    }

    /// Puts −∞ where a query does not see a key. Unless the window cuts in, that is only among the last keys.
    fn hide(&self, scores: Tensor, queries: usize, heads: Heads) -> Result<Tensor> {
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

impl Places {
    fn of(packing: &Packing, length: usize, device: &Device) -> Result<Self> {
        let mut tokens = vec![NOTHING; packing.rows().len() * length];
        let mut originals = tokens.clone();
        let mut cells = vec![NOTHING; packing.tokens()];
        for (row, own) in packing.rows().iter().enumerate() {
            for position in 0..packing.prefix() + own.len() {
                let cell = row * length + position;
                let token = packing.index(row, position);
                tokens[cell] = token as u32;
                if cells[token] == NOTHING {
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
    /// `[queries · group, keys]`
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
struct Spread<'a> {
    grid: &'a Grid,
    heads: Heads,
    past: usize,
    /// Scaled.
    q: Tensor,
    /// Contiguous, so that a product takes any stretch of their positions as it lies.
    k: Tensor,
    v: Tensor,
}

/// One block of queries.
struct Block {
    /// Among the grid's positions.
    queries: Range<usize>,
    keys: Range<usize>,
    /// `[rows, key heads, queries · group, size]`
    q: Tensor,
    /// The softmax, which was taken in f32.
    p: Tensor,
}

impl<'a> Spread<'a> {
    fn new([q, k, v]: [&Tensor; 3], heads: Heads, packing: &'a Packing) -> Result<Self> {
        let grid = Grid::of(packing, q.device())?;
        let spread = |x: &Tensor| grid.spread(x, heads, |places| &places.tokens);
        let q = spread(&q.affine(heads.scale.into(), 0.0)?)?;
        Ok(Self { grid, heads, past: packing.past(), q, k: spread(k)?.contiguous()?, v: spread(v)?.contiguous()? })
    }

    fn blocks(&self) -> impl Iterator<Item = Result<Block>> {
        let Grid { rows, length, .. } = *self.grid;
        let size = queries_at_once(rows * self.heads.query * (self.past + length));
        (0..length).step_by(size).map(move |start| self.block(start..length.min(start + size)))
    }

    fn block(&self, queries: Range<usize>) -> Result<Block> {
        let keys = self.heads.seen(self.past + queries.start..self.past + queries.end);
        let q = self.stacked(&self.q, &queries)?;
        let mut scores = dense_matmul(&q, &at(&self.k, &keys)?.t()?)?;
        if queries.len() > 1 {
            scores = self.grid.hide(scores, queries.len(), self.heads)?;
        }
        scores = scores.to_dtype(DType::F32)?;
        scores = candle_nn::ops::softmax_last_dim(&scores)?;
        Ok(Block { p: scores.to_dtype(q.dtype())?, queries, keys, q })
    }

    /// Some positions of a spread tensor, as contiguous `[rows, key heads, positions · group, size]`.
    fn stacked(&self, x: &Tensor, positions: &Range<usize>) -> Result<Tensor> {
        at(x, positions)?.contiguous()?.reshape((self.grid.rows, self.heads.key_value, (), self.heads.size))
    }

    /// Blocks of stacked query rows, back in packed form.
    fn joined(&self, blocks: &[Tensor]) -> Result<Tensor> {
        self.grid.pack(&Tensor::cat(blocks, 2)?.reshape((
            self.grid.rows,
            self.heads.key_value,
            self.grid.length,
            (),
        ))?)
    }
}

fn at(x: &Tensor, positions: &Range<usize>) -> Result<Tensor> {
    x.narrow(2, positions.start, positions.len())
}

pub fn forward(qkv: [&Tensor; 3], heads: Heads, packing: &Packing) -> Result<Tensor> {
    let layer = Spread::new(qkv, heads, packing)?;
    let weighted = |block: Block| dense_matmul(&block.p, &at(&layer.v, &block.keys)?);
    layer.joined(&layer.blocks().map(|block| weighted(block?)).collect::<Result<Vec<_>>>()?)
}

/// dV = Pᵀ·dY; dP = dY·Vᵀ; dS = P ⊙ (dP − Σ P ⊙ dP); dQ = scale · dS·K; dK = dSᵀ·(scale · Q).
///
/// A query's Σ P ⊙ dP equals its Σ dY ⊙ Y, so the whole bracket is one product: [dY, dY ⊙ Y]·[V, −1]ᵀ.
pub fn backward(qkv: [&Tensor; 3], heads: Heads, packing: &Packing, y: &Tensor, dy: &Tensor) -> Result<[Tensor; 3]> {
    let layer = Spread::new(qkv, heads, packing)?;
    let (grid, dtype) = (layer.grid, dy.dtype());
    let dy_y = grid.spread(&(dy * y)?, heads, |places| &places.originals)?;
    let dy = grid.spread(dy, heads, |places| &places.originals)?;
    let v_and_minus_one = Tensor::cat(&[&layer.v, &layer.v.affine(0.0, -1.0)?], D::Minus1)?;
    let mut dq = Vec::new();
    let mut sums: [Option<Tensor>; 2] = [None, None];
    for block in layer.blocks() {
        let Block { queries, keys, q, p } = block?;
        let dy = layer.stacked(&dy, &queries)?;
        let both = Tensor::cat(&[&dy, &layer.stacked(&dy_y, &queries)?], D::Minus1)?;
        let ds = (&p * dense_matmul(&both, &at(&v_and_minus_one, &keys)?.t()?)?)?;
        dq.push(dense_matmul(&ds, &at(&layer.k, &keys)?)?);
        for (sum, part) in sums.iter_mut().zip([dense_matmul(&ds.t()?, &q)?, dense_matmul(&p.t()?, &dy)?]) {
            let part = part.to_dtype(DType::F32)?.pad_with_zeros(2, keys.start, grid.length - keys.end)?;
            *sum = Some(sum.take().map_or(Ok(part.clone()), |sum| sum + part)?);
        }
    }
    // Every row's copy of the prefix has gathered some of its gradient.
    let packed = |sum: Option<Tensor>| {
        let Some(sum) = sum else { candle_core::bail!("attention over no tokens") };
        let (all, prefix) = (grid.pack(&sum)?, packing.prefix());
        if prefix > 0 {
            all.slice_set(&sum.narrow(2, 0, prefix)?.sum(0)?.transpose(0, 1)?.reshape((prefix, ()))?, 0, 0)?;
        }
        all.to_dtype(dtype)
    };
    let [dk, dv] = sums;
    Ok([layer.joined(&dq)?.affine(heads.scale.into(), 0.0)?, packed(dk)?, packed(dv)?])
}
