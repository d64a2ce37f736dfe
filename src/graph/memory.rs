//! Estimates the memory that a graph's activations take in training, from its modules' descriptions alone.

use super::{Description, Graph, step::StepOp};
use crate::ops::BackendKind;

impl Graph {
    /// Estimates how many activation values are saved for the backward pass, per token: in the whole graph, and in its
    /// largest layer. With `checkpointing`, a layer saves only its input until it is recomputed.
    pub(crate) fn saved_activations_per_token(&self, checkpointing: bool, backend: BackendKind) -> (usize, usize) {
        let (mut all, mut layer) = (0usize, 0);
        let saved = |description: Description| {
            description.saved_activations - if backend.recomputes_activations() { description.recomputable } else { 0 }
        };
        for step in &self.flow.steps {
            for module in &step.modules {
                let (own, inner) = Self::of(&**module).map_or((saved(module.describe()), 0), |graph| {
                    graph.saved_activations_per_token(checkpointing && !self.flow.is_layer, backend)
                });
                let passes = if let StepOp::Loop(_, passes) = step.op { passes } else { 1 };
                all = all.saturating_add(own.saturating_mul(passes));
                layer = layer.max(inner);
            }
        }
        match self.flow.is_layer {
            true => (if checkpointing { self.flow.input.unwrap_or(0) } else { all }, all),
            false => (all, layer),
        }
    }
}
