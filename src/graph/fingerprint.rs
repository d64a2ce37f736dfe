//! A hash of what a graph computes, by which a checkpoint recognises its model.
//!
//! The graph is run on hashes in place of tensors: an operation's result is a hash of the operation, its settings, its
//! parameters' names and shapes, and its inputs' hashes. Labels, tags, displayed text and the grouping of steps into
//! nested graphs leave no trace. A module that does the work of several steps keeps the fingerprint if its case in
//! [`module_hash`] composes the same hashes as those steps did.
//!
//! The names in this file are stored by way of the hash. A change to the hash of an existing model needs a new version,
//! with the old one kept for the checkpoints that have it. A new setting is hashed only when it is in use.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use super::{
    Description, Graph, Merge, Module, Operation, Parameter,
    flow::Flow,
    step::{HaltCheck, MapSource, Step, StepOp},
};
use crate::{ops::Heads, random::Key};

/// A graph's hash, and the version of the method that made it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fingerprint {
    version: u32,
    /// Sixteen hexadecimal digits.
    hash: String,
}

impl Fingerprint {
    const CURRENT: u32 = 2;

    /// The fingerprint of `graph` by the current method.
    pub fn of(graph: &Graph) -> Self {
        let hash = function_hash(graph);
        Self { version: Self::CURRENT, hash: format!("{:016x}", hash.0) }
    }

    /// Whether it is the fingerprint of `graph`, or `None` if a newer release made it.
    pub fn matches(&self, graph: &Graph) -> Option<bool> {
        if self.version != Self::CURRENT {
            return None;
        }
        Some(*self == Self::of(graph))
    }
}

/// A tagged value that a step hands to a module as an extra input, because the step's `using` lists its tag.
struct NamedInput<'a> {
    name: &'a str,
    value: Key,
}

/// The hash of each value that has been tagged so far in one graph. A tag is a name by which other steps read a value.
type Tags = HashMap<String, Key>;

/// The hash of a name alone.
fn named(name: &str) -> Key {
    Key::default().named(name)
}

/// The hash of an operation's result, from the hashes of its arguments in order.
fn apply(operation: Key, arguments: &[Key]) -> Key {
    let mut hash = operation;
    for argument in arguments {
        hash = hash.with(argument.0);
    }
    hash
}

/// The hash of a graph's output, where `x` is the hash of its input.
fn flow_hash(flow: &Flow, x: Key, inputs: &[NamedInput]) -> Key {
    let mut tags = Tags::new();
    for (name, value) in flow.inputs.iter().zip(declared_inputs(flow, inputs)) {
        tags.insert(name.clone(), value);
    }
    for name in &flow.input_tags {
        tags.insert(name.clone(), x);
    }

    let mut stream = x;
    for step in &flow.steps {
        stream = step_hash(step, stream, &mut tags);
        for name in &step.tags {
            tags.insert(name.clone(), stream);
        }
    }
    stream
}

/// The values of the inputs that a graph declares. As when the graph runs, they are found by name if all are there,
/// and else by their order.
fn declared_inputs(flow: &Flow, given: &[NamedInput]) -> Vec<Key> {
    let mut by_name = Vec::new();
    for name in &flow.inputs {
        match given.iter().find(|input| input.name == name) {
            Some(input) => by_name.push(input.value),
            None => return given.iter().map(|input| input.value).collect(),
        }
    }
    by_name
}

/// The hash of a tag's value. A tag that is not set yet is a forward reference, which reads the previous call's value.
fn tagged(tags: &Tags, name: &str) -> Key {
    tags.get(name).copied().unwrap_or(named("previous call"))
}

/// The hash of a step's output, where `stream` is that of the value which the step before has passed on.
/// The hashes of the tags that are set inside the step are added to `tags`.
fn step_hash(step: &Step, stream: Key, tags: &mut Tags) -> Key {
    let named_inputs: Vec<_> = step.using.iter().map(|name| NamedInput { name, value: tagged(tags, name) }).collect();
    let x = match &step.over {
        Some(name) => tagged(tags, name),
        None => stream,
    };

    let mut results = Vec::new();
    for (index, module) in step.modules.iter().enumerate() {
        let inputs = if step.is_consumer(index) { named_inputs.as_slice() } else { &[] };
        results.push(module_hash(&**module, x, inputs));
    }
    for (name, result) in step.inner_tags().into_iter().zip(&results) {
        tags.insert(name, *result);
    }

    let operation = step_operation_hash(step.op);
    match step.op {
        StepOp::Through => results[0],
        StepOp::Fork => x,
        // This is the hash that a `StateAdd` of the same two values has.
        StepOp::Also => apply(named("sum"), &[x, results[0]]),
        StepOp::Loop(..) => apply(operation.with(x.0), &results),
        StepOp::Split(_) | StepOp::Switch | StepOp::Gate | StepOp::Map { .. } => apply(operation, &results),
    }
}

/// The hash of what a step does with its modules.
pub(super) fn step_operation_hash(op: StepOp) -> Key {
    match op {
        StepOp::Through => named("through"),
        StepOp::Fork => named("fork"),
        StepOp::Also => named("also"),
        StepOp::Split(Some(Merge::Mean)) => named("mean"),
        StepOp::Split(_) => named("sum"),
        StepOp::Loop(HaltCheck::Never, passes) => named("repeat").with(passes as u64),
        StepOp::Loop(HaltCheck::Before, passes) => named("while").with(passes as u64),
        StepOp::Loop(HaltCheck::After, passes) => named("until").with(passes as u64),
        StepOp::Switch => named("switch"),
        StepOp::Gate => named("gate"),
        StepOp::Map { source: MapSource::Slices(count), batched } => {
            named("slices").with(count as u64).with(batched.into())
        }
        StepOp::Map { batched, .. } => named("rows").with(batched.into()),
    }
}

/// The hash of a module as a function by itself, whatever its input is.
pub(super) fn function_hash(module: &dyn Module) -> Key {
    module_hash(module, named("input"), &[])
}

/// The hash of a module's output, where `x` is the hash of its input.
fn module_hash(module: &dyn Module, x: Key, inputs: &[NamedInput]) -> Key {
    if let Some(graph) = Graph::of(module) {
        return flow_hash(&graph.flow, x, inputs);
    }
    let description = module.describe();
    if matches!(description.operation, Operation::Identity) {
        return x;
    }

    let mut arguments = Vec::new();
    for parameter in module.parameters() {
        arguments.push(parameter_hash(&parameter));
    }
    // How a module wires its children is part of its operation, so each child is hashed as a function by itself.
    for child in module.children() {
        arguments.push(function_hash(&*child));
    }
    arguments.push(x);
    for input in inputs {
        arguments.push(input.value);
    }

    apply(operation_hash(&description), &arguments)
}

/// The hash of a parameter's name and shape.
fn parameter_hash(parameter: &Parameter) -> Key {
    let mut hash = named(parameter.name());
    for &size in parameter.shape() {
        hash = hash.with(size as u64);
    }
    hash
}

/// The hash of a module's operation and settings.
fn operation_hash(description: &Description) -> Key {
    match description.operation {
        Operation::Other => named("other").named(&description.kind).named(&description.detail),
        Operation::Identity => named("identity"),
        Operation::StateAdd => named("sum"),
        Operation::Activation(activation) => named(activation.name()),
        Operation::Dropout { rate } => named("dropout").with(bits(rate)),
        Operation::Linear { options } => apply(named("linear"), options.as_slice()),
        Operation::Named(name, settings) => named(name).with(settings.0),
        Operation::Embedding { scale } => named("embedding").with(scale.unwrap_or(1.0).to_bits()),
        Operation::Positions => named("positions"),
        Operation::Norm(spec) => {
            named("norm").with(bits(spec.epsilon)).with(spec.centred.into()).with(spec.adds_one.into())
        }
        Operation::Attention { heads, rope, options } => attention_hash(heads, rope, options),
        Operation::Mlp { activation, is_gated } => named("mlp").named(activation.name()).with(is_gated.into()),
        Operation::SoftmaxRouter => named("softmax router"),
        Operation::SigmoidRouter => named("sigmoid router"),
        Operation::ArgmaxRouter => named("argmax router"),
        Operation::FixedRouter { branch } => named("fixed router").with(branch as u64),
        Operation::LearnedHalt => named("learned halt"),
        Operation::ThresholdHalt { threshold } => named("threshold halt").with(threshold.to_bits()),
    }
}

fn attention_hash(heads: Heads, rope: Option<Key>, options: Option<Key>) -> Key {
    let mut hash = named("attention").with(bits(heads.scale));
    for size in [heads.query, heads.key_value, heads.size, heads.window.unwrap_or(0)] {
        hash = hash.with(size as u64);
    }
    if let Some(rope) = rope {
        hash = hash.with(rope.0);
    }
    if let Some(options) = options {
        hash = hash.with(options.0);
    }
    hash
}

fn bits(value: f32) -> u64 {
    value.to_bits().into()
}
