//! The operations of gated, recurrent and sparse layers, against their definitions under candle's autograd.

use std::sync::Arc;

use candle_core::{Device, Result, Tensor};

use super::{agrees, random};
use crate::*;

fn sigmoid(x: &Tensor) -> Result<Tensor> {
    (x.neg()?.exp()? + 1.0)?.recip()
}

/// Rows behind a shared prefix, of which three share a stem. One has several chunks, and two have no token of their own.
fn batch() -> Arc<Packing> {
    let row = |stem: usize, id: u32, own: usize| [vec![0; 5], vec![9; stem], vec![id; own]].concat();
    let rows = [row(0, 1, 70), row(2, 2, 3), row(2, 0, 0), row(2, 3, 1), row(0, 0, 0), row(0, 4, 2)];
    Arc::new(Packing::of_groups(&rows.each_ref().map(Vec::as_slice), &[1, 3, 1, 1], vec![0; 6], true).0)
}

/// Runs `compute` on each whole row by itself, given its packed tokens, and packs the results for each token.
fn row_by_row(packing: &Packing, compute: impl Fn(&[usize]) -> Result<Vec<Tensor>>) -> Result<Tensor> {
    let mut all = Vec::new();
    for row in 0..packing.rows().len() {
        let tokens: Vec<_> = (0..packing.row_length(row)).map(|position| packing.index(row, position)).collect();
        let known = tokens.iter().filter(|token| **token < all.len()).count();
        all.extend(compute(&tokens)?.into_iter().skip(known));
    }
    Tensor::stack(&all, 0)
}

#[test]
fn a_scan_in_chunks_matches_the_recurrence_token_by_token() {
    let (packing, skip) = (batch(), random(7, &[2]));
    let weights =
        StepWeights { log_rate: (random(8, &[2]) - 2.0).unwrap(), bias: random(9, &[2]), limits: (0.0, f32::INFINITY) };
    for is_delta_rule in [true, false] {
        let heads = ScanHeads { key: 1, value: 2, key_size: 3, value_size: 4, is_delta_rule };
        let shapes: [&[usize]; 5] = [&[83, 3], &[83, 3], &[83, 8], &[83, 2], &[83, 2]];
        let ours = |tape: &mut Tape, x: &[Tensor]| {
            let [g, beta] = tape.scan_steps(&x[3], x.get(4), weights.clone())?;
            let inputs = [x[0].clone(), x[1].clone(), x[2].clone(), g, beta];
            tape.scan(Scan { heads, inputs, skip: Some(skip.clone()) }, &packing)
        };
        let plain = |x: &[Tensor]| {
            let steps = (x[3].broadcast_add(&weights.bias)?.exp()? + 1.0)?.log()?;
            let decays = steps.broadcast_mul(&weights.log_rate.exp()?.neg()?)?.exp()?;
            let beta = x.get(4).map_or(Ok(steps), sigmoid)?;
            row_by_row(&packing, |tokens| {
                let mut state = Tensor::zeros((2, 3, 4), x[0].dtype(), &Device::Cpu)?;
                let step = |&token: &usize| {
                    let part = |all: &Tensor, shape: (usize, usize, usize)| all.get(token)?.reshape(shape);
                    let (q, k, v) = (part(&x[0], (1, 3, 1))?, part(&x[1], (1, 3, 1))?, part(&x[2], (2, 1, 4))?);
                    state = state.broadcast_mul(&part(&decays, (2, 1, 1))?)?;
                    let r = if is_delta_rule { (&v - state.broadcast_mul(&k)?.sum_keepdim(1)?)? } else { v.clone() };
                    state = (&state + k.broadcast_mul(&r.broadcast_mul(&part(&beta, (2, 1, 1))?)?)?)?;
                    (state.broadcast_mul(&q)?.sum_keepdim(1)? + v.broadcast_mul(&skip.reshape((2, 1, 1))?)?)?
                        .flatten_all()
                };
                tokens.iter().map(step).collect()
            })
        };
        // candle's autograd recurses through every token.
        let test = || agrees(&shapes[..4 + usize::from(is_delta_rule)], ours, plain);
        std::thread::scope(|scope| {
            std::thread::Builder::new().stack_size(64 << 20).spawn_scoped(scope, test).unwrap().join().unwrap()
        });
    }
}

#[test]
fn a_convolution_sees_its_own_row_and_the_prefix_only() {
    let (packing, taps, bias) = (batch(), random(7, &[4, 3]), random(8, &[3]));
    let plain = |x: &[Tensor]| {
        row_by_row(&packing, |tokens| {
            let output = |at: usize| {
                let mut seen = tokens[..=at].iter().rev().zip((0..4).rev());
                seen.try_fold(bias.clone(), |sum, (&token, tap)| sum + x[0].get(token)? * taps.get(tap)?)
            };
            (0..tokens.len()).map(output).collect()
        })
    };
    agrees(&[&[83, 3]], |tape, x| tape.convolve(&x[0], &taps, Some(&bias), &packing), plain);
}

#[test]
fn routed_experts_with_an_adapter_match_running_every_expert() {
    let (weight, bias, scales) = (random(7, &[5 * 6, 4]), random(8, &[5, 6]), random(9, &[5]));
    for is_normalized in [true, false] {
        let ours = |tape: &mut Tape, x: &[Tensor]| {
            let (routing, weights) =
                tape.route(&x[1], TopK { count: 2, is_normalized, scales: Some(scales.clone()) })?;
            let slots = tape.gather(&x[0], &routing.tokens)?;
            let terms = vec![(x[2].clone(), x[3].clone(), 0.5)];
            let projection = ExpertProjection { weight: (&weight).into(), bias: Some(bias.clone()), terms };
            let y = tape.expert_linear(&slots, projection, &routing)?;
            let weighted = tape.multiply(&y, &weights)?;
            tape.scatter_sum(&weighted, &routing.tokens)
        };
        let plain = |x: &[Tensor]| {
            let second_best = x[1].detach().sort_last_dim(false)?.0.narrow(1, 1, 1)?;
            let chosen = (x[1].exp()? * x[1].broadcast_ge(&second_best)?.to_dtype(x[1].dtype())?)?;
            let total = if is_normalized { chosen.clone() } else { x[1].exp()? }.sum_keepdim(1)?;
            let shares = chosen.broadcast_div(&total)?.broadcast_mul(&scales)?;
            let output = |expert: usize| {
                let b = x[3].reshape((6, 3, 5))?.get_on_dim(2, expert)?.contiguous()?;
                let merged = (weight.narrow(0, 6 * expert, 6)? + (b.matmul(&x[2].narrow(0, 3 * expert, 3)?)? * 0.5)?)?;
                x[0].matmul(&merged.t()?)?
                    .broadcast_add(&bias.get(expert)?)?
                    .broadcast_mul(&shares.narrow(1, expert, 1)?)
            };
            (1..5).try_fold(output(0)?, |sum, expert| sum + output(expert)?)
        };
        agrees(&[&[9, 4], &[9, 5], &[5 * 3, 4], &[6, 3 * 5]], ours, plain);
    }
}

#[test]
fn gating_and_soft_capping_match_autograd() {
    let alternate = |x: &Tensor, first| x.reshape((5, 7, 2))?.get_on_dim(2, first);
    agrees(
        &[&[5, 14]],
        |tape, x| tape.glu(Glu::Halves(Activation::Silu), &x[0]),
        |x| x[0].narrow(1, 0, 7)?.silu()? * x[0].narrow(1, 7, 7)?,
    );
    agrees(
        &[&[5, 14]],
        |tape, x| tape.glu(Glu::Clamped { alpha: 1.5, limit: 0.5 }, &x[0]),
        |x| {
            let gate = alternate(&x[0], 0)?.minimum(0.5f32)?;
            sigmoid(&(&gate * 1.5)?)? * gate * (alternate(&x[0], 1)?.clamp(-0.5f32, 0.5f32)? + 1.0)?
        },
    );
    agrees(
        &[&[5, 7], &[5, 7]],
        |tape, x| tape.multiply(&x[0], &x[1]).and_then(|y| tape.scale(&y, 3.0)).and_then(|y| tape.soft_cap(&y, 2.0)),
        |x| ((&x[0] * &x[1])? * 1.5)?.tanh()? * 2.0,
    );
}
