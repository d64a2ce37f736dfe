//! The matmul kernel for a few rows and a small `k` in f32, as in the product with an adapter's B in generation.
//!
//! A dot product is then only a vector or two long, so nothing is decoded or packed, and as little as possible is done
//! for each column.
//!
//! The product is `[m, k]` times `[k, n]`, and `operands.rs` defines it and its `Task`. `isa` is the instruction set,
//! whose vectors have `I::LANES` f32 values.

use pulp::Simd;

use super::{
    operands::{Matmul, Task},
    plan::DOT_COLUMNS,
};
use crate::cpu::{instructions::Instructions, stored::prefetch};

/// How many values ahead of the current column are prefetched.
const PREFETCH_DISTANCE: usize = 512;

impl Task<'_> {
    /// Computes this task's part of the result. `weight` has the right operand's values, by columns.
    #[inline(always)]
    pub(super) fn run_shallow_kernel<I: Instructions>(&self, isa: I, weight: &[f32]) {
        let simd = isa.simd();
        let Matmul { left, right, .. } = self.matmul;
        let k = self.matmul.size.k;
        let whole_vectors = k / I::LANES;

        for row in self.rows.clone() {
            let x = &left.values[row * left.row_stride..][..k];
            let (x_vectors, x_rest) = <I::Simd>::as_simd_f32s(x);
            let x_rest = simd.partial_load_f32s(x_rest);

            let mut first_column = self.columns.start;
            while first_column < self.columns.end {
                let count = DOT_COLUMNS.min(self.columns.end - first_column);
                // Past the last column, that one is repeated. Those sums are not stored.
                let columns: [_; DOT_COLUMNS] =
                    std::array::from_fn(|c| &weight[right.line_start(first_column + c.min(count - 1))..][..k]);

                let mut sums = [simd.splat_f32s(0.0); DOT_COLUMNS];
                for (v, &x) in x_vectors[..whole_vectors].iter().enumerate() {
                    for c in 0..DOT_COLUMNS {
                        prefetch(columns[c].as_ptr().wrapping_add(v * I::LANES + PREFETCH_DISTANCE));
                        sums[c] = simd.mul_add_e_f32s(x, <I::Simd>::as_simd_f32s(columns[c]).0[v], sums[c]);
                    }
                }
                if whole_vectors * I::LANES < k {
                    for c in 0..DOT_COLUMNS {
                        let rest = simd.partial_load_f32s(&columns[c][whole_vectors * I::LANES..]);
                        sums[c] = simd.mul_add_e_f32s(x_rest, rest, sums[c]);
                    }
                }

                let totals = isa.sum_each(sums);
                // In the usual case the compiler knows the store's length.
                if count == DOT_COLUMNS {
                    self.store_sums(row, first_column, &totals, self.output.accumulate);
                } else {
                    self.store_sums(row, first_column, &totals[..count], self.output.accumulate);
                }
                first_column += count;
            }
        }
    }
}
