//! The fused kernels against the CPU's, on many more shapes than the check at start has time for. These need a card,
//! or the stand-in for one.

use candle_core::DType;

use super::{cards, open};
use crate::{
    Compute, FusedKernels, Kernel,
    agreement::{compare, fused_tolerance},
};

fn agree_in(dtype: DType) {
    let device = open(&cards().unwrap()[0]).unwrap();
    let fused = FusedKernels::load(&device, dtype, None).unwrap().using(Kernel::ALL.into());
    for (name, gap) in compare(&Compute::cpu(), &fused, 0..12).unwrap() {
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
