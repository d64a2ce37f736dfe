//! The linear layer, which is where most adapters attach.
//!
//! If all of a layer's adapters are low-rank, they are computed in the same tape operation as the base matmul.
//! Otherwise the base output is computed first, and each adapter adds its difference to it.

use std::sync::Arc;

use candle_core::Tensor;

use super::{
    Attached, TargetKind, TargetModule,
    adapter_hook::{ActiveDelta, weight_in_use},
    flatten::as_rows,
};
use crate::{
    error::{Result, bail},
    graph::{Context, Description, Init, Module, NodeKind, Operation, Parameter, hash_of},
    ops::Projection,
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

impl Linear {
    /// With a bias. Both start uniform in ±1/√`input`.
    pub fn new(path: impl Into<String>, input: usize, output: usize) -> Self {
        Self::starting(path, input, output, Init::Uniform((input as f32).sqrt().recip()))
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
        Self { bias: self.bias.filter(|_| bias), ..self }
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

    /// The input and output widths.
    pub(crate) fn widths(&self) -> (usize, usize) {
        (self.weight.shape()[1], self.weight.shape()[0])
    }

    /// Applies the running node's first children, which are these layers, to the same `x`.
    ///
    /// On a GPU and in generation they are one operation, unless an adapter needs a layer's own output, as DoRA does.
    pub(super) fn forward_all(layers: &[Arc<Self>], x: &Tensor, cx: &mut Context) -> Result<Vec<Tensor>> {
        let is_low_rank = |layer: &Arc<Self>| are_low_rank(&Attached::from_context(cx, &layer.path));
        if !cx.merges_projections() || x.rank() != 2 || !layers.iter().all(is_low_rank) {
            return layers.iter().enumerate().map(|(index, layer)| cx.run(index, &**layer, x)).collect();
        }
        // Each layer is still entered as its own node, since its dropout masks depend on that.
        let projection = |(index, layer): (usize, &Arc<Self>)| {
            cx.enter(index, 0, Vec::new(), |cx| {
                layer.projection(x, &layer.weight, &Attached::from_context(cx, &layer.path), cx)
            })
        };
        let projections = layers.iter().enumerate().map(projection).collect::<Result<_>>()?;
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
        if x.dim(1)? != self.widths().0 {
            bail!("{} takes a width of {}, but got {}", self.describe().name(), self.widths().0, x.dim(1)?);
        }
        let weight = Some(weight.matrix()?);
        let bias = self.bias.as_ref().map(Parameter::operand).transpose()?;
        let terms = deltas.iter().filter_map(|(delta, strength)| Some(delta.factors()?.term(x, *strength, cx)));
        Ok(Projection { weight, bias, terms: terms.collect::<Result<_>>()? })
    }

    /// The forward pass for `x: [tokens, input]`, adapters included.
    fn forward_rows(&self, x: &Tensor, cx: &mut Context) -> Result<Tensor> {
        let mut deltas = Attached::from_context(cx, &self.path);
        let weight = weight_in_use(&self.weight, &mut deltas);
        let (as_terms, afterwards) =
            if are_low_rank(&deltas) { (&deltas[..], &[][..]) } else { (&[][..], &deltas[..]) };
        let projection = self.projection(x, &weight, as_terms, cx)?;
        let base = cx.tape.linears(x, vec![projection])?.remove(0);
        TargetModule { kind: TargetKind::Linear, x, base: &base, weight: &self.weight, bias: self.bias.as_ref() }
            .adapt(afterwards, cx)
    }
}

/// Whether every delta can be computed in the same operation as the base matmul.
fn are_low_rank(deltas: &[ActiveDelta]) -> bool {
    deltas.iter().all(|(delta, _)| delta.factors().is_some())
}

impl Module for Linear {
    fn forward(&self, x: &Tensor, cx: &mut Context) -> Result<Tensor> {
        // The input is far smaller than the logits, and scaling it comes to the same.
        let x = self.scale.map_or(Ok(x.clone()), |scale| cx.tape.scale(x, scale))?;
        let y = as_rows(&x, |x| self.forward_rows(x, cx))?;
        self.soft_cap.map_or(Ok(y.clone()), |cap| cx.tape.soft_cap(&y, cap))
    }

    fn describe(&self) -> Description {
        let (input, output) = self.widths();
        let details = [
            self.bias.as_ref().map(|_| "bias".into()),
            self.is_router.then(|| "router".into()),
            self.scale.map(|scale| format!("logits times {scale}")),
            self.soft_cap.map(|cap| format!("logits soft-capped at {cap}")),
        ];
        let options =
            self.scale.or(self.soft_cap).map(|_| hash_of([self.scale, self.soft_cap].map(Option::unwrap_or_default)));
        Description::new(NodeKind::Linear.identifier())
            .path(&self.path)
            .widths(input, output)
            .with_saved_activations(input)
            .detail(details.into_iter().flatten().collect::<Vec<_>>().join(", "))
            .with_operation(Operation::Linear { options })
    }

    fn parameters(&self) -> Vec<Parameter> {
        std::iter::once(self.weight.clone()).chain(self.bias.clone()).collect()
    }
}
