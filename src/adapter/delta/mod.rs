//! The maths of each adapter type: its difference from the base's output, and the same as a change of weights.

mod dora;
mod lora;
mod lycoris;
mod scaling;

use candle_core::{DType, Tensor};
pub use dora::Dora;
pub use lycoris::{Hadamard, Kronecker};
pub use scaling::{Bias, Ia3};

use crate::{error::Result, graph::Parameter};

/// ‖Wᵢ‖² for each output i, in f32.
pub fn row_squares(weight: &Parameter) -> Result<Tensor> {
    Ok(weight.matrix()?.to_dtype(DType::F32)?.sqr()?.sum(1)?)
}

/// A parameter's values, with no gradient, on the device of `beside`.
fn values(parameter: &Parameter, beside: &Tensor) -> Result<Tensor> {
    Ok(parameter.values()?.to_device(beside.device())?)
}
