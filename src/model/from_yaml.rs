//! Builds a graph from the steps of a graph.yaml, by translating each step into a call on [`FlowBuilder`].
//!
//! A module without a name gets a path from its position in the file. Those paths name the tensors in checkpoints, so
//! they must stay stable.

use std::{collections::HashMap, sync::Arc};

use crate::{
    config::{Loop, Map, MergeOp, Part, Ready, Start, Step},
    error::{Result, bail, input_error},
    graph::{FlowBuilder, Graph, Init, IntoModule, MAX_NESTING, Merge, Module},
    nn::*,
    text::quote,
};

/// The norms' ε, as in Llama and GPT-2.
const EPSILON: f32 = 1e-5;

/// The parts of a base model that graph.yaml can refer to.
#[derive(Clone, Copy)]
pub struct Pretrained<'a> {
    pub graph: &'a Graph,
    /// The prefix of its layers' paths, such as `model.layers`.
    pub layers: Option<&'static str>,
}

/// Builds the graph that `steps` describe. An error blames a config key that begins with `graph.`.
pub fn build(steps: &[Step], base: Option<Pretrained>) -> Result<Graph> {
    let named = base.map(|base| base.graph.named_modules().into_iter().collect());
    GraphBuilder { named, layers: base.and_then(|base| base.layers) }.flow(steps, &Location::default()).build()
}

/// Translates steps, and looks up the base model's modules for them.
struct GraphBuilder {
    /// The base model's modules by path, if there is a base model.
    named: Option<HashMap<String, Arc<dyn Module>>>,
    layers: Option<&'static str>,
}

/// Where a step or module is in graph.yaml.
#[derive(Clone, Default)]
struct Location {
    /// Its dotted config key, after `graph`.
    key: String,
    /// Its index in each enclosing list, from which a module without a name gets its path.
    indices: String,
    depth: usize,
}

impl Location {
    fn item(&self, index: usize) -> Self {
        Self { key: format!("{}.{index}", self.key), indices: format!("{}.{index}", self.indices), depth: self.depth }
    }

    fn field(&self, name: &str) -> Self {
        Self { key: format!("{}.{name}", self.key), ..self.clone() }
    }

    fn key(&self) -> String {
        format!("graph{}", self.key)
    }
}

impl GraphBuilder {
    fn flow(&self, steps: &[Step], location: &Location) -> FlowBuilder {
        let mut flow = if location.depth > 0 { FlowBuilder::new().layer() } else { FlowBuilder::new() };
        let location = Location { depth: location.depth + 1, ..location.clone() };

        let mut module_steps = 0;
        for (index, step) in steps.iter().enumerate() {
            // Only the steps that hold modules are numbered, so that a new label or tag renames nothing.
            let location = Location { key: location.item(index).key, ..location.item(module_steps) };
            module_steps += usize::from(!matches!(
                step,
                Step::Label(_) | Step::Tag(_) | Step::TagGroup(_) | Step::Input(_) | Step::Using(_) | Step::Merge(_)
            ));
            flow = self.step(flow.at_key(location.key()), step, &location);
        }
        flow
    }

    fn step(&self, flow: FlowBuilder, step: &Step, location: &Location) -> FlowBuilder {
        let one = |part, field: &str| self.part(part, &location.field(field));
        let several = |parts: &[Part], field: &str| -> Vec<_> {
            parts.iter().enumerate().map(|(index, part)| self.part(part, &location.field(field).item(index))).collect()
        };
        let invalid = |message: &str| Err::<Identity, _>(input_error!("{message}"));
        match step {
            Step::Label(label) => flow.label(label),
            // Each layer is a step of its own, so that the tree folds them and checkpointing sees them.
            Step::Through(Part::Ready(Ready::Layers { from, to })) => match self.layers(*from, *to) {
                Ok(layers) => layers.into_iter().fold(flow, FlowBuilder::through),
                Err(error) => flow.through(Err::<Identity, _>(error)),
            },
            Step::Through(part) => flow.through(one(part, "through")),
            Step::Also(part) => flow.also(one(part, "also")),
            Step::Fork(part) => flow.fork(one(part, "fork")),
            Step::Split(parts) => flow.split(several(parts, "split")),
            Step::Merge(MergeOp::Add) => flow.merge(Merge::Add),
            Step::Merge(MergeOp::Mean) => flow.merge(Merge::Mean),
            Step::Tag(name) => flow.tag(name),
            Step::TagGroup(name) => flow.tag_group(name),
            Step::Input(names) => flow.input(names),
            Step::Using(tags) => flow.using(tags),
            Step::Switch { router, branches } => {
                flow.switch(one(router, "switch.router"), several(branches, "switch.branches"))
            }
            Step::Gate { router, branches } => {
                flow.gate(one(router, "gate.router"), several(branches, "gate.branches"))
            }
            Step::Loop(repeat) => {
                let Loop { body, for_n, while_cond, until_cond, max } = &**repeat;
                let body = one(body, "loop.body");
                match (for_n, while_cond, until_cond, max) {
                    (Some(passes), None, None, None) => flow.loop_body(body).for_n(*passes),
                    (None, Some(halt), None, Some(max)) => {
                        flow.loop_body(body).while_cond(one(halt, "loop.while_cond"), *max)
                    }
                    (None, None, Some(halt), Some(max)) => {
                        flow.loop_body(body).until_cond(one(halt, "loop.until_cond"), *max)
                    }
                    _ => flow
                        .through(invalid("a loop needs `for_n`, or `max` with one of `while_cond` and `until_cond`")),
                }
            }
            Step::Map(Map { over: Some(_), slices: Some(_), .. }) => {
                flow.through(invalid("a map takes `over` or `slices`, not both"))
            }
            Step::Map(Map { body, over, slices, batched }) => {
                let map = flow.map(one(body, "map.body"));
                let map = if *batched { map.batched() } else { map };
                match (over, slices) {
                    (Some(tag), _) => map.over(tag),
                    (_, Some(count)) => map.slices(*count),
                    _ => map.each(),
                }
            }
        }
    }

    /// Builds a step's operand, which is either a nested list of steps or a ready-made module.
    fn part(&self, part: &Part, location: &Location) -> Result<Arc<dyn Module>> {
        match part {
            Part::Flow(_) if location.depth >= MAX_NESTING => {
                Err(input_error!("graphs nest more than {MAX_NESTING} deep"))
            }
            Part::Flow(steps) => self.flow(steps, location).into_module(),
            Part::Ready(ready) => self.ready(ready, location),
        }
        .map_err(|error| error.at_key(location.key()))
    }

    /// Builds one of the ready-made modules of [`crate::nn`], or finds one of the base model's.
    fn ready(&self, ready: &Ready, location: &Location) -> Result<Arc<dyn Module>> {
        let path = |name: &Option<String>, kind: &str| {
            name.clone().unwrap_or_else(|| format!("new{}.{kind}", location.indices))
        };
        match ready {
            Ready::Base(path) => self.pretrained(path),
            Ready::Layers { from, to } => {
                self.layers(*from, *to)?.into_iter().fold(FlowBuilder::new(), FlowBuilder::through).into_module()
            }
            Ready::Identity => Identity.into_module(),
            Ready::StateAdd => StateAdd.into_module(),
            Ready::Relu => Activation::Relu.into_module(),
            Ready::Silu => Activation::Silu.into_module(),
            Ready::Gelu => Activation::Gelu.into_module(),
            Ready::GeluTanh => Activation::GeluTanh.into_module(),
            Ready::Tanh => Activation::Tanh.into_module(),
            Ready::Sigmoid => Activation::Sigmoid.into_module(),
            Ready::Dropout(rate) => Dropout::new(*rate).into_module(),
            Ready::Linear { name, input, output, bias, init } => {
                let path = path(name, "linear");
                let input = size(input)?;
                let output = size(output)?;
                let linear = match init {
                    Some(Start::Zeros) => Linear::starting(path, input, output, Init::Constant(0.0)),
                    Some(Start::Uniform) | None => Linear::new(path, input, output),
                };
                linear.bias(*bias != Some(false)).into_module()
            }
            Ready::Embedding { name, count, width } => {
                Embedding::new(path(name, "embedding"), size(count)?, size(width)?).into_module()
            }
            Ready::RmsNorm { name, width } => Norm::rms(path(name, "norm"), size(width)?, EPSILON).into_module(),
            Ready::LayerNorm { name, width } => Norm::layer(path(name, "norm"), size(width)?, EPSILON).into_module(),
            Ready::Attention { name, width, heads } => {
                Attention::new(path(name, "attention"), size(width)?, heads.get()).into_module()
            }
            Ready::Mlp { name, width, inner, activation, gated } => {
                let wanted = activation.as_deref().unwrap_or(Activation::Silu.name());
                let Some(activation) = Activation::ALL.into_iter().find(|activation| activation.name() == wanted)
                else {
                    let error = input_error!("unknown activation {}", quote(wanted));
                    return Err(error.with_candidates(wanted, Activation::ALL.map(Activation::name)));
                };
                let make = if *gated == Some(false) { Mlp::new } else { Mlp::gated };
                make(path(name, "mlp"), size(width)?, size(inner)?, activation).into_module()
            }
            Ready::SoftmaxRouter { name, width, branches } => {
                SoftmaxRouter::new(path(name, "router"), size(width)?, size(branches)?).into_module()
            }
            Ready::SigmoidRouter { name, width, branches } => {
                SigmoidRouter::new(path(name, "router"), size(width)?, size(branches)?).into_module()
            }
            Ready::ArgmaxRouter { name, width, branches } => {
                ArgmaxRouter::new(path(name, "router"), size(width)?, size(branches)?).into_module()
            }
            Ready::FixedRouter(branch) => FixedRouter::new(*branch).into_module(),
            Ready::ThresholdHalt(threshold) => ThresholdHalt::new(*threshold).into_module(),
            Ready::LearnedHalt { name, width } => LearnedHalt::new(path(name, "halt"), size(width)?).into_module(),
        }
    }

    /// The base model's module at `path`.
    fn pretrained(&self, path: &str) -> Result<Arc<dyn Module>> {
        let Some(named) = &self.named else { bail!("a part of the base model needs `base_model` in train.yaml") };
        named.get(path).cloned().ok_or_else(|| {
            let mut paths: Vec<_> = named.keys().collect();
            paths.sort_by_key(|path| (path.len(), *path));
            input_error!("the base model has no module {}", quote(path)).with_candidates(path, paths)
        })
    }

    /// The base model's layers `from..=to`.
    fn layers(&self, from: usize, to: usize) -> Result<Vec<Arc<dyn Module>>> {
        let layer = |index| self.pretrained(&format!("{}.{index}", self.layers.unwrap_or("layers")));
        if from > to {
            bail!("`from` is {from} and `to` is {to}, but `from` must not be above `to`");
        }
        match (0..).take_while(|&index| layer(index).is_ok()).last() {
            Some(last) if to > last => bail!("there is no layer {to}: the base model's are 0 to {last}"),
            _ => (from..=to).map(layer).collect(),
        }
    }
}

fn size(size: &std::num::NonZeroUsize) -> Result<usize> {
    super::family::size("a width", Some(size.get()))
}
