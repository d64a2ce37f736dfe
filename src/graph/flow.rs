//! A built [`Graph`]: its data, the ways to call it, and queries about its modules and parameters.
//!
//! The steps never change after `build`. The only mutable state here is the values that forward references carry from
//! one call to the next.
//!
//! A *tag* names the value at one point of a graph, and the builder's `using` hands tagged values to a step's module.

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
    /// The tags that forward references read: those that a step uses before they are set.
    pub forward_referenced: HashSet<String>,
    /// The values that those tags had in the previous call.
    pub state: Mutex<HashMap<String, Tensor>>,
    /// The widths of the input and the output, as far as `build` could infer them.
    pub input: Option<usize>,
    pub output: Option<Width>,
    /// Whether its input is token ids, because an embedding gets that input.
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

    /// The values for its declared inputs, from those that `using` hands it. They are found by name if all are there,
    /// and else by their order.
    fn declared_inputs(&self, cx: &Context) -> Vec<Tensor> {
        let mut by_name = Vec::with_capacity(self.inputs.len());
        for name in &self.inputs {
            match cx.input(name) {
                Some(value) => by_name.push(value.clone()),
                None => return cx.inputs().map(|(_, value)| value.clone()).collect(),
            }
        }
        by_name
    }

    /// Whether any of its steps comes from a config file.
    fn is_from_file(&self) -> bool {
        self.steps.iter().any(|step| step.origin.key.is_some())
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
        let body_length = self.flow.steps.len().saturating_sub(1);
        self.flow.run(x, &[], &self.flow.steps[..body_length], cx)
    }

    /// The last step's index and module, if it is a plain `through`.
    pub(crate) fn last(&self) -> Option<(usize, Arc<dyn Module>)> {
        let step = self.flow.steps.last()?;
        if step.op != StepOp::Through {
            return None;
        }
        Some((self.flow.steps.len() - 1, step.modules[0].clone()))
    }

    /// Initialises every trained parameter that has no values yet, and returns all trained ones for an optimiser.
    pub fn initialize(&self, seed: u64, device: &Device) -> Result<Vec<Var>> {
        let trained = self.parameters().into_iter().filter(Parameter::is_trained);

        let mut variables = Vec::new();
        for (index, parameter) in trained.enumerate() {
            parameter.draw(Key(seed).with(index as u64), device)?;
            variables.push(Var::from_tensor(&parameter.tensor()?)?);
        }
        Ok(variables)
    }

    /// Every module inside, once each, parents before their children.
    pub(crate) fn modules(&self) -> Vec<Arc<dyn Module>> {
        let mut found = Vec::new();
        let mut seen = HashSet::new();
        // Children go onto the stack in reverse, so that they come off it in order.
        let mut stack = self.children();
        stack.reverse();

        while let Some(module) = stack.pop() {
            let is_new = seen.insert(Arc::as_ptr(&module).addr());
            if is_new {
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
        let mut named = Vec::new();
        for module in self.modules() {
            if let Some(path) = module.describe().path {
                named.push((path, module));
            }
        }
        named
    }

    /// Every parameter inside. Tied ones are listed once.
    pub fn parameters(&self) -> Vec<Parameter> {
        let mut parameters = Vec::new();
        let mut seen = HashSet::new();
        for module in self.modules() {
            for parameter in module.parameters() {
                let is_new = seen.insert(parameter.identity());
                if is_new {
                    parameters.push(parameter);
                }
            }
        }
        parameters
    }

    /// Forgets the values that forward references read, here and in nested graphs.
    pub fn reset_state(&self) {
        for flow in self.flows() {
            flow.state().clear();
        }
    }

    /// Keeps the values that forward references read, but lets no gradient flow back through them.
    pub fn detach_state(&self) {
        for flow in self.flows() {
            for value in flow.state().values_mut() {
                *value = value.detach();
            }
        }
    }

    /// The contents of this graph, and then of every graph nested in it.
    pub(super) fn flows(&self) -> Vec<Arc<Flow>> {
        let mut flows = vec![self.flow.clone()];
        for nested in self.modules_of::<Self>() {
            flows.push(nested.flow.clone());
        }
        flows
    }

    /// Locates `error` at the innermost step that contains `module`.
    pub(crate) fn blame(&self, module: &dyn Module, error: Error) -> Error {
        for step in &self.flow.steps {
            let Some(holder) = step.modules.iter().find(|outer| contains(&***outer, module)) else {
                continue;
            };
            // The steps inside a pretrained part are in no config file, so the step that contains it is blamed.
            return match Self::of(&**holder) {
                Some(nested) if nested.flow.is_from_file() => nested.blame(module, error),
                _ => step.origin.blame(error),
            };
        }
        error
    }

    /// Locates `error` at the call that declared the graph's extra inputs.
    pub(crate) fn blame_inputs(&self, error: Error) -> Error {
        self.flow.inputs_origin.blame(error)
    }
}

/// Whether `inner` is `outer` itself, or anywhere inside it.
fn contains(outer: &dyn Module, inner: &dyn Module) -> bool {
    std::ptr::addr_eq(outer, inner) || outer.children().iter().any(|child| contains(&**child, inner))
}

impl Module for Graph {
    fn forward(&self, x: &Tensor, cx: &mut Context) -> Result<Tensor> {
        let flow = &self.flow;
        // A checkpoint passes a gradient back only to the main input, so it cannot serve a layer that has more.
        if flow.is_layer && flow.inputs.is_empty() && cx.wants_checkpoint() {
            return cx.checkpoint(self, x);
        }

        let inputs = flow.declared_inputs(cx);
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
