//! Prepares each operation that can be timed. `tests/gpu/trial/kernel_cases.py` has PyTorch's form of each.
//!
//! Only the time matters, so a value that a case does not give, such as a target or a rate of dropout, is just a
//! plausible one. `around(centre, limit, …)` makes values within ±`limit` of `centre`.

use std::sync::Arc;

use candle_core::{DType, Result, Tensor, bail};
use loradeck_ops::{
    Activation, CacheSlots, Direction, Divergence, ExpertLayout, ExpertProduct, ExpertTerm, Heads, LoraExpansion,
    LoraGradient, LoraProjection, LoraTerm, Noise, NormSpec, NormWeights, Packing, PickRule, Scan, ScanHeads, TopK,
    random::Key,
};

use crate::inputs::Inputs;

/// Queues the operation once, on inputs that have been made.
type Operation<'a> = Box<dyn Fn() -> Result<()> + 'a>;

/// The operation that calls `run`, and discards its result.
fn operation<'a, T>(run: impl Fn() -> Result<T> + 'a) -> Operation<'a> {
    Box::new(move || {
        run()?;
        Ok(())
    })
}

pub fn prepare<'a>(inputs: &'a Inputs) -> Result<Operation<'a>> {
    match inputs.operation {
        "attention" => attention(inputs),
        "scan" => scan(inputs),
        "experts" | "route" => experts(inputs),
        "lora_project" | "lora_expand" | "lora_gradient" => lora(inputs),
        "matmul" => matmul(inputs),
        "decoding" => decoding(inputs),
        "pick" => pick(inputs),
        "norm" => norm(inputs),
        "activation" => activation(inputs),
        "convolution" => convolution(inputs),
        "cross_entropy" => cross_entropy(inputs),
        "divergence" => divergence(inputs),
        other => bail!("there is no operation {other}"),
    }
}

fn attention_heads(inputs: &Inputs) -> Heads {
    let size = inputs.size("size");
    let scale = (size as f32).sqrt().recip();
    Heads { query: inputs.size("heads"), key_value: inputs.size("key_heads"), size, scale, window: None }
}

fn attention<'a>(inputs: &'a Inputs) -> Result<Operation<'a>> {
    let backend = &inputs.compute.backend;
    let heads = attention_heads(inputs);
    let packing = inputs.packing();
    let q = inputs.matrix(packing.tokens(), heads.query * heads.size)?;
    let k = inputs.matrix(packing.tokens(), heads.key_value * heads.size)?;
    let v = k.copy()?;
    let dy = q.copy()?;

    if !inputs.is("backward") {
        return Ok(operation(move || backend.attention([&q, &k, &v], heads, None, &packing)));
    }
    let attended = backend.attention([&q, &k, &v], heads, None, &packing)?;
    Ok(operation(move || backend.attention_backward([&q, &k, &v], heads, &packing, &attended, &dy)))
}

fn scan<'a>(inputs: &'a Inputs) -> Result<Operation<'a>> {
    let backend = &inputs.compute.backend;
    let heads = ScanHeads {
        key: inputs.size("key_heads"),
        value: inputs.size("heads"),
        key_size: inputs.size("key_size"),
        value_size: inputs.size("size"),
        is_delta_rule: inputs.is("delta"),
    };
    let packing = inputs.packing();
    let tokens = packing.tokens();
    let k = inputs.around(0.0, 0.1, [tokens, heads.key * heads.key_size], inputs.compute.dtype)?;
    let v = inputs.matrix(tokens, heads.value * heads.value_size)?;
    // g is the logarithm of a decay, and so is not above 0. β is the strength of a write, from 0 to 1.
    let g = inputs.around(-0.1, 0.1, [tokens, heads.value], DType::F32)?;
    let beta = inputs.around(0.5, 0.5, [tokens, heads.value], DType::F32)?;
    let dy = v.copy()?;
    // A copy of k serves as q.
    let scan = Scan { heads, inputs: [k.copy()?, k, v, g, beta], skip: None };
    if inputs.is("backward") {
        return Ok(operation(move || backend.scan_backward(&scan, &packing, &dy)));
    }
    Ok(operation(move || backend.scan(&scan, &packing, None)))
}

/// The routing, or the experts' product from `depth` to `width`. With a `rank` there is an adapter, and `backward` then
/// also takes its gradients.
fn experts<'a>(inputs: &'a Inputs) -> Result<Operation<'a>> {
    let backend = &inputs.compute.backend;
    let expert_count = inputs.size("experts");
    let logits = inputs.matrix(inputs.size("tokens"), expert_count)?;
    let top_k = TopK { count: inputs.size("chosen"), is_normalized: true, scales: None };
    if inputs.operation == "route" {
        return Ok(operation(move || backend.route(&logits, &top_k)));
    }

    let depth = inputs.size("depth");
    let width = inputs.size("width");
    let rank = inputs.size("rank");
    let (routing, _) = backend.route(&logits, &top_k)?;
    let weights = inputs.weight(expert_count * width, depth)?;
    let x = inputs.matrix(routing.slots(), depth)?;
    let dy = inputs.matrix(routing.slots(), width)?;
    // Without a rank the factors are not used, and are only kept from being empty.
    let a = inputs.floats(expert_count * rank.max(1), depth)?;
    let b = inputs.floats(width, rank.max(1) * expert_count)?;
    let da = a.copy()?;
    let db = b.copy()?;

    Ok(Box::new(move || {
        let mut job = ExpertProduct {
            x: &x,
            weights: Some(&weights),
            bias: None,
            terms: Vec::new(),
            direction: Direction::Forward,
        };
        if rank > 0 {
            job.terms.push(ExpertTerm { a: &a, b: &b, scale: 1.0 });
        }
        if !inputs.is("backward") {
            backend.expert_product(&job, &routing, None)?;
            return Ok(());
        }

        let job = ExpertProduct { x: &dy, direction: Direction::Backward, ..job };
        for du in backend.expert_product(&job, &routing, None)?.projected {
            backend.add_grouped_gradient(&da, &du, &x, &routing, ExpertLayout::Stacked)?;
            // dB would take u, for which `du` stands in since it has the same shape.
            backend.add_grouped_gradient(&db, &dy, &du, &routing, ExpertLayout::Interleaved)?;
        }
        Ok(())
    }))
}

/// One of LoRA's three products. With `of_a`, the factor is stored by columns as A is, and there is dropout. Otherwise
/// it is stored by rows as B is.
fn lora<'a>(inputs: &'a Inputs) -> Result<Operation<'a>> {
    let backend = &inputs.compute.backend;
    let tokens = inputs.size("tokens");
    let width = inputs.size("width");
    let rank = inputs.size("rank");
    let x = inputs.matrix(tokens, width)?;
    let u = inputs.matrix(tokens, rank)?;
    let mut factor = inputs.floats(width, rank)?;
    let mut mask = None;
    if inputs.is("of_a") {
        factor = inputs.floats(rank, width)?.t()?;
        mask = Some(Noise::new(Key(0)).mask(Key(1), &Arc::new(inputs.packing()), width, 0.05));
    }

    Ok(Box::new(move || {
        let mask = mask.as_ref();
        match inputs.operation {
            "lora_project" => {
                backend.lora_project(&[LoraProjection { x: &x, mask, factor: &factor, scale: 1.0 }])?;
            }
            "lora_gradient" => backend.lora_gradients(&[LoraGradient { x: &x, mask, u: &u, sum: factor.clone() }])?,
            _ => {
                let terms = vec![LoraTerm { u: &u, factor: &factor, mask }];
                let job = LoraExpansion { bias: None, products: Vec::new(), terms };
                backend.lora_expand(tokens, x.dtype(), &[job])?;
            }
        }
        Ok(())
    }))
}

fn matmul<'a>(inputs: &'a Inputs) -> Result<Operation<'a>> {
    let mut weight = inputs.weight(inputs.size("width"), inputs.size("depth"))?;
    if !inputs.is("backward") {
        weight = weight.t()?;
    }
    let (depth, _) = weight.dims2()?;
    let x = inputs.matrix(inputs.size("tokens"), depth)?;
    Ok(operation(move || inputs.compute.backend.matmul(&x, &weight, 1.0, None)))
}

/// Attention for `rows` rows of `tokens` cached tokens each, of which only the last has a query.
fn decoding<'a>(inputs: &'a Inputs) -> Result<Operation<'a>> {
    let heads = attention_heads(inputs);
    let rows = inputs.size("rows");
    let tokens = inputs.size("tokens");
    let packing = Arc::new(Packing::continuing(&vec![(tokens - 1..tokens, tokens); rows]));
    // The rows' slots alternate, as they do when the rows have been generated together.
    let mut slots_by_row: Vec<Vec<u32>> = Vec::new();
    for row in 0..rows {
        slots_by_row.push((0..tokens).map(|token| (token * rows + row) as u32).collect());
    }
    let slots = CacheSlots::upload(&packing, &slots_by_row, &inputs.compute.device)?;

    let q = inputs.matrix(rows, heads.query * heads.size)?;
    let keys = inputs.matrix(rows * tokens, heads.key_value * heads.size)?;
    let values = keys.copy()?;
    Ok(operation(move || inputs.compute.backend.decoding_attention(&q, [&keys, &values], heads, None, &slots)))
}

/// Its time includes reading the tokens back.
fn pick<'a>(inputs: &'a Inputs) -> Result<Operation<'a>> {
    let rule = PickRule {
        temperature: if inputs.is("sampled") { 1.0 } else { 0.0 },
        top_k: inputs.size("top_k"),
        // A case has only whole numbers, so it gives this in percent.
        top_p: if inputs.is("top_p") { inputs.size("top_p") as f64 / 100.0 } else { 1.0 },
        min_p: 0.0,
        penalty: 1.0,
        penalized: Vec::new(),
        biases: Vec::new(),
        allowed: None,
        draw: 0.7,
        alternatives: None,
    };
    let rules = vec![rule; inputs.size("rows")];
    let logits = inputs.around(0.0, 10.0, [rules.len(), inputs.size("width")], inputs.compute.dtype)?;
    Ok(operation(move || inputs.compute.backend.pick_tokens(&logits, &rules)))
}

fn activations(inputs: &Inputs) -> Result<Tensor> {
    inputs.matrix(inputs.size("tokens"), inputs.size("width"))
}

fn norm<'a>(inputs: &'a Inputs) -> Result<Operation<'a>> {
    let backend = &inputs.compute.backend;
    let x = activations(inputs)?;
    let residual = x.copy()?;
    let dy = x.copy()?;
    let spec = NormSpec { epsilon: 1e-6, centred: false, adds_one: false };
    let norm = NormWeights { weight: inputs.floats(1, inputs.size("width"))?.squeeze(0)?, bias: None, spec };
    if inputs.is("backward") {
        return Ok(operation(move || backend.norm_backward(&x, &norm, &dy, Some(&residual))));
    }
    Ok(operation(move || backend.add_and_norm(&x, &residual, &norm)))
}

fn activation<'a>(inputs: &'a Inputs) -> Result<Operation<'a>> {
    let backend = &inputs.compute.backend;
    let gate = activations(inputs)?;
    let up = gate.copy()?;
    let dy = gate.copy()?;
    if inputs.is("backward") {
        return Ok(operation(move || backend.gated_backward(Activation::Silu, gate.clone(), up.clone(), &dy)));
    }
    Ok(operation(move || backend.activate(Activation::Silu, &gate, Some(&up))))
}

fn convolution<'a>(inputs: &'a Inputs) -> Result<Operation<'a>> {
    let backend = &inputs.compute.backend;
    let x = activations(inputs)?;
    let taps = inputs.floats(4, inputs.size("width"))?;
    let packing = inputs.packing();
    if inputs.is("backward") {
        return Ok(operation(move || backend.convolve_backward(&x, &taps, &packing)));
    }
    Ok(operation(move || backend.convolve(&x, &taps, None, &packing)))
}

fn cross_entropy<'a>(inputs: &'a Inputs) -> Result<Operation<'a>> {
    let logits = inputs.matrix(inputs.size("tokens"), inputs.size("width"))?;
    let targets = Tensor::new(vec![7u32; inputs.size("tokens")], &inputs.compute.device)?;
    Ok(operation(move || inputs.compute.backend.cross_entropy(logits.clone(), &targets, Some(1.0))))
}

/// The forward KL divergence, with its gradient.
fn divergence<'a>(inputs: &'a Inputs) -> Result<Operation<'a>> {
    let backend = &inputs.compute.backend;
    let logits = activations(inputs)?;
    let teacher_logits = logits.copy()?;
    Ok(operation(move || backend.divergence(logits.clone(), &teacher_logits, Divergence::FORWARD, Some(1.0))))
}
