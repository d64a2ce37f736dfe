//! Each hand-written backward pass against candle's autograd, and each form of kernel against the other.

use std::sync::Arc;

use candle_core::{D, DType, Device, Tensor, Var};

use super::{
    agreement::{compare, difference, tolerance},
    *,
};
use crate::{error::Result, random::Key, testing::random};

/// Holds `ours` to the value and gradients of `plain`, in both forms.
fn agrees(
    shapes: &[&[usize]],
    ours: impl Fn(&mut Tape, &[Tensor]) -> Result<Tensor>,
    plain: impl Fn(&[Tensor]) -> candle_core::Result<Tensor>,
) {
    let variable = |(seed, shape)| Var::from_tensor(&random(seed, shape)).unwrap().into_inner();
    let inputs: Vec<_> = (0..).zip(shapes.iter().copied()).map(variable).collect();
    let expected = plain(&inputs).unwrap();
    let dy = random(99, expected.dims());
    let autograd = (&expected * &dy).unwrap().backward().unwrap();
    for compute in [Compute::cpu(), Compute::portable(&Device::Cpu, DType::F32)] {
        let mut tape = Tape::new(&compute, true);
        let mut gradients = Gradients::new(&compute);
        let y = ours(&mut tape, &inputs).unwrap();
        assert!(difference(&expected, &y).unwrap() < 1e-5, "{:?} forward", compute.form);
        tape.backward(&y, dy.clone(), &mut gradients, &mut |_| Ok(())).unwrap();
        for (index, input) in inputs.iter().enumerate() {
            let gap = difference(autograd.get(input).unwrap(), &gradients.take(input).unwrap()).unwrap();
            assert!(gap < 2e-5, "{:?} gradient {index} is off by {gap}", compute.form);
        }
    }
}

#[test]
fn a_linear_with_adapters_and_dropout_matches_autograd() {
    let mask = || Noise::new(Key(1)).mask(Key(2), Packing::single(0, 9).keys(), 21, 0.3);
    let ones = Tensor::ones((9, 21), DType::F32, &Device::Cpu).unwrap();
    let kept = Compute::cpu().kernels().dropout(&ones, &mask()).unwrap();
    agrees(
        &[&[9, 21], &[13, 21], &[13], &[3, 21], &[13, 3], &[5, 21], &[13, 5]],
        |tape, x| {
            let term = |at: usize, scale, mask| LowRank { a: x[at].clone(), b: x[at + 1].clone(), scale, mask };
            let terms = vec![term(3, 1.5, None), term(5, -0.5, Some(mask()))];
            tape.linear(&x[0], Some(&Matrix::Dense(x[1].clone())), Some(&x[2]), terms)
        },
        |x| {
            let first = (x[0].matmul(&x[3].t()?)?.matmul(&x[4].t()?)? * 1.5)?;
            let second = ((&x[0] * &kept)?.matmul(&x[5].t()?)?.matmul(&x[6].t()?)? * -0.5)?;
            x[0].matmul(&x[1].t()?)?.broadcast_add(&x[2])? + first + second
        },
    );
}

#[test]
fn scaling_columns_matches_autograd() {
    agrees(&[&[5, 7], &[7]], |tape, x| tape.scale_columns(&x[0], &x[1]), |x| x[0].broadcast_mul(&x[1]));
}

#[test]
fn gathering_rows_matches_autograd() {
    let rows = [3u32, 0, 3, 4, 3];
    agrees(
        &[&[6, 7]],
        |tape, x| tape.gather(&x[0], &rows),
        |x| x[0].index_select(&Tensor::new(&rows, &Device::Cpu)?, 0),
    );
}

#[test]
fn dropout_drops_its_rate_and_keeps_the_mean() {
    let ones = Tensor::ones((500, 400), DType::F32, &Device::Cpu).unwrap();
    let mask = Noise::new(Key(1)).mask(Key(2), Packing::single(0, 500).keys(), 400, 0.25);
    let kept = Compute::cpu().kernels().dropout(&ones, &mask).unwrap().flatten_all().unwrap().to_vec1::<f32>().unwrap();
    let dropped = kept.iter().filter(|&&value| value == 0.0).count() as f32 / kept.len() as f32;
    assert!((dropped - 0.25).abs() < 0.03);
    assert!(kept.iter().all(|&value| value == 0.0 || value == 1.0 / 0.75));
}

#[test]
fn both_norms_match_autograd() {
    for centred in [false, true] {
        agrees(
            &[&[7, 38], &[19]],
            |tape, x| tape.norm(&x[0], &x[1], NormSpec { epsilon: 1e-3, centred }),
            |x| {
                let runs = x[0].reshape((14, 19))?;
                let runs = if centred { runs.broadcast_sub(&runs.mean_keepdim(1)?)? } else { runs };
                let size = (runs.sqr()?.mean_keepdim(1)? + 1e-3)?.sqrt()?;
                runs.broadcast_div(&size)?.broadcast_mul(&x[1])?.reshape((7, 38))
            },
        );
    }
}

#[test]
fn gated_activations_match_autograd() {
    for f in Activation::ALL {
        let plain = |x: &Tensor| match f {
            Activation::Relu => x.relu(),
            Activation::Silu => x.silu(),
            Activation::Gelu => x.gelu_erf(),
            Activation::GeluTanh => x.gelu(),
            Activation::Tanh => x.tanh(),
            Activation::Sigmoid => (x.neg()?.exp()? + 1.0)?.recip(),
        };
        agrees(&[&[5, 37], &[5, 37]], |tape, x| tape.activate(f, &x[0], Some(&x[1])), |x| plain(&x[0])? * &x[1]);
        agrees(&[&[5, 37]], |tape, x| tape.activate(f, &x[0], None), |x| plain(&x[0]));
    }
}

#[test]
fn rotation_matches_autograd() {
    let angles = Angles::new(&[1.0, 0.3, 0.01], &Packing::single(4, 5), &Compute::cpu()).unwrap();
    agrees(
        &[&[5, 12]],
        |tape, x| tape.rotate(&x[0], &angles),
        |x| {
            let heads = x[0].reshape((1, 5, 2, 6))?.transpose(1, 2)?;
            candle_nn::rotary_emb::rope_slow(&heads, &angles.cos, &angles.sin)?.transpose(1, 2)?.reshape((5, 12))
        },
    );
}

#[test]
fn attention_over_a_shared_prefix_matches_autograd() {
    let rows = [[vec![0; 5], vec![1; 40]].concat(), vec![0; 5], [vec![0; 5], vec![2; 3]].concat()];
    let tokens = 48;
    for window in [None, Some(7)] {
        let heads = Heads { query: 4, key_value: 2, size: 6, scale: 0.4, window };
        let packing = Arc::new(Packing::of(&rows.each_ref().map(Vec::as_slice)).0);
        let mut mask = vec![f32::NEG_INFINITY; tokens * tokens];
        for (row, ids) in rows.iter().enumerate() {
            for (query, key) in (0..ids.len()).flat_map(|query| (0..=query).map(move |key| (query, key))) {
                if window.is_none_or(|window| query - key < window) {
                    mask[packing.index(row, query) * tokens + packing.index(row, key)] = 0.0;
                }
            }
        }
        let mask = Tensor::from_vec(mask, (tokens, tokens), &Device::Cpu).unwrap();
        agrees(
            &[&[tokens, 24], &[tokens, 12], &[tokens, 12]],
            |tape, x| tape.attend([&x[0], &x[1], &x[2]], heads, &packing),
            |x| {
                let head = |h: usize| {
                    let part = |which: usize, head: usize| x[which].narrow(1, 6 * head, 6)?.contiguous();
                    let scores = ((part(0, h)?.matmul(&part(1, h / 2)?.t()?)? * 0.4)? + &mask)?;
                    candle_nn::ops::softmax(&scores, D::Minus1)?.matmul(&part(2, h / 2)?)
                };
                Tensor::cat(&[head(0)?, head(1)?, head(2)?, head(3)?], 1)
            },
        );
    }
}

#[test]
fn the_loss_matches_autograd() {
    let logits = Var::from_tensor(&random(1, &[3, 50])).unwrap();
    let targets = [4, 49, 0];
    let mean = candle_nn::loss::cross_entropy(&logits, &Tensor::new(&targets, &Device::Cpu).unwrap()).unwrap();
    let autograd = mean.backward().unwrap();
    for compute in [Compute::cpu(), Compute::portable(&Device::Cpu, DType::F32)] {
        let (losses, gradient) = compute.kernels().cross_entropy(&logits.detach(), &targets, Some(1.0 / 3.0)).unwrap();
        assert!(difference(&mean, &losses.mean_all().unwrap()).unwrap() < 1e-6);
        assert!(difference(autograd.get(&logits).unwrap(), &gradient.unwrap()).unwrap() < 1e-6);
    }
}

#[test]
fn plain_candle_code_between_operations_gets_its_gradients() {
    agrees(
        &[&[1, 10], &[1, 10], &[4]],
        |tape, x| {
            let sum = tape.add(&x[0].sin()?, &x[1])?.sqr()?;
            let parts = tape.split(&sum, &[4, 2, 4])?;
            Ok(tape.add(&parts[0].broadcast_mul(&x[2])?, &(&parts[2] * sum.narrow(1, 3, 4)?)?)?.cos()?)
        },
        |x| {
            let sum = (x[0].sin()? + &x[1])?.sqr()?;
            (sum.narrow(1, 0, 4)?.broadcast_mul(&x[2])? + (sum.narrow(1, 6, 4)? * sum.narrow(1, 3, 4)?)?)?.cos()
        },
    );
}

#[test]
fn tuned_and_portable_kernels_agree_on_odd_shapes_in_every_precision() {
    for (dtype, seeds) in [(DType::F32, 0..24), (DType::BF16, 0..6), (DType::F16, 0..6)] {
        for (kernel, gap) in compare(&Compute::cpu(), &Compute::portable(&Device::Cpu, dtype), seeds).unwrap() {
            assert!(gap < tolerance(dtype), "{kernel} in {dtype:?} is off by {gap}");
        }
    }
}
