//! Attention on the CPU for rows that have one new token.
//!
//! A task takes all the heads over a stretch of one row's keys, so each key and value is read once, in place, and even
//! one row keeps all the cores busy. The stretches' results are then weighted by their shares of the softmax.

use pulp::Simd;

use super::{
    instructions::{Instructions, WithInstructions, dispatch},
    parallel::{fill_rows, for_each},
    simd::{add_scaled, softmax, softmax_with_sink, vectorised},
    stored::StoredWeights,
};
use crate::{CacheSlots, Heads};

/// The most keys in a task. It does not depend on the number of threads, and so neither does the result.
const MAX_STRETCH: usize = 64;
/// How many keys, or values, are read at once.
const KEYS: usize = 4;

/// One row's queries over some of its keys.
struct Stretch<'a> {
    heads: Heads,
    q: &'a [f32],
    /// The whole cache's keys, `[slots, key heads · size]`, as are the values.
    keys: &'a [f32],
    values: &'a [f32],
    /// The rows of the cache that this stretch reads.
    slots: &'a [u32],
    /// `[query heads, size]`: the result if these were the only keys.
    y: Vec<f32>,
    /// For each query head, the logarithm of that softmax's denominator.
    log_sums: Vec<f32>,
}

/// softmax(scale · q·Kᵀ)·V for each row of `q`. A sink is a score that joins the softmax and has no value. `sinks` has
/// one for each query head, or none at all.
pub fn attention(q: &[f32], keys: &[f32], values: &[f32], heads: Heads, sinks: &[f32], slots: &CacheSlots) -> Vec<f32> {
    let width = heads.query * heads.size;
    let mut stretches = Vec::new();
    let mut stretches_by_row = Vec::new();
    let mut work = 0;
    for (q, range) in q.chunks_exact(width).zip(&slots.ranges) {
        let row_slots = &slots.on_host[range.clone()];
        let position = row_slots.len() - 1;
        // A sliding window hides the oldest keys.
        let seen = &row_slots[heads.seen(position..position + 1)];

        let first = stretches.len();
        for slots in seen.chunks(stretch_length(seen.len())) {
            stretches.push(Stretch { heads, q, keys, values, slots, y: Vec::new(), log_sums: Vec::new() });
        }
        stretches_by_row.push(first..stretches.len());
        // Each key and each value takes one multiply-add for every element of the row's queries.
        work += 2 * seen.len() * width;
    }
    // `dispatch` runs `Stretch::attend` with the processor's widest vectors.
    for_each(stretches.iter_mut(), work, dispatch);

    let [y] = fill_rows(stretches_by_row.len(), [width], |row, [y]| {
        add_stretches(&stretches[stretches_by_row[row].clone()], heads, sinks, y);
    });
    y
}

/// The length that cuts this many keys into nearly equal stretches.
fn stretch_length(keys: usize) -> usize {
    let stretches = keys.div_ceil(MAX_STRETCH);
    keys.div_ceil(stretches).next_multiple_of(KEYS)
}

/// Adds the results of one row's stretches to `y`, each by its share of the whole softmax.
fn add_stretches(stretches: &[Stretch], heads: Heads, sinks: &[f32], y: &mut [f32]) {
    let mut shares = Vec::with_capacity(stretches.len());
    vectorised!(for (head, y) in y.chunks_exact_mut(heads.size).enumerate() {
        shares.clear();
        shares.extend(stretches.iter().map(|stretch| stretch.log_sums[head]));
        softmax_with_sink(&mut shares, sinks.get(head));

        for (stretch, &share) in stretches.iter().zip(&shares) {
            add_scaled(y, share, &stretch.y[head * heads.size..]);
        }
    });
}

impl WithInstructions for &mut Stretch<'_> {
    type Output = ();

    fn with<I: Instructions>(self, isa: I) {
        isa.enable(
            #[inline(always)]
            || self.attend(isa),
        );
    }
}

impl<'a> Stretch<'a> {
    /// Fills `y` and `log_sums`.
    #[inline(always)]
    fn attend<I: Instructions>(&mut self, isa: I) {
        let Heads { query, size, .. } = self.heads;
        // Each head's scores are padded to whole groups of keys, and the padding gets a weight of 0.
        let stride = self.slots.len().next_multiple_of(KEYS);
        let mut scores = vec![0.0; query * stride];
        self.score(isa, &mut scores, stride);

        for head_scores in scores.chunks_exact_mut(stride) {
            let (weights, padding) = head_scores.split_at_mut(self.slots.len());
            let total_weight = 1.0;
            let log_sum = softmax(weights, total_weight);
            self.log_sums.push(log_sum);
            padding.fill(0.0);
        }

        let mut y = vec![0.0; query * size];
        self.add_values(isa, &scores, stride, &mut y);
        self.y = y;
    }

    /// One head's part of [`KEYS`] keys or values, from the `first` on. If the stretch ends before that, its last one
    /// is repeated. It prefetches the next ones.
    #[inline(always)]
    fn read_head(&self, pool: &'a [f32], first: usize, key_head: usize) -> [&'a [f32]; KEYS] {
        let Heads { key_value, size, .. } = self.heads;
        let start = |slot: u32| (slot as usize * key_value + key_head) * size;
        for &slot in self.slots.iter().skip(first + KEYS).take(KEYS) {
            StoredWeights::F32(pool).prefetch(start(slot), size);
        }

        let last = self.slots.len() - 1;
        std::array::from_fn(|i| &pool[start(self.slots[last.min(first + i)])..][..size])
    }

    /// Fills `scores: [query heads, stride]`.
    #[inline(always)]
    fn score<I: Instructions>(&self, isa: I, scores: &mut [f32], stride: usize) {
        let simd = isa.simd();
        let Heads { size, scale, .. } = self.heads;
        let whole_vectors = size / I::LANES;
        let group = self.heads.group();

        for first in (0..stride).step_by(KEYS) {
            for key_head in 0..self.heads.key_value {
                let keys = self.read_head(self.keys, first, key_head);
                let key_vectors = keys.map(|key| &<I::Simd>::as_simd_f32s(key).0[..whole_vectors]);
                for head in key_head * group..(key_head + 1) * group {
                    let q = &self.q[head * size..][..size];
                    let mut sums = [simd.splat_f32s(0.0); KEYS];
                    for (v, &q) in <I::Simd>::as_simd_f32s(q).0[..whole_vectors].iter().enumerate() {
                        for i in 0..KEYS {
                            sums[i] = simd.mul_add_e_f32s(q, key_vectors[i][v], sums[i]);
                        }
                    }

                    // The elements after the last whole vector are added one by one.
                    let mut totals = isa.sum_each(sums);
                    for j in whole_vectors * I::LANES..size {
                        for i in 0..KEYS {
                            totals[i] += q[j] * keys[i][j];
                        }
                    }
                    scores[head * stride + first..][..KEYS].copy_from_slice(&totals.map(|total| scale * total));
                }
            }
        }
    }

    /// Adds the values to `y: [query heads, size]`, by their `weights: [query heads, stride]`.
    #[inline(always)]
    fn add_values<I: Instructions>(&self, isa: I, weights: &[f32], stride: usize, y: &mut [f32]) {
        let simd = isa.simd();
        let size = self.heads.size;
        let whole_vectors = size / I::LANES;
        let group = self.heads.group();

        for first in (0..stride).step_by(KEYS) {
            for key_head in 0..self.heads.key_value {
                let values = self.read_head(self.values, first, key_head);
                let value_vectors = values.map(|value| &<I::Simd>::as_simd_f32s(value).0[..whole_vectors]);
                for head in key_head * group..(key_head + 1) * group {
                    let weights = weights[head * stride + first..].as_chunks::<KEYS>().0[0];
                    let y = &mut y[head * size..][..size];
                    for (v, sum) in <I::Simd>::as_mut_simd_f32s(y).0[..whole_vectors].iter_mut().enumerate() {
                        for i in 0..KEYS {
                            *sum = simd.mul_add_e_f32s(simd.splat_f32s(weights[i]), value_vectors[i][v], *sum);
                        }
                    }
                    for j in whole_vectors * I::LANES..size {
                        for i in 0..KEYS {
                            y[j] += weights[i] * values[i][j];
                        }
                    }
                }
            }
        }
    }
}
