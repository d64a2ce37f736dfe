//! What the composed operations rely on in candle: a matmul that is as strict as cuBLAS, sums, and selecting zeros.

use candle_core::{Result, Tensor};

/// The index at which candle selects a row of zeros.
pub const ZERO_ROW: u32 = u32::MAX;

/// candle's matmul, held on every device to the strides that cuBLAS takes, so that a test on a CPU finds a mismatch.
pub fn dense_matmul(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    for operand in [a, b] {
        if !suits_cublas(operand) {
            candle_core::bail!("a matmul's operand has the strides {:?}, which CUDA refuses", operand.stride());
        }
    }
    a.matmul(b)
}

/// Whether each matrix of a batch is stored by rows or by columns, with no gaps. The batch's strides need no check,
/// since a CPU holds them to the same rule.
fn suits_cublas(operand: &Tensor) -> bool {
    // candle itself refuses what is not a matrix.
    let &[.., rows, columns] = operand.dims() else { return true };
    let &[.., down, across] = operand.stride() else { return true };

    let is_by_rows = (across == 1 || columns == 1) && (down == columns || rows == 1);
    let is_by_columns = (down == 1 || rows == 1) && (across == rows || columns == 1);
    is_by_rows || is_by_columns
}

/// `sum + term`, or the term alone if there is no sum yet.
pub fn add_to(sum: Option<&Tensor>, term: Tensor) -> Result<Tensor> {
    match sum {
        Some(sum) => sum + term,
        None => Ok(term),
    }
}
