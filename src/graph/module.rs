//! The [`Module`] trait that everything in a graph implements, and the [`Description`] that a module gives of itself.
//!
//! Validation, the printed tree, the stored hashes and the memory estimate all work from descriptions, so none of them
//! needs weights or a forward pass.

use std::{any::Any, sync::Arc};

use candle_core::Tensor;

use super::{Context, Operation, Parameter};
use crate::error::Result;

/// A function of one tensor. It never changes: all that differs between calls is in the [`Context`].
pub trait Module: Any + Send + Sync {
    /// The module's output for `x`.
    fn forward(&self, x: &Tensor, cx: &mut Context) -> Result<Tensor>;

    /// What the builder checks and the tree shows. By default, the type's name and nothing about shapes.
    fn describe(&self) -> Description {
        let full_name = std::any::type_name::<Self>();
        let without_generics = full_name.split('<').next().unwrap_or_default();
        let name = without_generics.rsplit("::").next().unwrap_or_default();
        Description::new(name)
    }

    /// The modules inside this one.
    fn children(&self) -> Vec<Arc<dyn Module>> {
        Vec::new()
    }

    /// This module's own parameters, without its children's.
    fn parameters(&self) -> Vec<Parameter> {
        Vec::new()
    }
}

/// What a builder's step takes: a module, a shared one, or the result of building one.
pub trait IntoModule {
    /// The module, or the mistake that was made in building it.
    fn into_module(self) -> Result<Arc<dyn Module>>;
}

impl<M: Module> IntoModule for M {
    fn into_module(self) -> Result<Arc<dyn Module>> {
        Ok(Arc::new(self))
    }
}

impl<M: Module> IntoModule for Arc<M> {
    fn into_module(self) -> Result<Arc<dyn Module>> {
        Ok(self)
    }
}

impl IntoModule for Arc<dyn Module> {
    fn into_module(self) -> Result<Arc<dyn Module>> {
        Ok(self)
    }
}

impl<M: IntoModule> IntoModule for Result<M> {
    fn into_module(self) -> Result<Arc<dyn Module>> {
        self?.into_module()
    }
}

/// The last dimension of the tensor that flows between modules, as far as it is known before anything runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Width {
    /// Whatever came in.
    Same,
    Known(usize),
    Unknown,
}

/// Which tokens of the input one token of the output depends on. The check of causality reads this.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Reach {
    /// The output ignores the input.
    Nothing,
    /// Only the same token.
    Token,
    /// Its position, or the tokens before it in its row of the batch.
    Earlier,
    /// Any token of the batch.
    Batch,
}

/// A special way in which a ready module treats its inputs, which `build` checks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Plain,
    /// Its input is integers, and no other module's output.
    TakesIds,
    /// It adds its named inputs to its main input, so their widths must match.
    AddsInputs,
}

/// A module's name, widths and settings, as far as they are known without running it.
#[derive(Clone, Debug)]
pub struct Description {
    pub(crate) kind: String,
    pub(crate) path: Option<String>,
    pub(crate) detail: String,
    pub(crate) input: Option<usize>,
    pub(crate) output: Width,
    pub(crate) named_inputs: bool,
    pub(crate) reach: Reach,
    pub(crate) role: Role,
    pub(crate) operation: Operation,
    /// How many values it and its children save for the backward pass, per token.
    pub(crate) saved_activations: usize,
    /// How many of those a backend may compute again instead.
    pub(crate) recomputable: usize,
}

impl Description {
    /// A module of this kind, such as `Linear`, whose shapes are not known.
    pub fn new(kind: impl Into<String>) -> Self {
        Self {
            kind: kind.into(),
            path: None,
            detail: String::new(),
            input: None,
            output: Width::Unknown,
            named_inputs: false,
            reach: Reach::Token,
            role: Role::Plain,
            operation: Operation::Other,
            saved_activations: 0,
            recomputable: 0,
        }
    }

    /// Its name among the graph's named modules, such as `model.layers.3.mlp`.
    pub fn path(self, path: impl Into<String>) -> Self {
        Self { path: Some(path.into()), ..self }
    }

    /// Its settings, in a few words. For a module of your own, they are part of the structural hash.
    pub fn detail(self, detail: impl Into<String>) -> Self {
        Self { detail: detail.into(), ..self }
    }

    /// The last dimensions that it takes and gives.
    pub fn widths(self, input: usize, output: usize) -> Self {
        Self { input: Some(input), ..self.with_output_width(output) }
    }

    /// It gives the shape that it takes.
    pub fn keeps_shape(self) -> Self {
        Self { output: Width::Same, ..self }
    }

    /// It reads [`Context::input`], so [`using`](super::FlowBuilder::using) may follow it.
    pub fn takes_named_inputs(self) -> Self {
        Self { named_inputs: true, ..self }
    }

    /// Sets the last dimension of its output, and leaves that of its input unknown.
    pub(crate) fn with_output_width(self, output: usize) -> Self {
        Self { output: Width::Known(output), ..self }
    }

    pub(crate) fn with_saved_activations(self, saved_activations: usize) -> Self {
        Self { saved_activations, ..self }
    }

    pub(crate) fn with_recomputable(self, recomputable: usize) -> Self {
        Self { recomputable, ..self }
    }

    pub(crate) fn with_reach(self, reach: Reach) -> Self {
        Self { reach, ..self }
    }

    pub(crate) fn with_role(self, role: Role) -> Self {
        Self { role, ..self }
    }

    pub(crate) fn with_operation(self, operation: Operation) -> Self {
        Self { operation, ..self }
    }

    /// The last dimension of its output, where that is known.
    pub(super) fn output_width(&self) -> Option<usize> {
        match self.output {
            Width::Known(width) => Some(width),
            Width::Same => self.input,
            Width::Unknown => None,
        }
    }

    /// How a message names the module.
    pub(crate) fn name(&self) -> String {
        crate::text::quote(self.path.as_deref().unwrap_or(&self.kind))
    }
}

impl Context<'_> {
    /// Runs the `index`-th child of the running node.
    pub(crate) fn run(&mut self, index: usize, module: &dyn Module, x: &Tensor) -> Result<Tensor> {
        self.enter_child(index, |cx| module.forward(x, cx))
    }

    /// Does `work` as the `index`-th child of the running node, which runs once and has no named inputs.
    pub(crate) fn enter_child<T>(&mut self, index: usize, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        // Passes number the repeats of a loop's body, so a child that runs once has only the first.
        let pass = 0;
        self.enter(index, pass, Vec::new(), work)
    }
}
