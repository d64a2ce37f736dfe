//! RMSNorm and LayerNorm as one module. Only a norm with a bias takes adapters, which may train that bias.

use candle_core::Tensor;

use super::{Attached, Site, flatten::as_rows};
use crate::{
    error::Result,
    graph::{Context, Description, Init, Module, NormParameters, Operation, Parameter},
    ops::NormSpec,
};

/// RMS or layer normalisation of the last dimension, with a learned gain.
pub struct Norm {
    path: String,
    parameters: NormParameters,
}

impl Norm {
    /// y = x / √(mean(x²) + ε) · weight
    pub fn rms(path: impl Into<String>, width: usize, epsilon: f32) -> Self {
        let path = path.into();
        let weight = Parameter::new(format!("{path}.weight"), &[width], Init::Constant(1.0));
        let spec = NormSpec { epsilon, centred: false, adds_one: false };
        Self { path, parameters: NormParameters { weight, bias: None, spec } }
    }

    /// y = (x − mean(x)) / √(var(x) + ε) · weight + bias
    pub fn layer(path: impl Into<String>, width: usize, epsilon: f32) -> Self {
        let mut norm = Self::rms(path, width, epsilon);
        norm.parameters.bias = Some(Parameter::new(format!("{}.bias", norm.path), &[width], Init::Constant(0.0)));
        norm.parameters.spec.centred = true;
        norm
    }

    /// Makes the gain 1 + weight, as Gemma stores it.
    pub(crate) fn plus_one(mut self) -> Self {
        self.parameters.spec.adds_one = true;
        self
    }
}

impl Module for Norm {
    fn forward(&self, x: &Tensor, cx: &mut Context) -> Result<Tensor> {
        let NormParameters { weight, bias, .. } = &self.parameters;
        let weights = self.parameters.weights()?;
        let Some(bias) = bias else { return cx.tape.norm(x, &weights) };
        // An adapter can train the bias.
        as_rows(x, |x| {
            let base = cx.tape.norm(x, &weights)?;
            Site { x, base: &base, weight, bias: Some(bias) }.adapt(&Attached::from_context(cx, &self.path), cx)
        })
    }

    fn describe(&self) -> Description {
        let NormParameters { weight, spec, .. } = &self.parameters;
        let (kind, width) = (if spec.centred { "LayerNorm" } else { "RmsNorm" }, weight.count());
        Description::new(kind)
            .path(&self.path)
            .widths(width, width)
            .with_saved_activations(width)
            .with_operation(Operation::Norm(*spec))
    }

    fn parameters(&self) -> Vec<Parameter> {
        std::iter::once(self.parameters.weight.clone()).chain(self.parameters.bias.clone()).collect()
    }
}
