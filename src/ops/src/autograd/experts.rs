//! Routing, and the experts' linear layers with their low-rank adapters, on the tape.
//!
//! As `tape.rs` explains, `to_x` is the slot for the gradient of an input `x`, and `dy` is the gradient of a result. In
//! shapes and in the routing, a slot is something else: one token's visit to one expert, as in `crate::experts`.

use std::sync::Arc;

use candle_core::{Context, Tensor};

use super::{
    gradients::{Gradients, Slot},
    tape::{Tape, TapeError},
};
use crate::{
    Backend, Matrix, Routing, TopK,
    direction::Direction,
    experts::{ExpertLayout, ExpertProduct, ExpertTerm},
};

const NO_RESULT: &str = "the experts' product gave no result";

/// y = x·Wₑᵀ + biasₑ + Σ scale · x·Aₑᵀ·Bₑᵀ for each slot and its expert e. The weight and the bias are frozen.
pub struct ExpertProjection {
    /// `[experts · out, in]`
    pub weight: Matrix,
    /// `[experts, out]` in f32.
    pub bias: Option<Tensor>,
    /// Each is A as `[experts · rank, in]`, B as `[out, rank · experts]`, and a scale.
    pub terms: Vec<(Tensor, Tensor, f32)>,
}

/// A term's plain factors, and the slots for their gradients.
struct Term {
    a: Tensor,
    b: Tensor,
    scale: f32,
    to_a: Slot,
    to_b: Slot,
}

/// What the backward pass of the experts' linear layer needs.
struct Saved {
    backend: Arc<dyn Backend>,
    routing: Routing,
    weight: Matrix,
    terms: Vec<Term>,
    /// Each term's u = scale · x·Aᵀ, `[slots, rank]`.
    projected: Vec<Tensor>,
    /// Only an adapter's gradient needs the input.
    x: Option<Tensor>,
    to_x: Slot,
}

fn factors_of(terms: &[Term]) -> Vec<ExpertTerm<'_>> {
    terms.iter().map(|term| ExpertTerm { a: &term.a, b: &term.b, scale: term.scale }).collect()
}

impl<E: TapeError> Tape<E> {
    /// Chooses each token's experts by `logits: [tokens, experts]`, and gives each slot's weight as `[slots, 1]`. The
    /// gradient reaches the logits through those weights.
    pub fn route(&mut self, logits: &Tensor, top_k: TopK) -> Result<(Routing, Tensor), E> {
        let backend = self.backend.clone();
        let (logits, to_logits) = self.input(logits);
        let (routing, weights) = backend.route(&logits, &top_k)?;

        let saved = routing.clone();
        let weights = self.output(weights, to_logits.wanted(), move |dy, gradients| {
            Ok(gradients.add(to_logits, || backend.route_backward(&logits, &top_k, &saved, &dy))?)
        })?;
        Ok((routing, weights))
    }

    /// `accumulator + x·Aₑᵀ·Bₑᵀ`, with the factors as in [`ExpertProjection`]. It has no backward pass.
    pub fn add_expert_term(
        &self,
        accumulator: Tensor,
        x: &Tensor,
        [a, b]: [Tensor; 2],
        routing: &Routing,
    ) -> Result<Tensor, E> {
        let term = ExpertTerm { a: &a.detach().contiguous()?, b: &b.detach().contiguous()?, scale: 1.0 };
        let job = ExpertProduct {
            x: &x.detach(),
            weights: None,
            bias: None,
            terms: vec![term],
            direction: Direction::Forward,
        };
        let output = self.backend.expert_product(&job, routing, Some(accumulator))?;
        Ok(output.y.context(NO_RESULT)?)
    }

    /// The projection of `x: [slots, in]`.
    pub fn expert_linear(&mut self, x: &Tensor, projection: ExpertProjection, routing: &Routing) -> Result<Tensor, E> {
        let backend = self.backend.clone();
        let (x, to_x) = self.input(x);
        let mut terms = Vec::new();
        for (a, b, scale) in projection.terms {
            let (a, to_a) = self.input(&a);
            let (b, to_b) = self.input(&b);
            terms.push(Term { a: a.contiguous()?, b: b.contiguous()?, scale, to_a, to_b });
        }

        let weight = projection.weight;
        let job = ExpertProduct {
            x: &x,
            weights: Some(&weight),
            bias: projection.bias.as_ref(),
            terms: factors_of(&terms),
            direction: Direction::Forward,
        };
        // `None` means that there is no accumulator to add the product to.
        let forward = backend.expert_product(&job, routing, None)?;
        let y = forward.y.context(NO_RESULT)?;

        let wanted = to_x.wanted() || terms.iter().any(|term| term.to_a.wanted() || term.to_b.wanted());
        let x = if terms.is_empty() { None } else { Some(x) };
        let saved = Saved { backend, routing: routing.clone(), weight, terms, projected: forward.projected, x, to_x };
        self.output(y, wanted, move |dy, gradients| Ok(saved.backward(&dy, gradients)?))
    }
}

impl Saved {
    /// For each expert, with u = scale · x·Aᵀ: du = scale · dy·B; dB = dyᵀ·u; dA = duᵀ·x; dx = dy·W + du·A.
    fn backward(self, dy: &Tensor, gradients: &mut Gradients) -> candle_core::Result<()> {
        let Self { backend, routing, weight, terms, projected, x, to_x } = self;
        // The backward product gives each term's du as `projected`, and dx as `y` only if it is given the weights.
        let weights = if to_x.wanted() { Some(&weight) } else { None };
        let job =
            ExpertProduct { x: dy, weights, bias: None, terms: factors_of(&terms), direction: Direction::Backward };
        let backward = backend.expert_product(&job, &routing, None)?;

        // Each gradient has its factor's layout: the experts are interleaved in B's columns, and stacked in A's rows.
        for ((term, u), du) in terms.iter().zip(&projected).zip(&backward.projected) {
            gradients.add_in_place(term.to_b, &term.b, |sum| {
                backend.add_grouped_gradient(sum, dy, u, &routing, ExpertLayout::Interleaved)
            })?;
            gradients.add_in_place(term.to_a, &term.a, |sum| {
                let x = x.as_ref().context("the experts' input was not kept")?;
                backend.add_grouped_gradient(sum, du, x, &routing, ExpertLayout::Stacked)
            })?;
        }
        gradients.add(to_x, || backward.y.context(NO_RESULT))
    }
}
