//! Routing on the host, and one matmul for each expert. On a GPU both wait for the card.

use std::sync::Arc;

use candle_core::{DType, Device, Result, Tensor};

use super::primitives::{add_to, dense_matmul};
use crate::{
    Backend, Matrix, Routing, Selection, TopK,
    direction::Direction,
    experts::{ExpertLayout, ExpertOutput, ExpertProduct, GroupedMatmul, GroupedSizes},
    indices::{ReverseMap, upload},
};

fn on_host(x: &Tensor) -> Result<Vec<f32>> {
    x.to_dtype(DType::F32)?.flatten_all()?.to_vec1()
}

/// Each expert's factor on its routing weight.
fn scales(top_k: &TopK, experts: usize) -> Result<Vec<f32>> {
    match &top_k.scales {
        Some(scales) => on_host(scales),
        None => Ok(vec![1.0; experts]),
    }
}

/// One token's softmax over all the experts, or with `is_normalized` over only the `chosen` ones.
/// The first of `chosen` must be the one with the largest logit.
fn probabilities(logits: &[f32], chosen: &[u32], top_k: &TopK) -> Vec<f32> {
    let largest = logits[chosen[0] as usize];
    let mut weights = vec![0.0; logits.len()];
    if top_k.is_normalized {
        for &expert in chosen {
            weights[expert as usize] = (logits[expert as usize] - largest).exp();
        }
    } else {
        for (weight, logit) in weights.iter_mut().zip(logits) {
            *weight = (logit - largest).exp();
        }
    }

    let total: f32 = weights.iter().sum();
    weights.into_iter().map(|weight| weight / total).collect()
}

/// One token's `count` best experts, the best first.
fn best_experts(logits: &[f32], count: usize) -> Vec<u32> {
    // Adding 0 makes −0 equal to 0.
    let logit = |expert: &u32| logits[*expert as usize] + 0.0;
    let best_first = |a: &u32, b: &u32| logit(b).total_cmp(&logit(a)).then(a.cmp(b));

    let mut ranked: Vec<_> = (0..logits.len() as u32).collect();
    ranked.select_nth_unstable_by(count - 1, best_first);
    ranked.truncate(count);
    ranked.sort_by(best_first);
    ranked
}

/// Chooses each token's experts, and gives each slot's weight as `[slots, 1]`. A slot is one token at one of its
/// experts.
pub fn route(logits: &Tensor, top_k: &TopK) -> Result<(Routing, Tensor)> {
    let (_, experts) = logits.dims2()?;
    let scales = scales(top_k, experts)?;

    let mut choices = Vec::new();
    let mut weights = Vec::new();
    for token_logits in on_host(logits)?.chunks_exact(experts) {
        let chosen = best_experts(token_logits, top_k.count);
        let p = probabilities(token_logits, &chosen, top_k);
        weights.extend(chosen.iter().map(|&expert| p[expert as usize] * scales[expert as usize]));
        choices.extend(chosen);
    }

    // The slots are the choices sorted by expert. The sort is stable, so an expert's tokens stay in order.
    let mut by_slot: Vec<_> = (0..choices.len()).collect();
    by_slot.sort_by_key(|&choice| choices[choice]);

    let weights = Tensor::from_iter(by_slot.iter().map(|&choice| weights[choice]), logits.device())?;
    let routing = upload_routing(&choices, &by_slot, top_k.count, experts, logits.device())?;
    Ok((routing, weights.reshape(((), 1))?.to_dtype(logits.dtype())?))
}

/// Builds a routing's index lists on the device. `choices` has `count` experts for each token, and `by_slot` has each
/// slot's index among those.
fn upload_routing(
    choices: &[u32],
    by_slot: &[usize],
    count: usize,
    experts: usize,
    device: &Device,
) -> Result<Routing> {
    // `rows` has each slot's token, and `offsets` each expert's first slot, with the end of the last.
    let rows: Vec<_> = by_slot.iter().map(|choice| (choice / count) as u32).collect();
    let first_slot = |expert| by_slot.partition_point(|&choice| choices[choice] < expert) as u32;
    let offsets: Vec<_> = (0..=experts as u32).map(first_slot).collect();

    // The reverse map: the slots of token t are `places[starts[t]..starts[t + 1]]`.
    let token_count = choices.len() / count;
    let starts: Vec<_> = (0..=token_count).map(|token| (token * count) as u32).collect();
    let mut places = vec![0; choices.len()];
    for (slot, &choice) in by_slot.iter().enumerate() {
        places[choice] = slot as u32;
    }

    let on_device = upload([&rows, &starts, &places, &offsets, choices], device)?;
    let on_host = Some(Arc::new([starts, places]));
    let [rows, starts, places, offsets, choices] = on_device;
    let tokens = Selection { rows, starts, places, on_host };
    Ok(Routing { tokens, offsets, choices })
}

/// With p the softmax, and g the gradient of a chosen expert's p and otherwise 0: dlogit = p·(g − Σ p·g).
pub fn route_backward(logits: &Tensor, top_k: &TopK, routing: &Routing, dy: &Tensor) -> Result<Tensor> {
    let experts = routing.experts();
    let scales = scales(top_k, experts)?;
    let dy = on_host(dy)?;
    let choices = routing.choices.to_vec1::<u32>()?;
    // `places` has the slot of each choice.
    let [_, places] = &*routing.tokens.reverse_map()?;

    let mut gradient = Vec::with_capacity(logits.elem_count());
    let by_token = choices.chunks_exact(top_k.count).zip(places.chunks_exact(top_k.count));
    for (token_logits, (chosen, slots)) in on_host(logits)?.chunks_exact(experts).zip(by_token) {
        let p = probabilities(token_logits, chosen, top_k);
        let mut g = vec![0.0; experts];
        for (&expert, &slot) in chosen.iter().zip(slots) {
            g[expert as usize] = dy[slot as usize] * scales[expert as usize];
        }

        let mean: f32 = chosen.iter().map(|&expert| p[expert as usize] * g[expert as usize]).sum();
        gradient.extend(p.iter().zip(g).map(|(p, g)| p * (g - mean)));
    }
    Tensor::from_vec(gradient, logits.shape(), logits.device())?.to_dtype(logits.dtype())
}

/// Multiplies each slot by its expert's matrix, and adds the result to `accumulator` if that is given.
pub fn matmul(job: &GroupedMatmul, routing: &Routing, accumulator: Option<Tensor>) -> Result<Tensor> {
    let x = job.x.contiguous()?;
    let experts = routing.experts();
    let GroupedSizes { rows, columns, .. } = job.sizes(experts)?;
    let stored = job.weights.to_dtype(x.dtype())?;
    let by_expert = match job.layout {
        ExpertLayout::Stacked => stored.reshape((experts, rows, columns))?,
        ExpertLayout::Interleaved => stored.reshape((rows, columns, experts))?.permute((2, 0, 1))?.contiguous()?,
    };

    let mut parts = Vec::new();
    for (expert, slots) in routing.slots_on_host()?.into_iter().enumerate() {
        if slots.is_empty() {
            continue;
        }
        let mut weight = by_expert.get(expert)?;
        if job.direction == Direction::Forward {
            weight = weight.t()?;
        }

        let inputs = x.narrow(0, slots.start, slots.len())?;
        let mut part = dense_matmul(&inputs, &weight)?.affine(job.scale.into(), 0.0)?;
        if let Some(bias) = job.bias {
            part = part.broadcast_add(&bias.get(expert)?.to_dtype(x.dtype())?)?;
        }
        parts.push(part);
    }

    let y = Tensor::cat(&parts, 0)?;
    // The parts are freed before the sum takes as much again.
    drop(parts);
    add_to(accumulator.as_ref(), y)
}

/// The gradient of the experts' weights: `dyᵀ·x` over each expert's slots, as one f32 matrix in this layout.
pub fn gradient(dy: &Tensor, x: &Tensor, routing: &Routing, layout: ExpertLayout) -> Result<Tensor> {
    let dy = dy.to_dtype(DType::F32)?.contiguous()?;
    let x = x.to_dtype(DType::F32)?.contiguous()?;
    let rows = dy.dim(1)?;
    let columns = x.dim(1)?;

    let mut parts = Vec::new();
    for slots in routing.slots_on_host()? {
        if slots.is_empty() {
            parts.push(Tensor::zeros((rows, columns), DType::F32, x.device())?);
            continue;
        }
        let dy = dy.narrow(0, slots.start, slots.len())?;
        let x = x.narrow(0, slots.start, slots.len())?;
        parts.push(dense_matmul(&dy.t()?, &x)?);
    }

    match layout {
        ExpertLayout::Stacked => Tensor::cat(&parts, 0),
        ExpertLayout::Interleaved => Tensor::stack(&parts, 2)?.reshape((rows, ())),
    }
}

/// The experts' linear layer with its adapters, composed of a backend's own grouped matmul.
pub fn product(
    backend: &(impl Backend + ?Sized),
    job: &ExpertProduct,
    routing: &Routing,
    accumulator: Option<Tensor>,
) -> Result<ExpertOutput> {
    let mut y = accumulator;
    if let Some(weights) = job.weights {
        y = Some(backend.grouped_matmul(&job.base(weights), routing, y)?);
    }

    let mut projected = Vec::new();
    for term in &job.terms {
        let a = Matrix::from(term.a);
        let b = Matrix::from(term.b);
        // Forward, x goes through A and then through B. Backward, it goes through B first.
        let mut first = GroupedMatmul { bias: None, ..job.base(&a) };
        // B is interleaved, with the expert as its last index, because PEFT stores it so.
        let mut second = GroupedMatmul { weights: &b, layout: ExpertLayout::Interleaved, ..first };
        if job.direction == Direction::Backward {
            std::mem::swap(&mut first, &mut second);
        }

        // u is the scaled product with the first factor, `[slots, rank]`.
        let u = backend.grouped_matmul(&GroupedMatmul { scale: term.scale, ..first }, routing, None)?;
        // With neither weights nor an accumulator, only u is wanted.
        if y.is_some() {
            y = Some(backend.grouped_matmul(&GroupedMatmul { x: &u, ..second }, routing, y)?);
        }
        projected.push(u);
    }
    Ok(ExpertOutput { y, projected })
}

impl Selection {
    /// `starts` and `places` on the host. They are read back from the device only if the fused routing kernel made them.
    pub(crate) fn reverse_map(&self) -> Result<Arc<ReverseMap>> {
        if let Some(on_host) = &self.on_host {
            return Ok(on_host.clone());
        }
        Ok(Arc::new([self.starts.to_vec1()?, self.places.to_vec1()?]))
    }
}
