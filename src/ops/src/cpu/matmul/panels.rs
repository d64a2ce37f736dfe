//! Packs a block of the right operand into panels, in the order in which the tiled kernel reads them.
//!
//! An element of a panel is an f32, or in bf16 a pair of values that are neighbours along `k`.
//!
//! The product is `[m, k]` times `[k, n]`, and `operands.rs` defines it and its `Task`. A block is a rectangle of the
//! right operand, and a panel is `width` of its columns, stored by rows. `isa` is the instruction set, whose vectors
//! have `I::LANES` f32 values.

use std::ops::Range;

use bytemuck::{cast_slice_mut, try_cast_slice};
use half::bf16;

use super::{
    operands::{Mode, Task},
    plan::{MAX_BLOCK_DEPTH, MAX_BLOCK_WIDTH},
};
use crate::cpu::{instructions::Instructions, stored::StoredWeights};

/// How many f32 values packing needs besides the panels. It takes four columns at a time.
pub(super) const PACKING_SCRATCH: usize = 4 * COLUMN_SCRATCH;
/// In bf16, each pair of a column takes one value for itself, and four while its two halves are upcast and rounded.
const COLUMN_SCRATCH: usize = 5 * MAX_BLOCK_DEPTH;
// Packing by rows must fit too. In bf16, each of two rows takes two values for each column while it is upcast and
// rounded, and their pairs take a fifth.
const _: () = assert!(PACKING_SCRATCH >= 5 * MAX_BLOCK_WIDTH);

/// How many rows ahead of the current one are prefetched.
const ROWS_AHEAD: usize = 8;
/// The same for columns, which are packed four at a time.
const COLUMNS_AHEAD: usize = 4;

/// A block of the right operand.
pub(super) struct Area {
    /// Its steps along `k`. A step is one row, or in bf16 a pair of rows.
    pub depth: Range<usize>,
    pub columns: Range<usize>,
}

impl Task<'_> {
    /// Lays a block out as panels `[depth, width]`, one after another. What lies beyond the last column is zero.
    #[inline(always)]
    pub(super) fn pack<I: Instructions>(
        &self,
        isa: I,
        area: &Area,
        width: usize,
        panels: &mut [f32],
        scratch: &mut [f32],
    ) {
        if !area.columns.len().is_multiple_of(width) {
            let panel_size = width * area.depth.len();
            let whole_panels = area.columns.len() / width;
            panels[whole_panels * panel_size..].fill(0.0);
        }

        if self.matmul.right.transposed {
            self.pack_columns(isa, area, width, panels, scratch);
        } else {
            self.pack_rows(isa, area, width, panels, scratch);
        }
    }

    /// Packs a right operand that is stored by rows. Each row is dealt out among the panels.
    #[inline(always)]
    fn pack_rows<I: Instructions>(&self, isa: I, area: &Area, width: usize, panels: &mut [f32], scratch: &mut [f32]) {
        let Area { depth, columns } = area;
        let panel_size = width * depth.len();
        for (k, step) in depth.clone().enumerate() {
            let pieces = self.right_row(isa, step, columns, scratch).chunks_exact(width);
            let whole_panels = pieces.len();
            let rest = pieces.remainder();
            for (panel, values) in pieces.enumerate() {
                panels[panel * panel_size + k * width..][..width].copy_from_slice(values);
            }
            if !rest.is_empty() {
                panels[whole_panels * panel_size + k * width..][..rest.len()].copy_from_slice(rest);
            }
        }
    }

    /// Packs a right operand that is stored by columns, four columns at a time.
    #[inline(always)]
    fn pack_columns<I: Instructions>(
        &self,
        isa: I,
        area: &Area,
        width: usize,
        panels: &mut [f32],
        scratch: &mut [f32],
    ) {
        let Area { depth, columns } = area;
        let panel_size = width * depth.len();
        // Where the block's column with this offset begins: in its panel's first row.
        // A panel's width is a multiple of four, so the four columns taken together never lie in two panels.
        let place_of = |offset: usize| offset / width * panel_size + offset % width;

        // Plain f32 columns are read in place. An adapter's B and attention's keys have short columns, for which the
        // general way below would take most of the time.
        let mut done = 0;
        if let StoredWeights::F32(values) = self.matmul.right.values
            && matches!(self.mode, Mode::Plain)
        {
            while done + 4 <= columns.len() {
                let start = |i: usize| self.matmul.right.line_start(columns.start + done + i) + depth.start;
                let four_columns = std::array::from_fn(|i| &values[start(i)..][..depth.len()]);
                interleave(four_columns, &mut panels[place_of(done)..], width);
                done += 4;
            }
        }

        for offset in (done..columns.len()).step_by(4) {
            let mut four_columns = [&ZEROS[..depth.len()]; 4];
            for (i, scratch) in scratch.chunks_exact_mut(COLUMN_SCRATCH).take(4).enumerate() {
                if offset + i < columns.len() {
                    four_columns[i] = self.right_column(isa, columns.start + offset + i, depth, scratch);
                }
            }
            interleave(four_columns, &mut panels[place_of(offset)..], width);
        }
    }

    /// The panels' elements for one step along `k`, from a right operand that is stored by rows.
    #[inline(always)]
    fn right_row<'s, I: Instructions>(
        &'s self,
        isa: I,
        step: usize,
        columns: &Range<usize>,
        scratch: &'s mut [f32],
    ) -> &'s [f32] {
        let right = self.matmul.right;
        let count = columns.len();
        let (elements, scratch) = scratch.split_at_mut(MAX_BLOCK_WIDTH);
        let elements = &mut elements[..count];

        if let Mode::Bf16 { depth: stored_rows } = self.mode {
            let mut row_pair = [&BF16_ZEROS[..count]; 2];
            for (i, scratch) in scratch.chunks_exact_mut(2 * MAX_BLOCK_WIDTH).take(2).enumerate() {
                let line = 2 * step + i;
                if line < stored_rows {
                    right.values.prefetch(right.line_start(line + ROWS_AHEAD) + columns.start, count);
                    row_pair[i] = right.values.in_bf16(isa, right.line_start(line) + columns.start, count, scratch);
                }
            }
            for ((pair, first), second) in elements.iter_mut().zip(row_pair[0]).zip(row_pair[1]) {
                *pair = f32::from_bits(u32::from(first.to_bits()) | u32::from(second.to_bits()) << 16);
            }
            return elements;
        }

        right.values.prefetch(right.line_start(step + ROWS_AHEAD) + columns.start, count);
        let values = right.values.upcast(isa, right.line_start(step) + columns.start, &mut scratch[..count]);
        // With `DropsRight` the right operand has dropout, so each value is multiplied by its factor in the mask.
        let Mode::DropsRight(mask) = self.mode else { return values };

        let factors = &mask.factors(step)[columns.start..];
        for ((dropped, value), factor) in elements.iter_mut().zip(values).zip(factors) {
            *dropped = value * factor;
        }
        elements
    }

    /// The panels' elements for one column, from a right operand that is stored by columns.
    #[inline(always)]
    fn right_column<'s, I: Instructions>(
        &'s self,
        isa: I,
        column: usize,
        steps: &Range<usize>,
        scratch: &'s mut [f32],
    ) -> &'s [f32] {
        let right = self.matmul.right;
        let ahead = right.line_start(column + COLUMNS_AHEAD);
        let Mode::Bf16 { depth: stored_rows } = self.mode else {
            right.values.prefetch(ahead + steps.start, steps.len());
            return right.values.upcast(isa, right.line_start(column) + steps.start, &mut scratch[..steps.len()]);
        };

        let rows = 2 * steps.start..stored_rows.min(2 * steps.end);
        right.values.prefetch(ahead + rows.start, rows.len());
        let (pairs, scratch) = scratch.split_at_mut(steps.len());
        let values = right.values.in_bf16(isa, right.line_start(column) + rows.start, rows.len(), scratch);
        if let Ok(pairs) = try_cast_slice(values) {
            return pairs;
        }

        // The column begins or ends in the middle of a pair.
        pairs.fill(0.0);
        cast_slice_mut(pairs)[..values.len()].copy_from_slice(values);
        pairs
    }
}

/// Stands in for the row after the last, if their number is odd.
static BF16_ZEROS: [bf16; MAX_BLOCK_WIDTH] = [bf16::ZERO; MAX_BLOCK_WIDTH];

/// Stands in for the columns beyond the last.
static ZEROS: [f32; MAX_BLOCK_DEPTH] = [0.0; MAX_BLOCK_DEPTH];

/// Writes the k-th values of four columns side by side at `k·stride`.
#[inline(always)]
fn interleave(columns: [&[f32]; 4], out: &mut [f32], stride: usize) {
    let mut done = 0;
    // SSE transposes four values of each column at once. The loop below it takes whatever is left.
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::x86_64::{__m128, _MM_TRANSPOSE4_PS};
        let [a, b, c, d] = columns.map(|column| column.as_chunks::<4>().0);
        for (((&a, &b), &c), &d) in a.iter().zip(b).zip(c).zip(d) {
            let [mut a, mut b, mut c, mut d]: [__m128; 4] = bytemuck::cast([a, b, c, d]);
            // SAFETY: every x86-64 processor has SSE.
            unsafe { _MM_TRANSPOSE4_PS(&mut a, &mut b, &mut c, &mut d) };
            let out = &mut out[done * stride..][..3 * stride + 4];
            for (k, transposed) in [a, b, c, d].into_iter().enumerate() {
                out[k * stride..][..4].copy_from_slice(&bytemuck::cast::<_, [f32; 4]>(transposed));
            }
            done += 4;
        }
    }

    while done < columns[0].len() {
        out[done * stride..][..4].copy_from_slice(&[
            columns[0][done],
            columns[1][done],
            columns[2][done],
            columns[3][done],
        ]);
        done += 1;
    }
}
