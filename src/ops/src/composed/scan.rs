//! The scan in plain candle calls and in f32, one chunk at a time and batched over the heads. `crate::scan` has the
//! formulas, and the names here follow them.

use std::ops::Range;

use candle_core::{DType, Result, Tensor};
use candle_nn::ops::sigmoid;

use super::primitives::dense_matmul;
use crate::{Packing, Scan, ScanHeads, StepWeights};

const CHUNK: usize = 64;

/// a + bias, its softplus, and the rate −e^log_rate.
fn unclamped_steps(a: &Tensor, weights: &StepWeights) -> Result<[Tensor; 3]> {
    let x = a.to_dtype(DType::F32)?.broadcast_add(&weights.bias)?;
    let steps = (x.relu()? + (x.abs()?.neg()?.exp()? + 1.0)?.log()?)?;
    Ok([x, steps, weights.log_rate.exp()?.neg()?])
}

pub fn steps(a: &Tensor, b: Option<&Tensor>, weights: &StepWeights) -> Result<[Tensor; 2]> {
    let [_, steps, rates] = unclamped_steps(a, weights)?;
    let steps = steps.clamp(weights.limits.0, weights.limits.1)?;
    Ok([steps.broadcast_mul(&rates)?, b.map_or(Ok(steps), |b| sigmoid(&b.to_dtype(DType::F32)?))?])
}

pub fn steps_backward(
    a: &Tensor,
    b: Option<&Tensor>,
    weights: &StepWeights,
    [dg, d_beta]: [&Tensor; 2],
) -> Result<(Tensor, Option<Tensor>)> {
    let [x, steps, rates] = unclamped_steps(a, weights)?;
    let is_unclamped = steps.eq(&steps.clamp(weights.limits.0, weights.limits.1)?)?.to_dtype(DType::F32)?;
    let d_steps = if b.is_some() { dg.broadcast_mul(&rates)? } else { (dg.broadcast_mul(&rates)? + d_beta)? };
    let db = b.map(|b| {
        let s = sigmoid(&b.to_dtype(DType::F32)?)?;
        (d_beta * s.affine(-1.0, 1.0)? * s)?.to_dtype(b.dtype())
    });
    Ok(((d_steps * is_unclamped * sigmoid(&x)?)?.to_dtype(a.dtype())?, db.transpose()?))
}

fn mm(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    dense_matmul(&a.contiguous()?, &b.contiguous()?)
}

/// `[tokens, heads · size]` as `[value heads, tokens, size]` in f32. A key head is repeated for each of its value heads.
fn by_head(x: &Tensor, heads: usize, value_heads: usize) -> Result<Tensor> {
    let (tokens, size) = (x.dim(0)?, x.dim(1)? / heads);
    let x = x.to_dtype(DType::F32)?.reshape((tokens, heads, 1, size))?.permute((1, 2, 0, 3))?;
    x.broadcast_as((heads, value_heads / heads, tokens, size))?.contiguous()?.reshape((value_heads, tokens, size))
}

/// Joins chunks of `[value heads, tokens, size]` as `[tokens, heads · size]`, and sums those of one key head.
fn by_token(chunks: &[Tensor], heads: usize, dtype: DType) -> Result<Tensor> {
    let x = Tensor::cat(chunks, 1)?;
    let (_, tokens, size) = x.dims3()?;
    x.reshape((heads, (), tokens, size))?.sum(1)?.transpose(0, 1)?.contiguous()?.reshape((tokens, ()))?.to_dtype(dtype)
}

/// A scan's inputs by head, with the masks of a whole chunk.
struct Layer {
    heads: ScanHeads,
    inputs: Vec<Tensor>,
    /// `[value heads, 1, 1]`
    skip: Option<Tensor>,
    /// The lower triangle, the same without its diagonal, and then for each n = 1, 2, 4, … the lower left quarters of
    /// the blocks of size 2n on the diagonal.
    masks: Tensor,
}

/// One chunk's terms, each with the value heads as its first dimension.
struct Chunk {
    tokens: Range<usize>,
    start: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    gamma: Tensor,
    /// Γ, with zeros above the diagonal.
    decays: Tensor,
    e: Tensor,
    m: Tensor,
    r: Tensor,
    u: Tensor,
    /// Under the delta rule: N, (1 + N·β)⁻¹ and γ·K·S₀.
    delta: Option<[Tensor; 3]>,
}

impl Chunk {
    fn last_gamma(&self) -> Result<Tensor> {
        self.gamma.narrow(1, self.tokens.len() - 1, 1)
    }

    /// γ·Q·S₀
    fn reads(&self) -> Result<Tensor> {
        mm(&self.q, &self.start)?.broadcast_mul(&self.gamma)
    }
}

impl Layer {
    fn new(Scan { heads, inputs, skip }: &Scan) -> Result<Self> {
        let counts = [heads.key, heads.key, heads.value, heads.value, heads.value];
        let inputs =
            inputs.iter().zip(counts).map(|(x, count)| by_head(x, count, heads.value)).collect::<Result<Vec<_>>>()?;
        let is_set = |mask: usize, i: usize, j: usize| match mask {
            0 => j <= i,
            1 => j < i,
            level => j < i && (i ^ j).ilog2() as usize == level - 2,
        };
        let count = 2 + CHUNK.ilog2() as usize;
        let cells = (0..count * CHUNK * CHUNK).map(|at| is_set(at / CHUNK / CHUNK, at / CHUNK % CHUNK, at % CHUNK));
        let masks = Tensor::from_iter(cells.map(f32::from), inputs[0].device())?.reshape((count, CHUNK, CHUNK))?;
        Ok(Self { heads: *heads, inputs, skip: skip.as_ref().map(|skip| skip.reshape(((), 1, 1))).transpose()?, masks })
    }

    fn mask(&self, index: usize, size: usize) -> Result<Tensor> {
        self.masks.narrow(0, index, 1)?.narrow(1, 0, size)?.narrow(2, 0, size)
    }

    fn zero_state(&self) -> Result<Tensor> {
        Tensor::zeros(self.heads.state_shape(), DType::F32, self.masks.device())
    }

    /// (1 + L)⁻¹ for a strictly lower triangle L, by inverting blocks on the diagonal that double in size.
    fn invert(&self, lower: &Tensor) -> Result<Tensor> {
        let size = lower.dim(1)?;
        let mut inverse = (self.mask(0, size)? - self.mask(1, size)?)?.broadcast_as(lower.shape())?;
        for level in 0..size.next_power_of_two().ilog2() as usize {
            let quarters = lower.broadcast_mul(&self.mask(2 + level, size)?)?;
            inverse = (&inverse - mm(&mm(&inverse, &quarters)?, &inverse)?)?;
        }
        Ok(inverse)
    }

    fn chunk(&self, tokens: Range<usize>, start: Tensor) -> Result<Chunk> {
        let size = tokens.len();
        let part = |index: usize| self.inputs[index].narrow(1, tokens.start, size)?.contiguous();
        let (q, k, v, beta, lower) = (part(0)?, part(1)?, part(2)?, part(4)?, self.mask(0, size)?);
        let sums = part(3)?.t()?.broadcast_mul(&lower)?.sum_keepdim(2)?;
        let decays = sums.broadcast_sub(&sums.t()?)?.broadcast_mul(&lower)?.exp()?.broadcast_mul(&lower)?;
        let (gamma, e) = (sums.exp()?, decays.narrow(1, size - 1, 1)?.t()?);
        let m = (mm(&q, &k.t()?)? * &decays)?;
        let delta = self.heads.is_delta_rule.then(|| -> Result<_> {
            let n = (mm(&k, &k.t()?)? * &decays)?.broadcast_mul(&self.mask(1, size)?)?;
            let inverse = self.invert(&n.broadcast_mul(&beta.t()?)?)?;
            Ok([n, inverse, mm(&k, &start)?.broadcast_mul(&gamma)?])
        });
        let delta = delta.transpose()?;
        let r = delta.as_ref().map_or(Ok(v.clone()), |[_, inverse, reads]| mm(inverse, &(&v - reads)?))?;
        Ok(Chunk { u: r.broadcast_mul(&beta)?, tokens, start, q, k, v, beta, gamma, decays, e, m, r, delta })
    }

    /// Calls `visit` with each chunk of some neighbouring tokens, and returns the state after them.
    fn sweep(
        &self,
        tokens: &Range<usize>,
        state: &Tensor,
        mut visit: impl FnMut(Chunk) -> Result<()>,
    ) -> Result<Tensor> {
        tokens.clone().step_by(CHUNK).try_fold(state.clone(), |state, first| {
            let chunk = self.chunk(first..tokens.end.min(first + CHUNK), state)?;
            let written = mm(&chunk.k.t()?, &chunk.u.broadcast_mul(&chunk.e)?)?;
            let next = chunk.start.broadcast_mul(&chunk.last_gamma()?)? + written;
            visit(chunk).and(next)
        })
    }

    /// `sum + skip·x`
    fn with_skip(&self, sum: Tensor, x: &Tensor) -> Result<Tensor> {
        self.skip.as_ref().map_or(Ok(sum.clone()), |skip| sum + x.broadcast_mul(skip)?)
    }

    /// The gradients of a chunk's five inputs, and dS₀.
    fn chunk_backward(&self, chunk: &Chunk, dy: &Tensor, d_end: &Tensor) -> Result<([Tensor; 5], Tensor)> {
        let Chunk { start, q, k, beta, gamma, decays, e, m, u, .. } = chunk;
        let size = chunk.tokens.len();
        let (dy, below) = (dy.narrow(1, chunk.tokens.start, size)?, self.mask(1, size)?);
        let t = mm(k, d_end)?.broadcast_mul(e)?;
        let mut w = (mm(&m.t()?, &dy)? + &t)?;
        let mut readers = vec![(q, dy.clone(), m, chunk.reads()?, decays.clone())];
        if let Some([n, inverse, reads]) = &chunk.delta {
            // β·W solves the transposed system, and β may be 0.
            let beta_w = mm(&inverse.t()?, &w.broadcast_mul(beta)?)?;
            w = (w - mm(&n.t()?, &beta_w)?)?;
            readers.push((k, beta_w.neg()?, n, reads.clone(), decays.broadcast_mul(&below)?));
        }
        let mut d_start = d_end.broadcast_mul(&chunk.last_gamma()?)?;
        let whole = (&d_start * start)?.sum_keepdim((1, 2))?;
        let (mut dk, mut d_sums) = (mm(&u.broadcast_mul(e)?, &d_end.t()?)?, beta.zeros_like()?);
        let mut d_readers = Vec::new();
        for (x, d, scores, reads, decays) in readers {
            let (products, decayed) = (mm(&d, &u.t()?)?, d.broadcast_mul(gamma)?);
            let (p, terms) = ((&products * decays)?, (products * scores)?.broadcast_mul(&below)?);
            d_readers.push((mm(&decayed, &start.t()?)? + mm(&p, k)?)?);
            dk = (dk + mm(&p.t()?, x)?)?;
            d_start = (d_start + mm(&x.t()?, &decayed)?)?;
            d_sums = (d_sums + (d * reads)?.sum_keepdim(2)? + terms.sum_keepdim(2)? - terms.sum_keepdim(1)?.t()?)?;
        }
        let later = d_sums.broadcast_mul(&self.mask(0, size)?)?.sum_keepdim(1)?.t()?;
        let earlier = (u * t)?.sum_keepdim(2)?.t()?.broadcast_mul(&below)?.sum_keepdim(2)?;
        let dg = (later + earlier)?.broadcast_add(&whole)?;
        let dk = d_readers[1..].iter().try_fold(dk, |sum, term| sum + term)?;
        let dv = self.with_skip(w.broadcast_mul(beta)?, &dy)?;
        Ok(([d_readers.swap_remove(0), dk, dv, dg, (w * &chunk.r)?.sum_keepdim(2)?], d_start))
    }
}

pub fn forward(scan: &Scan, packing: &Packing, state: Option<&Tensor>) -> Result<(Tensor, Option<Tensor>)> {
    let (layer, mut outputs) = (Layer::new(scan)?, Vec::new());
    let mut output = |chunk: Chunk| {
        outputs.push(layer.with_skip((chunk.reads()? + mm(&chunk.m, &chunk.u)?)?, &chunk.v)?);
        Ok(())
    };
    let first = state.cloned().map_or_else(|| layer.zero_state(), Ok)?;
    // The state at the end of each segment.
    let mut ends: Vec<Tensor> = Vec::new();
    for segment in packing.segments() {
        ends.push(layer.sweep(&segment.tokens, segment.parent.map_or(&first, |parent| &ends[parent]), &mut output)?);
    }
    Ok((by_token(&outputs, scan.heads.value, scan.inputs[2].dtype())?, state.and(ends.pop())))
}

pub fn backward(scan: &Scan, packing: &Packing, dy: &Tensor) -> Result<[Tensor; 5]> {
    let (layer, heads) = (Layer::new(scan)?, scan.heads);
    let (dy, zeros) = (by_head(dy, heads.value, heads.value)?, layer.zero_state()?);
    let chunks_of = |tokens: &Range<usize>, state: &Tensor| -> Result<_> {
        let mut chunks = Vec::new();
        let keep = |chunk| {
            chunks.push(chunk);
            Ok(())
        };
        let end = layer.sweep(tokens, state, keep)?;
        Ok((chunks, end))
    };
    // The chunks' gradients, from the last chunk to the first.
    let mut found = Vec::new();
    let mut go_back = |chunks: Vec<Chunk>, d_end: &Tensor| {
        chunks.into_iter().rev().try_fold(d_end.clone(), |d_end, chunk| -> Result<_> {
            let (gradients, d_start) = layer.chunk_backward(&chunk, &dy, &d_end)?;
            found.push(gradients);
            Ok(d_start)
        })
    };
    let (prefix, shared) = chunks_of(&(0..packing.prefix()), &zeros)?;
    let mut d_shared = zeros.clone();
    for child in packing.children(0).rev() {
        let (chunks, end) = chunks_of(&packing.segments()[child].tokens, &shared)?;
        let mut d_end = zeros.clone();
        for row in packing.children(child).rev() {
            d_end = (d_end + go_back(chunks_of(&packing.segments()[row].tokens, &end)?.0, &zeros)?)?;
        }
        d_shared = (d_shared + go_back(chunks, &d_end)?)?;
    }
    go_back(prefix, &d_shared)?;
    let join = |index: usize, count: usize| {
        let chunks: Vec<_> = found.iter().rev().map(|gradients| gradients[index].clone()).collect();
        by_token(&chunks, count, scan.inputs[index].dtype())
    };
    Ok([join(0, heads.key)?, join(1, heads.key)?, join(2, heads.value)?, join(3, heads.value)?, join(4, heads.value)?])
}
