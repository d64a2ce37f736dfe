//! A hash of how a graph is written: its steps, their wiring and nesting, and their modules.
//!
//! The fingerprint covers only what reaches the output. This hash also tells apart graphs that compute the same thing
//! in different ways, or that differ in a tag or in a side branch that nothing uses.

use super::{Graph, Module, fingerprint, step::Step};
use crate::random::Key;

impl Graph {
    /// A hash of the steps, their modules, shapes and settings. Labels and weights are not part of it.
    /// Its value may change from one version to the next.
    pub fn structural_hash(&self) -> u64 {
        module_hash(self).0
    }
}

fn module_hash(module: &dyn Module) -> Key {
    let description = module.describe();
    let mut hash = Key::default()
        .named(description.path.as_deref().unwrap_or_default())
        .with(description.input.unwrap_or(0) as u64)
        .with(description.output_width().unwrap_or(0) as u64);

    let Some(graph) = Graph::of(module) else {
        return hash.with(fingerprint::function_hash(module).0);
    };

    hash = with_names(hash, &graph.flow.input_tags);
    hash = with_names(hash, &graph.flow.inputs);
    for step in &graph.flow.steps {
        hash = hash.with(step_hash(step).0);
    }
    hash
}

fn step_hash(step: &Step) -> Key {
    let mut hash = fingerprint::step_operation_hash(step.op);
    hash = with_names(hash, &step.using);
    hash = with_names(hash, step.over.as_slice());
    hash = with_names(hash, step.inner_tag.as_slice());
    hash = with_names(hash, &step.tags);

    for module in &step.modules {
        hash = hash.with(module_hash(&**module).0);
    }
    hash
}

/// Adds a list of names, with its length, to a hash.
pub(super) fn with_names(hash: Key, names: &[String]) -> Key {
    let mut hash = hash.with(names.len() as u64);
    for name in names {
        hash = hash.named(name);
    }
    hash
}
