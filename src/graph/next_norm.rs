//! Describes the norm that follows a residual add, so that a GPU can do both in one pass over the stream.
//!
//! In a transformer the two lie in different steps, and often in different layers. They stay that way in the graph:
//! each step only tells the one before it which norm it begins with.
//!
//! The stream is the tensor that flows from step to step. `run.rs` hands each step the next one's norm, and the tape's
//! `add_before_norm` computes it.

use super::{Graph, Module, Operation, Parameter};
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
        let weight = self.weight.operand()?;
        Ok(NormWeights { weight, bias, spec: self.spec })
    }
}

/// The norm that a module first applies to its input, if it begins with one.
pub(super) fn leading_norm(module: &dyn Module) -> Option<NormParameters> {
    if let Some(graph) = Graph::of(module) {
        return graph.flow.steps.first()?.leading_norm.clone();
    }
    let Operation::Norm(spec) = module.describe().operation else {
        return None;
    };

    // A norm lists its weight first, and then any bias.
    let mut parameters = module.parameters().into_iter();
    let weight = parameters.next()?;
    let bias = parameters.next();
    Some(NormParameters { weight, bias, spec })
}
