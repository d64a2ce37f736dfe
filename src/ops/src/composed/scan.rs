//! The scan in plain candle calls and in f32, one chunk at a time and batched over the heads. `crate::scan` has the
//! formulas, and the names here follow them.
//!
//! `crate::packing` describes the segments of a batch: the prefix, which is segment 0, the stems and the rows.

use std::ops::Range;

use candle_core::{DType, Device, Result, Tensor};

use super::primitives::dense_matmul;
use crate::{Packing, Scan, ScanHeads};

const CHUNK: usize = 64;

/// A matrix product for each head.
fn mm(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    dense_matmul(&a.contiguous()?, &b.contiguous()?)
}

/// `[tokens, heads · size]` as `[value heads, tokens, size]` in f32. A key head is repeated for each of its value heads.
fn by_head(x: &Tensor, heads: usize, value_heads: usize) -> Result<Tensor> {
    let tokens = x.dim(0)?;
    let size = x.dim(1)? / heads;
    let x = x.to_dtype(DType::F32)?.reshape((tokens, heads, 1, size))?.permute((1, 2, 0, 3))?;
    let repeated = x.broadcast_as((heads, value_heads / heads, tokens, size))?.contiguous()?;
    repeated.reshape((value_heads, tokens, size))
}

/// Joins chunks of `[value heads, tokens, size]` as `[tokens, heads · size]`, and sums those of one key head.
fn by_token(chunks: &[Tensor], heads: usize, dtype: DType) -> Result<Tensor> {
    let x = Tensor::cat(chunks, 1)?;
    let (_, tokens, size) = x.dims3()?;
    let summed = x.reshape((heads, (), tokens, size))?.sum(1)?;
    summed.transpose(0, 1)?.contiguous()?.reshape((tokens, ()))?.to_dtype(dtype)
}

/// The masks of a whole chunk, as `[masks, CHUNK, CHUNK]`. Each method gives one of them for a chunk of `size` tokens.
struct Masks(Tensor);

impl Masks {
    const LOWER: usize = 0;
    const BELOW: usize = 1;
    /// From here on there is one mask for each level of [`Self::quarters`].
    const FIRST_QUARTERS: usize = 2;
    const COUNT: usize = Self::FIRST_QUARTERS + CHUNK.ilog2() as usize;

    fn new(device: &Device) -> Result<Self> {
        let mut cells = Vec::with_capacity(Self::COUNT * CHUNK * CHUNK);
        for mask in 0..Self::COUNT {
            for row in 0..CHUNK {
                cells.extend((0..CHUNK).map(|column| f32::from(Self::is_set(mask, row, column))));
            }
        }
        Ok(Self(Tensor::from_vec(cells, (Self::COUNT, CHUNK, CHUNK), device)?))
    }

    fn is_set(mask: usize, row: usize, column: usize) -> bool {
        match mask {
            Self::LOWER => column <= row,
            Self::BELOW => column < row,
            // The highest bit in which the row and the column differ is the level of the quarter that they lie in.
            _ => column < row && (row ^ column).ilog2() as usize == mask - Self::FIRST_QUARTERS,
        }
    }

    fn get(&self, mask: usize, size: usize) -> Result<Tensor> {
        self.0.narrow(0, mask, 1)?.narrow(1, 0, size)?.narrow(2, 0, size)
    }

    /// The lower triangle.
    fn lower(&self, size: usize) -> Result<Tensor> {
        self.get(Self::LOWER, size)
    }

    /// The lower triangle without its diagonal.
    fn below(&self, size: usize) -> Result<Tensor> {
        self.get(Self::BELOW, size)
    }

    /// The lower left quarters of the blocks on the diagonal, where a quarter's side is 2^`level`.
    fn quarters(&self, level: usize, size: usize) -> Result<Tensor> {
        self.get(Self::FIRST_QUARTERS + level, size)
    }
}

/// A scan's inputs as `[value heads, tokens, size]`, where the size of g and β is 1, with the masks of a whole chunk.
struct Layer {
    heads: ScanHeads,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    /// `[value heads, 1, 1]`
    skip: Option<Tensor>,
    masks: Masks,
}

/// The terms of a chunk of `size` tokens. Each has the value heads as a first dimension, before the shape given here.
struct Chunk {
    tokens: Range<usize>,
    /// S₀, `[key size, value size]`: the state before the chunk.
    start: Tensor,
    /// `[size, key size]`, as is k.
    q: Tensor,
    k: Tensor,
    /// `[size, value size]`
    v: Tensor,
    /// β, `[size, 1]`: how strongly each token writes.
    beta: Tensor,
    /// γ, `[size, 1]`: how much of S₀ is left at each token.
    gamma: Tensor,
    /// Γ, `[size, size]`: how much of token j's write is left at token i, with zeros above the diagonal.
    decays: Tensor,
    /// `[size, 1]`: how much of each token's write is left at the end of the chunk.
    e: Tensor,
    /// M = Q·Kᵀ ⊙ Γ, `[size, size]`.
    m: Tensor,
    /// R, `[size, value size]`: V, under the delta rule less what the state gives for each key.
    r: Tensor,
    /// U = β·R, which the tokens write.
    u: Tensor,
    delta: Option<DeltaTerms>,
}

/// The terms that a chunk has only under the delta rule.
struct DeltaTerms {
    /// N = K·Kᵀ ⊙ Γ below the diagonal, `[size, size]`.
    n: Tensor,
    /// (1 + N·β)⁻¹
    inverse: Tensor,
    /// γ·K·S₀
    reads: Tensor,
}

/// The queries of a chunk, or under the delta rule its keys, in the backward pass.
struct Reader<'a> {
    /// X: Q or K.
    x: &'a Tensor,
    /// D, the gradient of what it reads: dY for the queries, and −β·W for the keys.
    d: Tensor,
    /// M or N.
    scores: &'a Tensor,
    /// γ·X·S₀
    reads: Tensor,
    /// Γ, on the triangle of the scores.
    decays: Tensor,
}

/// The gradients to which each of a chunk's readers adds a term.
struct ReaderSums {
    dk: Tensor,
    /// dS₀
    d_start: Tensor,
    /// dG, `[size, 1]`: the gradient of the running sum of g.
    d_sums: Tensor,
}

/// The gradients of a scan's inputs, chunk by chunk from the last to the first.
#[derive(Default)]
struct ChunkGradients {
    dq: Vec<Tensor>,
    dk: Vec<Tensor>,
    dv: Vec<Tensor>,
    dg: Vec<Tensor>,
    d_beta: Vec<Tensor>,
}

/// The chunks of some neighbouring tokens, and the state after them.
struct Swept {
    chunks: Vec<Chunk>,
    end: Tensor,
}

impl Chunk {
    fn last_gamma(&self) -> Result<Tensor> {
        self.gamma.narrow(1, self.tokens.len() - 1, 1)
    }

    /// γ·Q·S₀
    fn reads(&self) -> Result<Tensor> {
        mm(&self.q, &self.start)?.broadcast_mul(&self.gamma)
    }

    /// S₁, the state after the chunk.
    fn end(&self) -> Result<Tensor> {
        let written = mm(&self.k.t()?, &self.u.broadcast_mul(&self.e)?)?;
        self.start.broadcast_mul(&self.last_gamma()?)? + written
    }

    /// Adds a reader's terms to `sums`, and returns its dX. `below` is the mask of what lies below the diagonal.
    fn reader_backward(&self, reader: Reader, below: &Tensor, sums: &mut ReaderSums) -> Result<Tensor> {
        let Reader { x, d, scores, reads, decays } = reader;
        let products = mm(&d, &self.u.t()?)?;
        let decayed = d.broadcast_mul(&self.gamma)?;
        let p = (&products * decays)?;
        // Each of these is added to dG of its row and taken from dG of its column, so the diagonal would cancel.
        let terms = (products * scores)?.broadcast_mul(below)?;

        sums.dk = (&sums.dk + mm(&p.t()?, x)?)?;
        sums.d_start = (&sums.d_start + mm(&x.t()?, &decayed)?)?;
        let of_reads = (d * reads)?.sum_keepdim(2)?;
        sums.d_sums = (&sums.d_sums + of_reads + terms.sum_keepdim(2)? - terms.sum_keepdim(1)?.t()?)?;

        mm(&decayed, &self.start.t()?)? + mm(&p, &self.k)?
    }
}

impl Layer {
    fn new(scan: &Scan) -> Result<Self> {
        let heads = scan.heads;
        let [q, k, v, g, beta] = &scan.inputs;
        Ok(Self {
            heads,
            q: by_head(q, heads.key, heads.value)?,
            k: by_head(k, heads.key, heads.value)?,
            v: by_head(v, heads.value, heads.value)?,
            g: by_head(g, heads.value, heads.value)?,
            beta: by_head(beta, heads.value, heads.value)?,
            masks: Masks::new(q.device())?,
            skip: scan.skip.as_ref().map(|skip| skip.reshape(((), 1, 1))).transpose()?,
        })
    }

    fn zero_state(&self) -> Result<Tensor> {
        Tensor::zeros(self.heads.state_shape(), DType::F32, self.q.device())
    }

    /// (1 + L)⁻¹ for a strictly lower triangle L, by inverting blocks on the diagonal that double in size.
    fn invert(&self, lower: &Tensor) -> Result<Tensor> {
        let size = lower.dim(1)?;
        let identity = (self.masks.lower(size)? - self.masks.below(size)?)?;
        let mut inverse = identity.broadcast_as(lower.shape())?;
        for level in 0..size.next_power_of_two().ilog2() as usize {
            // With the blocks A and B inverted, and C below A, the doubled block's inverse has −B⁻¹·C·A⁻¹ there.
            let quarters = lower.broadcast_mul(&self.masks.quarters(level, size)?)?;
            let correction = mm(&mm(&inverse, &quarters)?, &inverse)?;
            inverse = (inverse - correction)?;
        }
        Ok(inverse)
    }

    fn chunk(&self, tokens: Range<usize>, start: Tensor) -> Result<Chunk> {
        let size = tokens.len();
        let part = |input: &Tensor| input.narrow(1, tokens.start, size)?.contiguous();
        let q = part(&self.q)?;
        let k = part(&self.k)?;
        let v = part(&self.v)?;
        let beta = part(&self.beta)?;

        let lower = self.masks.lower(size)?;
        // G: row i of the lower triangle adds up g as far as token i.
        let running_sums = part(&self.g)?.t()?.broadcast_mul(&lower)?.sum_keepdim(2)?;
        // The first mask keeps the exponents above the diagonal from overflowing, and the second zeroes their e⁰.
        let decays =
            running_sums.broadcast_sub(&running_sums.t()?)?.broadcast_mul(&lower)?.exp()?.broadcast_mul(&lower)?;
        let gamma = running_sums.exp()?;
        let e = decays.narrow(1, size - 1, 1)?.t()?;
        let m = (mm(&q, &k.t()?)? * &decays)?;

        let mut r = v.clone();
        let mut delta = None;
        if self.heads.is_delta_rule {
            let n = (mm(&k, &k.t()?)? * &decays)?.broadcast_mul(&self.masks.below(size)?)?;
            let inverse = self.invert(&n.broadcast_mul(&beta.t()?)?)?;
            let reads = mm(&k, &start)?.broadcast_mul(&gamma)?;
            // R = V − γ·K·S₀ − N·β·R, solved for R.
            r = mm(&inverse, &(&v - &reads)?)?;
            delta = Some(DeltaTerms { n, inverse, reads });
        }
        let u = r.broadcast_mul(&beta)?;
        Ok(Chunk { tokens, start, q, k, v, beta, gamma, decays, e, m, r, u, delta })
    }

    /// Appends the output of each chunk of some neighbouring tokens, and returns the state after them.
    fn sweep(&self, tokens: &Range<usize>, first: &Tensor, outputs: &mut Vec<Tensor>) -> Result<Tensor> {
        let mut state = first.clone();
        for tokens in chunk_ranges(tokens) {
            let chunk = self.chunk(tokens, state)?;
            state = chunk.end()?;
            let y = (chunk.reads()? + mm(&chunk.m, &chunk.u)?)?;
            outputs.push(self.with_skip(y, &chunk.v)?);
        }
        Ok(state)
    }

    /// Computes the chunks of some neighbouring tokens again, for their backward pass.
    fn sweep_again(&self, tokens: &Range<usize>, first: &Tensor) -> Result<Swept> {
        let mut chunks = Vec::new();
        let mut state = first.clone();
        for tokens in chunk_ranges(tokens) {
            let chunk = self.chunk(tokens, state)?;
            state = chunk.end()?;
            chunks.push(chunk);
        }
        Ok(Swept { chunks, end: state })
    }

    /// Appends the gradients of neighbouring chunks to `gradients`, and returns that of the state before them.
    fn sweep_back(
        &self,
        chunks: Vec<Chunk>,
        dy: &Tensor,
        d_end: &Tensor,
        gradients: &mut ChunkGradients,
    ) -> Result<Tensor> {
        let mut d_state = d_end.clone();
        for chunk in chunks.into_iter().rev() {
            d_state = self.chunk_backward(&chunk, dy, &d_state, gradients)?;
        }
        Ok(d_state)
    }

    /// `sum + skip·x`
    fn with_skip(&self, sum: Tensor, x: &Tensor) -> Result<Tensor> {
        match &self.skip {
            Some(skip) => sum + x.broadcast_mul(skip)?,
            None => Ok(sum),
        }
    }

    /// Appends the gradients of a chunk's five inputs to `gradients`, and returns dS₀.
    fn chunk_backward(
        &self,
        chunk: &Chunk,
        dy: &Tensor,
        d_end: &Tensor,
        gradients: &mut ChunkGradients,
    ) -> Result<Tensor> {
        let Chunk { start, q, k, beta, decays, e, m, u, .. } = chunk;
        let size = chunk.tokens.len();
        let dy = dy.narrow(1, chunk.tokens.start, size)?;
        let below = self.masks.below(size)?;

        // `d_end` is dS₁. W is the gradient of U, and T its part that comes by way of S₁.
        let t = mm(k, d_end)?.broadcast_mul(e)?;
        let mut w = (mm(&m.t()?, &dy)? + &t)?;
        let d_start = d_end.broadcast_mul(&chunk.last_gamma()?)?;
        let through_start = (&d_start * start)?.sum_keepdim((1, 2))?;
        let dk = mm(&u.broadcast_mul(e)?, &d_end.t()?)?;
        let mut sums = ReaderSums { dk, d_start, d_sums: beta.zeros_like()? };

        let queries = Reader { x: q, d: dy.clone(), scores: m, reads: chunk.reads()?, decays: decays.clone() };
        let dq = chunk.reader_backward(queries, &below, &mut sums)?;

        if let Some(DeltaTerms { n, inverse, reads }) = &chunk.delta {
            // W = w − Nᵀ·β·W. This is solved for β·W first, and W cannot be had by dividing that, since β may be 0.
            let beta_w = mm(&inverse.t()?, &w.broadcast_mul(beta)?)?;
            w = (w - mm(&n.t()?, &beta_w)?)?;

            let decays = decays.broadcast_mul(&below)?;
            let keys = Reader { x: k, d: beta_w.neg()?, scores: n, reads: reads.clone(), decays };
            let d_keys = chunk.reader_backward(keys, &below, &mut sums)?;
            sums.dk = (&sums.dk + d_keys)?;
        }

        // dgₜ = Σ_{i ≥ t} dGᵢ + Σ_{j < t} Uⱼ·Tⱼ + γ_last·⟨dS₁, S₀⟩, where the masks select the tokens of each sum.
        let later = sums.d_sums.broadcast_mul(&self.masks.lower(size)?)?.sum_keepdim(1)?.t()?;
        let earlier = (u * t)?.sum_keepdim(2)?.t()?.broadcast_mul(&below)?.sum_keepdim(2)?;

        gradients.dq.push(dq);
        gradients.dk.push(sums.dk);
        gradients.dv.push(self.with_skip(w.broadcast_mul(beta)?, &dy)?);
        gradients.dg.push((later + earlier)?.broadcast_add(&through_start)?);
        gradients.d_beta.push((w * &chunk.r)?.sum_keepdim(2)?);
        Ok(sums.d_start)
    }
}

/// The tokens of each chunk of some neighbouring tokens.
fn chunk_ranges(tokens: &Range<usize>) -> impl Iterator<Item = Range<usize>> {
    tokens.clone().step_by(CHUNK).map(|first| first..tokens.end.min(first + CHUNK))
}

/// Returns the output, and the final state if an initial `state` is given.
pub fn forward(scan: &Scan, packing: &Packing, state: Option<&Tensor>) -> Result<(Tensor, Option<Tensor>)> {
    let layer = Layer::new(scan)?;
    let initial_state = match state {
        Some(state) => state.clone(),
        None => layer.zero_state()?,
    };

    let mut outputs = Vec::new();
    // The state at the end of each segment.
    let mut ends: Vec<Tensor> = Vec::new();
    for segment in packing.segments() {
        let start = segment.parent.map_or(&initial_state, |parent| &ends[parent]);
        let end = layer.sweep(&segment.tokens, start, &mut outputs)?;
        ends.push(end);
    }

    let [_, _, v, ..] = &scan.inputs;
    let y = by_token(&outputs, scan.heads.value, v.dtype())?;
    // A state is given only for a single row, which is the last segment.
    let final_state = if state.is_some() { ends.pop() } else { None };
    Ok((y, final_state))
}

/// Returns the gradients of q, k, v, g and β.
pub fn backward(scan: &Scan, packing: &Packing, dy: &Tensor) -> Result<[Tensor; 5]> {
    let layer = Layer::new(scan)?;
    let heads = scan.heads;
    let segments = packing.segments();
    let dy = by_head(dy, heads.value, heads.value)?;
    let zeros = layer.zero_state()?;

    // The segments are taken in the reverse of their stored order, so the gradients come from the last chunk to the
    // first.
    let mut gradients = ChunkGradients::default();
    let prefix = layer.sweep_again(&(0..packing.prefix()), &zeros)?;
    let mut d_prefix_end = zeros.clone();
    for child in packing.children(0).rev() {
        let swept = layer.sweep_again(&segments[child].tokens, &prefix.end)?;

        // Only a stem has rows below it.
        let mut d_end = zeros.clone();
        for row in packing.children(child).rev() {
            let chunks = layer.sweep_again(&segments[row].tokens, &swept.end)?.chunks;
            d_end = (d_end + layer.sweep_back(chunks, &dy, &zeros, &mut gradients)?)?;
        }
        d_prefix_end = (d_prefix_end + layer.sweep_back(swept.chunks, &dy, &d_end, &mut gradients)?)?;
    }
    layer.sweep_back(prefix.chunks, &dy, &d_prefix_end, &mut gradients)?;

    let [q, k, v, g, beta] = &scan.inputs;
    Ok([
        join_reversed(gradients.dq, heads.key, q.dtype())?,
        join_reversed(gradients.dk, heads.key, k.dtype())?,
        join_reversed(gradients.dv, heads.value, v.dtype())?,
        join_reversed(gradients.dg, heads.value, g.dtype())?,
        join_reversed(gradients.d_beta, heads.value, beta.dtype())?,
    ])
}

/// As [`by_token`], for chunks from the last to the first.
fn join_reversed(mut chunks: Vec<Tensor>, heads: usize, dtype: DType) -> Result<Tensor> {
    chunks.reverse();
    by_token(&chunks, heads, dtype)
}
