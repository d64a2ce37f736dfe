//! The scan's backward pass. Each head computes a segment's chunks again, and then goes back through them.
//!
//! `chunk.rs` defines the forward terms (the state S₀ before a chunk and S₁ after it, the writes U, the readers X, the
//! scores M and N, and the decays γ, Γ and e). `crate::scan` has the whole backward pass, and `crate::packing`
//! describes the segments: the prefix, the stems and the rows. dZ is the gradient of any Z, and the terms in [ ] are
//! the delta rule's.
//!
//! ```text
//! T = e·K·dS₁                  [size, value size]      the gradient of U by way of S₁
//! W = Mᵀ·dY + T [− Nᵀ·β·W]     [size, value size]      the whole gradient of U
//! D = dY [with −β·W below it]  [readers, value size]   the gradient of what each reader gets
//! P = D·Uᵀ ⊙ Γ                 [readers, size]         the gradient of X·Kᵀ
//! ```

use std::ops::Range;

use super::{
    FinalState, Layer,
    arithmetic::{multiply, multiply_add, scale_rows, subtract_weighted_rows},
    chunk::{Chunk, chunks},
};
use crate::{
    ScanHeads,
    cpu::{
        matmul::{Left, Right, Size},
        parallel::for_each,
        rows::add_to,
        simd::{add_scaled, dot, vectorised},
    },
    direction::Direction,
};

/// The gradients of the five inputs, each with a row for each token, for a whole layer or for one value head.
#[derive(Clone, Default)]
pub struct Gradients {
    pub dq: Vec<f32>,
    pub dk: Vec<f32>,
    pub dv: Vec<f32>,
    pub dg: Vec<f32>,
    pub d_beta: Vec<f32>,
}

impl Gradients {
    fn zeros_for_one_head(heads: ScanHeads, tokens: usize) -> Self {
        Self {
            dq: vec![0.0; tokens * heads.key_size],
            dk: vec![0.0; tokens * heads.key_size],
            dv: vec![0.0; tokens * heads.value_size],
            dg: vec![0.0; tokens],
            d_beta: vec![0.0; tokens],
        }
    }
}

impl Layer<'_> {
    pub fn backward(self, dy: &[f32]) -> Gradients {
        let mut by_head = vec![Gradients::default(); self.heads.value];
        for_each(by_head.iter_mut().enumerate(), self.work(), |(head, gradients)| {
            *gradients = Gradients::zeros_for_one_head(self.heads, self.packing.tokens());
            HeadBackward { layer: self, head, dy, gradients }.run();
        });

        // The value heads that share a key head sum their dQ and dK. The other gradients belong to a single head.
        // dV also gets skip·dY, for which `join` is given `dy`.
        let group = self.heads.group();
        let ungrouped = 1;
        Gradients {
            dq: self.join(by_head.iter().map(|head| head.dq.as_slice()).collect(), group, None),
            dk: self.join(by_head.iter().map(|head| head.dk.as_slice()).collect(), group, None),
            dv: self.join(by_head.iter().map(|head| head.dv.as_slice()).collect(), ungrouped, Some(dy)),
            dg: self.join(by_head.iter().map(|head| head.dg.as_slice()).collect(), ungrouped, None),
            d_beta: self.join(by_head.iter().map(|head| head.d_beta.as_slice()).collect(), ungrouped, None),
        }
    }
}

/// The backward pass of one value head. In the gradient of a state, an empty list stands for zeros.
struct HeadBackward<'a> {
    layer: Layer<'a>,
    head: usize,
    /// The gradient of the output of all heads, shaped like v.
    dy: &'a [f32],
    gradients: &'a mut Gradients,
}

impl HeadBackward<'_> {
    fn run(&mut self) {
        let packing = self.layer.packing;
        let mut state = vec![0.0; self.layer.state_size()];
        let prefix = self.sweep(&(0..packing.prefix()), &mut state, FinalState::Needed);

        let mut d_state = vec![0.0; self.layer.state_size()];
        // Segment 0 is the prefix. All its children begin with its final state, so their gradients of that add up.
        for child in packing.children(0) {
            let from_child = self.differentiate_segment(child, &state);
            add_to(&mut d_state, &from_child);
        }
        self.go_back(&prefix, d_state);
    }

    /// Writes the gradients of a row, or of a stem and its rows. It returns that of the state that they `start` with.
    fn differentiate_segment(&mut self, segment: usize, start: &[f32]) -> Vec<f32> {
        let tokens = self.layer.segment_tokens(segment);
        let rows: Vec<usize> = self.layer.packing.children(segment).collect();
        let mut state = start.to_vec();
        if rows.is_empty() {
            let chunks = self.sweep(tokens, &mut state, FinalState::Unused);
            let no_gradient = Vec::new();
            return self.go_back(&chunks, no_gradient);
        }

        let stem = self.sweep(tokens, &mut state, FinalState::Needed);
        let mut d_state = vec![0.0; self.layer.state_size()];
        for row in rows {
            let from_row = self.differentiate_segment(row, &state);
            add_to(&mut d_state, &from_row);
        }
        self.go_back(&stem, d_state)
    }

    /// The chunks of a run of tokens that begins with `state`, which becomes the final state if that is needed.
    fn sweep(&self, tokens: &Range<usize>, state: &mut [f32], final_state: FinalState) -> Vec<Chunk> {
        let mut prepared = Vec::new();
        for chunk_tokens in chunks(tokens) {
            let mut chunk = Chunk { start: state.to_vec(), ..Chunk::default() };
            chunk.prepare(self.layer, self.head, chunk_tokens, state, Direction::Backward);
            let has_next_chunk = chunk.tokens.end < tokens.end;
            if final_state == FinalState::Needed || has_next_chunk {
                chunk.advance(self.layer.heads, state);
            }
            prepared.push(chunk);
        }
        prepared
    }

    /// Writes the chunks' gradients, and turns that of the state after them into that of the state before them.
    fn go_back(&mut self, chunks: &[Chunk], mut d_state: Vec<f32>) -> Vec<f32> {
        let heads = self.layer.heads;
        for chunk in chunks.iter().rev() {
            let mut dy = Vec::with_capacity(chunk.readers(heads) * heads.value_size);
            for token in chunk.tokens.clone() {
                dy.extend(self.layer.value_row(self.dy, token, self.head));
            }
            ChunkBackward::new(heads, chunk, self.gradients).run(dy, &mut d_state);
        }
        d_state
    }
}

/// The backward pass of one chunk, with its rows of a head's gradients.
struct ChunkBackward<'a> {
    heads: ScanHeads,
    chunk: &'a Chunk,
    dq: &'a mut [f32],
    dk: &'a mut [f32],
    dv: &'a mut [f32],
    dg: &'a mut [f32],
    d_beta: &'a mut [f32],
    /// dG, `[size]`: the gradient of the running sum of g.
    d_sums: Vec<f32>,
}

impl<'a> ChunkBackward<'a> {
    fn new(heads: ScanHeads, chunk: &'a Chunk, gradients: &'a mut Gradients) -> Self {
        let ScanHeads { key_size, value_size, .. } = heads;
        let Range { start, end } = chunk.tokens;
        Self {
            heads,
            chunk,
            dq: &mut gradients.dq[start * key_size..end * key_size],
            dk: &mut gradients.dk[start * key_size..end * key_size],
            dv: &mut gradients.dv[start * value_size..end * value_size],
            dg: &mut gradients.dg[start..end],
            d_beta: &mut gradients.d_beta[start..end],
            d_sums: vec![0.0; chunk.size()],
        }
    }

    /// Writes the gradients, given the chunk's rows of dY, and turns dS₁ into dS₀.
    fn run(mut self, dy: Vec<f32>, d_state: &mut Vec<f32>) {
        let ScanHeads { key_size, value_size, is_delta_rule, .. } = self.heads;
        // `w` holds T at first, which is zero if dS₁ is.
        let mut w = vec![0.0; self.chunk.size() * value_size];
        if !d_state.is_empty() {
            self.differentiate_final_state(d_state, &mut w);
        }
        d_state.resize(key_size * value_size, 0.0);

        self.differentiate_values(&dy, &mut w);
        // D is dY, with −β·W below it under the delta rule. `self.dv` has just been set to β·W.
        let mut d = dy;
        if is_delta_rule {
            d.extend(self.dv.iter().map(|value| -value));
        }

        // The scores need D itself, and the readers γ·D.
        let p = self.differentiate_scores(&d);
        scale_rows(&mut d, value_size, &self.chunk.gamma);
        self.differentiate_readers(&d, &p, d_state);

        // Each g is a part of its own running sum and of all the later ones.
        let mut later = 0.0;
        for (dg, d_sum) in self.dg.iter_mut().zip(&self.d_sums).rev() {
            later += d_sum;
            *dg += later;
        }
    }

    /// Writes the terms that come from dS₁: T, and the first parts of dK and dg. It turns dS₁ into γ_last·dS₁.
    fn differentiate_final_state(&mut self, d_state: &mut [f32], t: &mut [f32]) {
        let ScanHeads { key_size, value_size, .. } = self.heads;
        let chunk = self.chunk;
        let size = chunk.size();

        let keys = Left::rows(chunk.keys(), key_size);
        multiply(keys, Right::rows(d_state, value_size), Size { m: size, k: key_size, n: value_size }, t);
        scale_rows(t, value_size, chunk.final_decays());

        let u = Left::rows(&chunk.u, value_size);
        multiply(u, Right::columns(d_state, value_size), Size { m: size, k: value_size, n: key_size }, self.dk);
        scale_rows(self.dk, key_size, chunk.final_decays());

        chunk.decay_state(d_state);
        vectorised!({
            // dgₜ begins as γ_last·⟨dS₁, S₀⟩ + Σ_{j < t} Uⱼ·Tⱼ.
            let mut sum = dot(d_state, &chunk.start);
            let rows = chunk.u.chunks_exact(value_size).zip(t.chunks_exact(value_size));
            for (dg, (u, t)) in self.dg.iter_mut().zip(rows) {
                *dg = sum;
                sum += dot(u, t);
            }
        });
    }

    /// Turns T into W, and writes dV and dβ, from the last token to the first.
    fn differentiate_values(&mut self, dy: &[f32], w: &mut [f32]) {
        let ScanHeads { value_size, is_delta_rule, .. } = self.heads;
        let chunk = self.chunk;
        let size = chunk.size();

        let scores = Left::columns(&chunk.scores, size);
        multiply_add(scores, Right::rows(dy, value_size), Size { m: size, k: size, n: value_size }, w);

        let mut column = Vec::new();
        vectorised!(for (j, w) in w.chunks_exact_mut(value_size).enumerate().rev() {
            if is_delta_rule {
                // W −= Nᵀ·β·W, by column j of N and the later tokens' dV. N begins at row `size` of the scores.
                column.clear();
                column.extend((j + 1..size).map(|i| chunk.scores[(size + i) * size + j]));
                subtract_weighted_rows(w, &column, &self.dv[(j + 1) * value_size..]);
            }
            self.d_beta[j] = dot(w, &chunk.r[j * value_size..][..value_size]);
            add_scaled(&mut self.dv[j * value_size..], chunk.beta[j], w);
        });
    }

    /// Returns P, and adds the scores' part of dG.
    fn differentiate_scores(&mut self, d: &[f32]) -> Vec<f32> {
        let value_size = self.heads.value_size;
        let chunk = self.chunk;
        let size = chunk.size();
        let readers = chunk.readers(self.heads);

        let mut p = vec![0.0; readers * size];
        let u = Right::columns(&chunk.u, value_size);
        multiply(Left::rows(d, value_size), u, Size { m: readers, k: value_size, n: size }, &mut p);

        vectorised!({
            let rows = p.chunks_exact_mut(size).zip(chunk.scores.chunks_exact(size));
            for (reader, (p, scores)) in rows.enumerate() {
                // This is the reader's token, whether it is a query or a key.
                let i = reader % size;
                // `p` is still D·Uᵀ. Each product with a score is added to dG of its row, and taken from dG of its
                // column.
                self.d_sums[i] += dot(&p[..i], &scores[..i]);
                for ((sum, p), score) in self.d_sums[..i].iter_mut().zip(&*p).zip(scores) {
                    *sum -= p * score;
                }

                for (p, factor) in p.iter_mut().zip(&chunk.decays[i * size..]) {
                    *p *= factor;
                }
                // The keys' scores have no diagonal. Unlike assigning 0, multiplying by it keeps a NaN.
                if reader >= size {
                    p[i] *= 0.0;
                }
            }
        });
        p
    }

    /// Adds the readers' gradients to dQ and dK, and their parts of dG and of dS₀. `decayed` is γ·D.
    fn differentiate_readers(&mut self, decayed: &[f32], p: &[f32], d_state: &mut [f32]) {
        let ScanHeads { key_size, value_size, .. } = self.heads;
        let chunk = self.chunk;
        let size = chunk.size();
        let readers = chunk.readers(self.heads);

        // dX = γ·D·S₀ᵀ + P·K. The first of these terms also gives the reads' part of dG.
        let mut dx = vec![0.0; readers * key_size];
        let start = Right::columns(&chunk.start, value_size);
        multiply(Left::rows(decayed, value_size), start, Size { m: readers, k: value_size, n: key_size }, &mut dx);
        vectorised!({
            let rows = dx.chunks_exact(key_size).zip(chunk.x.chunks_exact(key_size));
            for (reader, (dx, x)) in rows.enumerate() {
                self.d_sums[reader % size] += dot(dx, x);
            }
        });
        let keys = Right::rows(chunk.keys(), key_size);
        multiply_add(Left::rows(p, size), keys, Size { m: readers, k: size, n: key_size }, &mut dx);

        // dK += Pᵀ·X
        let x = Right::rows(&chunk.x, key_size);
        multiply_add(Left::columns(p, size), x, Size { m: size, k: readers, n: key_size }, self.dk);

        // dS₀ += Xᵀ·γ·D
        let x = Left::columns(&chunk.x, key_size);
        multiply_add(x, Right::rows(decayed, value_size), Size { m: key_size, k: readers, n: value_size }, d_state);

        // Without the delta rule, the keys' part is empty.
        let (for_queries, for_keys) = dx.split_at(size * key_size);
        add_to(self.dq, for_queries);
        add_to(self.dk, for_keys);
    }
}
