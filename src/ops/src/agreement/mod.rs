//! Holds two backends, or two devices, against each other on seeded inputs.
//!
//! The check of the fused kernels, `doctor` and the property tests all run the same trials.

mod trials;

use candle_core::{DType, Result, Tensor};
use serde::{Deserialize, Serialize};
pub use trials::run;

use crate::Compute;

/// The operations that are checked, and trusted, together: a forward pass with its backward pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kernel {
    Matmul,
    Dequantize,
    /// Adding, selecting and copying rows.
    Rows,
    Dropout,
    Lora,
    Norm,
    Rope,
    /// Attention with heads of up to this size.
    Attention64,
    Attention96,
    Attention128,
    Attention256,
    Attention512,
    Activation,
    CrossEntropy,
    /// AdamW, and the sums over its buffers.
    Optimizer,
}

impl Kernel {
    pub const ALL: [Self; 15] = [
        Self::Matmul,
        Self::Dequantize,
        Self::Rows,
        Self::Dropout,
        Self::Lora,
        Self::Norm,
        Self::Rope,
        Self::Attention64,
        Self::Attention96,
        Self::Attention128,
        Self::Attention256,
        Self::Attention512,
        Self::Activation,
        Self::CrossEntropy,
        Self::Optimizer,
    ];
}

/// Its name, which is the same as in JSON.
impl std::fmt::Display for Kernel {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

/// One result of a trial, on the host.
pub struct Outcome {
    /// The operation, as `doctor` names it in its JSON.
    name: &'static str,
    values: Values,
}

struct Values {
    shape: Vec<usize>,
    elements: Vec<f32>,
}

impl Values {
    fn of(tensor: &Tensor) -> Result<Self> {
        Ok(Self { shape: tensor.dims().into(), elements: tensor.to_dtype(DType::F32)?.flatten_all()?.to_vec1()? })
    }

    fn difference(&self, other: &Self) -> f32 {
        let size = self.elements.iter().fold(1e-3f32, |most, value| most.max(value.abs()));
        let gaps = self.elements.iter().zip(&other.elements).map(|(a, b)| (a - b).abs() / size);
        let worst = gaps.map(|gap| if gap.is_nan() { f32::INFINITY } else { gap }).fold(0.0, f32::max);
        if self.shape == other.shape { worst } else { f32::INFINITY }
    }
}

/// max |a − b| / max |a|, and infinite if either holds a NaN or their shapes differ.
pub fn difference(a: &Tensor, b: &Tensor) -> Result<f32> {
    Ok(Values::of(a)?.difference(&Values::of(b)?))
}

/// The [`difference`] of each result of two runs of one trial, with its name.
pub fn differences(expected: &[Outcome], found: &[Outcome]) -> impl Iterator<Item = (&'static str, f32)> {
    expected.iter().zip(found).map(|(expected, found)| (expected.name, expected.values.difference(&found.values)))
}

/// Each operation's largest [`difference`] between two computes, over every trial with these seeds.
pub fn compare(reference: &Compute, other: &Compute, seeds: std::ops::Range<u64>) -> Result<Vec<(&'static str, f32)>> {
    let mut worst = indexmap::IndexMap::new();
    for (seed, kernel) in seeds.flat_map(|seed| Kernel::ALL.map(|kernel| (seed, kernel))) {
        for (name, gap) in differences(&run(kernel, reference, seed)?, &run(kernel, other, seed)?) {
            let most = worst.entry(name).or_insert(0f32);
            *most = most.max(gap);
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
