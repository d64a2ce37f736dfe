//! What the composed operations rely on in candle: a matmul that is as strict as cuBLAS, and selecting zeros.

use candle_core::{Result, Tensor};

/// The index at which candle selects a row of zeros.
pub const ZERO_ROW: u32 = u32::MAX;

/// candle's matmul, held on every device to the strides that cuBLAS takes, so that a test on a CPU finds a mismatch.
pub fn dense_matmul(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    for operand in [a, b] {
        // The batch's strides need no check, since a CPU holds them to the same rule.
        let is_dense = |rows, columns, (down, across)| (across == 1 || columns == 1) && (down == columns || rows == 1);
        let last = operand.rank().saturating_sub(2);
        if let (&[rows, columns], &[down, across]) = (&operand.dims()[last..], &operand.stride()[last..])
            && !is_dense(rows, columns, (down, across))
            && !is_dense(columns, rows, (across, down))
        {
            candle_core::bail!("a matmul's operand has the strides {:?}, which CUDA refuses", operand.stride());
        }
    }
    a.matmul(b)
}
