//! A mixture of experts, in which a router sends each token to a few of many gated MLPs.
//!
//! The experts' weights are two tensors with a matrix for each expert, as in transformers. Each of the two is a child
//! module, so adapters attach to it by its path. An expert computes only the tokens that are routed to it.
//! A *slot* is one token at one of its experts.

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

    fn experts(&self) -> usize {
        self.weight.shape()[0]
    }

    fn output_width(&self) -> usize {
        self.weight.shape()[1]
    }

    fn input_width(&self) -> usize {
        self.weight.shape()[2]
    }

    /// From `[slots, in]` to `[slots, out]`. Its adapters are plain LoRA, and have no dropout, as in PEFT.
    fn project(&self, x: &Tensor, routing: &Routing, cx: &mut Context) -> Result<Tensor> {
        let deltas = Attached::from_context(cx, self.weight.name());

        // A delta with one scale for all tokens gives its `factors`, and is computed in the same pass as the weight.
        let mut terms = Vec::new();
        for active in &deltas {
            if let Some(factors) = active.delta.factors() {
                terms.push((factors.a.operand()?, factors.b.operand()?, active.scaling.scale));
            }
        }
        let bias = self.bias.as_ref().map(Parameter::operand).transpose()?;
        let projection = ExpertProjection { weight: self.weight.matrix()?, bias, terms };
        let mut y = cx.tape.expert_linear(x, projection, routing)?;

        // A delta whose scale differs from token to token is added by itself.
        for active in &deltas {
            let Some((factors, token_scales)) = active.delta.factors_by_token() else {
                continue;
            };
            let slot_scales = cx.compute().backend.select_rows(token_scales, &routing.tokens.rows)?;
            let scaled = cx.tape.multiply(x, &slot_scales)?;
            y = cx.tape.add_expert_term(y, &scaled, [factors.a.operand()?, factors.b.operand()?], routing)?;
        }
        Ok(y)
    }
}

impl Module for ExpertLinear {
    fn forward(&self, _: &Tensor, _: &mut Context) -> Result<Tensor> {
        bail!("{} runs only behind its router", self.describe().name())
    }

    fn describe(&self) -> Description {
        Description::new("ExpertLinear")
            .path(self.weight.name())
            .detail(format!("{} experts", self.experts()))
            .widths(self.input_width(), self.output_width())
            .with_operation(Operation::Named("ExpertLinear", Key::default()))
    }

    fn parameters(&self) -> Vec<Parameter> {
        let mut parameters = vec![self.weight.clone()];
        if let Some(bias) = &self.bias {
            parameters.push(bias.clone());
        }
        parameters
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

impl Experts {
    // The indices of its children.
    const ROUTER: usize = 0;
    const GATE_UP: usize = 1;
    const DOWN: usize = 2;
    const NORM: usize = 3;

    /// Whether the routing weights multiply the down projection's input, and not its output.
    ///
    /// Whatever they multiply is saved for their gradient, and that input is usually the narrower. With a bias, they
    /// must come after the projection.
    fn is_weighted_early(&self) -> bool {
        self.down.bias.is_none()
    }

    fn settings_hash(&self) -> Key {
        let per_token = self.per_token as f32;
        let is_normalized = f32::from(self.is_normalized);
        match self.glu {
            Glu::Halves(activation) => hash_of([per_token, is_normalized]).named(activation.name()),
            Glu::Clamped { alpha, limit } => hash_of([per_token, is_normalized, alpha, limit]),
        }
    }
}

impl Module for Experts {
    fn forward(&self, x: &Tensor, cx: &mut Context) -> Result<Tensor> {
        let logits = cx.run(Self::ROUTER, &*self.router, x)?;
        let scales = self.scales.as_ref().map(Parameter::operand).transpose()?;
        let top_k = TopK { count: self.per_token, is_normalized: self.is_normalized, scales };
        let (routing, weights) = cx.tape.route(&logits, top_k)?;
        // From these, training reports how many tokens each expert got.
        cx.expert_offsets.push(routing.offsets.clone());

        let input = match &self.norm {
            Some(norm) => cx.run(Self::NORM, &**norm, x)?,
            None => x.clone(),
        };
        // Each token has `per_token` rows here.
        let slots = cx.tape.gather(&input, &routing.tokens)?;
        let gate_and_up = cx.enter_child(Self::GATE_UP, |cx| self.gate_up.project(&slots, &routing, cx))?;
        drop(slots);

        let mut hidden = cx.tape.glu(self.glu, &gate_and_up)?;
        if self.is_weighted_early() {
            hidden = cx.tape.multiply(&hidden, &weights)?;
        }
        let mut y = cx.enter_child(Self::DOWN, |cx| self.down.project(&hidden, &routing, cx))?;
        if !self.is_weighted_early() {
            y = cx.tape.multiply(&y, &weights)?;
        }

        cx.tape.scatter_sum(&y, &routing.tokens)
    }

    fn describe(&self) -> Description {
        let expert_count = self.down.experts();
        let width = self.down.output_width();
        let inner = self.down.input_width();
        let weighted_width = if self.is_weighted_early() { inner } else { width };
        // It saves its input and the logits, and for each slot the gate, the up and what the routing weight multiplies.
        let saved_activations = width + expert_count + self.per_token * (2 * inner + weighted_width);

        Description::new("Experts")
            .path(&self.path)
            .detail(format!("each token uses {} of {expert_count}", self.per_token))
            .widths(width, width)
            .with_saved_activations(saved_activations)
            .with_operation(Operation::Named("Experts", self.settings_hash()))
    }

    fn children(&self) -> Vec<Arc<dyn Module>> {
        let mut children: Vec<Arc<dyn Module>> = vec![self.router.clone(), self.gate_up.clone(), self.down.clone()];
        if let Some(norm) = &self.norm {
            children.push(norm.clone());
        }
        children
    }

    fn parameters(&self) -> Vec<Parameter> {
        self.scales.as_slice().to_vec()
    }
}
