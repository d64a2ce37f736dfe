//! A hash of what a graph computes, by which a checkpoint recognises its model.
//!
//! The graph is run on hashes in place of tensors: an operation's result is a hash of the operation, its settings, its
//! parameters' names and shapes, and its inputs' hashes. Labels, tags, displayed text and the grouping of steps into
//! nested graphs leave no trace. A module that does the work of several steps keeps the fingerprint if its case in
//! [`module`] composes the same hashes as those steps did.
//!
//! The names in this file are stored by way of the hash. A change to the hash of an existing model needs a new version,
//! with the old one kept for the checkpoints that have it. A new setting is hashed only when it is in use.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use super::{
    Description, Graph, Merge, Module, Operation,
    flow::Flow,
    step::{HaltCheck, MapSource, Step, StepOp},
};
use crate::random::Key;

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
        Self { version: Self::CURRENT, hash: format!("{:016x}", flow(&graph.flow, named("input"), &[]).0) }
    }

    /// Whether it is the fingerprint of `graph`, or `None` if a newer release made it.
    pub fn matches(&self, graph: &Graph) -> Option<bool> {
        if self.version != Self::CURRENT {
            return None;
        }
        Some(*self == Self::of(graph))
    }
}

/// The values that `using` hands to a module, by name.
type Inputs<'a> = [(&'a str, Key)];

fn named(name: &str) -> Key {
    Key::default().named(name)
}

/// The hash of an operation's result, from the hashes of its arguments in order.
fn apply(operation: Key, arguments: impl IntoIterator<Item = Key>) -> Key {
    arguments.into_iter().fold(operation, |hash, argument| hash.with(argument.0))
}

/// The hash of a graph's output, where `x` is the hash of its input.
fn flow(flow: &Flow, x: Key, inputs: &Inputs) -> Key {
    // As when the graph runs, inputs are found by name if all are there, and else by their order.
    let find = |name: &String| inputs.iter().find(|(given, _)| given == name).map(|(_, value)| *value);
    let by_name: Option<Vec<_>> = flow.inputs.iter().map(find).collect();
    let values = by_name.unwrap_or_else(|| inputs.iter().map(|(_, value)| *value).collect());
    let mut tags: HashMap<String, Key> = flow.inputs.iter().cloned().zip(values).collect();
    tags.extend(flow.input_tags.iter().map(|name| (name.clone(), x)));
    flow.steps.iter().fold(x, |x, next| {
        let y = step(next, x, &mut tags);
        tags.extend(next.tags.iter().map(|name| (name.clone(), y)));
        y
    })
}

/// The hash of a step's output. The hashes of the tags that are set inside the step are added to `tags`.
fn step(step: &Step, x: Key, tags: &mut HashMap<String, Key>) -> Key {
    let tagged = |name: &String| tags.get(name).copied().unwrap_or(named("previous call"));
    let named_inputs: Vec<_> = step.using.iter().map(|name| (name.as_str(), tagged(name))).collect();
    let x = step.over.as_ref().map_or(x, tagged);
    let run = |(index, own): (usize, &std::sync::Arc<dyn Module>)| {
        module(&**own, x, if index < step.consumers().len() { &named_inputs } else { &[] })
    };
    let results: Vec<_> = step.modules.iter().enumerate().map(run).collect();
    tags.extend(step.inner_tags().into_iter().zip(results.iter().copied()));
    let operation = step_operation_hash(step.op);
    match step.op {
        StepOp::Through => results[0],
        StepOp::Fork => x,
        StepOp::Also => apply(named("sum"), [x, results[0]]),
        StepOp::Loop(..) => apply(operation.with(x.0), results),
        StepOp::Split(_) | StepOp::Switch | StepOp::Gate | StepOp::Map { .. } => apply(operation, results),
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
pub(super) fn function_hash(function: &dyn Module) -> Key {
    module(function, named("input"), &[])
}

/// The hash of a module's output, where `x` is the hash of its input.
fn module(module: &dyn Module, x: Key, inputs: &Inputs) -> Key {
    if let Some(graph) = Graph::of(module) {
        return flow(&graph.flow, x, inputs);
    }
    let description = module.describe();
    if matches!(description.operation, Operation::Identity) {
        return x;
    }
    let parameters = module
        .parameters()
        .into_iter()
        .map(|parameter| parameter.shape().iter().fold(named(parameter.name()), |hash, &size| hash.with(size as u64)));
    // How a module wires its children is part of its operation, so each child is hashed as a function by itself.
    let children = module.children().into_iter().map(|child| function_hash(&*child));
    let arguments = std::iter::once(x).chain(inputs.iter().map(|(_, value)| *value));
    apply(operation(&description), parameters.chain(children).chain(arguments))
}

/// The hash of a module's operation and settings.
fn operation(description: &Description) -> Key {
    let float = |value: f32| u64::from(value.to_bits());
    match description.operation {
        Operation::Other => named("other").named(&description.kind).named(&description.detail),
        Operation::Identity => named("identity"),
        Operation::StateAdd => named("sum"),
        Operation::Activation(activation) => named(activation.name()),
        Operation::Dropout { rate } => named("dropout").with(float(rate)),
        Operation::Linear { options } => apply(named("linear"), options),
        Operation::Named(name, settings) => named(name).with(settings.0),
        Operation::Embedding { scale } => named("embedding").with(scale.unwrap_or(1.0).to_bits()),
        Operation::Positions => named("positions"),
        Operation::Norm(spec) => {
            named("norm").with(float(spec.epsilon)).with(spec.centred.into()).with(spec.adds_one.into())
        }
        Operation::Attention { heads, rope, options } => {
            let sizes = [heads.query, heads.key_value, heads.size, heads.window.unwrap_or(0)];
            let settings = sizes.map(|size| Key(size as u64)).into_iter().chain(rope).chain(options);
            apply(named("attention").with(float(heads.scale)), settings)
        }
        Operation::Mlp { activation, is_gated } => named("mlp").named(activation.name()).with(is_gated.into()),
        Operation::SoftmaxRouter => named("softmax router"),
        Operation::SigmoidRouter => named("sigmoid router"),
        Operation::ArgmaxRouter => named("argmax router"),
        Operation::FixedRouter { branch } => named("fixed router").with(branch as u64),
        Operation::LearnedHalt => named("learned halt"),
        Operation::ThresholdHalt { threshold } => named("threshold halt").with(threshold.to_bits()),
    }
}
