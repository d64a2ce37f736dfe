//! Ready modules. Each has a hand-written backward pass, and builds from shapes alone.
//!
//! A module with parameters takes a path, such as `model.layers.0.mlp`, which names it and them.

mod adapted;
mod attention;
mod control;
mod embedding;
mod linear;
mod mlp;
mod norm;
mod rope;
mod simple;

pub(crate) use adapted::{Attached, Delta, Factors, Merged, Site, Strength};
pub use attention::Attention;
pub(crate) use attention::{AttentionSpec, Projections};
use candle_core::Tensor;
pub use control::{ArgmaxRouter, FixedRouter, LearnedHalt, SigmoidRouter, SoftmaxRouter, ThresholdHalt};
pub use embedding::Embedding;
pub(crate) use embedding::Positions;
pub use linear::Linear;
pub use mlp::Mlp;
pub use norm::Norm;
pub(crate) use rope::Rope;
pub use simple::{Dropout, Identity, StateAdd};

use crate::error::Result;
pub use crate::ops::Activation;

/// Applies `f` to a stream of any rank as a matrix of rows.
fn as_rows(x: &Tensor, f: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
    match x.dims() {
        [leading @ .., width] if leading.len() != 1 => {
            let y = f(&x.reshape((leading.iter().product::<usize>(), *width))?)?;
            Ok(y.reshape([leading, &[y.dim(1)?]].concat())?)
        }
        _ => f(x),
    }
}
