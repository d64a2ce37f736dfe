//! The matmul kernel for a few rows, as in generation: one dot product for each element of the result.
//!
//! Each weight is used only a few times, so packing panels would not pay. A few rows are multiplied by a few columns
//! at once, with all their sums in registers.

use std::ops::Range;

use pulp::Simd;

use super::operands::{Matmul, Task};
use crate::cpu::stored::prefetch;

/// How many rows of the weight are read at once. One core gets more bandwidth from several streams than from one.
pub(super) const STREAMS: usize = 4;
/// How many values ahead of the current one are prefetched.
const PREFETCH_DISTANCE: usize = 512;

impl Task<'_> {
    /// Computes this task's part of the result by dot products. `scratch` holds at least `STREAMS · k` values.
    #[inline(always)]
    pub(super) fn run_dot_kernel<S: Simd>(&self, simd: S, scratch: &mut [f32]) {
        let Matmul { left, right, size: [m, k, _], .. } = self.matmul;
        let is_even = m == 1 && k.is_multiple_of(2 * S::F32_LANES) && right.stride.is_multiple_of(2);
        // Generation with bf16 weights spends most of its time here.
        if let Some(pairs) = right.values.bf16_pairs().filter(|_| is_even) {
            let (evens, odds) = scratch[..k].split_at_mut(k / 2);
            for ((even, odd), pair) in evens.iter_mut().zip(&mut *odds).zip(left.values.as_chunks().0) {
                [*even, *odd] = *pair;
            }
            let Range { start, end } = self.columns;
            let stream_gap = (end - start).div_ceil(STREAMS);
            for first in start..start + stream_gap {
                let columns: [_; STREAMS] = std::array::from_fn(|stream| first + stream * stream_gap);
                let stored = columns.map(|column| &pairs[column.min(end - 1) * right.stride / 2..][..k / 2]);
                for (column, sum) in columns.into_iter().zip(dot_bf16_pairs(simd, evens, odds, stored)) {
                    if column < end {
                        self.store_sum(0, column, sum);
                    }
                }
            }
            return;
        }
        let Range { start, end } = self.columns;
        for first in (start..end).step_by(STREAMS) {
            let mut stored: [&[f32]; STREAMS] = [&[]; STREAMS];
            for (stream, scratch) in scratch.chunks_exact_mut(k).take(STREAMS).enumerate() {
                let at = (first + stream).min(end - 1) * right.stride;
                right.values.prefetch(at + PREFETCH_DISTANCE.max(STREAMS * right.stride), k);
                stored[stream] = right.values.upcast(at, scratch);
            }
            // AVX2's sixteen registers hold the sums of three rows and their operands.
            let most_rows = if S::F32_LANES == 8 { 3 } else { 4 };
            for row in self.rows.clone().step_by(most_rows) {
                match most_rows.min(self.rows.end - row) {
                    1 => self.multiply_rows_by_columns::<S, 1>(simd, row, first, stored),
                    2 => self.multiply_rows_by_columns::<S, 2>(simd, row, first, stored),
                    3 => self.multiply_rows_by_columns::<S, 3>(simd, row, first, stored),
                    _ => self.multiply_rows_by_columns::<S, 4>(simd, row, first, stored),
                }
            }
        }
    }

    /// Stores the dot products of the `R` rows from `row` on with the columns from `column` on, which are `stored`.
    #[inline(always)]
    fn multiply_rows_by_columns<S: Simd, const R: usize>(
        &self,
        simd: S,
        row: usize,
        column: usize,
        stored: [&[f32]; STREAMS],
    ) {
        let Matmul { left, size: [_, k, _], .. } = self.matmul;
        let whole = k / S::F32_LANES;
        let rows: [_; R] = std::array::from_fn(|r| &left.values[(row + r) * left.row_stride..][..k]);
        let row_vectors = rows.map(|values| &S::as_simd_f32s(values).0[..whole]);
        let column_vectors = stored.map(|values| &S::as_simd_f32s(values).0[..whole]);
        let mut sums = [[simd.splat_f32s(0.0); STREAMS]; R];
        for i in 0..whole {
            for r in 0..R {
                for c in 0..STREAMS {
                    sums[r][c] = simd.mul_add_e_f32s(row_vectors[r][i], column_vectors[c][i], sums[r][c]);
                }
            }
        }
        let mut totals = [[0.0; STREAMS]; R];
        for r in 0..R {
            for c in 0..STREAMS {
                totals[r][c] = simd.reduce_sum_f32s(sums[r][c]);
            }
        }
        for r in 0..R {
            for c in 0..STREAMS.min(self.columns.end - column) {
                let rest = (whole * S::F32_LANES..k).map(|i| rows[r][i] * stored[c][i]);
                self.store_sum(row + r, column + c, rest.fold(totals[r][c], |sum, term| sum + term));
            }
        }
    }

    /// Writes `scale · sum` to one of this task's elements, or adds it.
    #[inline(always)]
    fn store_sum(&self, row: usize, column: usize, sum: f32) {
        let Matmul { size: [_, _, n], scale, .. } = self.matmul;
        // SAFETY: the element is this task's, and is initialised if it is to be added to.
        unsafe {
            let at = self.output.start.add(row * n + column);
            at.write(if self.output.accumulate { at.read() + scale * sum } else { scale * sum });
        }
    }
}

/// The dot products of one f32 row, given as its even and odd elements, with several bf16 rows.
///
/// A bf16 is the top half of an f32, so a pair of them is upcast by a shift and a mask, without leaving the registers.
/// Every slice must be a whole number of vectors long.
#[inline(always)]
fn dot_bf16_pairs<S: Simd>(simd: S, evens: &[f32], odds: &[f32], stored: [&[u32]; STREAMS]) -> [f32; STREAMS] {
    let (evens, odds) = (S::as_simd_f32s(evens).0, S::as_simd_f32s(odds).0);
    let stored = stored.map(|pairs| &S::as_simd_u32s(pairs).0[..evens.len()]);
    let (half, top) = (simd.splat_u32s(16), simd.splat_u32s(0xffff_0000));
    let mut sums = [[simd.splat_f32s(0.0); 2]; STREAMS];
    for (i, (&evens, &odds)) in evens.iter().zip(odds).enumerate() {
        for (sums, pairs) in sums.iter_mut().zip(stored) {
            prefetch(pairs.as_ptr().wrapping_add(i).wrapping_byte_add(2 * PREFETCH_DISTANCE));
            let first = simd.transmute_f32s_u32s(simd.wrapping_dyn_shl_u32s(pairs[i], half));
            let second = simd.transmute_f32s_u32s(simd.and_u32s(pairs[i], top));
            *sums = [simd.mul_add_e_f32s(evens, first, sums[0]), simd.mul_add_e_f32s(odds, second, sums[1])];
        }
    }
    let mut totals = [0.0; STREAMS];
    for (total, [first, second]) in totals.iter_mut().zip(sums) {
        *total = simd.reduce_sum_f32s(simd.add_f32s(first, second));
    }
    totals
}
