//! Checks each kernel against a plain sum, for every stored format and every instruction set.

use std::sync::Arc;

use candle_core::{DType, Device, Tensor};
use half::bf16;

use super::{
    operands::{Left, Matmul, Mode, Product, Task},
    plan::Rectangle,
    run::{InBf16, InF32, with_scratch},
    *,
};
use crate::{
    FP8_VALUES, Matrix, Noise, PackedWeight, Packing, Quantization,
    cpu::{
        access::WeightGuard,
        instructions::{BLOCK, Instructions, WithInstructions, tests::with_every_instruction_set},
        stored::StoredWeights,
    },
    random::Key,
};

fn random(seed: u64, count: usize) -> Vec<f32> {
    let mut draws = Key(seed).draws();
    (0..count).map(|_| draws.within(1.0)).collect()
}

/// A `[rows, columns]` weight in each format that it can have.
fn in_every_format(rows: usize, columns: usize) -> Vec<Matrix> {
    let cpu = &Device::Cpu;
    let count = rows * columns;
    let dense = Tensor::from_vec(random(1, count), (rows, columns), cpu).unwrap();
    let mut all =
        Vec::from([DType::F32, DType::BF16, DType::F16].map(|dtype| Matrix::Dense(dense.to_dtype(dtype).unwrap())));
    if !columns.is_multiple_of(BLOCK) {
        return all;
    }
    all.extend([Quantization::Q8, Quantization::Q4].map(|format| Matrix::quantize(&dense, format, cpu).unwrap()));

    let mut draws = Key(2).draws();
    let mut bytes = |count: usize, draw: fn(usize) -> usize| {
        Tensor::from_iter((0..count).map(|_| draw(draws.below(256)) as u8), cpu).unwrap()
    };
    // FP8 by blocks, by rows and by odd blocks; NF4, whose blocks cross rows; and MXFP4.
    for (is_fp8, block, run) in
        [(true, 64, columns), (true, columns, columns), (true, 24, columns), (false, 64, count), (false, 32, columns)]
    {
        let blocks = count / run * run.div_ceil(block);
        let mut scales = Tensor::new(random(3, blocks), cpu).unwrap();
        if !is_fp8 && block == 32 {
            scales = bytes(blocks, |byte| 125 + byte % 3);
        }
        let codes = if is_fp8 { bytes(count, |byte| byte & 0xbf) } else { bytes(count / 2, |byte| byte) };
        let table = Tensor::new(if is_fp8 { FP8_VALUES.to_vec() } else { random(4, 16) }, cpu).unwrap();
        let weight = PackedWeight { shape: (rows, columns), codes, table, scales, block, run };
        all.push(Matrix::Packed { weight: Arc::new(weight), transposed: false });
    }
    all
}

/// A product that is added to ones by the tasks of three threads, and what that must give.
#[derive(Clone, Copy)]
struct Check<'a> {
    product: Product<'a>,
    expected: &'a [f32],
    tolerance: f32,
}

impl WithInstructions for Check<'_> {
    type Output = ();

    fn with<I: Instructions>(self, isa: I) {
        let Product { matmul, mode } = self.product;
        let mut result = vec![1.0; self.expected.len()];
        let output = self.product.output(&mut result, true);
        self.product.check_operands();
        for Rectangle { rows, columns } in self.product.plan_tasks(3, I::LANES) {
            let task = &Task { matmul, mode, output, rows, columns };
            with_scratch(|scratch| match mode {
                Mode::Bf16 { .. } => InBf16 { task, scratch }.with(isa),
                _ => InF32 { task, scratch }.with(isa),
            });
        }
        for (at, (found, expected)) in result.iter().zip(self.expected).enumerate() {
            let place = format_args!("at {at} of {:?}, with {}", matmul.size, std::any::type_name::<I>());
            assert!((found - expected).abs() <= self.tolerance, "{found} is not {expected} {place}");
        }
    }
}

/// Calls `test` with a matmul of each shape by each format, and with its operands' values.
fn for_each_matmul(shapes: &[([usize; 3], bool)], test: impl Fn(Matmul, &[f32], &[Vec<f32>])) {
    for &([m, k, n], transposed) in shapes {
        let x = random(5, m * k);
        for stored in if transposed { in_every_format(n, k) } else { in_every_format(k, n) } {
            let weight = if transposed { stored.t().unwrap() } else { stored };
            let guard = WeightGuard::new(&weight).unwrap();
            let matmul = Matmul { left: Left::rows(&x, k), right: guard.right().unwrap(), size: [m, k, n], scale: 0.5 };
            test(matmul, &x, &weight.to_dtype(DType::F32).unwrap().to_vec2().unwrap());
        }
    }
}

/// `1 + scale · Σ term(row, step, column)` for each element of the result.
fn plain_sums(Matmul { size: [m, k, n], scale, .. }: Matmul, term: impl Fn(usize, usize, usize) -> f32) -> Vec<f32> {
    let sum = |at: usize| (0..k).map(|step| f64::from(term(at / n, step, at % n))).sum::<f64>();
    (0..m * n).map(|at| 1.0 + scale * sum(at) as f32).collect()
}

/// Shapes for the tiled kernel: with odd sizes, several blocks along `k` or `n`, and a thin result.
const TILED: [([usize; 3], bool); 7] = [
    ([67, 801, 5], true),
    ([7, 96, 77], true),
    ([7, 35, 130], false),
    ([50, 9, 16], false),
    ([13, 1601, 32], false),
    ([5, 3, 1888], false),
    ([8, 64, 96], false),
];

#[test]
fn every_kernel_multiplies_by_every_format() {
    let by_dots = [[2, 70, 9], [1, 40, 7], [4, 16, 33], [3, 288, 5], [17, 256, 10], [5, 801, 13], [7, 1632, 6]];
    let streamed = [[1, 192, 67], [1, 96, 5], [1, 32, 1], [2, 160, 18], [2, 864, 9]];
    let few_rows = by_dots.into_iter().chain(streamed).map(|size| (size, true));
    for_each_matmul(&Vec::from_iter(few_rows.chain(TILED)), |matmul, x, weight| {
        let k = matmul.size[1];
        let expected = &plain_sums(matmul, |row, step, column| x[row * k + step] * weight[step][column]);
        let scale = (k as f32).sqrt();
        with_every_instruction_set(Check { product: matmul.into(), expected, tolerance: scale * 1e-6 });
        if matches!(matmul.right.values, StoredWeights::Blocks(..)) {
            // An activation of up to 1 may be rounded by 2⁻¹⁶.
            let product = Product { matmul, mode: Mode::MayUseIntegers };
            with_every_instruction_set(Check { product, expected, tolerance: scale / 65536.0 });
        }
    });
}

#[test]
fn a_product_in_bf16_has_the_same_bits_with_every_instruction_set() {
    let rounded = |value: f32| bf16::from_f32(value).to_f32();
    let few_rows = [([1, 64, 9], true), ([3, 1, 4], true), ([2, 1664, 3], true)];
    for_each_matmul(&[&TILED[..], &few_rows].concat(), |matmul, x, weight| {
        let [m, k, n] = matmul.size;
        let rows = RoundedRows::new(x, m, k);
        let product = rows.multiply(0, matmul);
        let steps = Vec::from_iter(0..k);
        let mut expected = vec![1.0; m * n];
        for (at, total) in expected.iter_mut().enumerate() {
            for block in steps.chunks(2 * product.matmul.block_depth()) {
                let mut sum = 0.0;
                for &step in block.chunks(2).flat_map(|pair| pair.iter().rev()) {
                    sum += rounded(x[at / n * k + step]) * rounded(weight[step][at % n]);
                }
                *total += matmul.scale * sum;
            }
        }
        with_every_instruction_set(Check { product, expected: &expected, tolerance: 0.0 });
    });
}

#[test]
fn dropout_applies_to_either_operand_or_to_the_result() {
    for_each_matmul(&[([13, 801, 70], false), ([3, 5, 1888], false)], |matmul, x, weight| {
        let [m, k, n] = matmul.size;
        let mask = |rows, width| Noise::new(Key(1)).mask(Key(2), &Packing::single(0, rows).into(), width, 0.3);
        let [of_left, of_right, of_result] = [mask(m, k), mask(k, n), mask(m, n)];
        for mode in [Mode::DropsLeft(&of_left), Mode::DropsRight(&of_right), Mode::DropsResult(&of_result)] {
            let expected = &plain_sums(matmul, |row, step, column| {
                let factor = match mode {
                    Mode::DropsLeft(mask) => mask.factors(row)[step],
                    Mode::DropsRight(mask) => mask.factors(step)[column],
                    _ => of_result.factors(row)[column],
                };
                factor * x[row * k + step] * weight[step][column]
            });
            with_every_instruction_set(Check { product: Product { matmul, mode }, expected, tolerance: 1e-4 });
        }
    });
}

#[test]
fn sums_have_their_bias_and_all_their_products() {
    let [x, weight, bias] = [random(1, 9 * 300), random(2, 300 * 70), random(3, 70)];
    for m in [1, 9] {
        let product = |k: usize| {
            Product::from(Matmul {
                left: Left::rows(&x, k),
                right: Right::columns(&weight, k),
                size: [m, k, 70],
                scale: 1.0,
            })
        };
        let cases = [(&bias[..], &[0, 288, 5][..]), (&[], &[0, 288]), (&bias, &[]), (&[], &[0])];
        let sums = cases.map(|(bias, depths)| Sum {
            size: [m, 70],
            bias,
            products: depths.iter().copied().map(product).collect(),
        });
        for ((bias, depths), found) in cases.iter().zip(compute_sums(&sums)) {
            assert_eq!(found.len(), m * 70);
            for (at, value) in found.iter().enumerate() {
                let dot = |&k: &usize| (0..k).map(|i| x[at / 70 * k + i] * weight[at % 70 * k + i]).sum::<f32>();
                assert!((value - bias.get(at % 70).unwrap_or(&0.0) - depths.iter().map(dot).sum::<f32>()).abs() < 1e-4);
            }
        }
    }
}

/// One row by q8 or q4 may be multiplied as integers, with a scale for each block.
#[test]
fn an_outlier_a_block_of_zeros_and_a_nan_survive_the_rounding_of_activations() {
    for stored in in_every_format(8, 96).into_iter().filter(|weight| matches!(weight, Matrix::Blocks { .. })) {
        let weight = stored.t().unwrap();
        let values: Vec<Vec<f32>> = weight.to_dtype(DType::F32).unwrap().to_vec2().unwrap();
        let guard = WeightGuard::new(&weight).unwrap();
        let multiply = |x: &[f32]| {
            let matmul =
                Matmul { left: Left::rows(x, 96), right: guard.right().unwrap(), size: [1, 96, 8], scale: 1.0 };
            Product { matmul, mode: Mode::MayUseIntegers }.compute()
        };
        let mut x = random(1, 96);
        x[..BLOCK].fill(0.0);
        x[40] = -300.0;
        for (column, found) in multiply(&x).into_iter().enumerate() {
            let expected: f32 = (0..96).map(|step| x[step] * values[step][column]).sum();
            assert!((found - expected).abs() < 0.03, "{found} is not {expected}");
        }
        for bad in [f32::NAN, f32::INFINITY] {
            x[70] = bad;
            assert!(multiply(&x).iter().all(|value| !value.is_finite()));
        }
    }
}
