//! Holds the tensor helpers that several adapter types use.

use candle_core::{DType, Tensor};

use crate::{error::Result, graph::Parameter};

/// ‖Wᵢ‖² for each row i of an `[out, in]` weight, as `[out]` in f32.
pub fn squared_row_norms(weight: &Parameter) -> Result<Tensor> {
    Ok(weight.matrix()?.to_dtype(DType::F32)?.sqr()?.sum(1)?)
}

/// A parameter's values, without a gradient, on the same device as `other`.
pub fn values_beside(parameter: &Parameter, other: &Tensor) -> Result<Tensor> {
    Ok(parameter.values()?.to_device(other.device())?)
}
