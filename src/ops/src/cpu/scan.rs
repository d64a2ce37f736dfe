//! The scan on the CPU, with one task for each value head. `crate::scan` has the formulas, and the names here follow them.
//!
//! A head's state and one chunk's matrices fit in a core's cache. The tasks fill buffers of their own, and those of the
//! heads that share a key head are then summed in a fixed order.

use std::ops::Range;

use super::{
    matmul::{Left, Matmul, Right},
    parallel::{fill_rows, for_each},
    rows::add_to,
    simd::{add_scaled, decay, dot, vectorised},
};
use crate::{Packing, ScanHeads};

/// Longer chunks use each packed state for more rows, and spend more on the scores among their own tokens.
const CHUNK: usize = 48;

/// One layer's inputs, as in [`Scan`](crate::Scan). `skip` may be empty.
#[derive(Clone, Copy)]
pub struct Layer<'a> {
    pub heads: ScanHeads,
    pub inputs: [&'a [f32]; 5],
    pub skip: &'a [f32],
    pub packing: &'a Packing,
}

/// The terms of one chunk of one head.
#[derive(Default)]
struct Chunk {
    tokens: Range<usize>,
    /// S₀, which only the backward pass keeps.
    start: Vec<f32>,
    /// Q, with K below it. Mamba2's readers are only the first half.
    x: Vec<f32>,
    beta: Vec<f32>,
    gamma: Vec<f32>,
    /// Γ, with zeros above the diagonal. Its last row is e.
    decays: Vec<f32>,
    scores: Vec<f32>,
    /// γ·X·S₀. The backward pass needs only the keys' part.
    reads: Vec<f32>,
    r: Vec<f32>,
    u: Vec<f32>,
}

/// `result = left·right`, or `+=`.
fn multiply(left: Left, right: Right, size: [usize; 3], result: &mut [f32], accumulate: bool) {
    Matmul { left, right, size, scale: 1.0 }.compute_on_this_thread(result, accumulate);
}

/// Multiplies each row by its factor. The factors repeat if there are more rows.
fn scale_rows(matrix: &mut [f32], width: usize, factors: &[f32]) {
    vectorised!(for (row, factor) in matrix.chunks_exact_mut(width).zip(factors.iter().cycle()) {
        row.iter_mut().for_each(|value| *value *= factor);
    });
}

impl Layer<'_> {
    /// How many rows of X read the state in a chunk of `size` tokens: the queries, and under the delta rule the keys.
    fn readers(self, size: usize) -> usize {
        if self.heads.is_delta_rule { 2 * size } else { size }
    }

    fn state_size(self) -> usize {
        self.heads.key_size * self.heads.value_size
    }

    fn work(self) -> usize {
        self.packing.tokens() * self.heads.value * self.state_size()
    }

    /// One token's part for `head` of a matrix that is shaped like v.
    fn value_row(self, all: &[f32], token: usize, head: usize) -> &[f32] {
        &all[(token * self.heads.value + head) * self.heads.value_size..][..self.heads.value_size]
    }

    /// Fills in a chunk that begins with `state`. Without `reads_queries`, the queries' part of its reads is not set.
    fn prepare(self, head: usize, tokens: Range<usize>, state: &[f32], reads_queries: bool, chunk: &mut Chunk) {
        let ScanHeads { key_size, value_size, is_delta_rule, .. } = self.heads;
        let ([q, k, v, g, beta], size) = (self.inputs, tokens.len());
        let (readers, key_head) = (self.readers(size), head / self.heads.group());
        chunk.x.clear();
        for (all, token) in [q, k].into_iter().flat_map(|all| tokens.clone().map(move |token| (all, token))) {
            chunk.x.extend(&all[(token * self.heads.key + key_head) * key_size..][..key_size]);
        }
        chunk.beta = tokens.clone().map(|token| beta[token * self.heads.value + head]).collect();
        let mut sums: Vec<_> = tokens.clone().map(|token| g[token * self.heads.value + head]).collect();
        (1..size).for_each(|i| sums[i] += sums[i - 1]);
        chunk.gamma = sums.iter().map(|&sum| decay(sum)).collect();
        chunk.decays.resize(size * size, 0.0);
        chunk.scores.resize(readers * size, 0.0);
        let keys = Right::columns(&chunk.x[size * key_size..], key_size);
        multiply(Left::rows(&chunk.x, key_size), keys, [readers, key_size, size], &mut chunk.scores, false);
        vectorised!({
            for (i, row) in chunk.decays.chunks_exact_mut(size).enumerate() {
                row.iter_mut().zip(&sums).for_each(|(factor, sum)| *factor = decay(sums[i] - sum));
                row[i + 1..].fill(0.0);
            }
            for half in chunk.scores.chunks_exact_mut(size * size) {
                half.iter_mut().zip(&chunk.decays).for_each(|(score, factor)| *score *= factor);
            }
        });
        chunk.reads.resize(readers * value_size, 0.0);
        let first = if reads_queries { 0 } else { size };
        if first < readers {
            let (x, reads) =
                (Left::rows(&chunk.x[first * key_size..], key_size), &mut chunk.reads[first * value_size..]);
            multiply(x, Right::rows(state, value_size), [readers - first, key_size, value_size], reads, false);
            scale_rows(reads, value_size, &chunk.gamma);
        }
        chunk.r.clear();
        tokens.clone().for_each(|token| chunk.r.extend(self.value_row(v, token, head)));
        chunk.u.resize(size * value_size, 0.0);
        vectorised!(for (i, r) in chunk.r.chunks_exact_mut(value_size).enumerate() {
            if is_delta_rule {
                add_scaled(r, -1.0, &chunk.reads[(size + i) * value_size..]);
                subtract_rows(r, &chunk.scores[(size + i) * size..][..i], &chunk.u);
            }
            chunk.u[i * value_size..].iter_mut().zip(&*r).for_each(|(u, r)| *u = chunk.beta[i] * r);
        });
        chunk.tokens = tokens;
    }

    /// Turns a chunk's S₀ into its S₁.
    fn advance(self, chunk: &Chunk, state: &mut [f32]) {
        let (ScanHeads { key_size, value_size, .. }, size) = (self.heads, chunk.tokens.len());
        scale_rows(state, state.len(), &chunk.gamma[size - 1..]);
        let mut written = chunk.u.clone();
        scale_rows(&mut written, value_size, &chunk.decays[(size - 1) * size..]);
        let keys = Left::columns(&chunk.x[size * key_size..], key_size);
        multiply(keys, Right::rows(&written, value_size), [key_size, size, value_size], state, true);
    }

    /// Returns the output and the final state. `states` is the initial state of a single row, or empty for zeros. The
    /// final state is valid only if an initial one was given.
    pub fn forward(self, mut states: Vec<f32>) -> (Vec<f32>, Vec<f32>) {
        let (value_size, keeps_state) = (self.heads.value_size, !states.is_empty());
        states.resize(self.heads.value * self.state_size(), 0.0);
        let mut outputs = vec![Vec::new(); self.heads.value];
        let tasks = states.chunks_exact_mut(self.state_size()).zip(&mut outputs).enumerate();
        for_each(tasks, self.work(), |(head, (shared, y))| {
            let mut chunk = Chunk::default();
            y.reserve(self.packing.tokens() * value_size);
            let mut sweep = |tokens: &Range<usize>, state: &mut [f32], needs_last: bool| {
                for own in chunks(tokens) {
                    let size = own.len();
                    self.prepare(head, own, state, true, &mut chunk);
                    let (m, u) = (Left::rows(&chunk.scores, size), Right::rows(&chunk.u, value_size));
                    multiply(m, u, [size, size, value_size], &mut chunk.reads, true);
                    y.extend(&chunk.reads[..size * value_size]);
                    if needs_last || chunk.tokens.end < tokens.end {
                        self.advance(&chunk, state);
                    }
                }
            };
            sweep(&(0..self.packing.prefix()), shared, true);
            let tokens = |segment: usize| &self.packing.segments()[segment].tokens;
            if let [only] = self.packing.rows() {
                return sweep(only, shared, keeps_state);
            }
            for child in self.packing.children(0) {
                let (mut state, rows) = (shared.to_vec(), Vec::from_iter(self.packing.children(child)));
                sweep(tokens(child), &mut state, !rows.is_empty());
                rows.into_iter().for_each(|row| sweep(tokens(row), &mut state.clone(), false));
            }
        });
        (self.join(outputs.iter().map(Vec::as_slice).collect(), 1, Some(self.inputs[2])), states)
    }

    /// The gradients of the five inputs.
    pub fn backward(self, dy: &[f32]) -> [Vec<f32>; 5] {
        let ScanHeads { key_size, value_size, .. } = self.heads;
        let mut by_head: Vec<[Vec<f32>; 5]> = vec![Default::default(); self.heads.value];
        for_each(by_head.iter_mut().enumerate(), self.work(), |(head, gradients)| {
            *gradients = [key_size, key_size, value_size, 1, 1].map(|width| vec![0.0; self.packing.tokens() * width]);
            let sweep = |tokens: &Range<usize>, state: &mut Vec<f32>, needs_last: bool| -> Vec<Chunk> {
                let prepared = chunks(tokens).map(|own| {
                    let mut chunk = Chunk { start: state.clone(), ..Chunk::default() };
                    self.prepare(head, own, state, false, &mut chunk);
                    if needs_last || chunk.tokens.end < tokens.end {
                        self.advance(&chunk, state);
                    }
                    chunk
                });
                prepared.collect()
            };
            let mut go_back = |chunks: Vec<Chunk>, mut d_state: Vec<f32>| {
                chunks.iter().rev().for_each(|chunk| self.chunk_backward(head, chunk, dy, &mut d_state, gradients));
                d_state
            };
            let (mut shared, mut d_shared) = (vec![0.0; self.state_size()], vec![0.0; self.state_size()]);
            let prefix = sweep(&(0..self.packing.prefix()), &mut shared, true);
            let tokens = |segment: usize| &self.packing.segments()[segment].tokens;
            for child in self.packing.children(0) {
                let (mut state, rows) = (shared.clone(), Vec::from_iter(self.packing.children(child)));
                let chunks = sweep(tokens(child), &mut state, !rows.is_empty());
                let mut d_state = vec![0.0; if rows.is_empty() { 0 } else { self.state_size() }];
                for row in rows {
                    add_to(&mut d_state, &go_back(sweep(tokens(row), &mut state.clone(), false), Vec::new()));
                }
                add_to(&mut d_shared, &go_back(chunks, d_state));
            }
            go_back(prefix, d_shared);
        });
        std::array::from_fn(|input| {
            let parts = by_head.iter().map(|gradients| &gradients[input][..]).collect();
            self.join(parts, if input < 2 { self.heads.group() } else { 1 }, (input == 2).then_some(dy))
        })
    }

    /// Writes a chunk's part of a head's `gradients`, and turns dS₁ into dS₀. An empty `d_state` stands for zeros.
    fn chunk_backward(
        self,
        head: usize,
        chunk: &Chunk,
        dy: &[f32],
        d_state: &mut Vec<f32>,
        gradients: &mut [Vec<f32>; 5],
    ) {
        let ScanHeads { key_size, value_size, is_delta_rule, .. } = self.heads;
        let (size, first) = (chunk.tokens.len(), chunk.tokens.start);
        let (readers, keys, e) = (self.readers(size), &chunk.x[size * key_size..], &chunk.decays[(size - 1) * size..]);
        let [dq, dk, dv, dg, d_beta] = gradients;
        let (dk, dv) = (&mut dk[first * key_size..], &mut dv[first * value_size..][..size * value_size]);
        let dg = &mut dg[first..][..size];

        // The terms that come from dS₁.
        let mut w = vec![0.0; size * value_size];
        if !d_state.is_empty() {
            multiply(
                Left::rows(keys, key_size),
                Right::rows(d_state, value_size),
                [size, key_size, value_size],
                &mut w,
                false,
            );
            scale_rows(&mut w, value_size, e);
            multiply(
                Left::rows(&chunk.u, value_size),
                Right::columns(d_state, value_size),
                [size, value_size, key_size],
                dk,
                false,
            );
            scale_rows(dk[..size * key_size].as_mut(), key_size, e);
            scale_rows(d_state, self.state_size(), &chunk.gamma[size - 1..]);
            vectorised!({
                let mut sum = dot(d_state, &chunk.start);
                for ((dg, u), t) in dg.iter_mut().zip(chunk.u.chunks_exact(value_size)).zip(w.chunks_exact(value_size))
                {
                    (*dg, sum) = (sum, sum + dot(u, t));
                }
            });
        }
        d_state.resize(self.state_size(), 0.0);

        // W and dV, from the last token to the first.
        let mut d = Vec::with_capacity(readers * value_size);
        chunk.tokens.clone().for_each(|token| d.extend(self.value_row(dy, token, head)));
        multiply(
            Left::columns(&chunk.scores, size),
            Right::rows(&d, value_size),
            [size, size, value_size],
            &mut w,
            true,
        );
        let mut column = Vec::new();
        vectorised!(for (j, w) in w.chunks_exact_mut(value_size).enumerate().rev() {
            if is_delta_rule {
                column.clear();
                column.extend((j + 1..size).map(|i| chunk.scores[(size + i) * size + j]));
                subtract_rows(w, &column, &dv[(j + 1) * value_size..]);
            }
            d_beta[first + j] = dot(w, &chunk.r[j * value_size..][..value_size]);
            add_scaled(&mut dv[j * value_size..], chunk.beta[j], w);
        });
        if is_delta_rule {
            d.extend(dv.iter().map(|value| -value));
        }

        // P, and the scores' part of dG.
        let (mut p, mut d_sums) = (vec![0.0; readers * size], vec![0.0; size]);
        multiply(
            Left::rows(&d, value_size),
            Right::columns(&chunk.u, value_size),
            [readers, value_size, size],
            &mut p,
            false,
        );
        vectorised!(for (reader, (p, scores)) in
            p.chunks_exact_mut(size).zip(chunk.scores.chunks_exact(size)).enumerate()
        {
            let i = reader % size;
            d_sums[i] += dot(&p[..i], &scores[..i]);
            d_sums[..i].iter_mut().zip(&*p).zip(scores).for_each(|((sum, p), score)| *sum -= p * score);
            p.iter_mut().zip(&chunk.decays[i * size..]).for_each(|(p, factor)| *p *= factor);
            p[i] *= f32::from(reader < size);
        });

        // The readers' gradients, and dS₀.
        scale_rows(&mut d, value_size, &chunk.gamma);
        let mut dx = vec![0.0; readers * key_size];
        multiply(
            Left::rows(&d, value_size),
            Right::columns(&chunk.start, value_size),
            [readers, value_size, key_size],
            &mut dx,
            false,
        );
        vectorised!(
            for (reader, (dx, x)) in dx.chunks_exact(key_size).zip(chunk.x.chunks_exact(key_size)).enumerate() {
                d_sums[reader % size] += dot(dx, x);
            }
        );
        multiply(Left::rows(&p, size), Right::rows(keys, key_size), [readers, size, key_size], &mut dx, true);
        multiply(Left::columns(&p, size), Right::rows(&chunk.x, key_size), [size, readers, key_size], dk, true);
        multiply(
            Left::columns(&chunk.x, key_size),
            Right::rows(&d, value_size),
            [key_size, readers, value_size],
            d_state,
            true,
        );
        let (for_queries, for_keys) = dx.split_at(size * key_size);
        add_to(&mut dq[first * key_size..], for_queries);
        add_to(dk, for_keys);
        let mut later = 0.0;
        for (dg, d_sum) in dg.iter_mut().zip(d_sums).rev() {
            later += d_sum;
            *dg += later;
        }
    }

    /// Lays the heads' `[tokens, size]` side by side. Each `group` of neighbours is summed, and the skip's factors times
    /// `skipped` are added.
    fn join(self, parts: Vec<&[f32]>, group: usize, skipped: Option<&[f32]>) -> Vec<f32> {
        let size = parts[0].len() / self.packing.tokens().max(1);
        let [joined] = fill_rows(self.packing.tokens(), [parts.len() / group * size], |token, [row]| {
            vectorised!(for (head, part) in parts.iter().enumerate() {
                let sum = &mut row[head / group * size..][..size];
                add_scaled(sum, 1.0, &part[token * size..]);
                if let Some((skipped, &factor)) = skipped.zip(self.skip.get(head)) {
                    add_scaled(sum, factor, self.value_row(skipped, token, head));
                }
            });
        });
        joined
    }
}

fn chunks(tokens: &Range<usize>) -> impl Iterator<Item = Range<usize>> {
    // Chunks of nearly equal length leave no short one at the end.
    let size = tokens.len().div_ceil(tokens.len().div_ceil(CHUNK).max(1)).max(1);
    tokens.clone().step_by(size).map(move |first| first..tokens.end.min(first + size))
}

/// `sum −= Σ factorⱼ·rowⱼ`, where the rows are as wide as the sum. A strip of the sum stays in registers meanwhile.
#[inline(always)]
fn subtract_rows(sum: &mut [f32], factors: &[f32], rows: &[f32]) {
    const STRIP: usize = 64;
    let width = sum.len();
    let (strips, rest) = sum.as_chunks_mut::<STRIP>();
    for (index, strip) in strips.iter_mut().enumerate() {
        let mut sums = *strip;
        for (factor, row) in factors.iter().zip(rows.chunks_exact(width)) {
            let row = &row.as_chunks::<STRIP>().0[index];
            (0..STRIP).for_each(|column| sums[column] -= factor * row[column]);
        }
        *strip = sums;
    }
    for (factor, row) in factors.iter().zip(rows.chunks_exact(width)) {
        add_scaled(rest, -factor, &row[width - rest.len()..]);
    }
}
