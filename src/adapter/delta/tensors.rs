//! Holds a tensor helper that several adapter types use.

use candle_core::Tensor;

use crate::{error::Result, graph::Parameter};

/// A parameter's values, without a gradient, on the same device as `other`.
pub fn values_beside(parameter: &Parameter, other: &Tensor) -> Result<Tensor> {
    Ok(parameter.values()?.to_device(other.device())?)
}
