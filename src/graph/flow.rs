//! A built [`Graph`]: its data, how it is run, and queries about its modules, parameters, memory and causality.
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
    Context, Description, Module, NodeKind, Parameter, Reach,
    module::{Role, Width},
    step::{BuilderCall, MapSource, Step, StepOp},
};
use crate::{
    error::{Error, Result, bail, input_error},
    ops::BackendKind,
    random::Key,
    text::quote,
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
            bail!("the graph declares {} more inputs, and was given {}", self.flow.inputs.len(), inputs.len());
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

    /// Estimates how many activation values are saved for the backward pass, per token: in the whole graph, and in its
    /// largest layer. With `checkpointing`, a layer saves only its input until it is recomputed.
    pub(crate) fn saved_activations_per_token(&self, checkpointing: bool, backend: BackendKind) -> (usize, usize) {
        let (mut all, mut layer) = (0usize, 0);
        let saved = |description: Description| {
            description.saved_activations - if backend.recomputes_activations() { description.recomputable } else { 0 }
        };
        for step in &self.flow.steps {
            for module in &step.modules {
                let (own, inner) = Self::of(&**module).map_or((saved(module.describe()), 0), |graph| {
                    graph.saved_activations_per_token(checkpointing && !self.flow.is_layer, backend)
                });
                let passes = if let StepOp::Loop(_, passes) = step.op { passes } else { 1 };
                all = all.saturating_add(own.saturating_mul(passes));
                layer = layer.max(inner);
            }
        }
        match self.flow.is_layer {
            true => (if checkpointing { self.flow.input.unwrap_or(0) } else { all }, all),
            false => (all, layer),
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

    /// Refuses any step by which a token could see a later token, another row or another batch.
    pub(crate) fn ensure_causal(&self) -> Result<()> {
        let graphs = self.modules();
        for graph in std::iter::once(self).chain(graphs.iter().filter_map(|module| Self::of(&**module))) {
            let mut tagged: HashSet<_> = graph.flow.inputs.iter().chain(&graph.flow.input_tags).cloned().collect();
            for step in &graph.flow.steps {
                if let Some(reason) = causality_violation(step, &tagged) {
                    return Err(step
                        .origin
                        .blame(input_error!("a language model cannot train with this step: {reason}")));
                }
                tagged.extend(step.inner_tags().into_iter().chain(step.tags.clone()));
            }
        }
        Ok(())
    }
}

/// Why `step` would break causality, if it would. `tagged` has the tags that are set before it.
fn causality_violation(step: &Step, tagged: &HashSet<String>) -> Option<String> {
    fn first_position_dependent(module: &dyn Module) -> Option<Description> {
        let own = Some(module.describe()).filter(|description| description.reach > Reach::Token);
        own.or_else(|| module.children().iter().find_map(|child| first_position_dependent(&**child)))
    }
    if let Some(name) = step.using.iter().find(|name| !tagged.contains(*name)) {
        return Some(format!("{} is a forward reference, which would carry one batch into the next", quote(name)));
    }
    if let Some(reader) =
        step.modules.iter().map(|module| module.describe()).find(|description| description.reach == Reach::Batch)
    {
        return Some(format!(
            "{} reads the whole batch, so a token would see later tokens and other rows",
            reader.name()
        ));
    }
    match step.op {
        StepOp::Switch if step.modules[0].describe().reach > Reach::Nothing => {
            Some("a switch's router would choose for the whole batch from its data".into())
        }
        StepOp::Loop(..) if step.modules.len() > 1 => {
            Some("the halt would decide for the whole batch from its data".into())
        }
        StepOp::Map { source, batched } if batched == matches!(source, MapSource::Slices(_)) => {
            let description = first_position_dependent(&*step.modules[0])?;
            Some(format!("this map hides the batch's rows and positions from {}", description.name()))
        }
        _ => None,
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
