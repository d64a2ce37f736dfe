//! The state and the settings of one AdamW update.

use candle_core::Tensor;

/// Every trained value, and Adam's two running means for it, each as one flat f32 tensor.
pub struct Moments {
    pub values: Tensor,
    pub first: Tensor,
    pub second: Tensor,
}

/// The settings of one AdamW update. With g the gradient times `gradient_scale`:
///
/// m ← β₁m + (1−β₁)g; v ← β₂v + (1−β₂)g²; w ← decay_factor·w − step_size·m / (√v / √bias_correction2 + ε).
pub struct AdamStep {
    /// It undoes fp16's loss scale, and clips.
    pub gradient_scale: f64,
    pub betas: (f64, f64),
    pub epsilon: f64,
    /// The learning rate over the first moment's bias correction.
    pub step_size: f64,
    /// The second moment's bias correction.
    pub bias_correction2: f64,
    /// 1 − learning rate · weight decay. It applies to the first `decayed` values.
    pub decay_factor: f64,
    pub decayed: usize,
}

/// The numbers of an [`AdamStep`] as a kernel multiplies and adds them, in the order that optimizer.cuh has.
#[repr(C)]
pub(crate) struct AdamFactors {
    pub gradient_scale: f32,
    pub beta1: f32,
    pub one_minus_beta1: f32,
    pub beta2: f32,
    pub one_minus_beta2: f32,
    pub step_size: f32,
    /// 1/√`bias_correction2`, the factor on √v.
    pub inverse_root_correction2: f32,
    pub epsilon: f32,
    pub decay_factor: f32,
}

impl AdamStep {
    /// Each is worked out in f64, and rounded only then.
    pub(crate) fn factors(&self) -> AdamFactors {
        let (beta1, beta2) = self.betas;
        AdamFactors {
            gradient_scale: self.gradient_scale as f32,
            beta1: beta1 as f32,
            one_minus_beta1: (1.0 - beta1) as f32,
            beta2: beta2 as f32,
            one_minus_beta2: (1.0 - beta2) as f32,
            step_size: self.step_size as f32,
            inverse_root_correction2: self.bias_correction2.sqrt().recip() as f32,
            epsilon: self.epsilon as f32,
            decay_factor: self.decay_factor as f32,
        }
    }
}
