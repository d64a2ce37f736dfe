//! A built [`Graph`]: its data, the ways to call it, and queries about its modules and parameters.
//!
//! The steps never change after `build`. The only mutable state here is the values that forward references carry from
//! one call to the next.

use std::{
    any::Any,
    collections::{HashMap, HashSet},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use candle_core::{Device, Tensor, Var};

use super::{
    Context, Description, Module, NodeKind, Parameter,
    module::{Role, Width},
    step::{BuilderCall, Step, StepOp},
};
use crate::{
    error::{Error, Result, bail},
    random::Key,
    text::plural,
};

/// Steps in a fixed order, from [`FlowBuilder::build`](super::FlowBuilder::build). Clones share weights and state.
#[derive(Clone)]
pub struct Graph {
    pub(super) flow: Arc<Flow>,
}

/// The contents of a [`Graph`]. The builder fills in the steps, and `validate` fills in what is inferred from them.
#[derive(Default)]
pub(super) struct Flow {
    pub label: Option<String>,
    pub path: Option<String>,
    /// Whether gradient checkpointing treats this graph as one unit to recompute.
    pub is_layer: bool,
    /// The inputs after the main one.
    pub inputs: Vec<String>,
    /// Names for the main input.
    pub input_tags: Vec<String>,
    /// The call that declared `inputs`.
    pub inputs_origin: BuilderCall,
    pub steps: Vec<Step>,
    /// The tags that forward references read.
    pub forward_referenced: HashSet<String>,
    /// The values that those tags had in the previous call.
    pub state: Mutex<HashMap<String, Tensor>>,
    /// The widths of the input and the output, as far as `build` could infer them.
    pub input: Option<usize>,
    pub output: Option<Width>,
    pub takes_ids: bool,
    pub size: GraphSize,
}

/// How large a module is with all that is inside it. A graph keeps its own, so shared parts are never walked twice.
#[derive(Clone, Copy, Default)]
pub(super) struct GraphSize {
    pub nesting: usize,
    pub nodes: usize,
    /// The most times that loops run any one node.
    pub passes: usize,
}

impl Flow {
    pub fn state(&self) -> MutexGuard<'_, HashMap<String, Tensor>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Graph {
    pub(super) fn new(flow: Flow) -> Self {
        Self { flow: Arc::new(flow) }
    }

    /// The module as a graph, if it is one.
    pub(crate) fn of(module: &dyn Module) -> Option<&Self> {
        (module as &dyn Any).downcast_ref()
    }

    /// Runs a graph that declares more [`input`](super::FlowBuilder::input)s.
    pub fn forward_with(&self, x: &Tensor, inputs: &[Tensor], cx: &mut Context) -> Result<Tensor> {
        if inputs.len() != self.flow.inputs.len() {
            let declared = plural(self.flow.inputs.len(), "extra input");
            bail!("the graph declares {declared}, but was given {}", inputs.len());
        }
        self.flow.run(x, inputs, &self.flow.steps, cx)
    }

    /// Runs all but the last step, which in a language model is the output head.
    pub(crate) fn features(&self, x: &Tensor, cx: &mut Context) -> Result<Tensor> {
        self.flow.run(x, &[], self.flow.steps.split_last().map_or(&[], |(_, body)| body), cx)
    }

    /// The last step's index and module, if it is a plain `through`.
    pub(crate) fn last(&self) -> Option<(usize, Arc<dyn Module>)> {
        let step = self.flow.steps.last().filter(|step| step.op == StepOp::Through)?;
        Some((self.flow.steps.len() - 1, step.modules[0].clone()))
    }

    /// Initialises every trained parameter that has no values yet, and returns all trained ones for an optimiser.
    pub fn initialize(&self, seed: u64, device: &Device) -> Result<Vec<Var>> {
        let trained = self.parameters().into_iter().filter(Parameter::is_trained).enumerate();
        let variable = |(index, parameter): (usize, Parameter)| {
            parameter.draw(Key(seed).with(index as u64), device)?;
            Ok(Var::from_tensor(&parameter.tensor()?)?)
        };
        trained.map(variable).collect()
    }

    /// Every module inside, once each, parents before their children.
    pub(crate) fn modules(&self) -> Vec<Arc<dyn Module>> {
        let mut found = Vec::new();
        let mut seen = HashSet::new();
        let mut stack = self.children();
        stack.reverse();
        while let Some(module) = stack.pop() {
            if seen.insert(Arc::as_ptr(&module).addr()) {
                stack.extend(module.children().into_iter().rev());
                found.push(module);
            }
        }
        found
    }

    /// The modules inside that are of this type.
    pub(crate) fn modules_of<M: Module>(&self) -> impl Iterator<Item = Arc<M>> + use<M> {
        self.modules().into_iter().filter_map(|module| (module as Arc<dyn Any + Send + Sync>).downcast().ok())
    }

    /// The modules that have a path, in the order that they run.
    pub fn named_modules(&self) -> Vec<(String, Arc<dyn Module>)> {
        self.modules().into_iter().filter_map(|module| Some((module.describe().path?, module))).collect()
    }

    /// Every parameter inside. Tied ones are listed once.
    pub fn parameters(&self) -> Vec<Parameter> {
        let mut seen = HashSet::new();
        let all = self.modules().into_iter().flat_map(|module| module.parameters());
        all.filter(|parameter| seen.insert(parameter.identity())).collect()
    }

    /// Forgets the values that forward references read, here and in nested graphs.
    pub fn reset_state(&self) {
        self.for_each_flow(|flow| flow.state().clear());
    }

    /// Keeps the values that forward references read, but lets no gradient flow back through them.
    pub fn detach_state(&self) {
        self.for_each_flow(|flow| flow.state().values_mut().for_each(|value| *value = value.detach()));
    }

    /// Visits this graph and every graph nested in it.
    fn for_each_flow(&self, visit: impl Fn(&Flow)) {
        visit(&self.flow);
        for graph in self.modules().iter().filter_map(|module| Self::of(&**module)) {
            visit(&graph.flow);
        }
    }

    /// Locates `error` at the innermost step that contains `module`.
    pub(crate) fn blame(&self, module: &dyn Module, error: Error) -> Error {
        fn contains(outer: &dyn Module, inner: &dyn Module) -> bool {
            std::ptr::addr_eq(outer, inner) || outer.children().iter().any(|child| contains(&**child, inner))
        }
        let mut own = self.flow.steps.iter().flat_map(|step| step.modules.iter().map(move |own| (step, &**own)));
        let Some((step, holder)) = own.find(|(_, own)| contains(*own, module)) else { return error };
        // The steps inside a pretrained part are in no config file, so the step that contains it is blamed.
        match Self::of(holder).filter(|inner| inner.flow.steps.iter().any(|step| step.origin.key.is_some())) {
            Some(inner) => inner.blame(module, error),
            None => step.origin.blame(error),
        }
    }

    /// Locates `error` at the call that declared the graph's extra inputs.
    pub(crate) fn blame_inputs(&self, error: Error) -> Error {
        self.flow.inputs_origin.blame(error)
    }
}

impl Module for Graph {
    fn forward(&self, x: &Tensor, cx: &mut Context) -> Result<Tensor> {
        let flow = &self.flow;
        if flow.is_layer && flow.inputs.is_empty() && cx.wants_checkpoint() {
            let layer = self.clone();
            return cx.checkpoint(x, move |x, cx| layer.forward(x, cx));
        }
        let by_name: Option<Vec<_>> = flow.inputs.iter().map(|name| cx.input(name).cloned()).collect();
        let inputs = by_name.unwrap_or_else(|| cx.inputs().map(|(_, value)| value.clone()).collect());
        self.forward_with(x, &inputs, cx)
    }

    fn describe(&self) -> Description {
        Description {
            path: self.flow.path.clone(),
            input: self.flow.input,
            output: self.flow.output.unwrap_or(Width::Unknown),
            named_inputs: !self.flow.inputs.is_empty(),
            role: if self.flow.takes_ids { Role::TakesIds } else { Role::Plain },
            ..Description::new(NodeKind::Flow.identifier())
        }
    }

    fn children(&self) -> Vec<Arc<dyn Module>> {
        self.flow.steps.iter().flat_map(|step| step.modules.clone()).collect()
    }
}
