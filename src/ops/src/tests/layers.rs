//! The operations of gated, recurrent and sparse layers, against their definitions under candle's autograd.

use std::sync::Arc;

use candle_core::{Device, Result, Tensor};

use super::{assert_agrees, random, row_of_ids};
use crate::*;

fn sigmoid(x: &Tensor) -> Result<Tensor> {
    (x.neg()?.exp()? + 1.0)?.recip()
}

/// Rows behind a shared prefix, of which three share a stem. One has several chunks, and two have no token of their own.
fn batch() -> Arc<Packing> {
    let rows = [
        row_of_ids(0, 1, 70),
        row_of_ids(2, 2, 3),
        row_of_ids(2, 0, 0),
        row_of_ids(2, 3, 1),
        row_of_ids(0, 0, 0),
        row_of_ids(0, 4, 2),
    ];
    let (packing, _) = Packing::of_groups(&rows.each_ref().map(Vec::as_slice), &[1, 3, 1, 1], vec![0; 6], true);
    Arc::new(packing)
}

/// Runs `compute` on each whole row by itself, given its packed tokens, and packs the results for each token.
fn row_by_row(packing: &Packing, compute: impl Fn(&[usize]) -> Result<Vec<Tensor>>) -> Result<Tensor> {
    let mut all = Vec::new();
    for row in 0..packing.rows().len() {
        let tokens: Vec<_> = (0..packing.row_length(row)).map(|position| packing.index(row, position)).collect();
        // The tokens that it shares with an earlier row have their results already.
        let known = tokens.iter().filter(|token| **token < all.len()).count();
        all.extend(compute(&tokens)?.into_iter().skip(known));
    }
    Tensor::stack(&all, 0)
}

/// The scan of q, k, v and the projections for g and β in `x`, by its definition.
fn scan_token_by_token(
    x: &[Tensor],
    heads: ScanHeads,
    weights: &StepWeights,
    skip: &Tensor,
    packing: &Packing,
) -> Result<Tensor> {
    let steps = (x[3].broadcast_add(&weights.bias)?.exp()? + 1.0)?.log()?;
    let decays = steps.broadcast_mul(&weights.log_rate.exp()?.neg()?)?.exp()?;
    let betas = match x.get(4) {
        Some(b) => sigmoid(b)?,
        None => steps,
    };
    let skip = skip.reshape((2, 1, 1))?;

    row_by_row(packing, |tokens| {
        let mut state = Tensor::zeros((2, 3, 4), x[0].dtype(), &Device::Cpu)?;
        let mut outputs = Vec::new();
        for &token in tokens {
            let q = x[0].get(token)?.reshape((1, 3, 1))?;
            let k = x[1].get(token)?.reshape((1, 3, 1))?;
            let v = x[2].get(token)?.reshape((2, 1, 4))?;
            let decay = decays.get(token)?.reshape((2, 1, 1))?;
            let beta = betas.get(token)?.reshape((2, 1, 1))?;

            state = state.broadcast_mul(&decay)?;
            let r = if heads.is_delta_rule { (&v - state.broadcast_mul(&k)?.sum_keepdim(1)?)? } else { v.clone() };
            state = (&state + k.broadcast_mul(&r.broadcast_mul(&beta)?)?)?;
            let y = (state.broadcast_mul(&q)?.sum_keepdim(1)? + v.broadcast_mul(&skip)?)?;
            outputs.push(y.flatten_all()?);
        }
        Ok(outputs)
    })
}

fn on_a_large_stack(test: impl FnOnce() + Send) {
    std::thread::scope(|scope| {
        let builder = std::thread::Builder::new().stack_size(64 << 20);
        builder.spawn_scoped(scope, test).unwrap().join().unwrap();
    });
}

#[test]
fn a_scan_in_chunks_matches_the_recurrence_token_by_token() {
    let packing = batch();
    let skip = random(7, &[2]);
    let weights =
        StepWeights { log_rate: (random(8, &[2]) - 2.0).unwrap(), bias: random(9, &[2]), limits: (0.0, f32::INFINITY) };

    for is_delta_rule in [true, false] {
        let heads = ScanHeads { key: 1, value: 2, key_size: 3, value_size: 4, is_delta_rule };
        let mut shapes: Vec<&[usize]> = vec![&[83, 3], &[83, 3], &[83, 8], &[83, 2]];
        if is_delta_rule {
            shapes.push(&[83, 2]);
        }

        // candle's autograd recurses through every token.
        on_a_large_stack(|| {
            assert_agrees(
                &shapes,
                |tape, x| {
                    let [g, beta] = tape.scan_steps(&x[3], x.get(4), weights.clone())?;
                    let inputs = [x[0].clone(), x[1].clone(), x[2].clone(), g, beta];
                    tape.scan(Scan { heads, inputs, skip: Some(skip.clone()) }, &packing)
                },
                |x| scan_token_by_token(x, heads, &weights, &skip, &packing),
            );
        });
    }
}

/// The convolution of the `tokens` of `x` that make up one row, by its definition.
fn convolve_row(x: &Tensor, tokens: &[usize], taps: &Tensor, bias: &Tensor) -> Result<Vec<Tensor>> {
    let size = taps.dim(0)?;
    let mut outputs = Vec::new();
    for position in 0..tokens.len() {
        let mut sum = bias.clone();
        for distance in 0..size.min(position + 1) {
            let input = x.get(tokens[position - distance])?;
            let tap = taps.get(size - 1 - distance)?;
            sum = (sum + (input * tap)?)?;
        }
        outputs.push(sum);
    }
    Ok(outputs)
}

#[test]
fn a_convolution_sees_its_own_row_and_the_prefix_only() {
    let packing = batch();
    let taps = random(7, &[4, 3]);
    let bias = random(8, &[3]);
    assert_agrees(
        &[&[83, 3]],
        |tape, x| tape.convolve(&x[0], &taps, Some(&bias), &packing),
        |x| row_by_row(&packing, |tokens| convolve_row(&x[0], tokens, &taps, &bias)),
    );
}

/// Each token's weight on every expert, which is 0 on all but its best two.
fn expert_shares(logits: &Tensor, top_k: &TopK, scales: &Tensor) -> Result<Tensor> {
    let (sorted, _) = logits.detach().sort_last_dim(false)?;
    let second_best = sorted.narrow(1, 1, 1)?;
    let chosen = (logits.exp()? * logits.broadcast_ge(&second_best)?.to_dtype(logits.dtype())?)?;
    let counted = if top_k.is_normalized { chosen.clone() } else { logits.exp()? };
    chosen.broadcast_div(&counted.sum_keepdim(1)?)?.broadcast_mul(scales)
}

#[test]
fn routed_experts_with_an_adapter_match_running_every_expert() {
    let weight = random(7, &[5 * 6, 4]);
    let bias = random(8, &[5, 6]);
    let scales = random(9, &[5]);
    for is_normalized in [true, false] {
        let top_k = TopK { count: 2, is_normalized, scales: Some(scales.clone()) };
        assert_agrees(
            &[&[9, 4], &[9, 5], &[5 * 3, 4], &[6, 3 * 5]],
            |tape, x| {
                let (routing, weights) = tape.route(&x[1], top_k.clone())?;
                let slots = tape.gather(&x[0], &routing.tokens)?;
                let terms = vec![(x[2].clone(), x[3].clone(), 0.5)];
                let projection = ExpertProjection { weight: (&weight).into(), bias: Some(bias.clone()), terms };
                let y = tape.expert_linear(&slots, projection, &routing)?;
                let weighted = tape.multiply(&y, &weights)?;
                tape.scatter_sum(&weighted, &routing.tokens)
            },
            |x| {
                let shares = expert_shares(&x[1], &top_k, &scales)?;
                let mut sum = Tensor::zeros((9, 6), x[0].dtype(), &Device::Cpu)?;
                for expert in 0..5 {
                    let a = x[2].narrow(0, 3 * expert, 3)?;
                    let b = x[3].reshape((6, 3, 5))?.get_on_dim(2, expert)?.contiguous()?;
                    let merged = (weight.narrow(0, 6 * expert, 6)? + (b.matmul(&a)? * 0.5)?)?;
                    let y = x[0].matmul(&merged.t()?)?.broadcast_add(&bias.get(expert)?)?;
                    sum = (sum + y.broadcast_mul(&shares.narrow(1, expert, 1)?)?)?;
                }
                Ok(sum)
            },
        );
    }
}

#[test]
fn gating_and_soft_capping_match_autograd() {
    let alternate = |x: &Tensor, first| x.reshape((5, 7, 2))?.get_on_dim(2, first);
    assert_agrees(
        &[&[5, 14]],
        |tape, x| tape.glu(Glu::Halves(Activation::Silu), &x[0]),
        |x| x[0].narrow(1, 0, 7)?.silu()? * x[0].narrow(1, 7, 7)?,
    );
    assert_agrees(
        &[&[5, 14]],
        |tape, x| tape.glu(Glu::Clamped { alpha: 1.5, limit: 0.5 }, &x[0]),
        |x| {
            let gate = alternate(&x[0], 0)?.minimum(0.5f32)?;
            let up = alternate(&x[0], 1)?.clamp(-0.5f32, 0.5f32)?;
            sigmoid(&(&gate * 1.5)?)? * gate * (up + 1.0)?
        },
    );
    assert_agrees(
        &[&[5, 7], &[5, 7]],
        |tape, x| {
            let product = tape.multiply(&x[0], &x[1])?;
            let scaled = tape.scale(&product, 3.0)?;
            tape.soft_cap(&scaled, 2.0)
        },
        |x| ((&x[0] * &x[1])? * 1.5)?.tanh()? * 2.0,
    );
}
