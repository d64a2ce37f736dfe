//! A mixture of experts, in which a router sends each token to a few of many gated MLPs.
//!
//! The experts' weights are two tensors with a matrix for each expert, as in transformers. Each of the two is a child
//! module, so adapters attach to it by its path. An expert computes only the tokens that are routed to it.

use std::sync::Arc;

use candle_core::Tensor;

use super::{Attached, Norm};
use crate::{
    error::{Result, bail},
    graph::{Context, Description, Init, Module, Operation, Parameter, hash_of},
    ops::{ExpertProjection, Glu, Routing, TopK},
    random::Key,
};

/// One linear layer for each expert. Its weight is `[experts, out, in]`, and has the module's own path as its name.
pub struct ExpertLinear {
    weight: Parameter,
    /// `[experts, out]`
    bias: Option<Parameter>,
}

impl ExpertLinear {
    pub fn new(path: String, shape: [usize; 3], has_bias: bool) -> Self {
        let bias = has_bias.then(|| Parameter::new(format!("{path}_bias"), &shape[..2], Init::Constant(0.0)));
        Self { weight: Parameter::new(path, &shape, Init::Constant(0.0)), bias }
    }

    /// From `[slots, in]` to `[slots, out]`. Its adapters are plain LoRA, and have no dropout, as in PEFT.
    fn project(&self, x: &Tensor, routing: &Routing, cx: &mut Context) -> Result<Tensor> {
        let deltas = Attached::from_context(cx, self.weight.name());
        let terms = deltas.iter().filter_map(|(delta, strength)| Some((delta.factors()?, strength.scale)));
        let terms = terms
            .map(|(factors, scale)| Ok((factors.a.operand()?, factors.b.operand()?, scale)))
            .collect::<Result<_>>()?;
        let bias = self.bias.as_ref().map(Parameter::operand).transpose()?;
        let y = cx.tape.expert_linear(x, ExpertProjection { weight: self.weight.matrix()?, bias, terms }, routing)?;
        deltas.iter().filter_map(|(delta, _)| delta.factors_by_token()).try_fold(y, |y, (factors, scales)| {
            let scales = cx.compute().backend.select_rows(scales, &routing.tokens.rows)?;
            let scaled = cx.tape.multiply(x, &scales)?;
            cx.tape.add_expert_term(y, &scaled, [factors.a.operand()?, factors.b.operand()?], routing)
        })
    }
}

impl Module for ExpertLinear {
    fn forward(&self, _: &Tensor, _: &mut Context) -> Result<Tensor> {
        bail!("{} runs only behind its router", self.describe().name())
    }

    fn describe(&self) -> Description {
        let shape = self.weight.shape();
        Description::new("ExpertLinear")
            .path(self.weight.name())
            .detail(format!("{} experts", shape[0]))
            .widths(shape[2], shape[1])
            .with_operation(Operation::Named("ExpertLinear", Key::default()))
    }

    fn parameters(&self) -> Vec<Parameter> {
        std::iter::once(self.weight.clone()).chain(self.bias.clone()).collect()
    }
}

/// y = Σ weightₑ · downₑ(glu(gate_upₑ(x))) over a token's chosen experts. The weights are a softmax of the router's
/// logits.
pub struct Experts {
    pub path: String,
    /// It gives the logits.
    pub router: Arc<dyn Module>,
    /// How many experts each token is sent to: the k of top-k routing.
    pub per_token: usize,
    /// Whether the softmax is over the chosen experts only.
    pub is_normalized: bool,
    /// A factor on each expert's weight.
    pub scales: Option<Parameter>,
    pub gate_up: Arc<ExpertLinear>,
    pub glu: Glu,
    pub down: Arc<ExpertLinear>,
    /// A norm of the experts' input, which the router does not see.
    pub norm: Option<Arc<Norm>>,
}

impl Module for Experts {
    fn forward(&self, x: &Tensor, cx: &mut Context) -> Result<Tensor> {
        let logits = cx.run(0, &*self.router, x)?;
        let scales = self.scales.as_ref().map(Parameter::operand).transpose()?;
        let (routing, weights) =
            cx.tape.route(&logits, TopK { count: self.per_token, is_normalized: self.is_normalized, scales })?;
        cx.expert_offsets.push(routing.offsets.clone());
        let x = self.norm.as_ref().map_or(Ok(x.clone()), |norm| cx.run(3, &**norm, x))?;
        let slots = cx.tape.gather(&x, &routing.tokens)?;
        let both = cx.enter(1, 0, Vec::new(), |cx| self.gate_up.project(&slots, &routing, cx))?;
        drop(slots);
        let hidden = cx.tape.glu(self.glu, &both)?;
        // Whatever the routing weights multiply is saved for their gradient. Without a bias they can be applied before
        // the down projection, whose input is usually narrower than its output.
        let is_weighted_early = self.down.bias.is_none();
        let hidden = if is_weighted_early { cx.tape.multiply(&hidden, &weights)? } else { hidden };
        let y = cx.enter(2, 0, Vec::new(), |cx| self.down.project(&hidden, &routing, cx))?;
        let y = if is_weighted_early { y } else { cx.tape.multiply(&y, &weights)? };
        cx.tape.scatter_sum(&y, &routing.tokens)
    }

    fn describe(&self) -> Description {
        let &[count, width, inner] = self.down.weight.shape() else { return Description::new("Experts") };
        let counts = [self.per_token as f32, self.is_normalized.into()];
        let settings = match self.glu {
            Glu::Halves(activation) => hash_of(counts).named(activation.name()),
            Glu::Clamped { alpha, limit } => hash_of(counts.into_iter().chain([alpha, limit])),
        };
        let weighted = if self.down.bias.is_none() { inner } else { width };
        Description::new("Experts")
            .path(&self.path)
            .detail(format!("each token uses {} of {count}", self.per_token))
            .widths(width, width)
            .with_saved_activations(width + count + self.per_token * (2 * inner + weighted))
            .with_operation(Operation::Named("Experts", settings))
    }

    fn children(&self) -> Vec<Arc<dyn Module>> {
        let norm = self.norm.iter().map(|norm| norm.clone() as Arc<dyn Module>);
        [self.router.clone(), self.gate_up.clone(), self.down.clone()].into_iter().chain(norm).collect()
    }

    fn parameters(&self) -> Vec<Parameter> {
        self.scales.iter().cloned().collect()
    }
}
