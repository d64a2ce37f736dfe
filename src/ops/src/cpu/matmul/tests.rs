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
    random::{Draws, Key},
};

fn random(seed: u64, count: usize) -> Vec<f32> {
    let mut draws = Key(seed).draws();
    (0..count).map(|_| draws.within(1.0)).collect()
}

/// Random bytes, each passed through `restrict`.
fn random_bytes(draws: &mut Draws, count: usize, restrict: fn(usize) -> usize) -> Tensor {
    let bytes = (0..count).map(|_| restrict(draws.below(256)) as u8);
    Tensor::from_iter(bytes, &Device::Cpu).unwrap()
}

#[derive(Clone, Copy)]
enum PackedFormat {
    Fp8 {
        block: usize,
    },
    /// Its blocks cross rows.
    Nf4,
    Mxfp4,
}

fn packed(format: PackedFormat, rows: usize, columns: usize, draws: &mut Draws) -> Matrix {
    let cpu = &Device::Cpu;
    let count = rows * columns;
    let block = match format {
        PackedFormat::Fp8 { block } => block,
        PackedFormat::Nf4 => 64,
        PackedFormat::Mxfp4 => 32,
    };
    let run = if matches!(format, PackedFormat::Nf4) { count } else { columns };

    let blocks = count / run * run.div_ceil(block);
    let scales = match format {
        PackedFormat::Mxfp4 => random_bytes(draws, blocks, |byte| 125 + byte % 3),
        _ => Tensor::new(random(3, blocks), cpu).unwrap(),
    };

    let codes;
    let table;
    if matches!(format, PackedFormat::Fp8 { .. }) {
        codes = random_bytes(draws, count, |byte| byte & 0xbf);
        table = Tensor::new(FP8_VALUES.to_vec(), cpu).unwrap();
    } else {
        codes = random_bytes(draws, count / 2, |byte| byte);
        table = Tensor::new(random(4, 16), cpu).unwrap();
    }

    let weight = PackedWeight { shape: (rows, columns), codes, table, scales, block, run };
    Matrix::Packed { weight: Arc::new(weight), transposed: false }
}

/// A `[rows, columns]` weight in each format that it can have.
fn in_every_format(rows: usize, columns: usize) -> Vec<Matrix> {
    let cpu = &Device::Cpu;
    let dense = Tensor::from_vec(random(1, rows * columns), (rows, columns), cpu).unwrap();
    let mut all = Vec::new();
    for dtype in [DType::F32, DType::BF16, DType::F16] {
        all.push(Matrix::Dense(dense.to_dtype(dtype).unwrap()));
    }
    if !columns.is_multiple_of(BLOCK) {
        return all;
    }

    for format in [Quantization::Q8, Quantization::Q4] {
        all.push(Matrix::quantize(&dense, format, cpu).unwrap());
    }

    let mut draws = Key(2).draws();
    // FP8 has scales for blocks, for rows, and for blocks of an odd size.
    for block in [64, columns, 24] {
        all.push(packed(PackedFormat::Fp8 { block }, rows, columns, &mut draws));
    }
    all.push(packed(PackedFormat::Nf4, rows, columns, &mut draws));
    all.push(packed(PackedFormat::Mxfp4, rows, columns, &mut draws));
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
        let output = self.product.output(&mut result, Store::Add);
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

/// A matmul's size, and how its weight is stored.
#[derive(Clone, Copy)]
struct Shape {
    size: Size,
    transposed: bool,
}

const fn by_rows(m: usize, k: usize, n: usize) -> Shape {
    Shape { size: Size { m, k, n }, transposed: false }
}

const fn by_columns(m: usize, k: usize, n: usize) -> Shape {
    Shape { size: Size { m, k, n }, transposed: true }
}

/// Calls `test` with a matmul of each shape by each format, and with its operands' values.
fn for_each_matmul(shapes: &[Shape], test: impl Fn(Matmul, &[f32], &[Vec<f32>])) {
    for &Shape { size, transposed } in shapes {
        let Size { m, k, n } = size;
        let x = random(5, m * k);
        let formats = if transposed { in_every_format(n, k) } else { in_every_format(k, n) };
        for stored in formats {
            let weight = if transposed { stored.t().unwrap() } else { stored };
            let guard = WeightGuard::new(&weight).unwrap();
            let matmul = Matmul { left: Left::rows(&x, k), right: guard.right().unwrap(), size, scale: 0.5 };
            test(matmul, &x, &weight.to_dtype(DType::F32).unwrap().to_vec2().unwrap());
        }
    }
}

/// `1 + scale · Σ term(row, step, column)` for each element of the result.
fn plain_sums(matmul: Matmul, term: impl Fn(usize, usize, usize) -> f32) -> Vec<f32> {
    let Size { m, k, n } = matmul.size;
    let mut sums = Vec::with_capacity(m * n);
    for row in 0..m {
        for column in 0..n {
            let sum: f64 = (0..k).map(|step| f64::from(term(row, step, column))).sum();
            sums.push(1.0 + matmul.scale * sum as f32);
        }
    }
    sums
}

/// Shapes for the tiled kernel: with odd sizes, several blocks along `k` or `n`, and a thin result.
const TILED: [Shape; 7] = [
    by_columns(67, 801, 5),
    by_columns(7, 96, 77),
    by_rows(7, 35, 130),
    by_rows(50, 9, 16),
    by_rows(13, 1601, 32),
    by_rows(5, 3, 1888),
    by_rows(8, 64, 96),
];

#[test]
fn every_kernel_multiplies_by_every_format() {
    let by_dots = [[2, 70, 9], [1, 40, 7], [4, 16, 33], [3, 288, 5], [17, 256, 10], [5, 801, 13], [7, 1632, 6]];
    let streamed = [[1, 192, 67], [1, 96, 5], [1, 32, 1], [2, 160, 18], [2, 864, 9]];
    let mut shapes = Vec::new();
    for [m, k, n] in by_dots.into_iter().chain(streamed) {
        shapes.push(by_columns(m, k, n));
    }
    shapes.extend(TILED);

    for_each_matmul(&shapes, |matmul, x, weight| {
        let k = matmul.size.k;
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
    let few_rows = [by_columns(1, 64, 9), by_columns(3, 1, 4), by_columns(2, 1664, 3)];
    for_each_matmul(&[&TILED[..], &few_rows].concat(), |matmul, x, weight| {
        let Size { m, k, n } = matmul.size;
        let rows = RoundedRows::new(x, m, k);
        let product = rows.multiply(0, matmul);

        let steps: Vec<usize> = (0..k).collect();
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
    for_each_matmul(&[by_rows(13, 801, 70), by_rows(3, 5, 1888)], |matmul, x, weight| {
        let Size { m, k, n } = matmul.size;
        let mask = |rows, width| Noise::new(Key(1)).mask(Key(2), &Packing::single(0, rows).into(), width, 0.3);
        let of_left = mask(m, k);
        let of_right = mask(k, n);
        let of_result = mask(m, n);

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
    struct Case<'a> {
        bias: &'a [f32],
        /// Each product's `k`.
        depths: &'a [usize],
    }
    let x = random(1, 9 * 300);
    let weight = random(2, 300 * 70);
    let bias = random(3, 70);
    let cases = [
        Case { bias: &bias, depths: &[0, 288, 5] },
        Case { bias: &[], depths: &[0, 288] },
        Case { bias: &bias, depths: &[] },
        Case { bias: &[], depths: &[0] },
    ];

    for m in [1, 9] {
        let mut sums = Vec::new();
        for case in &cases {
            let mut products = Vec::new();
            for &k in case.depths {
                let size = Size { m, k, n: 70 };
                products.push(
                    Matmul { left: Left::rows(&x, k), right: Right::columns(&weight, k), size, scale: 1.0 }.into(),
                );
            }
            sums.push(Sum { rows: m, columns: 70, bias: case.bias, products });
        }

        for (case, found) in cases.iter().zip(compute_sums(&sums)) {
            assert_eq!(found.len(), m * 70);
            for (at, value) in found.iter().enumerate() {
                let row = at / 70;
                let column = at % 70;
                let dot = |&k: &usize| (0..k).map(|i| x[row * k + i] * weight[column * k + i]).sum::<f32>();
                let products: f32 = case.depths.iter().map(dot).sum();
                let bias = case.bias.get(column).unwrap_or(&0.0);
                assert!((value - bias - products).abs() < 1e-4);
            }
        }
    }
}

fn multiply_in_integers(row: &[f32], weight: &Matrix) -> Vec<f32> {
    let (k, n) = weight.dims2().unwrap();
    let guard = WeightGuard::new(weight).unwrap();
    let size = Size { m: 1, k, n };
    let matmul = Matmul { left: Left::rows(row, k), right: guard.right().unwrap(), size, scale: 1.0 };
    Product { matmul, mode: Mode::MayUseIntegers }.compute()
}

/// One row by q8 or q4 may be multiplied as integers, with a scale for each block.
#[test]
fn an_outlier_a_block_of_zeros_and_a_nan_survive_the_rounding_of_activations() {
    for stored in in_every_format(8, 96) {
        if !matches!(stored, Matrix::Blocks { .. }) {
            continue;
        }
        let weight = stored.t().unwrap();
        let values: Vec<Vec<f32>> = weight.to_dtype(DType::F32).unwrap().to_vec2().unwrap();

        let mut x = random(1, 96);
        x[..BLOCK].fill(0.0);
        x[40] = -300.0;
        for (column, found) in multiply_in_integers(&x, &weight).into_iter().enumerate() {
            let expected: f32 = (0..96).map(|step| x[step] * values[step][column]).sum();
            assert!((found - expected).abs() < 0.03, "{found} is not {expected}");
        }

        for bad in [f32::NAN, f32::INFINITY] {
            x[70] = bad;
            assert!(multiply_in_integers(&x, &weight).iter().all(|value| !value.is_finite()));
        }
    }
}
