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

impl AdamStep {
    /// The numbers that a kernel multiplies and adds: `gradient_scale`, β₁, 1−β₁, β₂, 1−β₂, `step_size`,
    /// 1/√`bias_correction2`, ε and `decay_factor`.
    pub(crate) fn factors(&self) -> [f32; 9] {
        let (beta1, beta2) = self.betas;
        let factors = [
            self.gradient_scale,
            beta1,
            1.0 - beta1,
            beta2,
            1.0 - beta2,
            self.step_size,
            self.bias_correction2.sqrt().recip(),
            self.epsilon,
            self.decay_factor,
        ];
        factors.map(|factor| factor as f32)
    }
}
