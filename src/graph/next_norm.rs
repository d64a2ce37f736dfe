//! Finds the norm that follows a residual add, so that a GPU can do both in one pass over the stream.
//!
//! In a transformer the two lie in different steps, and often in different layers. They stay that way in the graph:
//! each step only tells the one before it which norm it begins with.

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
    /// The norm that a module first applies to its input, if it begins with one.
    pub(super) fn leading(module: &dyn Module) -> Option<Self> {
        if let Some(graph) = Graph::of(module) {
            return graph.flow.steps.first()?.leading_norm.clone();
        }
        let Operation::Norm(spec) = module.describe().operation else { return None };
        let mut parameters = module.parameters().into_iter();
        Some(Self { weight: parameters.next()?, bias: parameters.next(), spec })
    }

    pub fn weights(&self) -> Result<NormWeights> {
        let bias = self.bias.as_ref().map(Parameter::operand).transpose()?;
        Ok(NormWeights { weight: self.weight.operand()?, bias, spec: self.spec })
    }
}
