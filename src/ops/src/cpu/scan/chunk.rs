//! The terms of one chunk of the scan, which the forward and the backward pass both compute.

use std::ops::Range;

use super::{
    Layer,
    arithmetic::{multiply, multiply_add, scale_rows, subtract_rows},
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

/// The terms of one chunk of one head.
#[derive(Default)]
pub struct Chunk {
    pub tokens: Range<usize>,
    /// S₀, which only the backward pass keeps.
    pub start: Vec<f32>,
    /// Q, with K below it. Mamba2's readers are only the first half.
    pub x: Vec<f32>,
    pub beta: Vec<f32>,
    pub gamma: Vec<f32>,
    /// Γ, with zeros above the diagonal. Its last row is e.
    pub decays: Vec<f32>,
    pub scores: Vec<f32>,
    /// γ·X·S₀. The backward pass needs only the keys' part.
    pub reads: Vec<f32>,
    pub r: Vec<f32>,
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

    /// K
    pub fn keys(&self) -> &[f32] {
        &self.x[self.x.len() / 2..]
    }

    /// e: how much each token's write has decayed by the end of the chunk.
    pub fn final_decays(&self) -> &[f32] {
        &self.decays[(self.size() - 1) * self.size()..]
    }

    /// Multiplies a state, or its gradient, by γ_last.
    pub fn decay_state(&self, state: &mut [f32]) {
        scale_rows(state, state.len(), &self.gamma[self.size() - 1..]);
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
        let keys = Right::columns(&self.x[size * key_size..], key_size);
        multiply(x, keys, Size { m: readers, k: key_size, n: size }, &mut self.scores);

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
                add_scaled(r, -1.0, &self.reads[(size + i) * value_size..]);
                subtract_rows(r, &self.scores[(size + i) * size..][..i], &self.u);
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
