//! Linear layers with their low-rank adapters, as one operation for all the layers that share an input.
//!
//! The base product and the adapters' terms are summed by the matrix products themselves, so no output is passed over
//! a second time. The backward pass does the same for the input's gradient.
//!
//! As `tape.rs` explains, `to_x` is the slot for the gradient of an input `x`, and `dy` is the gradient of a result.
//! `crate::lora` defines the jobs that the backend is given.

use std::sync::Arc;

use candle_core::{DType, Tensor, TensorId};

use super::{
    gradients::{Gradients, Slot},
    tape::{ActivationInputs, Output, Tape, TapeError},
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

/// A [`LowRank`] term's plain values, and the slots for their gradients.
struct Term {
    /// `[in, rank]`
    a_transposed: Tensor,
    /// `[out, rank]`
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
    fn gradients_need_input(&self) -> bool {
        self.to_weight.wanted() || self.terms.iter().any(|term| term.to_a.wanted())
    }

    fn is_trained(&self) -> bool {
        self.gradients_need_input() || self.to_bias.wanted() || self.terms.iter().any(|term| term.to_b.wanted())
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
        let input_id = x.id();
        let (x, to_x) = self.input(x);
        let mut layers = Vec::new();
        for projection in projections {
            layers.push(self.declare_layer(projection)?);
        }

        let projected = project(&*backend, &x, &layers)?;
        let results = expand(&*backend, &x, &layers, &projected)?;

        let mut outputs = Vec::new();
        for (y, layer) in results.into_iter().zip(&layers) {
            outputs.push(Output { y, wanted: to_x.wanted() || layer.is_trained() });
        }
        let x = if layers.iter().any(Layer::gradients_need_input) { Some(self.saved_input(input_id, x)) } else { None };
        let saved = Saved { backend, layers, projected, x, to_x };
        self.outputs(outputs, move |dy_by_layer, gradients| saved.backward(&dy_by_layer, gradients))
    }

    /// An input that is the result of the latest activation function, such as SiLU, is computed again in the backward
    /// pass, which saves memory. Any other is kept.
    fn saved_input(&self, id: TensorId, x: Tensor) -> SavedInput {
        match &self.recomputable {
            Some(activation) if activation.result == id => SavedInput::Recomputed(activation.inputs.clone()),
            _ => SavedInput::Kept(x),
        }
    }

    fn declare_layer(&mut self, projection: Projection) -> candle_core::Result<Layer> {
        let to_weight = self.optional_slot(projection.weight.as_ref().and_then(Matrix::trained));
        let to_bias = self.optional_slot(projection.bias.as_ref());

        let mut terms = Vec::new();
        for LowRank { a, b, scale, mask } in projection.terms {
            let (a, to_a) = self.input(&a);
            let (b, to_b) = self.input(&b);
            terms.push(Term { a_transposed: a.contiguous()?.t()?, b: b.contiguous()?, scale, mask, to_a, to_b });
        }

        let bias = projection.bias.as_ref().map(Tensor::detach);
        Ok(Layer { weight: projection.weight, to_weight, bias, to_bias, terms })
    }

    /// y = x ⊙ factors, for `x: [tokens, width]` and `factors: [width]` in f32.
    pub fn scale_columns(&mut self, x: &Tensor, factors: &Tensor) -> Result<Tensor, E> {
        let (x, to_x) = self.input(x);
        let (factors, to_factors) = self.input(factors);
        let factors = factors.to_dtype(x.dtype())?;
        let y = x.broadcast_mul(&factors)?;

        self.output(y, to_x.wanted() || to_factors.wanted(), move |dy, gradients| {
            gradients.add_column_sums(to_factors, || &x * &dy)?;
            Ok(gradients.add(to_x, || dy.broadcast_mul(&factors))?)
        })
    }
}

/// Each term's u = scale · dropout(x)·Aᵀ, by layer.
fn project(backend: &dyn Backend, x: &Tensor, layers: &[Layer]) -> candle_core::Result<Vec<Vec<Tensor>>> {
    let mut jobs = Vec::new();
    for term in layers.iter().flat_map(|layer| &layer.terms) {
        jobs.push(LoraProjection { x, mask: term.mask.as_ref(), factor: &term.a_transposed, scale: term.scale });
    }

    let mut remaining = backend.lora_project(&jobs)?.into_iter();
    let mut by_layer = Vec::new();
    for layer in layers {
        by_layer.push(remaining.by_ref().take(layer.terms.len()).collect());
    }
    Ok(by_layer)
}

/// Each layer's result: x·Wᵀ + bias + Σ u·Bᵀ.
fn expand(
    backend: &dyn Backend,
    x: &Tensor,
    layers: &[Layer],
    projected: &[Vec<Tensor>],
) -> candle_core::Result<Vec<Tensor>> {
    let mut jobs = Vec::new();
    for (layer, projected) in layers.iter().zip(projected) {
        let mut job = LoraExpansion { bias: layer.bias.as_ref(), products: Vec::new(), terms: Vec::new() };
        if let Some(weight) = &layer.weight {
            job.products.push((x, weight.t()?));
        }
        for (term, u) in layer.terms.iter().zip(projected) {
            job.terms.push(LoraTerm { u, factor: &term.b, mask: None });
        }
        jobs.push(job);
    }
    backend.lora_expand(x.dim(0)?, x.dtype(), &jobs)
}

/// A layer that has a gradient.
struct ReachedLayer<'a> {
    layer: &'a Layer,
    dy: &'a Tensor,
}

/// A term whose layer has a gradient.
struct ReachedTerm<'a> {
    term: &'a Term,
    u: &'a Tensor,
    dy: &'a Tensor,
}

impl Saved {
    /// du = scale · dy·B; dB = dyᵀ·u; dA = duᵀ·dropout(x); dW = dyᵀ·x; dx = Σ dropout(du·A) + Σ dy·W.
    fn backward(self, dy_by_layer: &[Option<Tensor>], gradients: &mut Gradients) -> candle_core::Result<()> {
        let Self { backend, layers, projected, x, to_x } = self;
        let mut reached_layers = Vec::new();
        let mut reached_terms = Vec::new();
        for ((layer, projected), dy) in layers.iter().zip(&projected).zip(dy_by_layer) {
            let Some(dy) = dy else { continue };
            reached_layers.push(ReachedLayer { layer, dy });
            for (term, u) in layer.terms.iter().zip(projected) {
                reached_terms.push(ReachedTerm { term, u, dy });
            }
        }

        let mut jobs = Vec::new();
        for ReachedTerm { term, dy, .. } in &reached_terms {
            jobs.push(LoraProjection { x: dy, mask: None, factor: &term.b, scale: term.scale });
        }
        let du = backend.lora_project(&jobs)?;

        let x = match x {
            Some(SavedInput::Kept(x)) => Some(x),
            Some(SavedInput::Recomputed(inputs)) => Some(inputs.compute(&*backend)?),
            None => None,
        };
        add_factor_gradients(&reached_terms, &du, x.as_ref(), gradients)?;
        for &ReachedLayer { layer, dy } in &reached_layers {
            if let Some(x) = &x {
                let dw = || backend.matmul(&dy.t()?, &x.into(), 1.0, None)?.to_dtype(DType::F32);
                gradients.add(layer.to_weight, dw)?;
            }
            gradients.add_column_sums(layer.to_bias, || Ok(dy.clone()))?;
        }
        // The input's memory is freed before its gradient takes as much again.
        drop(x);

        let job = input_gradient_job(&reached_layers, &reached_terms, &du);
        // Any operand of the job has the number of tokens and the type that dx must have.
        let operand = if let Some(first) = du.first() {
            first
        } else if let Some(&(dy, _)) = job.products.first() {
            dy
        } else {
            // A layer that is only a bias does not depend on its input.
            return Ok(());
        };
        gradients.add(to_x, || Ok(backend.lora_expand(operand.dim(0)?, operand.dtype(), &[job])?.remove(0)))
    }
}

/// dx = Σ dropout(du·A) + Σ dy·W
fn input_gradient_job<'a>(
    layers: &[ReachedLayer<'a>],
    terms: &[ReachedTerm<'a>],
    du: &'a [Tensor],
) -> LoraExpansion<'a> {
    let mut job = LoraExpansion { bias: None, products: Vec::new(), terms: Vec::new() };
    for &ReachedLayer { layer, dy } in layers {
        if let Some(weight) = &layer.weight {
            job.products.push((dy, weight.clone()));
        }
    }
    for (&ReachedTerm { term, .. }, u) in terms.iter().zip(du) {
        job.terms.push(LoraTerm { u, factor: &term.a_transposed, mask: term.mask.as_ref() });
    }
    job
}

/// Adds dA and dB of each term: straight into the factor's buffer if it has one, and otherwise by way of zeros.
/// A buffer is a tensor to which a parameter's gradients are added in place, such as a view of the optimiser's.
fn add_factor_gradients(
    terms: &[ReachedTerm],
    du: &[Tensor],
    x: Option<&Tensor>,
    gradients: &mut Gradients,
) -> candle_core::Result<()> {
    let mut unbuffered = Vec::new();
    let mut jobs = Vec::new();
    for (ReachedTerm { term, u, dy }, du) in terms.iter().zip(du) {
        if let Some(x) = x
            && term.to_a.wanted()
        {
            // A job adds xᵀ·u to a sum of `[width, rank]`. A is `[rank, in]`, so its sum is given transposed.
            let sum = buffer_or_zeros(term.to_a, &term.a_transposed.t()?, gradients, &mut unbuffered)?;
            jobs.push(LoraGradient { x, mask: term.mask.as_ref(), u: du, sum: sum.t()? });
        }
        if term.to_b.wanted() {
            let sum = buffer_or_zeros(term.to_b, &term.b, gradients, &mut unbuffered)?;
            jobs.push(LoraGradient { x: dy, mask: None, u, sum });
        }
    }
    gradients.backend.lora_gradients(&jobs)?;

    for Unbuffered { slot, sum } in unbuffered {
        gradients.add(slot, || Ok(sum))?;
    }
    Ok(())
}

/// The gradient of a factor that has no buffer.
struct Unbuffered {
    slot: Slot,
    sum: Tensor,
}

/// The slot's buffer, or else zeros like its `factor`, which are also noted in `unbuffered`.
fn buffer_or_zeros(
    slot: Slot,
    factor: &Tensor,
    gradients: &mut Gradients,
    unbuffered: &mut Vec<Unbuffered>,
) -> candle_core::Result<Tensor> {
    if let Some(buffer) = gradients.buffer(slot) {
        return Ok(buffer);
    }
    let sum = factor.zeros_like()?;
    unbuffered.push(Unbuffered { slot, sum: sum.clone() });
    Ok(sum)
}
