//! The data that describes a matmul: its two operands, its output, and the part of it that one task computes.

use std::ops::Range;

use crate::cpu::stored::StoredWeights;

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
    pub stride: usize,
    pub transposed: bool,
}

impl<'a> Left<'a> {
    pub fn rows(values: &'a [f32], stride: usize) -> Self {
        Self { values, row_stride: stride, column_stride: 1 }
    }

    pub fn columns(values: &'a [f32], stride: usize) -> Self {
        Self { values, row_stride: 1, column_stride: stride }
    }
}

impl<'a> Right<'a> {
    pub fn rows(values: &'a [f32], stride: usize) -> Self {
        Self { values: StoredWeights::F32(values), stride, transposed: false }
    }

    pub fn columns(values: &'a [f32], stride: usize) -> Self {
        Self { values: StoredWeights::F32(values), stride, transposed: true }
    }
}

/// `scale · left·right`, for `left: [m, k]` and `right: [k, n]`.
#[derive(Clone, Copy)]
pub struct Matmul<'a> {
    pub left: Left<'a>,
    pub right: Right<'a>,
    /// `[m, k, n]`
    pub size: [usize; 3],
    pub scale: f32,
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
    pub(super) output: Output,
    pub(super) rows: Range<usize>,
    pub(super) columns: Range<usize>,
}
