//! The linear layer, which is where most adapters attach.
//!
//! If all of a layer's adapters are low-rank, they are computed in the same tape operation as the base matmul.
//! Otherwise the base output is computed first, and each adapter adds its difference to it.

use std::sync::Arc;

use candle_core::Tensor;

use super::{Attached, Site, adapter_hook::ActiveDelta, flatten::as_rows};
use crate::{
    error::{Result, bail},
    graph::{Context, Description, Init, Module, NodeKind, Operation, Parameter},
    ops::Projection,
};

/// y = x·Wᵀ + b, from `[…, input]` to `[…, output]`, with W of shape `[output, input]`. It takes adapters.
pub struct Linear {
    path: String,
    weight: Parameter,
    bias: Option<Parameter>,
}

impl Linear {
    /// With a bias. Both start uniform in ±1/√`input`.
    pub fn new(path: impl Into<String>, input: usize, output: usize) -> Self {
        Self::starting(path, input, output, Init::Uniform((input as f32).sqrt().recip()))
    }

    /// A layer with a bias, whose weight and bias are both initialised by `init`.
    pub(crate) fn starting(path: impl Into<String>, input: usize, output: usize, init: Init) -> Self {
        let path = path.into();
        let bias = Some(Parameter::new(format!("{path}.bias"), &[output], init));
        Self { weight: Parameter::new(format!("{path}.weight"), &[output, input], init), bias, path }
    }

    /// Keeps or drops the bias.
    pub fn bias(self, bias: bool) -> Self {
        Self { bias: self.bias.filter(|_| bias), ..self }
    }

    /// An output head that shares an embedding's weight.
    pub(crate) fn tied(path: impl Into<String>, weight: Parameter) -> Self {
        Self { path: path.into(), weight, bias: None }
    }

    pub(crate) fn path(&self) -> &str {
        &self.path
    }

    /// The input and output widths.
    pub(crate) fn widths(&self) -> (usize, usize) {
        (self.weight.shape()[1], self.weight.shape()[0])
    }

    /// Applies the running node's first children, which are these layers, to the same `x`.
    ///
    /// On a GPU they are one operation, unless an adapter needs a layer's own output, as DoRA does.
    pub(super) fn forward_all(layers: &[Arc<Self>], x: &Tensor, cx: &mut Context) -> Result<Vec<Tensor>> {
        let is_low_rank = |layer: &Arc<Self>| {
            Attached::from_context(cx, &layer.path).iter().all(|(delta, _)| delta.factors().is_some())
        };
        if !cx.compute().kind.merges_nodes() || x.rank() != 2 || !layers.iter().all(is_low_rank) {
            return layers.iter().enumerate().map(|(index, layer)| cx.run(index, &**layer, x)).collect();
        }
        // Each layer is still entered as its own node, since its dropout masks depend on that.
        let projection = |(index, layer): (usize, &Arc<Self>)| {
            cx.enter(index, 0, Vec::new(), |cx| layer.projection(x, &Attached::from_context(cx, &layer.path), cx))
        };
        let projections = layers.iter().enumerate().map(projection).collect::<Result<_>>()?;
        cx.tape.linears(x, projections)
    }

    /// The layer as an operation of the tape, with those of `deltas` that are low-rank terms.
    fn projection(&self, x: &Tensor, deltas: &[ActiveDelta], cx: &mut Context) -> Result<Projection> {
        if x.dim(1)? != self.widths().0 {
            bail!("{} takes a width of {}, but got {}", self.describe().name(), self.widths().0, x.dim(1)?);
        }
        let weight = Some(self.weight.matrix()?);
        let bias = self.bias.as_ref().map(Parameter::operand).transpose()?;
        let terms = deltas.iter().filter_map(|(delta, strength)| Some(delta.factors()?.term(x, *strength, cx)));
        Ok(Projection { weight, bias, terms: terms.collect::<Result<_>>()? })
    }

    /// The forward pass for `x: [tokens, input]`, adapters included.
    fn forward_rows(&self, x: &Tensor, cx: &mut Context) -> Result<Tensor> {
        let deltas = Attached::from_context(cx, &self.path);
        let is_low_rank = deltas.iter().all(|(delta, _)| delta.factors().is_some());
        let (as_terms, afterwards) = if is_low_rank { (&deltas[..], &[][..]) } else { (&[][..], &deltas[..]) };
        let projection = self.projection(x, as_terms, cx)?;
        let base = cx.tape.linears(x, vec![projection])?.remove(0);
        Site { x, base: &base, weight: &self.weight, bias: self.bias.as_ref() }.adapt(afterwards, cx)
    }
}

impl Module for Linear {
    fn forward(&self, x: &Tensor, cx: &mut Context) -> Result<Tensor> {
        as_rows(x, |x| self.forward_rows(x, cx))
    }

    fn describe(&self) -> Description {
        let (input, output) = self.widths();
        Description::new(NodeKind::Linear.identifier())
            .path(&self.path)
            .widths(input, output)
            .with_saved_activations(input)
            .detail(if self.bias.is_some() { "bias" } else { "" })
            .with_operation(Operation::Linear { has_bias: self.bias.is_some() })
    }

    fn parameters(&self) -> Vec<Parameter> {
        std::iter::once(self.weight.clone()).chain(self.bias.clone()).collect()
    }
}
