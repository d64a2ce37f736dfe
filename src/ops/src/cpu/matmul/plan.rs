//! Plans a matmul: the block sizes, which kernel to use, and how the result is cut into tasks for the threads.

use std::ops::Range;

use super::operands::{Left, Matmul};

/// Rows in a tile. Six rows of two vectors are twelve sums, which with three operands fill AVX2's sixteen registers.
/// AVX-512 and NEON have thirty-two, and take six rows of four.
pub(super) const TILE_ROWS: usize = 6;
/// Blocks begin at multiples of this, and so are whole blocks of a quantised weight.
pub(super) const BLOCK_ALIGN: usize = 32;
/// The most rows of the right operand, along `k`, in one block.
pub(super) const MAX_BLOCK_DEPTH: usize = 768;
/// The most values in one block of the right operand, so that its panels fit in the L2 cache.
pub(super) const MAX_BLOCK_VALUES: usize = 56 * 1024;
/// Packing a panel takes about as long as multiplying this many tiles by it.
const PACKING_COST: usize = 4;
/// Up to this many rows, dot products with the stored weight are faster than packing panels.
pub(super) const MAX_DOT_ROWS: usize = 4;
/// They are faster up to this many rows if `k` is at least [`LONG_DOT`], where adding up a vector's lanes costs little.
const MAX_LONG_DOT_ROWS: usize = 32;
const LONG_DOT: usize = 256;

/// Tasks take columns in strips of this width, which is a whole number of panels.
pub(super) const fn strip_width(lanes: usize) -> usize {
    if lanes >= 16 { 4 * lanes } else { BLOCK_ALIGN }
}

impl Matmul<'_> {
    /// How much of `k` one block covers. `k` is cut into nearly equal, aligned parts.
    pub(super) fn block_depth(self) -> usize {
        let k = self.size[1];
        k.div_ceil(k.div_ceil(MAX_BLOCK_DEPTH).max(1)).next_multiple_of(BLOCK_ALIGN).max(BLOCK_ALIGN)
    }

    /// Whether to use the dot kernel, which needs few rows and both operands contiguous along `k`.
    pub(super) fn uses_dot_kernel(self) -> bool {
        let most_rows = if self.size[1] >= LONG_DOT { MAX_LONG_DOT_ROWS } else { MAX_DOT_ROWS };
        self.size[0] <= most_rows && self.size[1] > 0 && self.right.transposed && self.left.column_stride == 1
    }

    /// Cuts the result into each task's rows and columns. It cuts by columns first, since tasks that share columns
    /// would each pack the same panels.
    pub(super) fn plan_tasks(
        self,
        threads: usize,
        strip_width: usize,
    ) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
        let [m, k, n] = self.size;
        let Self { left: Left { values, row_stride, column_stride }, .. } = self;
        assert!(
            m * k == 0 || (m - 1) * row_stride + (k - 1) * column_stride < values.len(),
            "the operand is too small"
        );
        let strips = n.div_ceil(strip_width);
        let tiles = m.div_ceil(TILE_ROWS);
        let widest = if self.uses_dot_kernel() {
            2048 / strip_width
        } else {
            MAX_BLOCK_VALUES / self.block_depth() / strip_width
        };
        let mut column_parts = strips.div_ceil(widest).max(1);
        // Shallow panels are cheap to build again, and whole rows of the result are written faster.
        if self.block_depth() > 2 * BLOCK_ALIGN || tiles < threads {
            column_parts = column_parts.next_multiple_of(threads).min(strips.max(1));
        }
        // The columns that would leave threads idle in the last round are cut by rows too.
        let last = column_parts % threads;
        let time =
            |row_parts: &usize| (last * row_parts).div_ceil(threads) * (tiles.div_ceil(*row_parts) + PACKING_COST);
        let row_parts = (1..=threads.min(tiles)).min_by_key(time).unwrap_or(1);
        let part_range = |part: usize, parts: usize, units: usize, unit: usize, end: usize| {
            part * units / parts * unit..end.min((part + 1) * units / parts * unit)
        };
        (0..column_parts).flat_map(move |i| {
            let row_parts = if i < column_parts - last { 1 } else { row_parts };
            (0..row_parts).map(move |j| {
                (part_range(j, row_parts, tiles, TILE_ROWS, m), part_range(i, column_parts, strips, strip_width, n))
            })
        })
    }
}
