//! Checks the matmul against a plain sum, for every vector width and both kernels.

use pulp::WithSimd;

use super::{
    operands::{Left, Matmul, Right, Task},
    plan::strip_width,
};
use crate::{
    cpu::{simd::lanes, stored::StoredWeights},
    random::Key,
};

/// Other processors differ from this one in their vectors' width, which pulp can imitate.
#[test]
fn every_vector_width_gives_the_same_product() {
    let mut draws = Key(1).draws();
    let shapes = [
        ([13, 801, 77], true),
        ([7, 35, 130], false),
        ([50, 9, 16], false),
        ([25, 768, 350], false),
        ([2, 70, 9], true),
        ([17, 256, 10], true),
        ([37, 801, 77], true),
        ([1, 192, 67], true),
        ([1, 96, 5], true),
        ([1, 32, 1], true),
        ([1, 40, 7], true),
    ];
    for ([m, k, n], transposed) in shapes {
        let a: Vec<_> = (0..m * k).map(|_| draws.within(1.0)).collect();
        let stored: Vec<_> = (0..k * n).map(|_| half::bf16::from_f32(draws.within(1.0))).collect();
        let b: Vec<f32> = stored.iter().map(|&value| value.into()).collect();
        let right = Right { values: StoredWeights::Bf16(&stored), stride: if transposed { k } else { n }, transposed };
        let matmul = Matmul { left: Left::rows(&a, k), right, size: [m, k, n], scale: 0.5 };
        let check = |lanes, run: &dyn Fn(Task)| {
            let mut result = vec![1.0; m * n];
            let output = matmul.output(&mut result, true);
            matmul
                .plan_tasks(3, strip_width(lanes))
                .for_each(|(rows, columns)| run(Task { matmul, output, rows, columns }));
            for (at, value) in result.iter().enumerate() {
                let term = |i| a[at / n * k + i] * b[if transposed { at % n * k + i } else { i * n + at % n }];
                assert!((value - 1.0 - 0.5 * (0..k).map(term).sum::<f32>()).abs() < 1e-4);
            }
        };
        check(lanes(), &|task| pulp::Arch::new().dispatch(task));
        check(1, &|task| task.with_simd(pulp::Scalar));
        check(4, &|task| task.with_simd(pulp::Scalar128b));
        check(8, &|task| task.with_simd(pulp::Scalar256b));
        check(16, &|task| task.with_simd(pulp::Scalar512b));
    }
}
