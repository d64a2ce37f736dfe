//! Lets a module that computes on `[rows, width]` take an input of any rank.

use candle_core::Tensor;

use crate::error::Result;

/// Flattens `x: […, width]` to `[rows, width]`, applies `f`, and restores the leading dimensions.
pub(super) fn as_rows(x: &Tensor, f: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
    match x.dims() {
        [leading @ .., width] if leading.len() != 1 => {
            let y = f(&x.reshape((leading.iter().product::<usize>(), *width))?)?;
            Ok(y.reshape([leading, &[y.dim(1)?]].concat())?)
        }
        _ => f(x),
    }
}
