//! Routing on the host, and one matmul for each expert. On a GPU both wait for the card.

use candle_core::{DType, Result, Tensor};

use super::primitives::dense_matmul;
use crate::{
    Routing, Selection, TopK,
    direction::Direction,
    experts::{ExpertLayout, GroupedMatmul},
    indices::upload,
};

fn on_host(x: &Tensor) -> Result<Vec<f32>> {
    x.to_dtype(DType::F32)?.flatten_all()?.to_vec1()
}

/// Each expert's factor.
fn scales(top_k: &TopK, experts: usize) -> Result<Vec<f32>> {
    top_k.scales.as_ref().map_or(Ok(vec![1.0; experts]), on_host)
}

/// One token's softmax. If it is normalised, the experts that are not `chosen` have no part in it.
fn probabilities(logits: &[f32], chosen: &[u32], top_k: &TopK) -> Vec<f32> {
    let largest = logits[chosen[0] as usize];
    let mut weights = vec![0.0; logits.len()];
    let mut weigh = |expert: usize| weights[expert] = (logits[expert] - largest).exp();
    match top_k.is_normalized {
        true => chosen.iter().for_each(|&expert| weigh(expert as usize)),
        false => (0..logits.len()).for_each(weigh),
    }
    let total: f32 = weights.iter().sum();
    weights.into_iter().map(|weight| weight / total).collect()
}

pub fn route(logits: &Tensor, top_k: &TopK) -> Result<(Routing, Tensor)> {
    let ((tokens, experts), count) = (logits.dims2()?, top_k.count);
    let scales = scales(top_k, experts)?;
    let (mut choices, mut weights) = (Vec::new(), Vec::new());
    for logits in on_host(logits)?.chunks_exact(experts) {
        let mut ranked: Vec<_> = (0..experts as u32).collect();
        // Adding 0 makes −0 equal to 0.
        let logit = |expert: &u32| logits[*expert as usize] + 0.0;
        let order = |a: &u32, b: &u32| logit(b).total_cmp(&logit(a)).then(a.cmp(b));
        ranked.select_nth_unstable_by(count - 1, order);
        ranked.truncate(count);
        ranked.sort_by(order);
        let p = probabilities(logits, &ranked, top_k);
        weights.extend(ranked.iter().map(|&expert| p[expert as usize] * scales[expert as usize]));
        choices.extend(ranked);
    }
    let mut sorted: Vec<_> = (0..choices.len()).collect();
    sorted.sort_by_key(|&choice| choices[choice]);
    let mut places = vec![0; choices.len()];
    (0..).zip(&sorted).for_each(|(slot, &choice)| places[choice] = slot);
    let rows: Vec<_> = sorted.iter().map(|choice| (choice / count) as u32).collect();
    let starts: Vec<_> = (0..=tokens).map(|token| (token * count) as u32).collect();
    let first_slot = |expert| sorted.partition_point(|&choice| choices[choice] < expert) as u32;
    let offsets: Vec<_> = (0..=experts as u32).map(first_slot).collect();
    let weights = Tensor::from_iter(sorted.iter().map(|&choice| weights[choice]), logits.device())?;
    let on_device = upload([&rows, &starts, &places, &offsets, &choices], logits.device())?;
    let on_host = Some([starts, places].into());
    let [rows, starts, places, offsets, choices] = on_device;
    let routing = Routing { tokens: Selection { rows, starts, places, on_host }, offsets, choices };
    Ok((routing, weights.reshape(((), 1))?.to_dtype(logits.dtype())?))
}

/// With p the softmax, and g the gradient of a chosen expert's p and otherwise 0: dlogit = p·(g − Σ p·g).
pub fn route_backward(logits: &Tensor, top_k: &TopK, routing: &Routing, dy: &Tensor) -> Result<Tensor> {
    let experts = routing.experts();
    let (scales, dy, choices) = (scales(top_k, experts)?, on_host(dy)?, routing.choices.to_vec1::<u32>()?);
    let [_, places] = &*routing.tokens.reverse_map()?;
    let mut gradient = Vec::with_capacity(logits.elem_count());
    let by_token = choices.chunks_exact(top_k.count).zip(places.chunks_exact(top_k.count));
    for (logits, (chosen, slots)) in on_host(logits)?.chunks_exact(experts).zip(by_token) {
        let (p, mut g) = (probabilities(logits, chosen, top_k), vec![0.0; experts]);
        for (&expert, &slot) in chosen.iter().zip(slots) {
            g[expert as usize] = dy[slot as usize] * scales[expert as usize];
        }
        let mean: f32 = chosen.iter().map(|&expert| p[expert as usize] * g[expert as usize]).sum();
        gradient.extend(p.iter().zip(g).map(|(p, g)| p * (g - mean)));
    }
    Tensor::from_vec(gradient, logits.shape(), logits.device())?.to_dtype(logits.dtype())
}

pub fn matmul(job: &GroupedMatmul, routing: &Routing, accumulator: Option<Tensor>) -> Result<Tensor> {
    let (x, experts) = (job.x.contiguous()?, routing.experts());
    let ((rows, columns), _) = job.sizes(experts)?;
    let all = job.weights.to_dtype(x.dtype())?;
    let all = match job.layout {
        ExpertLayout::Stacked => all.reshape((experts, rows, columns))?,
        ExpertLayout::Interleaved => all.reshape((rows, columns, experts))?.permute((2, 0, 1))?.contiguous()?,
    };
    let used = routing.slots_on_host()?.into_iter().enumerate().filter(|(_, slots)| !slots.is_empty());
    let parts = used.map(|(expert, slots)| {
        let weight = if job.direction == Direction::Forward { all.get(expert)?.t()? } else { all.get(expert)? };
        let y = dense_matmul(&x.narrow(0, slots.start, slots.len())?, &weight)?.affine(job.scale.into(), 0.0)?;
        job.bias.map_or(Ok(y.clone()), |bias| y.broadcast_add(&bias.get(expert)?.to_dtype(x.dtype())?))
    });
    let y = Tensor::cat(&parts.collect::<Result<Vec<_>>>()?, 0)?;
    accumulator.map_or(Ok(y.clone()), |accumulator| accumulator + &y)
}

pub fn gradient(dy: &Tensor, x: &Tensor, routing: &Routing, layout: ExpertLayout) -> Result<Tensor> {
    let (dy, x) = (dy.to_dtype(DType::F32)?.contiguous()?, x.to_dtype(DType::F32)?.contiguous()?);
    let shape = (dy.dim(1)?, x.dim(1)?);
    let parts = routing.slots_on_host()?.into_iter().map(|slots| match slots.len() {
        0 => Tensor::zeros(shape, DType::F32, x.device()),
        count => dense_matmul(&dy.narrow(0, slots.start, count)?.t()?, &x.narrow(0, slots.start, count)?),
    });
    let parts = parts.collect::<Result<Vec<_>>>()?;
    match layout {
        ExpertLayout::Stacked => Tensor::cat(&parts, 0),
        ExpertLayout::Interleaved => Tensor::stack(&parts, 2)?.reshape((shape.0, ())),
    }
}

impl Selection {
    /// `starts` and `places` on the host. They are read back from the device only if the fused routing kernel made them.
    pub(crate) fn reverse_map(&self) -> Result<std::sync::Arc<[Vec<u32>; 2]>> {
        self.on_host.clone().map_or_else(|| Ok([self.starts.to_vec1()?, self.places.to_vec1()?].into()), Ok)
    }
}
