//! [`FlowBuilder`], the fluent way to write a graph.
//!
//! Each method appends a step or changes the last one. The first error is kept, with the call that caused it, until
//! `build` returns it. Checks that need all the steps are in `validate`. The stream is the tensor that passes from each
//! step to the next.

use std::{collections::HashSet, sync::Arc};

use super::{
    Graph, IntoModule, Merge, Module,
    flow::Flow,
    next_norm::leading_norm,
    step::{BuilderCall, HaltCheck, MapSource, Step, StepOp},
    validate::validate,
};
use crate::{
    error::{Error, Result, bail},
    text::quote,
};

/// Builds a [`Graph`] in the order that data flows through it.
///
/// No step panics or returns a `Result`. The first error is kept, and [`build`](Self::build) returns it:
///
/// ```
/// use loradeck::{graph::FlowBuilder, nn::Linear};
///
/// let built = FlowBuilder::from(Linear::new("a", 4, 8)).through(Linear::new("b", 9, 2)).build();
/// assert_eq!(built.unwrap_err().to_string(), "step 2 (`through`): `b` takes a width of 9, but gets 8");
/// ```
#[derive(Default)]
#[must_use]
pub struct FlowBuilder {
    flow: Flow,
    /// The tags, groups and inputs that have been named so far.
    names: HashSet<String>,
    /// The latest call of one of its methods, by which an error is located.
    origin: BuilderCall,
    first_error: Option<Error>,
}

impl FlowBuilder {
    /// Starts with the identity.
    pub fn new() -> Self {
        Self::default()
    }

    /// Starts with `module`.
    pub fn from(module: impl IntoModule) -> Self {
        Self::new().through(module)
    }

    /// A name for display. It is not part of the structural hash.
    pub fn label(mut self, label: impl Into<String>) -> Self {
        self.flow.label = Some(label.into());
        self
    }

    /// Makes this a named module.
    pub(crate) fn path(mut self, path: impl Into<String>) -> Self {
        self.flow.path = Some(path.into());
        self
    }

    /// Makes this graph a unit that gradient checkpointing recomputes.
    pub(crate) fn layer(mut self) -> Self {
        self.flow.is_layer = true;
        self
    }

    /// Locates any error in the following steps at a config key.
    pub(crate) fn at_key(mut self, key: String) -> Self {
        self.origin.key = Some(key);
        self
    }

    /// Passes the stream through `module`: x → module(x).
    pub fn through(self, module: impl IntoModule) -> Self {
        self.add_step("through", StepOp::Through, [module])
    }

    /// Adds a residual connection around `module`: x → x + module(x).
    pub fn also(self, module: impl IntoModule) -> Self {
        self.add_step("also", StepOp::Also, [module])
    }

    /// Runs `module` on a side branch, and leaves the stream unchanged. A [`tag`](Self::tag) straight after names the
    /// branch's output.
    pub fn fork(self, module: impl IntoModule) -> Self {
        self.add_step("fork", StepOp::Fork, [module])
    }

    /// Opens two or more branches on the stream, which [`merge`](Self::merge) closes.
    ///
    /// ```
    /// # use candle_core::{Device, Tensor};
    /// use loradeck::graph::{Context, FlowBuilder, Merge, Module};
    /// use loradeck::{modules, nn::{Activation, Identity}};
    ///
    /// let branches = FlowBuilder::new().split(modules![Identity, Activation::Relu]);
    /// let graph = branches.tag_group("way").merge(Merge::Mean).build()?;
    ///
    /// let mut cx = Context::inference(&Device::Cpu);
    /// let y = graph.forward(&Tensor::new(&[-2f32, 4.0], &Device::Cpu)?, &mut cx)?;
    /// assert_eq!(y.to_vec1::<f32>()?, [-1.0, 4.0]);
    /// assert_eq!(cx.tagged("way_1")[0].to_vec1::<f32>()?, [0.0, 4.0]);
    /// assert_eq!(cx.tagged("way").len(), 2);
    /// # Ok::<(), loradeck::Error>(())
    /// ```
    pub fn split(self, branches: impl IntoIterator<Item = impl IntoModule>) -> Self {
        self.add_step("split", StepOp::Split(None), branches)
    }

    /// Makes the open branches one stream again.
    pub fn merge(self, merge: Merge) -> Self {
        self.call("merge", |builder| {
            builder.open_branches()?.op = StepOp::Split(Some(merge));
            Ok(())
        })
    }

    /// Names the stream, for [`using`](Self::using) and [`Context::tagged`](super::Context::tagged).
    pub fn tag(self, name: impl Into<String>) -> Self {
        self.call("tag", |builder| {
            builder.ensure_merged()?;
            let name = builder.reserve_name(name.into())?;

            match builder.flow.steps.last_mut() {
                // The first tag after a fork names its side output, and any further one names the stream.
                Some(step) if step.op == StepOp::Fork && step.inner_tag.is_none() => step.inner_tag = Some(name),
                Some(step) => step.tags.push(name),
                None => builder.flow.input_tags.push(name),
            }
            Ok(())
        })
    }

    /// Tags the open branches `name_0`, `name_1`, …; `name` stands for all of them.
    pub fn tag_group(self, name: impl Into<String>) -> Self {
        self.call("tag_group", |builder| {
            let name = builder.reserve_name(name.into())?;
            let step = builder.open_branches()?;
            if let Some(earlier) = step.inner_tag.replace(name) {
                bail!("these branches are already the group {}", quote(&earlier));
            }

            for tag in step.inner_tags() {
                builder.reserve_name(tag)?;
            }
            Ok(())
        })
    }

    /// Declares more inputs, each a tag. [`Graph::forward_with`] takes them after the main input, in this order.
    /// In a nested graph, they are what `using` hands it.
    pub fn input(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.call("input", |builder| {
            for name in names {
                let name = builder.reserve_name(name.into())?;
                builder.flow.inputs.push(name);
            }
            builder.flow.inputs_origin = builder.origin.clone();
            Ok(())
        })
    }

    /// Hands tagged values to the module just added: each branch of a split, the inner module of `also` or `fork`,
    /// the body of a loop or map, or the router of a switch or gate.
    ///
    /// A tag that is set later is a forward reference. It reads that tag's value from the previous call, and zeros on
    /// the first:
    ///
    /// ```
    /// # use candle_core::{Device, Tensor};
    /// use loradeck::graph::{Context, FlowBuilder, Module};
    /// use loradeck::nn::StateAdd;
    ///
    /// let running_sum = FlowBuilder::from(StateAdd).using(["sum"]).tag("sum").build()?;
    ///
    /// let two = Tensor::new(&[2f32], &Device::Cpu)?;
    /// let mut cx = Context::inference(&Device::Cpu);
    /// assert_eq!(running_sum.forward(&two, &mut cx)?.to_vec1::<f32>()?, [2.0]);
    /// assert_eq!(running_sum.forward(&two, &mut cx)?.to_vec1::<f32>()?, [4.0]);
    /// running_sum.reset_state();
    /// assert_eq!(running_sum.forward(&two, &mut cx)?.to_vec1::<f32>()?, [2.0]);
    /// # Ok::<(), loradeck::Error>(())
    /// ```
    pub fn using(self, tags: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.call("using", |builder| {
            // After a `merge`, the branches are closed and take nothing more.
            let step = match builder.flow.steps.last_mut() {
                Some(step) if !matches!(step.op, StepOp::Split(Some(_))) => step,
                _ => bail!("there is no module just before it to hand the values to"),
            };
            for consumer in step.consumers() {
                let description = consumer.describe();
                if !description.named_inputs {
                    bail!("{} takes no named inputs, so `using` cannot follow it", description.name());
                }
            }

            step.using.extend(tags.into_iter().map(Into::into));
            step.using_origin = builder.origin.clone();
            Ok(())
        })
    }

    /// Runs `body` repeatedly, with the same weights on every pass.
    ///
    /// ```
    /// # use candle_core::{Device, Tensor};
    /// use loradeck::graph::{Context, FlowBuilder, Module};
    /// use loradeck::nn::{Identity, ThresholdHalt};
    ///
    /// let double = FlowBuilder::new().also(Identity);
    /// let graph = FlowBuilder::new().loop_body(double).until_cond(ThresholdHalt::new(100.0), 20).build()?;
    ///
    /// let y = graph.forward(&Tensor::new(&[3f32], &Device::Cpu)?, &mut Context::inference(&Device::Cpu))?;
    /// assert_eq!(y.to_vec1::<f32>()?, [192.0]);
    /// # Ok::<(), loradeck::Error>(())
    /// ```
    pub fn loop_body(self, body: impl IntoModule) -> LoopBuilder {
        LoopBuilder { builder: self, body: body.into_module() }
    }

    /// The router gives one index, and only that branch runs.
    pub fn switch(self, router: impl IntoModule, branches: impl IntoIterator<Item = impl IntoModule>) -> Self {
        self.add_step("switch", StepOp::Switch, router_and_branches(router, branches))
    }

    /// Sums all the experts' outputs with weights: Σ wᵢ·expertᵢ(x), with w = router(x) of shape `[…, n]`. The weights
    /// are used as the router gives them, and are not normalised.
    ///
    /// ```
    /// use loradeck::graph::FlowBuilder;
    /// use loradeck::nn::{Linear, SoftmaxRouter};
    ///
    /// let experts = ["a", "b", "c"].map(|name| Linear::new(name, 16, 16));
    /// let graph = FlowBuilder::new().gate(SoftmaxRouter::new("router", 16, 3), experts).build()?;
    /// assert_eq!(graph.tree().children[0].kind, "gate");
    /// # Ok::<(), loradeck::Error>(())
    /// ```
    pub fn gate(self, router: impl IntoModule, experts: impl IntoIterator<Item = impl IntoModule>) -> Self {
        self.add_step("gate", StepOp::Gate, router_and_branches(router, experts))
    }

    /// Applies `body` to each of several parts, and joins the results.
    pub fn map(self, body: impl IntoModule) -> MapBuilder {
        MapBuilder { builder: self, body: body.into_module(), batched: false }
    }

    /// Checks the whole, and gives the graph or the first mistake.
    pub fn build(self) -> Result<Graph> {
        let built = self.call("build", |builder| builder.ensure_merged());
        if let Some(error) = built.first_error {
            return Err(error);
        }

        let flow = validate(built.flow)?;
        Ok(Graph::new(flow))
    }

    /// Counts one call of the builder's `method` and applies its `change`, unless an earlier call has failed.
    fn call(mut self, method: &'static str, change: impl FnOnce(&mut Self) -> Result<()>) -> Self {
        if self.first_error.is_some() {
            return self;
        }

        self.origin.number += 1;
        self.origin.call = method;
        if let Err(error) = change(&mut self) {
            self.first_error = Some(self.origin.blame(error));
        }
        self
    }

    /// Appends a step, for the builder's `method` of this name.
    fn add_step(self, method: &'static str, op: StepOp, modules: impl IntoIterator<Item = impl IntoModule>) -> Self {
        self.call(method, |builder| {
            builder.ensure_merged()?;
            let modules = modules.into_iter().map(IntoModule::into_module).collect::<Result<Vec<_>>>()?;
            check_counts(op, modules.len())?;

            // If the module begins with a norm, the residual add before this step may compute that too.
            let leading_norm = match op {
                StepOp::Through | StepOp::Also => leading_norm(&*modules[0]),
                _ => None,
            };
            builder.flow.steps.push(Step {
                op,
                modules,
                using: Vec::new(),
                using_origin: builder.origin.clone(),
                over: None,
                inner_tag: None,
                tags: Vec::new(),
                origin: builder.origin.clone(),
                leading_norm,
            });
            Ok(())
        })
    }

    /// The last step, which must be a split that has not been merged.
    fn open_branches(&mut self) -> Result<&mut Step> {
        match self.flow.steps.last_mut() {
            Some(step) if step.op == StepOp::Split(None) => Ok(step),
            _ => bail!("there are no open branches here: put a `split` before it"),
        }
    }

    /// Fails if a split has not been merged.
    fn ensure_merged(&mut self) -> Result<()> {
        if let Ok(step) = self.open_branches() {
            bail!("{} branches are open: `merge` them first", step.modules.len());
        }
        Ok(())
    }

    /// Reserves a name for a tag, group or input. It must be new and not empty.
    fn reserve_name(&mut self, name: String) -> Result<String> {
        if name.is_empty() {
            bail!("a name cannot be empty");
        }
        if !self.names.insert(name.clone()) {
            bail!("the name {} is used twice", quote(&name));
        }
        Ok(name)
    }
}

impl IntoModule for FlowBuilder {
    fn into_module(self) -> Result<Arc<dyn Module>> {
        self.build().into_module()
    }
}

/// Fails if a step has too few branches, passes or slices. `module_count` includes a router.
fn check_counts(op: StepOp, module_count: usize) -> Result<()> {
    match op {
        StepOp::Split(_) if module_count < 2 => bail!("it needs two or more branches"),
        StepOp::Switch | StepOp::Gate if module_count < 3 => bail!("it needs two or more branches"),
        StepOp::Loop(_, 0) => bail!("a loop needs at least one pass"),
        StepOp::Map { source: MapSource::Slices(0), .. } => bail!("a map needs at least one slice"),
        _ => Ok(()),
    }
}

/// The modules of a switch or gate: the router, then the branches.
fn router_and_branches(
    router: impl IntoModule,
    branches: impl IntoIterator<Item = impl IntoModule>,
) -> Vec<Result<Arc<dyn Module>>> {
    let mut modules = vec![router.into_module()];
    modules.extend(branches.into_iter().map(IntoModule::into_module));
    modules
}

/// A loop that has a body and needs its number of passes.
#[must_use]
pub struct LoopBuilder {
    builder: FlowBuilder,
    body: Result<Arc<dyn Module>>,
}

impl LoopBuilder {
    /// Exactly `passes` passes.
    pub fn for_n(self, passes: usize) -> FlowBuilder {
        self.builder.add_step("for_n", StepOp::Loop(HaltCheck::Never, passes), [self.body])
    }

    /// Asks `halt` before each pass, and stops when it gives a value above 0: from 0 to `max` passes.
    pub fn while_cond(self, halt: impl IntoModule, max: usize) -> FlowBuilder {
        self.builder.add_step("while_cond", StepOp::Loop(HaltCheck::Before, max), [self.body, halt.into_module()])
    }

    /// Asks `halt` after each pass, and stops when it gives a value above 0: from 1 to `max` passes.
    pub fn until_cond(self, halt: impl IntoModule, max: usize) -> FlowBuilder {
        self.builder.add_step("until_cond", StepOp::Loop(HaltCheck::After, max), [self.body, halt.into_module()])
    }
}

/// A map that has a body and needs its parts.
#[must_use]
pub struct MapBuilder {
    builder: FlowBuilder,
    body: Result<Arc<dyn Module>>,
    batched: bool,
}

impl MapBuilder {
    /// Makes it one call on all the parts, stacked as rows.
    pub fn batched(self) -> Self {
        Self { batched: true, ..self }
    }

    /// Each row of the stream, as `[1, …]`.
    pub fn each(self) -> FlowBuilder {
        self.finish("each", MapSource::Rows)
    }

    /// Each row of an earlier tag. The result replaces the stream.
    pub fn over(self, tag: impl Into<String>) -> FlowBuilder {
        let mut builder = self.finish("over", MapSource::Tag);
        if let Some(step) = builder.flow.steps.last_mut() {
            step.over = Some(tag.into());
        }
        builder
    }

    /// Each of `count` equal parts of the last dimension.
    pub fn slices(self, count: usize) -> FlowBuilder {
        self.finish("slices", MapSource::Slices(count))
    }

    fn finish(self, method: &'static str, source: MapSource) -> FlowBuilder {
        self.builder.add_step(method, StepOp::Map { source, batched: self.batched }, [self.body])
    }
}
