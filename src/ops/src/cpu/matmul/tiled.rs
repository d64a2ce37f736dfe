//! The tiled matmul kernel. It multiplies up to six rows by one packed panel, with all the sums held in registers.

use std::ops::Range;

use pulp::Simd;

use super::{
    operands::{Matmul, Task},
    plan::{MAX_BLOCK_VALUES, TILE_ROWS},
};
use crate::cpu::stored::prefetch;

/// How many f32 values a cache line holds.
const CACHE_LINE_VALUES: usize = 16;

impl Task<'_> {
    /// Computes this task's part of the result, one block of `k` at a time, with panels that are `V` vectors wide.
    #[inline(always)]
    pub(super) fn run_tiled_kernel<S: Simd, const V: usize>(&self, simd: S, scratch: &mut [f32]) {
        let k = self.matmul.size[1];
        let width = V * S::F32_LANES;
        let (panels, scratch) = scratch.split_at_mut(MAX_BLOCK_VALUES);
        for start in (0..k).step_by(self.matmul.block_depth()) {
            let depth = start..k.min(start + self.matmul.block_depth());
            let panels = &mut panels[..self.columns.len().next_multiple_of(width) * depth.len()];
            self.matmul.right.pack(&depth, &self.columns, width, panels, scratch);
            for row in self.rows.clone().step_by(TILE_ROWS) {
                match self.rows.end - row {
                    1 => self.multiply_rows_by_panels::<S, V, 1>(simd, row, &depth, panels),
                    2 => self.multiply_rows_by_panels::<S, V, 2>(simd, row, &depth, panels),
                    3 => self.multiply_rows_by_panels::<S, V, 3>(simd, row, &depth, panels),
                    4 => self.multiply_rows_by_panels::<S, V, 4>(simd, row, &depth, panels),
                    5 => self.multiply_rows_by_panels::<S, V, 5>(simd, row, &depth, panels),
                    _ => self.multiply_rows_by_panels::<S, V, TILE_ROWS>(simd, row, &depth, panels),
                }
            }
        }
    }

    /// Multiplies the `R` rows from `row` on by every panel of one block, and stores the tiles.
    #[inline(always)]
    fn multiply_rows_by_panels<S: Simd, const V: usize, const R: usize>(
        &self,
        simd: S,
        row: usize,
        depth: &Range<usize>,
        panels: &[f32],
    ) {
        let Matmul { left, size: [_, _, n], scale, .. } = self.matmul;
        let width = V * S::F32_LANES;
        let scale = simd.splat_f32s(scale);
        let accumulate = self.output.accumulate || depth.start > 0;
        let first = left.values[row * left.row_stride + depth.start * left.column_stride..].as_ptr();
        for (panel, column) in panels.chunks_exact(width * depth.len()).zip(self.columns.clone().step_by(width)) {
            let corner = self.output.start.wrapping_add(row * n + column);
            for r in 0..R {
                (1..=width / CACHE_LINE_VALUES)
                    .for_each(|line| prefetch(corner.wrapping_add(r * n + line * CACHE_LINE_VALUES - 1)));
            }
            let mut sums = [[simd.splat_f32s(0.0); V]; R];
            let (steps, odd) = S::as_simd_f32s(panel).0.as_chunks::<V>().0.as_chunks::<4>();
            let mut at = first;
            for four in steps {
                for step in four {
                    // SAFETY: `plan_tasks` checked that every (row, k) lies inside the operand.
                    unsafe { accumulate_outer_product(simd, &mut sums, at, left.row_stride, step) };
                    at = at.wrapping_add(left.column_stride);
                }
            }
            for step in odd {
                // SAFETY: as above.
                unsafe { accumulate_outer_product(simd, &mut sums, at, left.row_stride, step) };
                at = at.wrapping_add(left.column_stride);
            }
            let count = width.min(self.columns.end - column);
            for (r, sums) in sums.into_iter().enumerate() {
                // SAFETY: these `count` elements are this task's, and are initialised if they are to be added to.
                unsafe { store(simd, corner.add(r * n), count, sums, scale, accumulate) };
            }
        }
    }
}

/// Adds one column of `R` rows, times one row of a panel, to the tile's sums. The caller guarantees that `column` can
/// be read at `R` places, `row_stride` apart.
#[inline(always)]
unsafe fn accumulate_outer_product<S: Simd, const V: usize, const R: usize>(
    simd: S,
    sums: &mut [[S::f32s; V]; R],
    column: *const f32,
    row_stride: usize,
    step: &[S::f32s; V],
) {
    for (r, sums) in sums.iter_mut().enumerate() {
        // SAFETY: the caller's.
        let factor = simd.splat_f32s(unsafe { column.add(r * row_stride).read() });
        for v in 0..V {
            sums[v] = simd.mul_add_e_f32s(factor, step[v], sums[v]);
        }
    }
}

/// Writes, or adds, the first `count` of `scale · sums` at `at`. The caller guarantees that it alone uses those
/// elements, and that they are initialised if `accumulate` is set.
#[inline(always)]
unsafe fn store<S: Simd, const V: usize>(
    simd: S,
    at: *mut f32,
    count: usize,
    mut sums: [S::f32s; V],
    scale: S::f32s,
    accumulate: bool,
) {
    for sum in &mut sums {
        *sum = simd.mul_f32s(*sum, scale);
    }
    // SAFETY: the caller's.
    unsafe {
        if count == V * S::F32_LANES {
            for (v, sum) in sums.into_iter().enumerate() {
                let at = at.cast::<S::f32s>().add(v);
                at.write_unaligned(if accumulate { simd.add_f32s(at.read_unaligned(), sum) } else { sum });
            }
        } else {
            let edge = sums;
            for (i, &sum) in bytemuck::cast_slice::<_, f32>(&edge)[..count].iter().enumerate() {
                at.add(i).write(if accumulate { at.add(i).read() + sum } else { sum });
            }
        }
    }
}
