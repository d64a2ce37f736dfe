//! The results of a trial, copied to the host, and the measure of how far two of them differ.

use candle_core::{DType, Device, Result, Tensor};

/// One result of a trial, on the host.
pub struct Outcome {
    /// The operation, as `doctor` names it in its JSON.
    pub(super) name: &'static str,
    pub(super) values: Values,
}

pub(super) struct Values {
    shape: Vec<usize>,
    elements: Vec<f32>,
}

impl Values {
    pub fn of(tensor: &Tensor) -> Result<Self> {
        let elements = tensor.to_device(&Device::Cpu)?.to_dtype(DType::F32)?.flatten_all()?.to_vec1()?;
        Ok(Self { shape: tensor.dims().into(), elements })
    }

    fn difference(&self, other: &Self) -> f32 {
        if self.shape != other.shape {
            return f32::INFINITY;
        }

        // The floor keeps a result that is nearly all zeros from making a tiny gap look large.
        let largest = self.elements.iter().map(|value| value.abs()).fold(1e-3, f32::max);
        let mut worst = 0f32;
        for (a, b) in self.elements.iter().zip(&other.elements) {
            let gap = (a - b).abs() / largest;
            if gap.is_nan() {
                return f32::INFINITY;
            }
            worst = worst.max(gap);
        }
        worst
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
