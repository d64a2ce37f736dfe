//! Lets a module that computes on `[rows, width]` take an input of any rank.

use candle_core::Tensor;

use crate::error::Result;

/// Flattens `x: […, width]` to `[rows, width]`, applies `f`, and restores the leading dimensions.
pub(super) fn as_rows(x: &Tensor, f: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
    let Some((&width, leading)) = x.dims().split_last() else {
        return f(x);
    };
    if leading.len() == 1 {
        return f(x);
    }

    let rows: usize = leading.iter().product();
    let y = f(&x.reshape((rows, width))?)?;

    let shape = [leading, &[y.dim(1)?]].concat();
    Ok(y.reshape(shape)?)
}
