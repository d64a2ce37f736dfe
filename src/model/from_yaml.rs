//! graph.yaml's steps, handed to the builder.

use std::{collections::HashMap, sync::Arc};

use super::Base;
use crate::{
    config::{Loop, Map, MergeOp, Part, Ready, Start, Step},
    error::{Result, bail, input_error},
    graph::{FlowBuilder, Graph, Init, IntoModule, MAX_NESTING, Merge, Module},
    nn::*,
    text::{quote, suggest},
};

/// The norms' ε, as in Llama and GPT-2.
const EPSILON: f32 = 1e-5;

/// An error blames a key that begins with `graph.`.
pub fn build(steps: &[Step], base: Option<&Base>) -> Result<Graph> {
    let named = base.map(|base| base.graph.named_modules().into_iter().collect());
    Reader { named, layers: base.and_then(|base| base.layers) }.flow(steps, &Place::default()).build()
}

struct Reader {
    named: Option<HashMap<String, Arc<dyn Module>>>,
    layers: Option<&'static str>,
}

/// Where in the file a step or module is.
#[derive(Clone, Default)]
struct Place {
    key: String,
    /// Its number in each list around it, from which a module without a name gets its path.
    indices: String,
    depth: usize,
}

impl Place {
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

impl Reader {
    fn flow(&self, steps: &[Step], place: &Place) -> FlowBuilder {
        let mut flow = if place.depth > 0 { FlowBuilder::new().layer() } else { FlowBuilder::new() };
        let place = Place { depth: place.depth + 1, ..place.clone() };

        let mut holders = 0;
        for (index, step) in steps.iter().enumerate() {
            // Only the steps that hold modules are numbered, so that a new label or tag renames nothing.
            let place = Place { key: place.item(index).key, ..place.item(holders) };
            holders += usize::from(!matches!(
                step,
                Step::Label(_) | Step::Tag(_) | Step::TagGroup(_) | Step::Input(_) | Step::Using(_) | Step::Merge(_)
            ));
            flow = self.step(flow.at_key(place.key()), step, &place);
        }
        flow
    }

    fn step(&self, flow: FlowBuilder, step: &Step, place: &Place) -> FlowBuilder {
        let one = |part, field: &str| self.part(part, &place.field(field));
        let several = |parts: &[Part], field: &str| -> Vec<_> {
            parts.iter().enumerate().map(|(index, part)| self.part(part, &place.field(field).item(index))).collect()
        };
        let mistake = |message: &str| Err::<Identity, _>(input_error!("{message}"));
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
                        .through(mistake("a loop needs `for_n`, or `max` with one of `while_cond` and `until_cond`")),
                }
            }
            Step::Map(Map { over: Some(_), slices: Some(_), .. }) => {
                flow.through(mistake("a map takes `over` or `slices`, not both"))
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

    fn part(&self, part: &Part, place: &Place) -> Result<Arc<dyn Module>> {
        match part {
            Part::Flow(_) if place.depth >= MAX_NESTING => {
                Err(input_error!("graphs nest more than {MAX_NESTING} deep"))
            }
            Part::Flow(steps) => self.flow(steps, place).into_module(),
            Part::Ready(ready) => self.ready(ready, place),
        }
        .map_err(|error| error.at_key(place.key()))
    }

    fn ready(&self, ready: &Ready, place: &Place) -> Result<Arc<dyn Module>> {
        let path =
            |name: &Option<String>, kind: &str| name.clone().unwrap_or_else(|| format!("new{}.{kind}", place.indices));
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
                    bail!(
                        "unknown activation {}; {}",
                        quote(wanted),
                        suggest(wanted, Activation::ALL.map(Activation::name))
                    );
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

    fn pretrained(&self, path: &str) -> Result<Arc<dyn Module>> {
        let Some(named) = &self.named else { bail!("a part of the base model needs `base_model` in train.yaml") };
        named.get(path).cloned().ok_or_else(|| {
            let mut paths: Vec<_> = named.keys().collect();
            paths.sort_by_key(|path| (path.len(), *path));
            input_error!("the base model has no module {}; {}", quote(path), suggest(path, paths))
        })
    }

    fn layers(&self, from: usize, to: usize) -> Result<Vec<Arc<dyn Module>>> {
        let layer = |index| self.pretrained(&format!("{}.{index}", self.layers.unwrap_or("layers")));
        if from > to {
            bail!("the layers run from {from} to {to}, which is backwards");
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
