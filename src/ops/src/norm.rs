//! The settings and weights of RMS and layer normalisation.

use candle_core::Tensor;

/// Which kind of norm to compute.
#[derive(Clone, Copy, Debug)]
pub struct NormSpec {
    pub epsilon: f32,
    /// Subtract the mean first, as layer norm does.
    pub centred: bool,
    /// The gain is 1 + weight, as Gemma stores it. That sum is taken in f32.
    pub adds_one: bool,
}

/// A norm: y = (x − [mean x]) / √(variance + ε) · gain + bias. The weight and the bias are `[width]` in f32.
#[derive(Clone)]
pub struct NormWeights {
    pub weight: Tensor,
    pub bias: Option<Tensor>,
    pub spec: NormSpec,
}

impl NormWeights {
    /// The factor on each normalised element.
    pub(crate) fn gain(&self) -> candle_core::Result<Tensor> {
        if self.spec.adds_one { &self.weight + 1.0 } else { Ok(self.weight.clone()) }
    }

    pub(crate) fn detach(&self) -> Self {
        Self { weight: self.weight.detach(), bias: self.bias.as_ref().map(Tensor::detach), spec: self.spec }
    }
}
