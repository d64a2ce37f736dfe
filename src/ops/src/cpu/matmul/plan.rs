//! Plans a matmul: the block sizes, which kernel to use, and how the result is cut into tasks for the threads.
//!
//! The product is `[m, k]` times `[k, n]`, and depth is length along `k`. The tiled kernel takes the right operand a
//! block at a time, and copies that into panels, which are a few vectors wide. A tile is a few rows of the result, one
//! panel wide. `BLOCK` is something else, the 32 values that are decoded at once, and `lanes` is the f32 values in a
//! vector.

use std::ops::Range;

use super::operands::{Left, Matmul, Mode, Product, Size};
use crate::cpu::instructions::BLOCK;

/// Rows in a tile. Six rows of two vectors are twelve sums, which with three operands fill AVX2's sixteen registers.
/// AVX-512 and NEON have thirty-two, and take six rows of four.
pub(super) const TILE_ROWS: usize = 6;
/// The most rows of the right operand, along `k`, in one block.
pub(super) const MAX_BLOCK_DEPTH: usize = 768;
/// The most values in one block of the right operand, so that its panels fit in the L2 cache.
pub(super) const MAX_BLOCK_VALUES: usize = 56 * 1024;
/// The most columns in one block, which is at least [`BLOCK`] deep.
pub(super) const MAX_BLOCK_WIDTH: usize = MAX_BLOCK_VALUES / BLOCK;
/// Packing a panel takes about as long as multiplying this many tiles by it.
const PACKING_COST: usize = 4;
/// Up to this many rows, dot products with the stored weight are faster than packing panels.
const MAX_DOT_ROWS: usize = 2;
/// They are faster up to this many rows if `k` is at least [`LONG_DOT`], where adding up a vector's lanes costs little.
const MAX_LONG_DOT_ROWS: usize = 64;
pub(super) const LONG_DOT: usize = 256;
/// How many columns' dot products are computed at once.
pub(super) const DOT_COLUMNS: usize = 4;
/// About how many multiply-adds a task of dot products has at most. A thread that is ahead then has some to take over.
const DOT_TASK_WORK: usize = 1 << 20;
/// Such a task has room for some whole strips, however much work a column is.
const MIN_DOT_TASK_COLUMNS: usize = 8 * DOT_COLUMNS;

/// Tasks take columns in strips of this width, which is a whole number of panels and of a quantised weight's blocks.
const fn strip_width(lanes: usize) -> usize {
    // AVX-512's panel is four vectors, which is two `BLOCK`s. Any other panel is half of one.
    if lanes >= 16 { 4 * lanes } else { BLOCK }
}

/// The part of a result that one task computes.
pub(super) struct Rectangle {
    pub rows: Range<usize>,
    pub columns: Range<usize>,
}

/// The rows or the columns of a result, which tasks take in whole units: tiles of rows, or strips of columns.
#[derive(Clone, Copy)]
struct Axis {
    length: usize,
    unit_length: usize,
    units: usize,
}

impl Axis {
    fn new(length: usize, unit_length: usize) -> Self {
        Self { length, unit_length, units: length.div_ceil(unit_length) }
    }

    /// One of `parts` nearly equal parts.
    fn part(self, index: usize, parts: usize) -> Range<usize> {
        let start = index * self.units / parts * self.unit_length;
        let end = (index + 1) * self.units / parts * self.unit_length;
        start..end.min(self.length)
    }
}

impl Matmul<'_> {
    /// How much of `k` one block covers. `k` is cut into nearly equal parts, each a multiple of [`BLOCK`], since a
    /// quantised weight is decoded in those.
    pub(super) fn block_depth(self) -> usize {
        let k = self.size.k;
        let parts = k.div_ceil(MAX_BLOCK_DEPTH).max(1);
        k.div_ceil(parts).next_multiple_of(BLOCK).max(BLOCK)
    }

    /// How many columns one block covers at most: as many whole strips as fit in [`MAX_BLOCK_VALUES`].
    pub(super) fn block_width(self, lanes: usize) -> usize {
        MAX_BLOCK_VALUES / self.block_depth() / strip_width(lanes) * strip_width(lanes)
    }
}

impl Product<'_> {
    /// Whether to use dot products, which need few rows and both operands contiguous along `k`.
    pub(super) fn uses_dot_products(self) -> bool {
        let Matmul { left, right, size, .. } = self.matmul;
        let most_rows = if size.k >= LONG_DOT { MAX_LONG_DOT_ROWS } else { MAX_DOT_ROWS };
        // The other modes are dropout and rounding to bf16, which only the tiled kernel does.
        let needs_tiled_kernel = !matches!(self.mode, Mode::Plain | Mode::MayUseIntegers);
        let is_contiguous_along_k = right.transposed && left.column_stride == 1;
        !needs_tiled_kernel && size.m <= most_rows && is_contiguous_along_k
    }

    /// Panics unless the operands are as the kernels rely on them to be.
    pub(super) fn check_operands(self) {
        let Left { values, row_stride, column_stride } = self.matmul.left;
        let Size { m, k, .. } = self.matmul.size;
        if m * k > 0 {
            let last = (m - 1) * row_stride + (k - 1) * column_stride;
            assert!(last < values.len(), "the operand is too small");
        }

        let is_by_rows = match self.mode {
            Mode::DropsLeft(_) => column_stride == 1 || k == 1,
            Mode::DropsRight(_) => !self.matmul.right.transposed,
            _ => true,
        };
        assert!(is_by_rows, "dropout needs an operand that is stored by rows");
    }

    /// Cuts the result into each task's part. It cuts by columns first, since tasks that share columns would each pack
    /// the same panels.
    pub(super) fn plan_tasks(self, threads: usize, lanes: usize) -> impl Iterator<Item = Rectangle> {
        let Size { m, n, .. } = self.matmul.size;
        let strip_width = if self.uses_dot_products() { DOT_COLUMNS } else { strip_width(lanes) };
        let tiles = Axis::new(m, TILE_ROWS);
        let strips = Axis::new(n, strip_width);

        let most_strips = self.widest_task(lanes) / strip_width;
        let mut column_parts = strips.units.div_ceil(most_strips).max(1);
        // Each thread gets columns of its own if the panels are deep or the rows are few. Otherwise the threads share out
        // the rows, since shallow panels are cheap to pack again, and whole rows of the result are written faster.
        let has_deep_panels = self.matmul.block_depth() > 2 * BLOCK;
        let has_few_rows = tiles.units < threads;
        if has_deep_panels || has_few_rows {
            column_parts = column_parts.next_multiple_of(threads).min(strips.units.max(1));
        }

        // The columns that would leave threads idle in the last round are cut by rows too.
        let in_last_round = column_parts % threads;
        let in_full_rounds = column_parts - in_last_round;
        let last_row_parts = fastest_row_parts(in_last_round, tiles.units, threads);

        (0..column_parts).flat_map(move |column_part| {
            let row_parts = if column_part < in_full_rounds { 1 } else { last_row_parts };
            (0..row_parts).map(move |row_part| Rectangle {
                rows: tiles.part(row_part, row_parts),
                columns: strips.part(column_part, column_parts),
            })
        })
    }

    /// How many columns one task takes at most.
    fn widest_task(self, lanes: usize) -> usize {
        if !self.uses_dot_products() {
            return self.matmul.block_width(lanes);
        }
        let Size { m, k, .. } = self.matmul.size;
        let column_work = (m * k).max(1);
        (DOT_TASK_WORK / column_work).max(MIN_DOT_TASK_COLUMNS)
    }
}

/// Into how many parts to cut the rows of each of `column_parts`, so that the threads finish them soonest.
fn fastest_row_parts(column_parts: usize, tiles: usize, threads: usize) -> usize {
    let mut fastest = 1;
    let mut shortest_time = usize::MAX;
    for row_parts in 1..=threads.min(tiles) {
        // In a round each thread does one task, which packs its panels and multiplies its tiles by them.
        let rounds = (column_parts * row_parts).div_ceil(threads);
        let time = rounds * (tiles.div_ceil(row_parts) + PACKING_COST);
        if time < shortest_time {
            fastest = row_parts;
            shortest_time = time;
        }
    }
    fastest
}
