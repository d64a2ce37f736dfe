//! Linear layers with their low-rank adapters, as one operation for all the layers that share an input.
//!
//! The base product and the adapters' terms are summed by the matrix products themselves, so no output is passed over
//! a second time. The backward pass does the same for the input's gradient.

use std::sync::Arc;

use candle_core::{DType, Tensor};

use super::{
    gradients::{Gradients, Slot},
    tape::{ActivationInputs, Tape, TapeError},
};
use crate::{
    Backend, Mask, Matrix,
    lora::{LoraExpansion, LoraGradient, LoraProjection, LoraTerm},
};

/// One term `scale · dropout(x)·Aᵀ·Bᵀ`, with `a: [rank, in]` and `b: [out, rank]` in f32.
pub struct LowRank {
    pub a: Tensor,
    pub b: Tensor,
    pub scale: f32,
    pub mask: Option<Mask>,
}

/// y = x·Wᵀ + bias + Σ terms, with `weight: [out, in]` and an f32 bias. Any part may be absent, but not all.
pub struct Projection {
    pub weight: Option<Matrix>,
    pub bias: Option<Tensor>,
    pub terms: Vec<LowRank>,
}

/// A projection's plain values, and the slots for their gradients.
struct Layer {
    weight: Option<Matrix>,
    to_weight: Slot,
    bias: Option<Tensor>,
    to_bias: Slot,
    terms: Vec<Term>,
}

struct Term {
    /// `[in, rank]`
    a_transposed: Tensor,
    b: Tensor,
    scale: f32,
    mask: Option<Mask>,
    to_a: Slot,
    to_b: Slot,
}

/// The layers' input, as the backward pass gets it.
enum SavedInput {
    Kept(Tensor),
    Recomputed(ActivationInputs),
}

/// What the backward pass needs.
struct Saved {
    backend: Arc<dyn Backend>,
    layers: Vec<Layer>,
    /// For each layer and term, u = scale · dropout(x)·Aᵀ: `[tokens, rank]`.
    projected: Vec<Vec<Tensor>>,
    /// `None` if no gradient needs it.
    x: Option<SavedInput>,
    to_x: Slot,
}

impl Layer {
    fn reads_input(&self) -> bool {
        self.to_weight.wanted() || self.terms.iter().any(|term| term.to_a.wanted())
    }

    fn is_trained(&self) -> bool {
        self.reads_input() || self.to_bias.wanted() || self.terms.iter().any(|term| term.to_b.wanted())
    }
}

impl<E: TapeError> Tape<E> {
    /// One [`Projection`] of `x: [tokens, in]`, given by its parts.
    pub fn linear(
        &mut self,
        x: &Tensor,
        weight: Option<&Matrix>,
        bias: Option<&Tensor>,
        terms: Vec<LowRank>,
    ) -> Result<Tensor, E> {
        let projection = Projection { weight: weight.cloned(), bias: bias.cloned(), terms };
        Ok(self.linears(x, vec![projection])?.remove(0))
    }

    /// Several projections of the same `x: [tokens, in]`.
    pub fn linears(&mut self, x: &Tensor, projections: Vec<Projection>) -> Result<Vec<Tensor>, E> {
        let backend = self.backend.clone();
        let recomputable = self.recomputable.clone().filter(|(id, _)| *id == x.id());
        let (x, to_x) = self.input(x);
        let layers = projections.into_iter().map(|projection| self.layer(projection));
        let layers = layers.collect::<candle_core::Result<Vec<_>>>()?;
        let (projected, results) = forward(&*backend, &x, &layers)?;

        let wanted: Vec<_> = layers.iter().map(|layer| to_x.wanted() || layer.is_trained()).collect();
        let x = recomputable.map_or(SavedInput::Kept(x), |(_, inputs)| SavedInput::Recomputed(inputs));
        let x = layers.iter().any(Layer::reads_input).then_some(x);
        let saved = Saved { backend, layers, projected, x, to_x };
        self.outputs(results.into_iter().zip(wanted), move |found, gradients| saved.backward(&found, gradients))
    }

    fn layer(&mut self, Projection { weight, bias, terms }: Projection) -> candle_core::Result<Layer> {
        let mut slot = |tensor: Option<&Tensor>| tensor.map_or(Slot(None), |tensor| self.input(tensor).1);
        let to_weight = slot(weight.as_ref().and_then(Matrix::trained));
        let to_bias = slot(bias.as_ref());
        let term = |LowRank { a, b, scale, mask }| {
            let ((a, to_a), (b, to_b)) = (self.input(&a), self.input(&b));
            Ok(Term { a_transposed: a.contiguous()?.t()?, b: b.contiguous()?, scale, mask, to_a, to_b })
        };
        let terms = terms.into_iter().map(term).collect::<candle_core::Result<_>>()?;
        Ok(Layer { weight, to_weight, bias: bias.map(|bias| bias.detach()), to_bias, terms })
    }

    /// y = x ⊙ factors, for `x: [tokens, width]` and `factors: [width]` in f32.
    pub fn scale_columns(&mut self, x: &Tensor, factors: &Tensor) -> Result<Tensor, E> {
        let (x, to_x) = self.input(x);
        let (factors, to_factors) = self.input(factors);
        let factors = factors.to_dtype(x.dtype())?;
        self.output(x.broadcast_mul(&factors)?, to_x.wanted() || to_factors.wanted(), move |dy, gradients| {
            gradients.add_column_sums(to_factors, || &x * &dy)?;
            Ok(gradients.add(to_x, || dy.broadcast_mul(&factors))?)
        })
    }
}

/// Each term's u by layer, and each layer's result.
fn forward(
    backend: &dyn Backend,
    x: &Tensor,
    layers: &[Layer],
) -> candle_core::Result<(Vec<Vec<Tensor>>, Vec<Tensor>)> {
    let jobs = layers.iter().flat_map(|layer| &layer.terms).map(|term| LoraProjection {
        x,
        mask: term.mask.as_ref(),
        factor: &term.a_transposed,
        scale: term.scale,
    });
    let mut all = backend.lora_project(&jobs.collect::<Vec<_>>())?.into_iter();
    let projected: Vec<Vec<_>> = layers.iter().map(|layer| all.by_ref().take(layer.terms.len()).collect()).collect();

    let jobs = layers.iter().zip(&projected).map(|(layer, projected)| {
        let products = layer.weight.iter().map(|weight| Ok((x, weight.t()?))).collect::<candle_core::Result<_>>()?;
        let terms = layer.terms.iter().zip(projected).map(|(term, u)| LoraTerm { u, factor: &term.b, mask: None });
        Ok(LoraExpansion { bias: layer.bias.as_ref(), products, terms: terms.collect() })
    });
    let results = backend.lora_expand(x.dim(0)?, x.dtype(), &jobs.collect::<candle_core::Result<Vec<_>>>()?)?;
    Ok((projected, results))
}

/// A term whose layer has a gradient.
struct Reached<'a> {
    term: &'a Term,
    u: &'a Tensor,
    dy: &'a Tensor,
}

impl Saved {
    /// du = scale · dy·B; dB = dyᵀ·u; dA = duᵀ·dropout(x); dW = dyᵀ·x; dx = Σ dropout(du·A) + Σ dy·W.
    fn backward(self, found: &[Option<Tensor>], gradients: &mut Gradients) -> candle_core::Result<()> {
        let Self { backend, layers, projected, x, to_x } = self;
        let reached = || layers.iter().zip(&projected).zip(found).filter_map(|(layer, dy)| Some((layer, dy.as_ref()?)));
        let terms: Vec<_> = reached()
            .flat_map(|((layer, projected), dy)| {
                layer.terms.iter().zip(projected).map(move |(term, u)| Reached { term, u, dy })
            })
            .collect();
        let jobs = terms.iter().map(|Reached { term, dy, .. }| LoraProjection {
            x: dy,
            mask: None,
            factor: &term.b,
            scale: term.scale,
        });
        let du = backend.lora_project(&jobs.collect::<Vec<_>>())?;

        let x = match x {
            Some(SavedInput::Kept(x)) => Some(x),
            Some(SavedInput::Recomputed(inputs)) => Some(inputs.compute(&*backend)?),
            None => None,
        };
        factor_gradients(&terms, &du, x.as_ref(), gradients)?;
        for ((layer, _), dy) in reached() {
            if let Some(x) = &x {
                let dw = || backend.matmul(&dy.t()?, &x.into(), 1.0, None)?.to_dtype(DType::F32);
                gradients.add(layer.to_weight, dw)?;
            }
            gradients.add_column_sums(layer.to_bias, || Ok(dy.clone()))?;
        }
        // The input's memory is freed before its gradient takes as much again.
        drop(x);
        let products: Vec<_> = reached().filter_map(|((layer, _), dy)| Some((dy, layer.weight.clone()?))).collect();
        // A layer that is only a bias does not depend on its input.
        let Some(like) = du.first().or(products.first().map(|(dy, _)| *dy)) else { return Ok(()) };
        let terms = terms.iter().zip(&du).map(|(Reached { term, .. }, u)| LoraTerm {
            u,
            factor: &term.a_transposed,
            mask: term.mask.as_ref(),
        });
        let job = LoraExpansion { bias: None, products, terms: terms.collect() };
        gradients.add(to_x, || Ok(backend.lora_expand(like.dim(0)?, like.dtype(), &[job])?.remove(0)))
    }
}

/// Adds dA and dB of each term: straight into the factor's buffer if it has one, and otherwise by way of zeros.
fn factor_gradients(
    terms: &[Reached],
    du: &[Tensor],
    x: Option<&Tensor>,
    gradients: &mut Gradients,
) -> candle_core::Result<()> {
    let mut unbuffered = Vec::new();
    let mut sum_for = |slot: Slot, factor: &Tensor| {
        gradients
            .buffer(slot)
            .map_or_else(|| factor.zeros_like().inspect(|sum| unbuffered.push((slot, sum.clone()))), Ok)
    };
    let mut jobs = Vec::new();
    for (Reached { term, u, dy }, du) in terms.iter().zip(du) {
        if let Some(x) = x.filter(|_| term.to_a.wanted()) {
            let sum = sum_for(term.to_a, &term.a_transposed.t()?)?.t()?;
            jobs.push(LoraGradient { x, mask: term.mask.as_ref(), u: du, sum });
        }
        if term.to_b.wanted() {
            jobs.push(LoraGradient { x: dy, mask: None, u, sum: sum_for(term.to_b, &term.b)? });
        }
    }
    gradients.backend.lora_gradients(&jobs)?;
    unbuffered.into_iter().try_for_each(|(slot, sum)| gradients.add(slot, || Ok(sum)))
}
