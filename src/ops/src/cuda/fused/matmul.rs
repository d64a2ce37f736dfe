//! The matmul by cuBLAS, which accumulates into its result in the same pass.
//!
//! cuBLAS's fast kernels need rows that are whole vectors. The logits of a vocabulary of odd size have none, so they pass
//! through a padded copy, and the vocabulary's last few tokens get a product of their own.

use std::ops::Range;

use candle_core::{Result, Tensor, bail};

use super::state::Fused;
use crate::cuda::{
    driver,
    launch::{Gemm, Operand, VECTOR, int, is_dense},
};

/// Whether a product is slowed by rows of this length by more than a padded copy of them costs.
fn is_worth_padding(rows: usize, length: usize) -> bool {
    const LEAST_LENGTH: usize = 1024;
    const LEAST_ROWS: usize = 32;
    !length.is_multiple_of(VECTOR) && length >= LEAST_LENGTH && rows >= LEAST_ROWS
}

/// The whole vectors of a row, and the rest.
fn whole_and_rest(length: usize) -> [Range<usize>; 2] {
    let whole = length / VECTOR * VECTOR;
    [0..whole, whole..length]
}

impl Fused {
    /// `accumulator + scale·a·b`, in the storage of `accumulator` if that is given.
    pub(super) fn launch_gemm(
        &self,
        a: &Tensor,
        b: &Tensor,
        scale: f32,
        accumulator: Option<Tensor>,
    ) -> Result<Tensor> {
        let (m, k) = a.dims2()?;
        let (depth, n) = b.dims2()?;
        if depth != k {
            bail!("cannot multiply [{m}, {k}] by [{depth}, {n}]");
        }
        // cuBLAS reads a matrix that is stored by rows or by columns, so only another one is copied.
        let a = if is_dense(a) { a.clone() } else { a.contiguous()? };
        let b = if is_dense(b) { b.clone() } else { b.contiguous()? };
        let adds = accumulator.is_some();
        let c = self.accumulator_or_output(accumulator, m, n)?;

        // The logits are the result in the forward pass, and their gradient is `a` in the backward pass. The head's
        // weight `b` is transposed in the first case and not in the second, so in both it is cut between stored rows.
        let pads_result = is_worth_padding(m, n) && !b.is_contiguous();
        let pads_a = is_worth_padding(m, k) && a.is_contiguous() && b.is_contiguous();
        if pads_result {
            let padded = self.padded_output(m, n)?;
            if adds {
                self.launch_copy(&c, &padded)?;
            }
            for part in whole_and_rest(n) {
                let columns = |matrix: &Tensor| matrix.narrow(1, part.start, part.len());
                self.gemm(&a, &columns(&b)?, &columns(&padded)?, scale, adds)?;
            }
            self.launch_copy(&padded, &c)?;
        } else if pads_a {
            let padded = self.padded_output(m, k)?;
            self.launch_copy(&a, &padded)?;
            for part in whole_and_rest(k) {
                let left = padded.narrow(1, part.start, part.len())?;
                let right = b.narrow(0, part.start, part.len())?;
                let is_second_part = part.start > 0;
                self.gemm(&left, &right, &c, scale, adds || is_second_part)?;
            }
        } else {
            self.gemm(&a, &b, &c, scale, adds)?;
        }
        Ok(c)
    }

    /// An uninitialised matrix, each of whose rows begins a whole number of cache lines after the one before.
    fn padded_output(&self, rows: usize, columns: usize) -> Result<Tensor> {
        /// The 16-bit elements in a cache line of 128 bytes.
        const CACHE_LINE: usize = 64;
        self.output((rows, columns.next_multiple_of(CACHE_LINE)), self.dtype)?.narrow(1, 0, columns)
    }

    /// Writes `scale·a·b` to `c`, or `adds` it. Their shapes must fit.
    fn gemm(&self, a: &Tensor, b: &Tensor, c: &Tensor, scale: f32, adds: bool) -> Result<()> {
        let (m, k) = a.dims2()?;
        let gemm = Gemm {
            dtype: self.dtype,
            m: int(m)?,
            k: int(k)?,
            n: int(b.dim(1)?)?,
            a: Operand::of(a, self.dtype)?,
            b: Operand::of(b, self.dtype)?,
            c: Operand::of(c, self.dtype)?,
            scale,
            keep: if adds { 1.0 } else { 0.0 },
        };
        // SAFETY: the sizes are the tensors' own.
        unsafe { driver::gemm(&self.device, &gemm) }
    }
}
