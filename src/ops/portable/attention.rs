//! Attention as products batched over rows and heads.
//!
//! Rows are laid out side by side, each with its own copy of the prefix and padded on the right. Causality then hides
//! the padding, so one mask serves all rows. The query heads that share a key head are stacked into one matrix.

use std::{
    collections::HashMap,
    ops::Range,
    sync::{Mutex, PoisonError},
};

use candle_core::{D, DType, Device, Result, Tensor};

use super::matmul;
use crate::ops::{Heads, Packing};

/// Query positions scored at once.
const BLOCK: usize = 256;

/// How a packing maps to and from `[rows, length]`.
pub struct Grid {
    rows: usize,
    length: usize,
    /// For each cell, its packed token (any, for padding); and for each packed token, its first cell.
    /// `None` for a single row, which is its own grid.
    places: Option<(Tensor, Tensor)>,
    /// By first query and window.
    masks: Mutex<HashMap<(usize, Option<usize>), Tensor>>,
}

impl Grid {
    fn of<'a>(packing: &'a Packing, device: &Device) -> Result<&'a Self> {
        if let Some(grid) = packing.grid.get() {
            return Ok(grid);
        }
        let rows = packing.rows();
        let prefix = packing.prefix();
        let length = prefix + rows.iter().map(Range::len).max().unwrap_or(0);
        let mut tokens = vec![0u32; rows.len() * length];
        let mut cells = vec![0u32; packing.tokens()];
        for (row, own) in rows.iter().enumerate().rev() {
            for position in 0..prefix + own.len() {
                let cell = row * length + position;
                let token = packing.index(row, position);
                tokens[cell] = token as u32;
                cells[token] = cell as u32;
            }
        }
        let places =
            if rows.len() > 1 { Some((Tensor::new(tokens, device)?, Tensor::new(cells, device)?)) } else { None };
        Ok(packing.grid.get_or_init(|| Self { rows: rows.len(), length, places, masks: Mutex::default() }))
    }

    /// `[tokens, key heads · n]` to `[rows, key heads, length, n]`, as a view where it can be.
    fn spread(&self, x: &Tensor, heads: Heads) -> Result<Tensor> {
        let width = x.dim(1)? / heads.key_value;
        let x = self.places.as_ref().map_or(Ok(x.clone()), |(tokens, _)| x.contiguous()?.index_select(tokens, 0))?;
        x.reshape((self.rows, (), heads.key_value, width))?.transpose(1, 2)
    }

    /// The reverse of [`Self::spread`], reading the prefix from the first row.
    fn pack(&self, x: &Tensor) -> Result<Tensor> {
        let cells = x.transpose(1, 2)?.force_contiguous()?.reshape((self.rows * self.length, ()))?;
        self.places.as_ref().map_or(Ok(cells.clone()), |(_, first)| cells.index_select(first, 0))
    }

    /// `[rows, 1, length, 1]`: 1 for the cells that [`Self::pack`] reads, and 0 for padding and copies.
    fn read_cells(&self, dtype: DType) -> Result<Option<Tensor>> {
        let Some((tokens, first)) = &self.places else { return Ok(None) };
        let own = Tensor::arange(0, tokens.elem_count() as u32, tokens.device())?;
        first.index_select(tokens, 0)?.eq(&own)?.to_dtype(dtype)?.reshape((self.rows, 1, self.length, 1)).map(Some)
    }

    /// `[queries · group, keys]`: 0 where a query sees a key, −∞ where it does not.
    fn mask(&self, queries: Range<usize>, heads: Heads, device: &Device) -> Result<Tensor> {
        // A mask depends on where its block starts only through how many keys precede it, and is kept for the next
        // layer only while it is small: kept for every block, masks would grow with the square of the length.
        let keys = heads.seen(queries.clone());
        let mut masks = self.masks.lock().unwrap_or_else(PoisonError::into_inner);
        let name = (queries.start, heads.window);
        if let Some(mask) = masks.get(&name).filter(|mask| mask.dims()[0] == queries.len() * heads.group()) {
            return Ok(mask.clone());
        }
        let at = queries.clone().flat_map(|at| std::iter::repeat_n(at as f32, heads.group()));
        let at = Tensor::from_iter(at, device)?.unsqueeze(1)?;
        let back = at.broadcast_sub(&Tensor::arange(keys.start as f32, keys.end as f32, device)?.unsqueeze(0)?)?;
        let seen = heads.window.map_or(back.ge(0.0), |window| back.ge(0.0)? * back.lt(window as f64)?)?;
        let mask = seen.to_dtype(DType::F32)?.log()?;
        if keys.end <= 8 * BLOCK {
            masks.insert(name, mask.clone());
        }
        Ok(mask)
    }
}

/// One block of queries, with the keys and values that it sees.
struct Block {
    /// Among the grid's positions.
    queries: Range<usize>,
    keys: Range<usize>,
    /// Scaled: `[rows, key heads, queries · group, size]`.
    q: Tensor,
    k: Tensor,
    v: Tensor,
    /// The softmax, in f32.
    p: Tensor,
}

fn blocks(qkv: [&Tensor; 3], heads: Heads, packing: &Packing) -> Result<impl Iterator<Item = Result<Block>>> {
    let grid = Grid::of(packing, qkv[0].device())?;
    let q = grid.spread(&qkv[0].affine(heads.scale.into(), 0.0)?, heads)?;
    let k = grid.spread(qkv[1], heads)?;
    let v = grid.spread(qkv[2], heads)?;
    Ok((0..grid.length).step_by(BLOCK).map(move |start| {
        let queries = start..grid.length.min(start + BLOCK);
        let positions = packing.past() + queries.start..packing.past() + queries.end;
        let keys = heads.seen(positions.clone());
        let q = stacked(&q, &queries, heads)?;
        let k = stacked(&k, &keys, heads)?;
        let v = stacked(&v, &keys, heads)?;
        let mut scores = matmul(&q, &k.t()?)?.to_dtype(DType::F32)?;
        if queries.len() > 1 {
            scores = scores.broadcast_add(&grid.mask(positions, heads, q.device())?)?;
        }
        Ok(Block { queries, keys, q, k, v, p: candle_nn::ops::softmax_last_dim(&scores)? })
    }))
}

/// Some positions of a spread tensor, as contiguous `[rows, key heads, positions · group, size]`.
fn stacked(x: &Tensor, positions: &Range<usize>, heads: Heads) -> Result<Tensor> {
    x.narrow(2, positions.start, positions.len())?.contiguous()?.reshape((x.dim(0)?, heads.key_value, (), heads.size))
}

/// Blocks of stacked query rows, back in packed form.
fn joined(blocks: &[Tensor], grid: &Grid, heads: Heads) -> Result<Tensor> {
    grid.pack(&Tensor::cat(blocks, 2)?.reshape((grid.rows, heads.key_value, grid.length, ()))?)
}

pub fn forward(qkv: [&Tensor; 3], heads: Heads, packing: &Packing) -> Result<Tensor> {
    let weighted = |block: Block| matmul(&block.p.to_dtype(block.v.dtype())?, &block.v);
    let outputs = blocks(qkv, heads, packing)?.map(|block| weighted(block?)).collect::<Result<Vec<_>>>()?;
    joined(&outputs, Grid::of(packing, qkv[0].device())?, heads)
}

/// dV = Pᵀ·dY; dP = dY·Vᵀ; dS = P·(dP − Σ P·dP); dQ = scale · dS·K; dK = dSᵀ·(scale · Q).
pub fn backward(qkv: [&Tensor; 3], heads: Heads, packing: &Packing, dy: &Tensor) -> Result<[Tensor; 3]> {
    let grid = Grid::of(packing, dy.device())?;
    let dtype = dy.dtype();
    let mut dy = grid.spread(dy, heads)?;
    if let Some(read) = grid.read_cells(dtype)? {
        dy = dy.broadcast_mul(&read)?;
    }
    let mut dq = Vec::new();
    let mut sums: [Option<Tensor>; 2] = [None, None];
    for block in blocks(qkv, heads, packing)? {
        let Block { queries, keys, q, k, v, p } = block?;
        let dy = stacked(&dy, &queries, heads)?;
        let weighted = (&p * matmul(&dy, &v.t()?)?.to_dtype(DType::F32)?)?;
        let ds = (&weighted - p.broadcast_mul(&weighted.sum_keepdim(D::Minus1)?)?)?.to_dtype(dtype)?;
        dq.push(matmul(&ds, &k)?);
        for (sum, part) in sums.iter_mut().zip([matmul(&ds.t()?, &q)?, matmul(&p.to_dtype(dtype)?.t()?, &dy)?]) {
            let part = part.to_dtype(DType::F32)?.pad_with_zeros(2, keys.start, grid.length - keys.end)?;
            *sum = Some(sum.take().map_or(Ok(part.clone()), |sum| sum + part)?);
        }
    }
    // Every row's copy of the prefix has gathered some of its gradient.
    let packed = |sum: Option<Tensor>| {
        let Some(sum) = sum else { candle_core::bail!("attention over no tokens") };
        let all = grid.pack(&sum)?;
        let prefix = packing.prefix();
        if prefix > 0 {
            all.slice_set(&sum.narrow(2, 0, prefix)?.sum(0)?.transpose(0, 1)?.reshape((prefix, ()))?, 0, 0)?;
        }
        all.to_dtype(dtype)
    };
    let [dk, dv] = sums;
    Ok([joined(&dq, grid, heads)?.affine(heads.scale.into(), 0.0)?, packed(dk)?, packed(dv)?])
}
