//! The fused kernels against the CPU's, on many more shapes than the check at start has time for. These need a card,
//! or the stand-in for one.

use candle_core::{DType, Tensor};

use super::{cards, open};
use crate::{
    Compute, FusedKernels, Kernel,
    agreement::{compare, fused_tolerance},
};

fn fused(dtype: DType) -> Compute {
    let device = open(&cards().unwrap()[0]).unwrap();
    FusedKernels::load(&device, dtype, None).unwrap().using(Kernel::ALL.into())
}

fn agree_in(dtype: DType) {
    for (name, gap) in compare(&Compute::cpu(), &fused(dtype), 0..12).unwrap() {
        assert!(gap < fused_tolerance(dtype), "{name} in {dtype:?} is off by {gap}");
    }
}

#[test]
fn the_fused_kernels_agree_with_the_cpus_in_f32() {
    agree_in(DType::F32);
}

#[test]
fn the_fused_kernels_agree_with_the_cpus_in_bf16() {
    agree_in(DType::BF16);
}

#[test]
fn the_fused_kernels_agree_with_the_cpus_in_f16() {
    agree_in(DType::F16);
}

#[test]
fn a_long_product_is_summed_in_f32() {
    let compute = fused(DType::BF16);
    let on_card = |values: Vec<f32>| Tensor::new(values, &compute.device).unwrap().to_dtype(DType::BF16).unwrap();
    // A partial sum in 16 bits would lose the ones beside the large values, which cancel.
    let mut terms = vec![1.0; 4098];
    terms[0] = 1e6;
    terms[4097] = -1e6;
    let row = on_card(terms).unsqueeze(0).unwrap();
    let column = on_card(vec![1.0; 4098]).unsqueeze(1).unwrap();

    let sum = compute.backend.matmul(&row, &(&column).into(), 1.0, None).unwrap();
    assert_eq!(sum.to_dtype(DType::F32).unwrap().to_vec2::<f32>().unwrap(), [[4096.0]]);
}
