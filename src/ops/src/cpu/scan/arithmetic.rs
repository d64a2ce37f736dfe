//! The products and sums of small matrices that the scan is made of. Each runs on the thread that calls it.
//!
//! A matrix is a slice. `Left` and `Right` say whether an operand is stored by rows or by columns, and `Size` is that
//! of `[m, k]` times `[k, n]`.

use crate::cpu::{
    matmul::{Left, Matmul, Right, Size, Store},
    simd::{add_scaled, vectorised},
};

/// `result = left·right`
pub fn multiply(left: Left, right: Right, size: Size, result: &mut [f32]) {
    Matmul { left, right, size, scale: 1.0 }.compute_on_this_thread(result, Store::Overwrite);
}

/// `result += left·right`
pub fn multiply_add(left: Left, right: Right, size: Size, result: &mut [f32]) {
    Matmul { left, right, size, scale: 1.0 }.compute_on_this_thread(result, Store::Add);
}

/// Multiplies each row by its factor. The factors repeat if there are more rows.
pub fn scale_rows(matrix: &mut [f32], width: usize, factors: &[f32]) {
    vectorised!(for (row, &factor) in matrix.chunks_exact_mut(width).zip(factors.iter().cycle()) {
        for value in row {
            *value *= factor;
        }
    });
}

/// `sum −= Σ factorⱼ·rowⱼ`, where the rows are as wide as the sum. A strip of the sum stays in registers meanwhile.
#[inline(always)]
pub fn subtract_weighted_rows(sum: &mut [f32], factors: &[f32], rows: &[f32]) {
    const STRIP: usize = 64;
    let width = sum.len();
    let (strips, rest) = sum.as_chunks_mut::<STRIP>();
    for (index, strip) in strips.iter_mut().enumerate() {
        let mut sums = *strip;
        for (factor, row) in factors.iter().zip(rows.chunks_exact(width)) {
            let row = &row.as_chunks::<STRIP>().0[index];
            for column in 0..STRIP {
                sums[column] -= factor * row[column];
            }
        }
        *strip = sums;
    }

    // These are the columns after the last whole strip.
    for (factor, row) in factors.iter().zip(rows.chunks_exact(width)) {
        add_scaled(rest, -factor, &row[width - rest.len()..]);
    }
}
