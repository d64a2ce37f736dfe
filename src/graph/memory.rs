//! Estimates the memory that a graph's activations take in training, from its modules' descriptions alone.

use super::{Graph, Module, flow::Flow, step::StepOp};
use crate::ops::BackendKind;

/// How many activation values are saved for the backward pass, per token.
pub(crate) struct SavedActivations {
    pub total: usize,
    pub largest_layer: usize,
}

impl Graph {
    /// Estimates how many activation values are saved for the backward pass, per token: in the whole graph, and in its
    /// largest layer. With `checkpointing`, a layer saves only its input until it is recomputed.
    pub(crate) fn saved_activations_per_token(&self, checkpointing: bool, backend: BackendKind) -> SavedActivations {
        saved_by_flow(&self.flow, checkpointing, backend)
    }
}

fn saved_by_flow(flow: &Flow, checkpointing: bool, backend: BackendKind) -> SavedActivations {
    // A layer is recomputed as a whole, with any layers inside it.
    let checkpointing_inside = checkpointing && !flow.is_layer;

    let mut total = 0usize;
    let mut largest_layer = 0;
    for step in &flow.steps {
        let passes = match step.op {
            StepOp::Loop(_, passes) => passes,
            _ => 1,
        };
        for module in &step.modules {
            let saved = saved_by_module(&**module, checkpointing_inside, backend);
            total = total.saturating_add(saved.total.saturating_mul(passes));
            largest_layer = largest_layer.max(saved.largest_layer);
        }
    }

    if flow.is_layer {
        largest_layer = total;
        if checkpointing {
            total = flow.input.unwrap_or(0);
        }
    }
    SavedActivations { total, largest_layer }
}

fn saved_by_module(module: &dyn Module, checkpointing: bool, backend: BackendKind) -> SavedActivations {
    if let Some(graph) = Graph::of(module) {
        return saved_by_flow(&graph.flow, checkpointing, backend);
    }

    let description = module.describe();
    let mut total = description.saved_activations;
    if backend.recomputes_activations() {
        total -= description.recomputable;
    }
    SavedActivations { total, largest_layer: 0 }
}
