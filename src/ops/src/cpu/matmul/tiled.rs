//! The tiled matmul kernel. It multiplies up to six rows by one packed panel, with all the sums held in registers.
//!
//! The product is `[m, k]` times `[k, n]`, and `operands.rs` defines it and its `Task`. A block is a rectangle of the
//! right operand, which `panels.rs` copies into panels of `[depth, WIDTH]`. A tile is the product of `R` rows and one
//! panel. `isa` is the instruction set, whose vectors have `I::LANES` f32 values.

use pulp::Simd;

use super::{
    operands::{Left, Mode, Task},
    panels::Area,
    plan::{MAX_BLOCK_VALUES, TILE_ROWS},
};
use crate::cpu::{
    instructions::{Instructions, Vector},
    stored::{CACHE_LINE, prefetch},
};

/// How many f32 values a cache line holds.
const CACHE_LINE_VALUES: usize = CACHE_LINE / 4;

/// The tiled kernel with panels that are `V` vectors wide, in f32 or in bf16.
///
/// In bf16, each f32 of the left operand and of a panel holds two bf16 values that are neighbours along `k`.
pub(super) struct Tiled<'a, I, const V: usize, const BF16: bool> {
    pub isa: I,
    pub task: &'a Task<'a>,
}

impl<I: Instructions, const V: usize, const BF16: bool> Tiled<'_, I, V, BF16> {
    const WIDTH: usize = V * I::LANES;

    /// Computes the task's part of the result, one block of the right operand at a time.
    pub(super) fn run(&self, scratch: &mut [f32]) {
        let Task { matmul, columns, .. } = self.task;
        let k = matmul.size.k;
        let block_depth = matmul.block_depth();
        let block_width = matmul.block_width(I::LANES);
        let (panels, scratch) = scratch.split_at_mut(MAX_BLOCK_VALUES);

        for column in columns.clone().step_by(block_width) {
            for start in (0..k).step_by(block_depth) {
                let depth = start..k.min(start + block_depth);
                let area = Area { depth, columns: column..columns.end.min(column + block_width) };
                let padded_width = area.columns.len().next_multiple_of(Self::WIDTH);
                let panels = &mut panels[..padded_width * area.depth.len()];

                self.isa.enable(
                    #[inline(always)]
                    || self.task.pack(self.isa, &area, Self::WIDTH, panels, scratch),
                );
                self.isa.enable(
                    #[inline(always)]
                    || self.multiply_by_block(&area, panels, scratch),
                );
            }
        }
    }

    /// Multiplies all the task's rows by one packed block, a tile's height at a time.
    #[inline(always)]
    fn multiply_by_block(&self, area: &Area, panels: &[f32], scratch: &mut [f32]) {
        let rows = &self.task.rows;
        for row in rows.clone().step_by(TILE_ROWS) {
            let count = TILE_ROWS.min(rows.end - row);
            let left = self.left_rows(row, count, area, scratch);
            match count {
                1 => self.multiply_rows_by_panels::<1>(left, row, area, panels),
                2 => self.multiply_rows_by_panels::<2>(left, row, area, panels),
                3 => self.multiply_rows_by_panels::<3>(left, row, area, panels),
                4 => self.multiply_rows_by_panels::<4>(left, row, area, panels),
                5 => self.multiply_rows_by_panels::<5>(left, row, area, panels),
                _ => self.multiply_rows_by_panels::<TILE_ROWS>(left, row, area, panels),
            }
        }
    }

    /// The part of the left operand that one block meets in `count` rows. It is copied only to apply dropout.
    #[inline(always)]
    fn left_rows<'s>(&'s self, row: usize, count: usize, area: &Area, scratch: &'s mut [f32]) -> Left<'s> {
        let left = self.task.matmul.left;
        let values = &left.values[row * left.row_stride + area.depth.start * left.column_stride..];
        let Mode::DropsLeft(mask) = self.task.mode else { return Left { values, ..left } };

        let length = area.depth.len();
        for r in 0..count {
            let factors = &mask.factors(row + r)[area.depth.clone()];
            let values = &values[r * left.row_stride..][..length];
            for ((dropped, value), factor) in scratch[r * length..][..length].iter_mut().zip(values).zip(factors) {
                *dropped = value * factor;
            }
        }
        Left::rows(scratch, length)
    }

    /// Multiplies the `R` rows of `left` by every panel of one block, and stores the tiles from `row` on.
    #[inline(always)]
    fn multiply_rows_by_panels<const R: usize>(&self, left: Left, row: usize, area: &Area, panels: &[f32]) {
        let simd = self.isa.simd();
        let Task { mode, output, .. } = *self.task;
        let n = self.task.matmul.size.n;
        let scale = simd.splat_f32s(self.task.matmul.scale);
        // Every block of `k` after the first adds to what the first has stored.
        let accumulate = output.accumulate || area.depth.start > 0;

        // Without dropout on the result, these stay empty.
        let mut factors_by_row: [&[f32]; R] = [&[]; R];
        if let Mode::DropsResult(mask) = mode {
            for (r, factors) in factors_by_row.iter_mut().enumerate() {
                *factors = mask.factors(row + r);
            }
        }

        let panels = panels.chunks_exact(Self::WIDTH * area.depth.len());
        for (panel, column) in panels.zip(area.columns.clone().step_by(Self::WIDTH)) {
            // The tile's part of the result is fetched while the tile is computed, by the last value of each line.
            let corner = output.start.wrapping_add(row * n + column);
            for r in 0..R {
                for line in 1..=Self::WIDTH / CACHE_LINE_VALUES {
                    prefetch(corner.wrapping_add(r * n + line * CACHE_LINE_VALUES - 1));
                }
            }

            // SAFETY: `left` begins at this block's part of `R` rows of an operand that `check_operands` has checked.
            let tile = unsafe { self.multiply_tile::<R>(left, panel) };

            let count = Self::WIDTH.min(area.columns.end - column);
            for (r, mut sums) in tile.into_iter().enumerate() {
                for sum in &mut sums {
                    *sum = simd.mul_f32s(*sum, scale);
                }
                // Without dropout the row has no factors, and so none from this column on.
                let factors = factors_by_row[r].get(column..).unwrap_or_default();
                // SAFETY: these `count` elements are this task's, and are initialised if they are to be added to.
                unsafe { self.store(corner.add(r * n), count, sums, factors, accumulate) };
            }
        }
    }

    /// The product of `R` rows and a panel. The caller guarantees that `left` has those rows, to the panel's depth.
    #[inline(always)]
    unsafe fn multiply_tile<const R: usize>(&self, left: Left, panel: &[f32]) -> [[Vector<I>; V]; R] {
        let mut sums = [[self.isa.simd().splat_f32s(0.0); V]; R];
        let (vectors, _) = <I::Simd>::as_simd_f32s(panel);
        let (steps, _) = vectors.as_chunks::<V>();
        // A step is one row of the panel. They are taken four at a time, so that the loop is unrolled.
        let (fours, last_steps) = steps.as_chunks::<4>();

        let mut at = left.values.as_ptr();
        for four in fours {
            for step in four {
                // SAFETY: the caller's.
                unsafe { self.accumulate_outer_product(&mut sums, at, left.row_stride, step) };
                at = at.wrapping_add(left.column_stride);
            }
        }
        for step in last_steps {
            // SAFETY: the caller's.
            unsafe { self.accumulate_outer_product(&mut sums, at, left.row_stride, step) };
            at = at.wrapping_add(left.column_stride);
        }
        sums
    }

    /// Adds one column of `R` rows, times one row of a panel, to the tile's sums. The caller guarantees that `column`
    /// can be read at `R` places, `row_stride` apart.
    #[inline(always)]
    unsafe fn accumulate_outer_product<const R: usize>(
        &self,
        sums: &mut [[Vector<I>; V]; R],
        column: *const f32,
        row_stride: usize,
        step: &[Vector<I>; V],
    ) {
        let simd = self.isa.simd();
        for (r, sums) in sums.iter_mut().enumerate() {
            // SAFETY: the caller's.
            let factor = simd.splat_f32s(unsafe { column.add(r * row_stride).read() });
            for v in 0..V {
                sums[v] = if BF16 {
                    self.isa.multiply_add_pairs(factor, step[v], sums[v])
                } else {
                    simd.mul_add_e_f32s(factor, step[v], sums[v])
                };
            }
        }
    }

    /// Writes, or adds, the first `count` of `sums` at `at`, times dropout's `factors` if there are any. The caller
    /// guarantees that it alone uses those elements, and that they are initialised if `accumulate` is set.
    #[inline(always)]
    unsafe fn store(&self, at: *mut f32, count: usize, mut sums: [Vector<I>; V], factors: &[f32], accumulate: bool) {
        let simd = self.isa.simd();
        // A tile that reaches past the last column is stored one value at a time.
        if count < Self::WIDTH {
            let edge = sums;
            for (i, sum) in bytemuck::cast_slice::<_, f32>(&edge)[..count].iter().enumerate() {
                let sum = sum * factors.get(i).unwrap_or(&1.0);
                // SAFETY: the caller's.
                unsafe { at.add(i).write(if accumulate { at.add(i).read() + sum } else { sum }) };
            }
            return;
        }

        if let Some(factors) = factors.get(..Self::WIDTH) {
            for (sum, &factor) in sums.iter_mut().zip(<I::Simd>::as_simd_f32s(factors).0) {
                *sum = simd.mul_f32s(*sum, factor);
            }
        }
        for (v, sum) in sums.into_iter().enumerate() {
            // SAFETY: the caller's.
            unsafe {
                let at = at.cast::<Vector<I>>().add(v);
                at.write_unaligned(if accumulate { simd.add_f32s(at.read_unaligned(), sum) } else { sum });
            }
        }
    }
}
