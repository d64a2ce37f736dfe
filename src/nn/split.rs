//! Takes apart a projection that gives several things side by side, so that each can have a name.

use candle_core::Tensor;

use crate::{error::Result, graph::Context};

/// Cuts the columns of `x` into parts of these `widths`. If those sum to a fraction of its width, such as one head, each
/// such run of columns is cut alike. This is the tape's `split`, for a number of parts that is known.
pub(super) fn split<const N: usize>(x: &Tensor, widths: [usize; N], cx: &mut Context) -> Result<[Tensor; N]> {
    let parts = cx.tape.split(x, &widths)?;
    Ok(std::array::from_fn(|index| parts[index].clone()))
}
