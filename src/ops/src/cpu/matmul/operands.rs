//! The data that describes a matmul: its two operands, its output, and the part of it that one task computes.

use std::ops::Range;

use crate::{Mask, cpu::stored::StoredWeights};

/// The left operand, whose element (i, j) lies at `i·row_stride + j·column_stride`.
#[derive(Clone, Copy)]
pub struct Left<'a> {
    pub values: &'a [f32],
    pub row_stride: usize,
    pub column_stride: usize,
}

/// The right operand. Its rows lie `stride` apart, or its columns do if it is `transposed`.
#[derive(Clone, Copy)]
pub struct Right<'a> {
    pub values: StoredWeights<'a>,
    /// The index of its first element among those values.
    pub first: usize,
    pub stride: usize,
    pub transposed: bool,
}

impl<'a> Left<'a> {
    /// A matrix that is stored by rows, `stride` apart.
    pub fn rows(values: &'a [f32], stride: usize) -> Self {
        Self { values, row_stride: stride, column_stride: 1 }
    }

    /// A matrix that is stored by columns, `stride` apart: the transpose of [`Self::rows`] of the same values.
    pub fn columns(values: &'a [f32], stride: usize) -> Self {
        Self { values, row_stride: 1, column_stride: stride }
    }
}

impl<'a> Right<'a> {
    /// An f32 matrix that is stored by rows, `stride` apart.
    pub fn rows(values: &'a [f32], stride: usize) -> Self {
        Self { values: StoredWeights::F32(values), first: 0, stride, transposed: false }
    }

    /// An f32 matrix that is stored by columns, `stride` apart.
    pub fn columns(values: &'a [f32], stride: usize) -> Self {
        Self { values: StoredWeights::F32(values), first: 0, stride, transposed: true }
    }

    pub fn t(self) -> Self {
        Self { transposed: !self.transposed, ..self }
    }

    /// The index among the stored values at which one of its rows begins, or one of its columns if it is transposed.
    #[inline(always)]
    pub(super) fn line_start(self, line: usize) -> usize {
        self.first + line * self.stride
    }
}

/// The size of a product of `[m, k]` and `[k, n]`.
#[derive(Clone, Copy, Debug)]
pub struct Size {
    pub m: usize,
    pub k: usize,
    pub n: usize,
}

/// `scale · left·right`, for `left: [m, k]` and `right: [k, n]`.
#[derive(Clone, Copy)]
pub struct Matmul<'a> {
    pub left: Left<'a>,
    pub right: Right<'a>,
    pub size: Size,
    pub scale: f32,
}

/// What may be rounded for speed in a product with a weight. Its sums are always in f32.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Rounding {
    Nothing,
    /// Both operands, to bf16.
    Bf16,
    /// The activations that q8 and q4 multiply, to 16-bit integers.
    Integers,
}

impl Rounding {
    /// The mode of a product whose left operand is given in f32. So `Bf16` gives the plain mode: a product in bf16 is
    /// made by `RoundedRows::multiply`.
    pub fn mode(self) -> Mode<'static> {
        if self == Self::Integers { Mode::MayUseIntegers } else { Mode::Plain }
    }
}

/// How a matmul is computed. The `Drops` modes apply dropout to an operand, which must then be stored by rows, or to
/// the result. The mask has a row for each row of that matrix.
#[derive(Clone, Copy)]
pub enum Mode<'a> {
    Plain,
    /// As [`Rounding::Integers`] allows.
    MayUseIntegers,
    DropsLeft(&'a Mask),
    DropsRight(&'a Mask),
    DropsResult(&'a Mask),
    /// Both operands are rounded to bf16. Each element of the left one holds a pair of neighbours that are rounded
    /// already, and `k` counts pairs. The right one has `depth` rows.
    Bf16 {
        depth: usize,
    },
}

/// A matmul, with its dropout or its rounding.
#[derive(Clone, Copy)]
pub struct Product<'a> {
    pub matmul: Matmul<'a>,
    pub mode: Mode<'a>,
}

impl<'a> From<Matmul<'a>> for Product<'a> {
    fn from(matmul: Matmul<'a>) -> Self {
        Self { matmul, mode: Mode::Plain }
    }
}

/// What a product does to the values that its result has already.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Store {
    Overwrite,
    Add,
}

/// The `[m, n]` result, which tasks write in disjoint parts.
#[derive(Clone, Copy)]
pub(super) struct Output {
    pub(super) start: *mut f32,
    /// Whether to add to the values that are there, instead of overwriting them.
    pub(super) accumulate: bool,
}

// SAFETY: the pointer is only used for each task's own rows and columns, while its owner waits.
unsafe impl Sync for Output {}

/// The rectangle of the result that one thread computes.
pub(super) struct Task<'a> {
    pub(super) matmul: Matmul<'a>,
    pub(super) mode: Mode<'a>,
    pub(super) output: Output,
    pub(super) rows: Range<usize>,
    pub(super) columns: Range<usize>,
}

impl Task<'_> {
    /// Writes `scale · sums` to neighbouring elements of this task's rectangle, or adds them.
    #[inline(always)]
    pub(super) fn store_sums(&self, row: usize, column: usize, sums: &[f32], accumulate: bool) {
        let Matmul { size, scale, .. } = self.matmul;
        debug_assert!(
            self.rows.contains(&row) && self.columns.start <= column && column + sums.len() <= self.columns.end
        );

        let first = self.output.start.wrapping_add(row * size.n + column);
        // SAFETY: the elements are this task's, and are initialised if they are to be added to.
        unsafe {
            if accumulate {
                for (i, sum) in sums.iter().enumerate() {
                    *first.add(i) += scale * sum;
                }
            } else {
                for (i, sum) in sums.iter().enumerate() {
                    first.add(i).write(scale * sum);
                }
            }
        }
    }
}
