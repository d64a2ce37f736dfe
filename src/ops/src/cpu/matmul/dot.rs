//! The matmul kernel for a batch of rows in generation: one dot product for each element of the result.
//!
//! Each weight is used too few times for packing panels to pay. Four of the weight's rows are decoded into the L1
//! cache, and a few rows at a time are multiplied by them, with all their sums in registers. The next four are
//! prefetched meanwhile, at an even pace, so that the arithmetic never waits for memory.
//!
//! The product is `[m, k]` times `[k, n]`, and `operands.rs` defines it and its `Task`. A row of the weight is a column
//! of the right operand. `isa` is the instruction set, whose vectors have `I::LANES` f32 values.

use std::ops::Range;

use pulp::Simd;

use super::{
    operands::Task,
    plan::{DOT_COLUMNS, MAX_BLOCK_DEPTH},
};
use crate::cpu::{instructions::Instructions, stored::prefetch};

/// Moves through the bytes that will be needed next.
struct Lookahead {
    address: *const u8,
    /// How many bytes each prefetch moves on.
    step: usize,
}

/// Four columns of the right operand, decoded over a part of `k`.
struct Decoded<'a> {
    first_column: usize,
    /// The part of `k`.
    depth: Range<usize>,
    columns: [&'a [f32]; DOT_COLUMNS],
}

impl Task<'_> {
    /// Computes this task's part of the result by dot products.
    #[inline(always)]
    pub(super) fn run_dot_kernel<I: Instructions>(&self, isa: I, scratch: &mut [f32]) {
        let right = self.matmul.right;
        let k = self.matmul.size.k;
        let block_depth = self.matmul.block_depth();

        // AVX2's sixteen registers hold the sums of three rows and their operands.
        let most_rows = if I::LANES == 8 { 3 } else { 4 };
        // The rows are cut into nearly equal groups, of which the first `larger_groups` have one row more.
        let groups = self.rows.len().div_ceil(most_rows);
        let group_rows = self.rows.len() / groups;
        let larger_groups = self.rows.len() % groups;

        // Each vector that a group of rows reads prefetches an equal part of the next columns.
        let addresses = right.values.addresses(0..DOT_COLUMNS * right.stride);
        let column_bytes = addresses.end.addr() - addresses.start.addr();
        let prefetches = groups * k.div_ceil(I::LANES);
        let step = column_bytes.div_ceil(prefetches);

        for first_column in self.columns.clone().step_by(DOT_COLUMNS) {
            let next_columns = right.line_start(first_column + DOT_COLUMNS);
            let mut lookahead = Lookahead { address: right.values.addresses(next_columns..next_columns).start, step };

            let mut depth = 0..0;
            while depth.end < k {
                depth = depth.end..k.min(depth.end + block_depth);
                let mut decoded = Decoded { first_column, depth: depth.clone(), columns: [&[]; DOT_COLUMNS] };
                for (c, scratch) in scratch.chunks_exact_mut(MAX_BLOCK_DEPTH).take(DOT_COLUMNS).enumerate() {
                    // Past the last column, that one is repeated. Those sums are not stored.
                    let start = right.line_start((first_column + c).min(self.columns.end - 1)) + depth.start;
                    decoded.columns[c] = right.values.upcast(isa, start, &mut scratch[..depth.len()]);
                }

                let mut row = self.rows.start;
                for group in 0..groups {
                    let count = if group < larger_groups { group_rows + 1 } else { group_rows };
                    match count {
                        1 => self.multiply_rows_by_columns::<I, 1>(isa, row, &decoded, &mut lookahead),
                        2 => self.multiply_rows_by_columns::<I, 2>(isa, row, &decoded, &mut lookahead),
                        3 => self.multiply_rows_by_columns::<I, 3>(isa, row, &decoded, &mut lookahead),
                        _ => self.multiply_rows_by_columns::<I, 4>(isa, row, &decoded, &mut lookahead),
                    }
                    row += count;
                }
            }
        }
    }

    /// Stores the dot products of the `R` rows from `row` on with the decoded columns.
    #[inline(always)]
    fn multiply_rows_by_columns<I: Instructions, const R: usize>(
        &self,
        isa: I,
        row: usize,
        decoded: &Decoded,
        lookahead: &mut Lookahead,
    ) {
        let simd = isa.simd();
        let left = self.matmul.left;
        let length = decoded.depth.len();
        let whole_vectors = length / I::LANES;

        let mut rows: [&[f32]; R] = [&[]; R];
        for (r, values) in rows.iter_mut().enumerate() {
            *values = &left.values[(row + r) * left.row_stride + decoded.depth.start..][..length];
        }
        let row_vectors = rows.map(|values| &<I::Simd>::as_simd_f32s(values).0[..whole_vectors]);
        let column_vectors = decoded.columns.map(|values| &<I::Simd>::as_simd_f32s(values).0[..whole_vectors]);

        let mut sums = [[simd.splat_f32s(0.0); DOT_COLUMNS]; R];
        for i in 0..whole_vectors {
            prefetch(lookahead.address);
            lookahead.address = lookahead.address.wrapping_add(lookahead.step);
            for c in 0..DOT_COLUMNS {
                for r in 0..R {
                    sums[r][c] = simd.mul_add_e_f32s(row_vectors[r][i], column_vectors[c][i], sums[r][c]);
                }
            }
        }

        let mut totals = [[0.0; DOT_COLUMNS]; R];
        for r in 0..R {
            totals[r] = isa.sum_each(sums[r]);
        }

        // Every block of `k` after the first adds to what the first has stored.
        let accumulate = self.output.accumulate || decoded.depth.start > 0;
        let columns_left = self.columns.end - decoded.first_column;
        // Usually all four columns count and no values are left over, and the compiler then knows the store's length.
        if columns_left >= DOT_COLUMNS && length == whole_vectors * I::LANES {
            for (r, totals) in totals.iter().enumerate() {
                self.store_sums(row + r, decoded.first_column, totals, accumulate);
            }
            return;
        }

        // The values after the last whole vector are added one by one.
        for (r, mut totals) in totals.into_iter().enumerate() {
            for (total, column) in totals.iter_mut().zip(decoded.columns) {
                for i in whole_vectors * I::LANES..length {
                    *total += rows[r][i] * column[i];
                }
            }
            self.store_sums(row + r, decoded.first_column, &totals[..columns_left.min(DOT_COLUMNS)], accumulate);
        }
    }
}
