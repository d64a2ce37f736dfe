//! Describes the norm that follows a residual add, so that a GPU can do both in one pass over the stream.
//!
//! In a transformer the two lie in different steps, and often in different layers. They stay that way in the graph:
//! each step only tells the one before it which norm it begins with.

use super::Parameter;
use crate::{
    error::Result,
    ops::{NormSpec, NormWeights},
};

/// A norm's parameters and settings.
#[derive(Clone)]
pub(crate) struct NormParameters {
    pub weight: Parameter,
    pub bias: Option<Parameter>,
    pub spec: NormSpec,
}

impl NormParameters {
    /// The parameters' current values, as the tape's norm takes them.
    pub fn weights(&self) -> Result<NormWeights> {
        let bias = self.bias.as_ref().map(Parameter::operand).transpose()?;
        Ok(NormWeights { weight: self.weight.operand()?, bias, spec: self.spec })
    }
}
