//! Compares two backends, or two devices, on seeded inputs.
//!
//! The check of the fused kernels, `doctor` and the property tests all run the same trials.

mod decoding_trials;
mod inputs;
mod layer_trials;
mod outcome;
mod product_trials;
mod trials;

use candle_core::{DType, Result};

pub use self::{
    outcome::{Outcome, difference, differences},
    trials::run,
};

use crate::{Compute, Kernel};

/// Each operation's largest [`difference`] between two backends, over every trial with these seeds.
pub fn compare(reference: &Compute, other: &Compute, seeds: std::ops::Range<u64>) -> Result<Vec<(&'static str, f32)>> {
    let mut worst = indexmap::IndexMap::new();
    for seed in seeds {
        for kernel in Kernel::ALL {
            let expected = run(kernel, reference, seed)?;
            let found = run(kernel, other, seed)?;
            for (name, gap) in differences(&expected, &found) {
                let most = worst.entry(name).or_insert(0f32);
                *most = most.max(gap);
            }
        }
    }
    Ok(worst.into_iter().collect())
}

/// The difference from f32 that the composed form stays within. It rounds after every candle call.
pub fn tolerance(dtype: DType) -> f32 {
    match dtype {
        DType::BF16 => 6e-2,
        DType::F16 => 1e-2,
        _ => 2e-5,
    }
}

/// The difference from f32 that a fused kernel must stay within. It rounds only its operands and its results.
pub fn fused_tolerance(dtype: DType) -> f32 {
    match dtype {
        DType::BF16 => 2e-2,
        DType::F16 => 3e-3,
        _ => 2e-5,
    }
}
