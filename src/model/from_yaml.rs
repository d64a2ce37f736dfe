//! Builds a graph from the steps of a graph.yaml, by translating each step into a call on [`FlowBuilder`].
//!
//! A module without a name gets a path from its position in the file. Those paths name the tensors in checkpoints, so
//! they must stay stable.

use std::{collections::HashMap, num::NonZeroUsize, sync::Arc};

use crate::{
    config::{Loop, Map, MergeOp, Part, Ready, Start, Step},
    error::{Error, Result, bail, input_error},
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
    pub layer_prefix: Option<&'static str>,
}

/// Builds the graph that `steps` describe. An error blames a config key that begins with `graph.`.
pub fn build(steps: &[Step], base: Option<Pretrained>) -> Result<Graph> {
    let builder = GraphBuilder {
        base_modules: base.map(|base| base.graph.named_modules().into_iter().collect()),
        layer_prefix: base.and_then(|base| base.layer_prefix),
    };
    builder.flow(steps, &Location::default()).build()
}

/// Translates steps, and looks up the base model's modules for them.
struct GraphBuilder {
    /// The base model's modules by path, if there is a base model.
    base_modules: Option<HashMap<String, Arc<dyn Module>>>,
    /// The prefix of the paths of the base model's layers.
    layer_prefix: Option<&'static str>,
}

/// Where a step or module is in graph.yaml.
#[derive(Clone, Default)]
struct Location {
    /// Its dotted config key, after `graph`.
    key: String,
    /// Its index in each enclosing list, from which a module without a name gets its path.
    indices: String,
    /// The number of lists of steps that enclose it.
    depth: usize,
}

impl Location {
    fn item(&self, index: usize) -> Self {
        Self { key: format!("{}.{index}", self.key), indices: format!("{}.{index}", self.indices), depth: self.depth }
    }

    fn field(&self, name: &str) -> Self {
        Self { key: format!("{}.{name}", self.key), ..self.clone() }
    }

    /// Its whole config key, such as `graph.2.through`.
    fn key(&self) -> String {
        format!("graph{}", self.key)
    }

    /// The path of the module here, which is its `name` if it has one.
    fn path(&self, name: &Option<String>, kind: &str) -> String {
        match name {
            Some(name) => name.clone(),
            None => format!("new{}.{kind}", self.indices),
        }
    }
}

impl GraphBuilder {
    fn flow(&self, steps: &[Step], location: &Location) -> FlowBuilder {
        let mut flow = FlowBuilder::new();
        // A nested list is a unit that gradient checkpointing recomputes.
        if location.depth > 0 {
            flow = flow.layer();
        }

        let mut module_steps = 0;
        for (index, step) in steps.iter().enumerate() {
            // The key counts every step. The indices count only those that hold modules, so that a new label or tag
            // renames nothing.
            let step_location = Location {
                key: location.item(index).key,
                indices: location.item(module_steps).indices,
                depth: location.depth + 1,
            };
            flow = self.step(flow.at_key(step_location.key()), step, &step_location);

            if holds_modules(step) {
                module_steps += 1;
            }
        }
        flow
    }

    fn step(&self, flow: FlowBuilder, step: &Step, location: &Location) -> FlowBuilder {
        match step {
            Step::Label(label) => flow.label(label),
            // Each layer is a step of its own, so that the tree folds them and checkpointing sees them.
            Step::Through(Part::Ready(Ready::Layers { from, to })) => match self.layers(*from, *to) {
                Ok(layers) => through_each(flow, layers),
                Err(error) => refuse(flow, error),
            },
            Step::Through(part) => flow.through(self.part(part, &location.field("through"))),
            Step::Also(part) => flow.also(self.part(part, &location.field("also"))),
            Step::Fork(part) => flow.fork(self.part(part, &location.field("fork"))),
            Step::Split(parts) => flow.split(self.parts(parts, &location.field("split"))),
            Step::Merge(MergeOp::Add) => flow.merge(Merge::Add),
            Step::Merge(MergeOp::Mean) => flow.merge(Merge::Mean),
            Step::Tag(name) => flow.tag(name),
            Step::TagGroup(name) => flow.tag_group(name),
            Step::Input(names) => flow.input(names),
            Step::Using(tags) => flow.using(tags),
            Step::Switch { router, branches } => {
                let router = self.part(router, &location.field("switch.router"));
                let branches = self.parts(branches, &location.field("switch.branches"));
                flow.switch(router, branches)
            }
            Step::Gate { router, branches } => {
                let router = self.part(router, &location.field("gate.router"));
                let branches = self.parts(branches, &location.field("gate.branches"));
                flow.gate(router, branches)
            }
            Step::Loop(repeat) => self.loop_step(flow, repeat, location),
            Step::Map(map) => self.map_step(flow, map, location),
        }
    }

    fn loop_step(&self, flow: FlowBuilder, repeat: &Loop, location: &Location) -> FlowBuilder {
        let body = self.part(&repeat.body, &location.field("loop.body"));

        match repeat {
            Loop { for_n: Some(passes), while_cond: None, until_cond: None, max: None, .. } => {
                flow.loop_body(body).for_n(*passes)
            }
            Loop { for_n: None, while_cond: Some(halt), until_cond: None, max: Some(max), .. } => {
                let halt = self.part(halt, &location.field("loop.while_cond"));
                flow.loop_body(body).while_cond(halt, *max)
            }
            Loop { for_n: None, while_cond: None, until_cond: Some(halt), max: Some(max), .. } => {
                let halt = self.part(halt, &location.field("loop.until_cond"));
                flow.loop_body(body).until_cond(halt, *max)
            }
            _ => refuse(flow, input_error!("a loop needs `for_n`, or `max` with one of `while_cond` and `until_cond`")),
        }
    }

    fn map_step(&self, flow: FlowBuilder, map: &Map, location: &Location) -> FlowBuilder {
        if map.over.is_some() && map.slices.is_some() {
            return refuse(flow, input_error!("a map takes `over` or `slices`, not both"));
        }

        let body = self.part(&map.body, &location.field("map.body"));
        let mut builder = flow.map(body);
        if map.batched {
            builder = builder.batched();
        }

        if let Some(tag) = &map.over {
            builder.over(tag)
        } else if let Some(count) = map.slices {
            builder.slices(count)
        } else {
            builder.each()
        }
    }

    /// Builds a step's operand, which is either a nested list of steps or a ready-made module.
    fn part(&self, part: &Part, location: &Location) -> Result<Arc<dyn Module>> {
        let built = match part {
            Part::Flow(_) if location.depth >= MAX_NESTING => {
                Err(input_error!("graphs nest more than {MAX_NESTING} deep"))
            }
            Part::Flow(steps) => self.flow(steps, location).into_module(),
            Part::Ready(ready) => self.ready(ready, location),
        };
        built.map_err(|error| error.at_key(location.key()))
    }

    /// Builds each operand in a list.
    fn parts(&self, parts: &[Part], location: &Location) -> Vec<Result<Arc<dyn Module>>> {
        parts.iter().enumerate().map(|(index, part)| self.part(part, &location.item(index))).collect()
    }

    /// Builds one of the ready-made modules of [`crate::nn`], or finds one of the base model's.
    fn ready(&self, ready: &Ready, location: &Location) -> Result<Arc<dyn Module>> {
        match ready {
            Ready::Base(path) => self.pretrained(path),
            Ready::Layers { from, to } => through_each(FlowBuilder::new(), self.layers(*from, *to)?).into_module(),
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
                let path = location.path(name, "linear");
                let input = size(input)?;
                let output = size(output)?;
                let linear = match init {
                    Some(Start::Zeros) => Linear::starting(path, input, output, Init::Constant(0.0)),
                    Some(Start::Uniform) | None => Linear::new(path, input, output),
                };
                linear.bias(bias.unwrap_or(true)).into_module()
            }
            Ready::Embedding { name, count, width } => {
                Embedding::new(location.path(name, "embedding"), size(count)?, size(width)?).into_module()
            }
            Ready::RmsNorm { name, width } => {
                Norm::rms(location.path(name, "norm"), size(width)?, EPSILON).into_module()
            }
            Ready::LayerNorm { name, width } => {
                Norm::layer(location.path(name, "norm"), size(width)?, EPSILON).into_module()
            }
            Ready::Attention { name, width, heads } => {
                Attention::new(location.path(name, "attention"), size(width)?, heads.get()).into_module()
            }
            Ready::Mlp { name, width, inner, activation, gated } => {
                let path = location.path(name, "mlp");
                let activation = activation_named(activation.as_deref().unwrap_or(Activation::Silu.name()))?;
                if gated.unwrap_or(true) {
                    Mlp::gated(path, size(width)?, size(inner)?, activation).into_module()
                } else {
                    Mlp::new(path, size(width)?, size(inner)?, activation).into_module()
                }
            }
            Ready::SoftmaxRouter { name, width, branches } => {
                SoftmaxRouter::new(location.path(name, "router"), size(width)?, size(branches)?).into_module()
            }
            Ready::SigmoidRouter { name, width, branches } => {
                SigmoidRouter::new(location.path(name, "router"), size(width)?, size(branches)?).into_module()
            }
            Ready::ArgmaxRouter { name, width, branches } => {
                ArgmaxRouter::new(location.path(name, "router"), size(width)?, size(branches)?).into_module()
            }
            Ready::FixedRouter(branch) => FixedRouter::new(*branch).into_module(),
            Ready::ThresholdHalt(threshold) => ThresholdHalt::new(*threshold).into_module(),
            Ready::LearnedHalt { name, width } => {
                LearnedHalt::new(location.path(name, "halt"), size(width)?).into_module()
            }
        }
    }

    /// The base model's module at `path`.
    fn pretrained(&self, path: &str) -> Result<Arc<dyn Module>> {
        let Some(base_modules) = &self.base_modules else {
            bail!("a part of the base model needs `base_model` in train.yaml")
        };
        if let Some(module) = base_modules.get(path) {
            return Ok(module.clone());
        }

        let mut paths: Vec<_> = base_modules.keys().collect();
        // The shortest come first, since those are the outermost modules.
        paths.sort_by_key(|path| (path.len(), *path));
        Err(input_error!("the base model has no module {}", quote(path)).with_candidates(path, paths))
    }

    /// The base model's layer with this index. A base of no known family is taken to call them `layers.N`.
    fn layer(&self, index: usize) -> Result<Arc<dyn Module>> {
        let prefix = self.layer_prefix.unwrap_or("layers");
        self.pretrained(&format!("{prefix}.{index}"))
    }

    /// The base model's layers `from..=to`.
    fn layers(&self, from: usize, to: usize) -> Result<Vec<Arc<dyn Module>>> {
        if from > to {
            bail!("`from` is {from} and `to` is {to}, but `from` must not be above `to`");
        }

        let layer_count = (0..).take_while(|&index| self.layer(index).is_ok()).count();
        // With no layers at all, the lookup below gives the better error.
        if layer_count > 0 && to >= layer_count {
            bail!("there is no layer {to}: the base model's are 0 to {}", layer_count - 1);
        }
        (from..=to).map(|index| self.layer(index)).collect()
    }
}

fn holds_modules(step: &Step) -> bool {
    !matches!(
        step,
        Step::Label(_) | Step::Tag(_) | Step::TagGroup(_) | Step::Input(_) | Step::Using(_) | Step::Merge(_)
    )
}

/// Adds a `through` step for each module.
fn through_each(mut flow: FlowBuilder, modules: Vec<Arc<dyn Module>>) -> FlowBuilder {
    for module in modules {
        flow = flow.through(module);
    }
    flow
}

/// Adds a step that makes the build fail with `error`.
fn refuse(flow: FlowBuilder, error: Error) -> FlowBuilder {
    let failed: Result<Identity> = Err(error);
    flow.through(failed)
}

fn activation_named(name: &str) -> Result<Activation> {
    let Some(activation) = Activation::ALL.into_iter().find(|activation| activation.name() == name) else {
        let error = input_error!("unknown activation {}", quote(name));
        return Err(error.with_candidates(name, Activation::ALL.map(Activation::name)));
    };
    Ok(activation)
}

/// A dimension of a module, which must not be too large.
fn size(size: &NonZeroUsize) -> Result<usize> {
    super::family::size("a width", Some(size.get()))
}
