//! The terms of one chunk of the scan, which the forward and the backward pass both compute.
//!
//! `crate::scan` derives them. A chunk is `size` neighbouring tokens of one value head. Q, K and V have a row for each
//! token, which also has a log-decay g and a strength β. The state, of `[key size, value size]`, is S₀ before the chunk
//! and S₁ after it. With G the running sum of g, and the terms in [ ] only under the delta rule:
//!
//! ```text
//! γᵢ = e^Gᵢ              how much of S₀ is left at token i
//! Γᵢⱼ = e^(Gᵢ − Gⱼ)      how much of token j's write is left at token i; e is the last row of Γ
//! M = Q·Kᵀ ⊙ Γ           N = K·Kᵀ ⊙ Γ, below the diagonal
//! R = V [− γ·K·S₀ − N·U]      U = β·R, which the tokens write      S₁ = γ_last·S₀ + Kᵀ·e·U
//! ```
//!
//! The readers X are the rows that read the state: Q, and under the delta rule K below it. So there are `size` or
//! `2·size` readers, and one product serves both halves.

use std::ops::Range;

use super::{
    Layer,
    arithmetic::{multiply, multiply_add, scale_rows, subtract_weighted_rows},
};
use crate::{
    ScanHeads,
    cpu::{
        matmul::{Left, Right, Size},
        simd::{add_scaled, decay, vectorised},
    },
    direction::Direction,
};

/// Longer chunks use each packed state for more rows, and spend more on the scores among their own tokens.
const CHUNK: usize = 48;

/// Cuts `tokens` into chunks of nearly equal length, which leave no short one at the end.
pub fn chunks(tokens: &Range<usize>) -> impl Iterator<Item = Range<usize>> {
    let count = tokens.len().div_ceil(CHUNK).max(1);
    let size = tokens.len().div_ceil(count).max(1);
    tokens.clone().step_by(size).map(move |first| first..tokens.end.min(first + size))
}

/// The terms of one chunk of one head. Each matrix is stored by rows.
#[derive(Default)]
pub struct Chunk {
    /// Its tokens' indices in the packed batch.
    pub tokens: Range<usize>,
    /// S₀, `[key size, value size]`, which only the backward pass keeps.
    pub start: Vec<f32>,
    /// Q with K below it, `[2·size, key size]`. Without the delta rule, only the first half is X.
    pub x: Vec<f32>,
    /// β, `[size]`: how strongly each token writes.
    pub beta: Vec<f32>,
    /// γ, `[size]`.
    pub gamma: Vec<f32>,
    /// Γ, `[size, size]`, with zeros above the diagonal.
    pub decays: Vec<f32>,
    /// X·Kᵀ ⊙ Γ, `[readers, size]`: M, and under the delta rule N below it, whose diagonal is to be ignored.
    pub scores: Vec<f32>,
    /// γ·X·S₀, `[readers, value size]`: what each reader gets from S₀. The backward pass needs only the keys' part.
    pub reads: Vec<f32>,
    /// R, `[size, value size]`: each token's value, under the delta rule less what the state gives for its key.
    pub r: Vec<f32>,
    /// U, `[size, value size]`.
    pub u: Vec<f32>,
}

impl Chunk {
    /// The number of its tokens.
    pub fn size(&self) -> usize {
        self.tokens.len()
    }

    /// How many rows of X read the state: the queries, and under the delta rule the keys.
    pub fn readers(&self, heads: ScanHeads) -> usize {
        if heads.is_delta_rule { 2 * self.size() } else { self.size() }
    }

    /// K, `[size, key size]`.
    pub fn keys(&self) -> &[f32] {
        &self.x[self.x.len() / 2..]
    }

    /// e: how much each token's write has decayed by the end of the chunk.
    pub fn final_decays(&self) -> &[f32] {
        &self.decays[(self.size() - 1) * self.size()..]
    }

    /// Multiplies a state, or its gradient, by γ_last.
    pub fn decay_state(&self, state: &mut [f32]) {
        let last_gamma = self.gamma[self.size() - 1];
        let as_one_row = state.len();
        scale_rows(state, as_one_row, &[last_gamma]);
    }

    /// Fills in the terms for `tokens`, which begin with `state`. For the backward pass, the queries' part of the reads
    /// is not set.
    pub fn prepare(&mut self, layer: Layer, head: usize, tokens: Range<usize>, state: &[f32], pass: Direction) {
        self.tokens = tokens;
        self.gather_inputs(layer, head);
        self.compute_decays(layer, head);
        self.compute_scores(layer.heads);
        self.read_state(layer.heads, state, pass);
        self.compute_writes(layer.heads);
    }

    /// Sets X and β, and R to V.
    fn gather_inputs(&mut self, layer: Layer, head: usize) {
        self.x.clear();
        for token in self.tokens.clone() {
            self.x.extend(layer.key_row(layer.q, token, head));
        }
        for token in self.tokens.clone() {
            self.x.extend(layer.key_row(layer.k, token, head));
        }

        self.r.clear();
        for token in self.tokens.clone() {
            self.r.extend(layer.value_row(layer.v, token, head));
        }
        self.beta = self.tokens.clone().map(|token| layer.beta[token * layer.heads.value + head]).collect();
    }

    /// Sets γ and Γ.
    fn compute_decays(&mut self, layer: Layer, head: usize) {
        let size = self.size();
        let mut running_sums: Vec<f32> =
            self.tokens.clone().map(|token| layer.g[token * layer.heads.value + head]).collect();
        for i in 1..size {
            running_sums[i] += running_sums[i - 1];
        }
        self.gamma = running_sums.iter().map(|&sum| decay(sum)).collect();

        self.decays.resize(size * size, 0.0);
        vectorised!(for (i, row) in self.decays.chunks_exact_mut(size).enumerate() {
            let row_sum = running_sums[i];
            for (factor, sum) in row.iter_mut().zip(&running_sums) {
                *factor = decay(row_sum - sum);
            }
            row[i + 1..].fill(0.0);
        });
    }

    /// Sets the scores to X·Kᵀ ⊙ Γ.
    fn compute_scores(&mut self, heads: ScanHeads) {
        let key_size = heads.key_size;
        let size = self.size();
        let readers = self.readers(heads);

        self.scores.resize(readers * size, 0.0);
        let x = Left::rows(&self.x, key_size);
        // This is `self.keys()`, which cannot be called while the scores are borrowed.
        let keys = Right::columns(&self.x[size * key_size..], key_size);
        multiply(x, keys, Size { m: readers, k: key_size, n: size }, &mut self.scores);

        // The queries' half and the keys' half are each multiplied by the whole of Γ.
        vectorised!(for half in self.scores.chunks_exact_mut(size * size) {
            for (score, factor) in half.iter_mut().zip(&self.decays) {
                *score *= factor;
            }
        });
    }

    /// Sets the reads that this pass needs to γ·X·S₀.
    fn read_state(&mut self, heads: ScanHeads, state: &[f32], pass: Direction) {
        let ScanHeads { key_size, value_size, .. } = heads;
        let readers = self.readers(heads);
        self.reads.resize(readers * value_size, 0.0);

        // The backward pass skips the queries, which are the first readers.
        let first = match pass {
            Direction::Forward => 0,
            Direction::Backward => self.size(),
        };
        if first >= readers {
            return;
        }

        let x = Left::rows(&self.x[first * key_size..], key_size);
        let reads = &mut self.reads[first * value_size..];
        multiply(x, Right::rows(state, value_size), Size { m: readers - first, k: key_size, n: value_size }, reads);
        // γ has a factor for each token. If the keys' rows follow the queries', `scale_rows` goes through it again.
        scale_rows(reads, value_size, &self.gamma);
    }

    /// Turns V into R, and sets U. Under the delta rule, each row of R depends on the rows of U before it.
    fn compute_writes(&mut self, heads: ScanHeads) {
        let ScanHeads { value_size, is_delta_rule, .. } = heads;
        let size = self.size();
        self.u.resize(size * value_size, 0.0);

        vectorised!(for (i, r) in self.r.chunks_exact_mut(value_size).enumerate() {
            if is_delta_rule {
                // R = V − γ·K·S₀ − N·U. The keys' reads and scores begin at row `size`, below the queries'.
                let key_reads = &self.reads[(size + i) * value_size..];
                let row_of_n = &self.scores[(size + i) * size..][..i];
                add_scaled(r, -1.0, key_reads);
                subtract_weighted_rows(r, row_of_n, &self.u);
            }
            let beta = self.beta[i];
            for (u, r) in self.u[i * value_size..].iter_mut().zip(&*r) {
                *u = beta * r;
            }
        });
    }

    /// Turns S₀ into S₁.
    pub fn advance(&self, heads: ScanHeads, state: &mut [f32]) {
        let ScanHeads { key_size, value_size, .. } = heads;
        self.decay_state(state);

        let mut written = self.u.clone();
        scale_rows(&mut written, value_size, self.final_decays());
        let keys = Left::columns(self.keys(), key_size);
        let size = Size { m: key_size, k: self.size(), n: value_size };
        multiply_add(keys, Right::rows(&written, value_size), size, state);
    }
}
