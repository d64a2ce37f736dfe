//! The linear layer, which is where most adapters attach.
//!
//! If all of a layer's adapters are low-rank, they are computed in the same tape operation as the base matmul.
//! Otherwise the base output is computed first, and each adapter adds its difference to it.

use std::sync::Arc;

use candle_core::Tensor;

use super::{
    Attached, TargetKind, TargetModule,
    adapter_hook::{ActiveDelta, take_replacement},
    flatten::as_rows,
};
use crate::{
    error::{Result, bail},
    graph::{Context, Description, Init, Module, NodeKind, Operation, Parameter, hash_of},
    ops::Projection,
    random::Key,
};

/// y = x·Wᵀ + b, from `[…, input]` to `[…, output]`, with W of shape `[output, input]`. It takes adapters.
pub struct Linear {
    path: String,
    weight: Parameter,
    bias: Option<Parameter>,
    /// Whether it scores experts. `all-linear` and `quantize` leave such a layer alone.
    is_router: bool,
    /// For an output head with no bias: a factor on the logits, and a cap c that turns them into c·tanh(logits / c).
    scale: Option<f32>,
    soft_cap: Option<f32>,
}

/// A layer's `in_features` and `out_features`.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Widths {
    pub input: usize,
    pub output: usize,
}

impl Linear {
    /// With a bias. Both start uniform in ±1/√`input`.
    pub fn new(path: impl Into<String>, input: usize, output: usize) -> Self {
        let bound = (input as f32).sqrt().recip();
        Self::starting(path, input, output, Init::Uniform(bound))
    }

    /// A layer with a bias, whose weight and bias are both initialised by `init`.
    pub(crate) fn starting(path: impl Into<String>, input: usize, output: usize, init: Init) -> Self {
        let path = path.into();
        let bias = Some(Parameter::new(format!("{path}.bias"), &[output], init));
        let weight = Parameter::new(format!("{path}.weight"), &[output, input], init);
        Self { bias, ..Self::tied(path, weight) }
    }

    /// Keeps or drops the bias.
    pub fn bias(self, bias: bool) -> Self {
        if bias { self } else { Self { bias: None, ..self } }
    }

    /// An output head that shares an embedding's weight.
    pub(crate) fn tied(path: impl Into<String>, weight: Parameter) -> Self {
        Self { path: path.into(), weight, bias: None, is_router: false, scale: None, soft_cap: None }
    }

    /// Marks it as a router of experts.
    pub(crate) fn routing(self) -> Self {
        Self { is_router: true, ..self }
    }

    pub(crate) fn is_router(&self) -> bool {
        self.is_router
    }

    /// Makes an output head scale its logits, and then cap them softly.
    pub(crate) fn with_logits(self, scale: Option<f32>, soft_cap: Option<f32>) -> Self {
        Self { scale, soft_cap, ..self }
    }

    pub(crate) fn has_soft_cap(&self) -> bool {
        self.soft_cap.is_some()
    }

    pub(crate) fn path(&self) -> &str {
        &self.path
    }

    pub(crate) fn widths(&self) -> Widths {
        Widths { input: self.input_width(), output: self.output_width() }
    }

    pub(super) fn input_width(&self) -> usize {
        self.weight.shape()[1]
    }

    pub(super) fn output_width(&self) -> usize {
        self.weight.shape()[0]
    }

    /// Applies the running node's first children, which are these layers, to the same `x`.
    ///
    /// On a GPU and in generation they are one operation, unless an adapter needs a layer's own output, as DoRA does.
    pub(super) fn forward_all(layers: &[Arc<Self>], x: &Tensor, cx: &mut Context) -> Result<Vec<Tensor>> {
        let is_one_operation =
            cx.merges_projections() && x.rank() == 2 && layers.iter().all(|layer| layer.has_only_low_rank_deltas(cx));
        if is_one_operation {
            return Self::forward_merged(layers, x, cx);
        }

        let mut outputs = Vec::with_capacity(layers.len());
        for (index, layer) in layers.iter().enumerate() {
            outputs.push(cx.run(index, &**layer, x)?);
        }
        Ok(outputs)
    }

    fn has_only_low_rank_deltas(&self, cx: &Context) -> bool {
        are_low_rank(&Attached::from_context(cx, &self.path))
    }

    /// Applies all the layers to `x: [tokens, input]` in one operation of the tape.
    fn forward_merged(layers: &[Arc<Self>], x: &Tensor, cx: &mut Context) -> Result<Vec<Tensor>> {
        let mut projections = Vec::with_capacity(layers.len());
        for (index, layer) in layers.iter().enumerate() {
            let deltas = Attached::from_context(cx, &layer.path);
            // Each layer is still entered as its own node, since its dropout masks depend on that.
            let projection = cx.enter_child(index, |cx| layer.projection(x, &layer.weight, &deltas, cx))?;
            projections.push(projection);
        }
        cx.tape.linears(x, projections)
    }

    /// The layer as an operation of the tape, with those of `deltas` that are low-rank terms.
    fn projection(
        &self,
        x: &Tensor,
        weight: &Parameter,
        deltas: &[ActiveDelta],
        cx: &mut Context,
    ) -> Result<Projection> {
        let width = x.dim(1)?;
        if width != self.input_width() {
            bail!("{} takes a width of {}, but got {width}", self.describe().name(), self.input_width());
        }

        let weight = weight.matrix()?;
        let bias = self.bias.as_ref().map(Parameter::operand).transpose()?;
        let mut terms = Vec::new();
        for active in deltas {
            if let Some(factors) = active.delta.factors() {
                terms.push(factors.term(x, active.scaling, cx)?);
            }
        }
        Ok(Projection { weight: Some(weight), bias, terms })
    }

    /// The output of one operation of the tape, which includes those of `deltas` that are low-rank terms.
    fn project(&self, x: &Tensor, weight: &Parameter, deltas: &[ActiveDelta], cx: &mut Context) -> Result<Tensor> {
        let projection = self.projection(x, weight, deltas, cx)?;
        let mut outputs = cx.tape.linears(x, vec![projection])?;
        Ok(outputs.remove(0))
    }

    /// The forward pass for `x: [tokens, input]`, adapters included.
    fn forward_rows(&self, x: &Tensor, cx: &mut Context) -> Result<Tensor> {
        let mut deltas = Attached::from_context(cx, &self.path);
        // A delta is what one adapter changes in this layer. If the only one stands in for the whole weight, it is
        // taken out, which leaves `deltas` empty.
        let replacement = take_replacement(&mut deltas);
        let weight = replacement.as_ref().unwrap_or(&self.weight);
        if are_low_rank(&deltas) {
            return self.project(x, weight, &deltas, cx);
        }

        // Some delta needs the layer's own output, so that is computed without any of them.
        let base = self.project(x, weight, &[], cx)?;
        let target =
            TargetModule { kind: TargetKind::Linear, x, base: &base, weight: &self.weight, bias: self.bias.as_ref() };
        target.adapt(&deltas, cx)
    }

    /// Its settings, as they are shown.
    fn detail(&self) -> String {
        let mut parts: Vec<String> = Vec::new();
        if self.bias.is_some() {
            parts.push("bias".into());
        }
        if self.is_router {
            parts.push("router".into());
        }
        if let Some(scale) = self.scale {
            parts.push(format!("logits times {scale}"));
        }
        if let Some(cap) = self.soft_cap {
            parts.push(format!("logits soft-capped at {cap}"));
        }
        parts.join(", ")
    }

    /// A hash of what an output head does to its logits, if anything.
    fn options_hash(&self) -> Option<Key> {
        if self.scale.is_none() && self.soft_cap.is_none() {
            return None;
        }
        Some(hash_of([self.scale.unwrap_or(0.0), self.soft_cap.unwrap_or(0.0)]))
    }
}

/// Whether every delta can be computed in the same operation as the base matmul.
fn are_low_rank(deltas: &[ActiveDelta]) -> bool {
    deltas.iter().all(|active| active.delta.factors().is_some())
}

impl Module for Linear {
    fn forward(&self, x: &Tensor, cx: &mut Context) -> Result<Tensor> {
        // The input is far smaller than the logits, and scaling it comes to the same.
        let x = match self.scale {
            Some(scale) => cx.tape.scale(x, scale)?,
            None => x.clone(),
        };

        let y = as_rows(&x, |x| self.forward_rows(x, cx))?;
        match self.soft_cap {
            Some(cap) => cx.tape.soft_cap(&y, cap),
            None => Ok(y),
        }
    }

    fn describe(&self) -> Description {
        Description::new(NodeKind::Linear.identifier())
            .path(&self.path)
            .widths(self.input_width(), self.output_width())
            .with_saved_activations(self.input_width())
            .detail(self.detail())
            .with_operation(Operation::Linear { options: self.options_hash() })
    }

    fn parameters(&self) -> Vec<Parameter> {
        let mut parameters = vec![self.weight.clone()];
        if let Some(bias) = &self.bias {
            parameters.push(bias.clone());
        }
        parameters
    }
}
