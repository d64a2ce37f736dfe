//! Each hand-written backward pass against candle's autograd, and each backend against the other.

mod cached;
mod layers;

use std::sync::Arc;

use candle_core::{D, DType, Device, Result, Tensor, Var};

use crate::{
    Kernel, Verdict,
    agreement::{compare, difference, tolerance},
    random::Key,
    *,
};

/// Seeded values in ±1.
fn random(seed: u64, shape: &[usize]) -> Tensor {
    let mut draws = Key(seed).draws();
    let values = (0..shape.iter().product()).map(|_| draws.within(1.0)).collect();
    Tensor::from_vec(values, shape, &Device::Cpu).unwrap()
}

fn both_backends() -> [Compute; 2] {
    [Compute::cpu(), Compute::composed(&Device::Cpu, DType::F32)]
}

/// The ids of a row: the prefix that all rows share, a stem of this length, and then `id` repeated.
fn row_of_ids(stem: usize, id: u32, repeats: usize) -> Vec<u32> {
    [vec![0; 5], vec![9; stem], vec![id; repeats]].concat()
}

/// Asserts that `ours` has the value and gradients of `plain`, on both backends.
fn assert_agrees(
    shapes: &[&[usize]],
    ours: impl Fn(&mut Tape, &[Tensor]) -> Result<Tensor>,
    plain: impl Fn(&[Tensor]) -> Result<Tensor>,
) {
    let mut inputs = Vec::new();
    for (seed, shape) in (0..).zip(shapes) {
        inputs.push(Var::from_tensor(&random(seed, shape)).unwrap().into_inner());
    }

    let expected = plain(&inputs).unwrap();
    let dy = random(99, expected.dims());
    let autograd = (&expected * &dy).unwrap().backward().unwrap();

    for compute in both_backends() {
        let mut tape = Tape::new(&compute, true);
        let mut gradients = Gradients::new(&compute);
        let y = ours(&mut tape, &inputs).unwrap();
        assert!(difference(&expected, &y).unwrap() < 1e-5, "{:?} forward", compute.kind);

        tape.backward(y, dy.clone(), &mut gradients, &mut |_| Ok(())).unwrap();
        for (index, input) in inputs.iter().enumerate() {
            let gap = difference(autograd.get(input).unwrap(), &gradients.take(input).unwrap()).unwrap();
            assert!(gap < 2e-5, "{:?} gradient {index} is off by {gap}", compute.kind);
        }
    }
}

#[test]
fn a_linear_with_adapters_and_dropout_matches_autograd() {
    let mask = || Noise::new(Key(1)).mask(Key(2), &Packing::single(0, 9).into(), 21, 0.3);
    let ones = Tensor::ones((9, 21), DType::F32, &Device::Cpu).unwrap();
    let kept = Compute::cpu().backend.dropout(&ones, &mask()).unwrap();
    assert_agrees(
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

/// An MLP: two projections of one input, an activation that is computed again for the backward pass, and a third.
#[test]
fn projections_that_share_an_input_match_autograd() {
    assert_agrees(
        &[&[9, 7], &[11, 7], &[11, 7], &[2, 7], &[11, 2], &[3, 11], &[7, 3]],
        |tape, x| {
            let term = |at: usize| vec![LowRank { a: x[at].clone(), b: x[at + 1].clone(), scale: 0.5, mask: None }];
            let layer = |at: usize, terms| Projection { weight: Some(Matrix::Dense(x[at].clone())), bias: None, terms };
            let parts = tape.linears(&x[0], vec![layer(1, Vec::new()), layer(1, Vec::new()), layer(2, term(3))])?;
            let hidden = tape.activate(Activation::Silu, &parts[1], Some(&parts[2]))?;
            tape.linear(&hidden, None, None, term(5))
        },
        |x| {
            let term = |input: &Tensor, at: usize| input.matmul(&x[at].t()?)?.matmul(&x[at + 1].t()?)? * 0.5;
            let up = (x[0].matmul(&x[2].t()?)? + term(&x[0], 3)?)?;
            term(&(x[0].matmul(&x[1].t()?)?.silu()? * up)?, 5)
        },
    );
}

#[test]
fn a_norm_that_is_computed_with_its_residual_add_matches_autograd_even_if_another_follows() {
    for expected in [2, 3] {
        assert_agrees(
            &[&[5, 9], &[5, 9], &[9], &[9]],
            |tape, x| {
                let spec = NormSpec { epsilon: 1e-3, centred: false, adds_one: true };
                let norm = |at: usize| NormWeights { weight: x[at].clone(), bias: Some(x[5 - at].clone()), spec };
                let sum = tape.add_before_norm(&x[0], &x[1], &norm(expected))?;
                let normed = tape.norm(&sum, &norm(2))?;
                tape.add(&sum, &normed)
            },
            |x| {
                let sum = (&x[0] + &x[1])?;
                let unit = sum.broadcast_div(&(sum.sqr()?.mean_keepdim(1)? + 1e-3)?.sqrt()?)?;
                unit.broadcast_mul(&(&x[2] + 1.0)?)?.broadcast_add(&x[3])? + sum
            },
        );
    }
}

/// In bf16, 1 + 2⁻⁹ is 1. The gain must still move a result that lies near the middle between two bf16 values.
#[test]
fn a_gain_of_one_plus_weight_is_not_rounded_to_the_activations_type() {
    let x = random(1, &[8, 64]).to_dtype(DType::BF16).unwrap();
    let weight = Tensor::full(1f32 / 512.0, 64, &Device::Cpu).unwrap();
    let norm = NormWeights { weight, bias: None, spec: NormSpec { epsilon: 1e-6, centred: false, adds_one: true } };

    let exact = Compute::cpu().backend.norm(&x.to_dtype(DType::F32).unwrap(), &norm).unwrap();
    let found = Compute::composed(&Device::Cpu, DType::BF16).backend.norm(&x, &norm).unwrap();
    assert_eq!(difference(&exact.to_dtype(DType::BF16).unwrap(), &found).unwrap(), 0.0);
}

#[test]
fn scaling_columns_matches_autograd() {
    assert_agrees(&[&[5, 7], &[7]], |tape, x| tape.scale_columns(&x[0], &x[1]), |x| x[0].broadcast_mul(&x[1]));
}

#[test]
fn gathering_rows_matches_autograd() {
    let rows = [3u32, 0, 3, 4, 3];
    let selection = BatchIndices::upload(&Packing::single(0, 6), &[], &rows, &[], &Device::Cpu).unwrap().sources;
    assert_agrees(
        &[&[6, 7]],
        |tape, x| tape.gather(&x[0], &selection),
        |x| x[0].index_select(&Tensor::new(&rows, &Device::Cpu)?, 0),
    );
}

#[test]
fn dropout_drops_its_rate_and_keeps_the_mean() {
    let ones = Tensor::ones((500, 400), DType::F32, &Device::Cpu).unwrap();
    let mask = Noise::new(Key(1)).mask(Key(2), &Packing::single(0, 500).into(), 400, 0.25);
    let kept = Compute::cpu().backend.dropout(&ones, &mask).unwrap();
    let kept = kept.flatten_all().unwrap().to_vec1::<f32>().unwrap();

    let dropped = kept.iter().filter(|&&value| value == 0.0).count() as f32 / kept.len() as f32;
    assert!((dropped - 0.25).abs() < 0.03);
    assert!(kept.iter().all(|&value| value == 0.0 || value == 1.0 / 0.75));
}

#[test]
fn both_norms_match_autograd() {
    for centred in [false, true] {
        assert_agrees(
            &[&[7, 38], &[19]],
            |tape, x| {
                let spec = NormSpec { epsilon: 1e-3, centred, adds_one: false };
                tape.norm(&x[0], &NormWeights { weight: x[1].clone(), bias: None, spec })
            },
            |x| {
                let runs = x[0].reshape((14, 19))?;
                let runs = if centred { runs.broadcast_sub(&runs.mean_keepdim(1)?)? } else { runs };
                let size = (runs.sqr()?.mean_keepdim(1)? + 1e-3)?.sqrt()?;
                runs.broadcast_div(&size)?.broadcast_mul(&x[1])?.reshape((7, 38))
            },
        );
    }
}

fn plain_activation(f: Activation, x: &Tensor) -> Result<Tensor> {
    match f {
        Activation::Relu => x.relu(),
        Activation::Silu => x.silu(),
        Activation::Gelu => x.gelu_erf(),
        Activation::GeluTanh => x.gelu(),
        Activation::Tanh => x.tanh(),
        Activation::Sigmoid => (x.neg()?.exp()? + 1.0)?.recip(),
    }
}

#[test]
fn gated_activations_match_autograd() {
    for f in Activation::ALL {
        assert_agrees(
            &[&[5, 37], &[5, 37]],
            |tape, x| tape.activate(f, &x[0], Some(&x[1])),
            |x| plain_activation(f, &x[0])? * &x[1],
        );
        assert_agrees(&[&[5, 37]], |tape, x| tape.activate(f, &x[0], None), |x| plain_activation(f, &x[0]));
    }
}

/// Rotates five tokens' heads of six values.
fn plain_rotation(x: &Tensor, angles: &Angles) -> Result<Tensor> {
    let heads = x.reshape((1, 5, (), 6))?.transpose(1, 2)?;
    let rotated = candle_nn::rotary_emb::rope_slow(&heads, &angles.cos, &angles.sin)?;
    rotated.transpose(1, 2)?.reshape(x.shape())
}

#[test]
fn rotation_matches_autograd() {
    let rotary = Rotary { frequencies: &[1.0, 0.3, 0.01], amplitude: 1.0, head_size: 6 };
    let angles = Compute::cpu().backend.rope_angles(rotary, &Packing::single(4, 5), &Device::Cpu).unwrap();
    assert_agrees(
        &[&[5, 12], &[5, 6]],
        |tape, x| Tensor::cat(&tape.rope(x, &angles)?, 1),
        |x| Tensor::cat(&[plain_rotation(&x[0], &angles)?, plain_rotation(&x[1], &angles)?], 1),
    );
}

/// `[tokens, tokens]`, which is 0 where a query sees a key and −∞ elsewhere.
fn attention_mask(rows: &[Vec<u32>], packing: &Packing, window: Option<usize>) -> Tensor {
    let tokens = packing.tokens();
    let mut mask = vec![f32::NEG_INFINITY; tokens * tokens];
    for (row, ids) in rows.iter().enumerate() {
        for query in 0..ids.len() {
            for key in 0..=query {
                if window.is_none_or(|window| query - key < window) {
                    mask[packing.index(row, query) * tokens + packing.index(row, key)] = 0.0;
                }
            }
        }
    }
    Tensor::from_vec(mask, (tokens, tokens), &Device::Cpu).unwrap()
}

/// Attention by its definition, for two query heads of six values to each key head.
fn plain_attention(q: &Tensor, k: &Tensor, v: &Tensor, mask: &Tensor, sinks: Option<&Tensor>) -> Result<Tensor> {
    let tokens = q.dim(0)?;
    let mut outputs = Vec::new();
    for head in 0..4 {
        let key_head = head / 2;
        let q = q.narrow(1, 6 * head, 6)?.contiguous()?;
        let k = k.narrow(1, 6 * key_head, 6)?.contiguous()?;
        let v = v.narrow(1, 6 * key_head, 6)?.contiguous()?;

        let mut scores = ((q.matmul(&k.t()?)? * 0.4)? + mask)?;
        if let Some(sinks) = sinks {
            let sink = sinks.get(head)?.broadcast_as((tokens, 1))?.contiguous()?;
            scores = Tensor::cat(&[scores, sink], 1)?;
        }
        let weights = candle_nn::ops::softmax(&scores, D::Minus1)?.narrow(1, 0, tokens)?;
        outputs.push(weights.contiguous()?.matmul(&v)?);
    }
    Tensor::cat(&outputs, 1)
}

#[test]
fn attention_over_a_shared_prefix_and_stem_matches_autograd() {
    let rows = [
        row_of_ids(0, 1, 40),
        row_of_ids(0, 0, 0),
        row_of_ids(4, 2, 9),
        row_of_ids(4, 0, 0),
        row_of_ids(4, 3, 5),
        row_of_ids(0, 4, 3),
    ];
    let tokens = 66;
    for (window, sinks) in [(None, None), (Some(7), Some(random(5, &[4])))] {
        let heads = Heads { query: 4, key_value: 2, size: 6, scale: 0.4, window };
        let (packing, _) = Packing::of_groups(&rows.each_ref().map(Vec::as_slice), &[1, 1, 3, 1], vec![0; 6], true);
        let packing = Arc::new(packing);
        let mask = attention_mask(&rows, &packing, window);
        assert_agrees(
            &[&[tokens, 24], &[tokens, 12], &[tokens, 12]],
            |tape, x| tape.attention([&x[0], &x[1], &x[2]], heads, sinks.as_ref(), &packing),
            |x| plain_attention(&x[0], &x[1], &x[2], &mask, sinks.as_ref()),
        );
    }
}

#[test]
fn the_loss_matches_autograd() {
    let logits = Var::from_tensor(&random(1, &[3, 50])).unwrap();
    let targets = Tensor::new(&[4u32, 49, 0], &Device::Cpu).unwrap();
    let mean = candle_nn::loss::cross_entropy(&logits, &targets).unwrap();
    let autograd = mean.backward().unwrap();

    for compute in both_backends() {
        let (losses, gradient) =
            compute.backend.cross_entropy(logits.detach().copy().unwrap(), &targets, Some(1.0 / 3.0)).unwrap();
        assert!(difference(&mean, &losses.mean_all().unwrap()).unwrap() < 1e-6);
        assert!(difference(autograd.get(&logits).unwrap(), &gradient.unwrap()).unwrap() < 1e-6);
    }
}

#[test]
fn each_divergence_matches_autograd() {
    let logits = Var::from_tensor(&random(1, &[3, 50])).unwrap();
    let teacher_logits = random(2, &[3, 50]);
    // In f32, autograd's own rounding would be larger than the kernels'.
    let p = candle_nn::ops::softmax(&logits.to_dtype(DType::F64).unwrap(), 1).unwrap();
    let q = candle_nn::ops::softmax(&teacher_logits.to_dtype(DType::F64).unwrap(), 1).unwrap();
    let kl = |a: &Tensor, b: &Tensor| (a * (a / b).unwrap().log().unwrap()).unwrap().sum_all().unwrap();
    let mixture = ((&p * 0.7).unwrap() + (&q * 0.3).unwrap()).unwrap();
    let jensen_shannon = ((kl(&q, &mixture) * 0.3).unwrap() + (kl(&p, &mixture) * 0.7).unwrap()).unwrap();

    for (beta, sum) in [(0.0, kl(&q, &p)), (1.0, kl(&p, &q)), (0.3, jensen_shannon)] {
        let autograd = sum.backward().unwrap();
        for compute in both_backends() {
            let copy = logits.detach().copy().unwrap();
            let divergence = crate::Divergence { beta };
            let (losses, gradient) = compute.backend.divergence(copy, &teacher_logits, divergence, Some(1.0)).unwrap();
            assert!(difference(&sum, &losses.sum_all().unwrap()).unwrap() < 1e-5, "{beta}");
            assert!(difference(autograd.get(&logits).unwrap(), &gradient.unwrap()).unwrap() < 1e-5, "{beta}");
        }
    }
}

#[test]
fn plain_candle_code_between_operations_gets_its_gradients() {
    assert_agrees(
        &[&[1, 10], &[1, 10], &[4]],
        |tape, x| {
            let sum = tape.add(&x[0].sin()?, &x[1])?.sqr()?;
            let parts = tape.split(&sum, &[4, 2, 4])?;
            tape.add(&parts[0].broadcast_mul(&x[2])?, &(&parts[2] * sum.narrow(1, 3, 4)?)?)?.cos()
        },
        |x| {
            let sum = (x[0].sin()? + &x[1])?.sqr()?;
            (sum.narrow(1, 0, 4)?.broadcast_mul(&x[2])? + (sum.narrow(1, 6, 4)? * sum.narrow(1, 3, 4)?)?)?.cos()
        },
    );
}

#[test]
fn the_cpu_and_composed_backends_agree_on_odd_shapes_in_every_precision() {
    for (dtype, seeds) in [(DType::F32, 0..24), (DType::BF16, 0..6), (DType::F16, 0..6)] {
        let composed = Compute::composed(&Device::Cpu, dtype);
        for (kernel, gap) in compare(&Compute::cpu(), &composed, seeds).unwrap() {
            assert!(gap < tolerance(dtype), "{kernel} in {dtype:?} is off by {gap}");
        }
    }
}

#[test]
fn the_check_finds_a_kernel_that_is_wrong_or_fails_and_blames_no_other() {
    struct Faulty;
    impl Backend for Faulty {
        fn activate_backward(&self, _: Activation, _: &Tensor, dy: &Tensor) -> Result<Tensor> {
            Ok(dy.clone())
        }

        fn sum(&self, x: &Tensor) -> Result<Tensor> {
            x.sum_keepdim(0)? * f64::NAN
        }

        fn dropout(&self, _: &Tensor, _: &Mask) -> Result<Tensor> {
            candle_core::bail!("no such kernel")
        }
    }

    let faulty = Compute { backend: Arc::new(Faulty), ..Compute::composed(&Device::Cpu, DType::F32) };
    let verdict = |kernel| Verdict::of(kernel, &faulty).unwrap();
    assert!(matches!(verdict(Kernel::Activation), Verdict::Disagrees { difference: Some(0.1..) }));
    assert_eq!(verdict(Kernel::Optimizer), Verdict::Disagrees { difference: None });
    assert_eq!(verdict(Kernel::Dropout), Verdict::Fails { reason: "no such kernel".into() });
    assert_eq!(verdict(Kernel::Norm), Verdict::Agrees { difference: 0.0 });
}
