//! Estimates the fraction of a mix that survives rounding the merged weights.
//!
//! Rounding loses a change below half of a weight's ULP, and a short run's changes are often that small. The fraction
//! is ⟨rounded change, exact change⟩ / ‖exact change‖², over the first rows of a sample of modules.

use candle_core::{D, DType, Tensor};

use super::merge::{is_changed, merge, open_weights, read_original};
use crate::{
    adapter::{BaseModule, Scales},
    error::Result,
    model::{Model, Weights},
    random::Key,
    report::{ProgressReport, Reporter},
};

const SAMPLED_MODULES: usize = 16;
const SAMPLED_ROWS: usize = 256;

/// The sums that give the fraction, which are made one module at a time.
pub struct RoundingMeasurement {
    weights: Option<Weights>,
    /// The dtype to round to, or `None` for each weight's stored one.
    dtype: Option<DType>,
    modules: Vec<BaseModule>,
    /// The number of `modules` that have been measured.
    measured: usize,
    /// ⟨rounded change, exact change⟩.
    projection: f64,
    /// ‖exact change‖².
    squared_norm: f64,
}

impl RoundingMeasurement {
    pub fn new(model: &Model, scales: &Scales, dtype: Option<DType>, reporter: &dyn Reporter) -> Result<Self> {
        let weights = open_weights(model, reporter)?;

        let mut modules: Vec<_> =
            model.base_modules.all().filter(|module| is_changed(scales, module)).cloned().collect();
        // The key is fixed, so every export of a mix measures the same sample.
        Key::default().draws().shuffle(&mut modules);
        modules.truncate(SAMPLED_MODULES);
        Ok(Self { weights, dtype, modules, measured: 0, projection: 0.0, squared_norm: 0.0 })
    }

    pub fn is_complete(&self) -> bool {
        self.measured == self.modules.len()
    }

    pub fn progress(&self) -> ProgressReport {
        ProgressReport::count("measuring what rounding loses", self.measured, self.modules.len())
    }

    /// Adds one more module to the sums.
    pub fn measure_next(&mut self, scales: &Scales) -> Result<()> {
        let module = &self.modules[self.measured];
        let weights = self.weights.as_ref();
        let merged = first_rows(&merge(scales, module, &module.weight, weights)?)?;
        let original = first_rows(&read_original(&module.weight, weights)?)?;

        let stored_dtype = self.stored_dtype(module)?.unwrap_or(original.dtype());
        let rounded = merged.to_dtype(self.dtype.unwrap_or(stored_dtype))?;

        let original = original.to_dtype(DType::F64)?;
        let exact_change = (merged.to_dtype(DType::F64)? - &original)?;
        let rounded_change = (rounded.to_dtype(DType::F64)? - &original)?;
        self.projection += (rounded_change * &exact_change)?.sum_all()?.to_scalar::<f64>()?;
        self.squared_norm += exact_change.sqr()?.sum_all()?.to_scalar::<f64>()?;
        self.measured += 1;
        Ok(())
    }

    /// The dtype in which the base's checkpoint has a module's weight, if there is a base.
    fn stored_dtype(&self, module: &BaseModule) -> Result<Option<DType>> {
        let Some(weights) = &self.weights else {
            return Ok(None);
        };
        let source = weights.source(module.weight.name())?;
        Ok(Some(weights.entry(&source.tensors[0])?.dtype))
    }

    pub fn retained_fraction(&self) -> f64 {
        if self.squared_norm > 0.0 { self.projection / self.squared_norm } else { 1.0 }
    }
}

/// The rows of a weight that are measured. All but its last dimension count as rows.
fn first_rows(weight: &Tensor) -> Result<Tensor> {
    let rows = weight.reshape(((), weight.dim(D::Minus1)?))?;
    let count = rows.dim(0)?.min(SAMPLED_ROWS);
    Ok(rows.narrow(0, 0, count)?)
}
