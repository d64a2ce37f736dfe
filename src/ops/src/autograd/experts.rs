//! Routing, and the experts' linear layers with their low-rank adapters, on the tape.

use candle_core::Tensor;

use super::tape::{Tape, TapeError};
use crate::{
    Matrix, Routing, TopK,
    direction::Direction::{self, Backward, Forward},
    experts::{
        ExpertLayout::{self, Interleaved, Stacked},
        GroupedMatmul,
    },
};

/// y = x·Wₑᵀ + biasₑ + Σ scale · x·Aₑᵀ·Bₑᵀ for each slot and its expert e. The weight and the bias are frozen.
pub struct ExpertProjection {
    /// `[experts · out, in]`
    pub weight: Matrix,
    /// `[experts, out]` in f32.
    pub bias: Option<Tensor>,
    /// Each is A as `[experts · rank, in]`, B as `[out, rank · experts]`, and a scale.
    pub terms: Vec<(Tensor, Tensor, f32)>,
}

/// The operands of a grouped matmul with no bias.
fn grouped<'a>(
    x: &'a Tensor,
    weights: &'a Matrix,
    layout: ExpertLayout,
    direction: Direction,
    scale: f32,
) -> GroupedMatmul<'a> {
    GroupedMatmul { x, weights, layout, direction, bias: None, scale }
}

impl<E: TapeError> Tape<E> {
    /// As [`Backend::route`](crate::Backend::route). The gradient reaches the logits through the weights.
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
        let [a, b] = [a.detach().contiguous()?, b.detach().contiguous()?].map(Matrix::Dense);
        let u = self.backend.grouped_matmul(&grouped(&x.detach(), &a, Stacked, Forward, 1.0), routing, None)?;
        Ok(self.backend.grouped_matmul(&grouped(&u, &b, Interleaved, Forward, 1.0), routing, Some(accumulator))?)
    }

    /// The projection of `x: [slots, in]`. With u = scale · x·Aᵀ, its backward pass for each expert is
    /// du = scale · dy·B; dB = dyᵀ·u; dA = duᵀ·x; dx = dy·W + du·A.
    pub fn expert_linear(&mut self, x: &Tensor, projection: ExpertProjection, routing: &Routing) -> Result<Tensor, E> {
        let (backend, routing) = (self.backend.clone(), routing.clone());
        let ExpertProjection { weight, bias, terms } = projection;
        let (x, to_x) = self.input(x);
        let base = GroupedMatmul { bias: bias.as_ref(), ..grouped(&x, &weight, Stacked, Forward, 1.0) };
        let mut y = backend.grouped_matmul(&base, &routing, None)?;
        let mut saved = Vec::new();
        for (a, b, scale) in terms {
            let [(a, to_a), (b, to_b)] = [a, b].map(|factor| self.input(&factor));
            let [a, b] = [a.contiguous()?, b.contiguous()?].map(Matrix::Dense);
            let u = backend.grouped_matmul(&grouped(&x, &a, Stacked, Forward, scale), &routing, None)?;
            y = backend.grouped_matmul(&grouped(&u, &b, Interleaved, Forward, 1.0), &routing, Some(y))?;
            saved.push((a, b, scale, to_a, to_b, u, x.clone()));
        }
        let wanted = to_x.wanted() || saved.iter().any(|(.., to_a, to_b, _, _)| to_a.wanted() || to_b.wanted());
        self.output(y, wanted, move |dy, gradients| {
            let mut through_adapters = Vec::new();
            for (a, b, scale, to_a, to_b, u, x) in saved {
                let du = backend.grouped_matmul(&grouped(&dy, &b, Interleaved, Backward, scale), &routing, None)?;
                gradients.add(to_b, || backend.grouped_gradient(&dy, &u, &routing, Interleaved))?;
                gradients.add(to_a, || backend.grouped_gradient(&du, &x, &routing, Stacked))?;
                through_adapters.push((du, a));
            }
            Ok(gradients.add(to_x, || {
                let dx = backend.grouped_matmul(&grouped(&dy, &weight, Stacked, Backward, 1.0), &routing, None)?;
                through_adapters.iter().try_fold(dx, |dx, (du, a)| {
                    backend.grouped_matmul(&grouped(du, a, Stacked, Backward, 1.0), &routing, Some(dx))
                })
            })?)
        })
    }
}
