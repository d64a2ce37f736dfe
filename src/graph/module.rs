//! The trait that everything in a graph implements.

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
        let name = std::any::type_name::<Self>().split('<').next().and_then(|path| path.rsplit("::").next());
        Description::new(name.unwrap_or_default())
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

/// The last dimension of a stream, as far as it is known before anything runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Width {
    /// Whatever came in.
    Same,
    Known(usize),
    Unknown,
}

/// Which rows of the input one row of the output depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Reach {
    Nothing,
    Token,
    /// Its position, or the tokens before it in its row of the batch.
    Earlier,
    Batch,
}

/// What more `build` can check of a ready module.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Plain,
    /// Its input is integers, and no other module's output.
    TakesIds,
    /// It adds what it is handed to its input.
    AddsInputs,
}

/// What a module says of itself.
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
    /// The values that it and its children keep for the backward pass, for each token.
    pub(crate) kept: usize,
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
            kept: 0,
            recomputable: 0,
        }
    }

    /// Its name among the graph's named modules, such as `model.layers.3.mlp`.
    pub fn path(self, path: impl Into<String>) -> Self {
        Self { path: Some(path.into()), ..self }
    }

    /// Its settings, in a few words. They are part of the structural hash.
    pub fn detail(self, detail: impl Into<String>) -> Self {
        Self { detail: detail.into(), ..self }
    }

    /// The last dimensions that it takes and gives.
    pub fn widths(self, input: usize, output: usize) -> Self {
        Self { input: Some(input), ..self.gives(output) }
    }

    /// It gives the shape that it takes.
    pub fn keeps_shape(self) -> Self {
        Self { output: Width::Same, ..self }
    }

    /// It reads [`Context::input`], so [`using`](super::FlowBuilder::using) may follow it.
    pub fn takes_named_inputs(self) -> Self {
        Self { named_inputs: true, ..self }
    }

    pub(crate) fn gives(self, output: usize) -> Self {
        Self { output: Width::Known(output), ..self }
    }

    pub(crate) fn keeping(self, kept: usize) -> Self {
        Self { kept, ..self }
    }

    pub(crate) fn recomputing(self, recomputable: usize) -> Self {
        Self { recomputable, ..self }
    }

    pub(crate) fn reaching(self, reach: Reach) -> Self {
        Self { reach, ..self }
    }

    pub(crate) fn playing(self, role: Role) -> Self {
        Self { role, ..self }
    }

    pub(crate) fn computing(self, operation: Operation) -> Self {
        Self { operation, ..self }
    }

    /// How a message names the module.
    pub(crate) fn name(&self) -> String {
        crate::text::quote(self.path.as_deref().unwrap_or(&self.kind))
    }
}
