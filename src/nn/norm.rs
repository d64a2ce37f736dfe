use candle_core::Tensor;

use super::{Attached, Site, as_rows};
use crate::{
    error::Result,
    graph::{Context, Description, Init, Module, Operation, Parameter},
    ops::NormSpec,
};

/// RMS or layer normalisation of the last dimension, with a learned gain.
pub struct Norm {
    path: String,
    weight: Parameter,
    bias: Option<Parameter>,
    spec: NormSpec,
    /// The gain is 1 + weight, as Gemma stores it.
    from_one: bool,
}

impl Norm {
    /// y = x / √(mean(x²) + ε) · weight
    pub fn rms(path: impl Into<String>, width: usize, epsilon: f32) -> Self {
        let path = path.into();
        let weight = Parameter::new(format!("{path}.weight"), &[width], Init::Constant(1.0));
        Self { path, weight, bias: None, spec: NormSpec { epsilon, centred: false }, from_one: false }
    }

    /// y = (x − mean(x)) / √(var(x) + ε) · weight + bias
    pub fn layer(path: impl Into<String>, width: usize, epsilon: f32) -> Self {
        let rms = Self::rms(path, width, epsilon);
        let bias = Some(Parameter::new(format!("{}.bias", rms.path), &[width], Init::Constant(0.0)));
        Self { bias, spec: NormSpec { epsilon, centred: true }, ..rms }
    }

    pub(crate) fn plus_one(self) -> Self {
        Self { from_one: true, ..self }
    }
}

impl Module for Norm {
    fn forward(&self, x: &Tensor, cx: &mut Context) -> Result<Tensor> {
        let gain = if self.from_one { (self.weight.tensor()? + 1.0)? } else { self.weight.tensor()? };
        let Some(bias) = &self.bias else { return cx.tape.norm(x, &gain, self.spec) };
        as_rows(x, |x| {
            let unbiased = cx.tape.norm(x, &gain, self.spec)?;
            let shift = cx.tape.linear(x, None, Some(&bias.tensor()?), Vec::new())?;
            let base = cx.tape.add(&unbiased, &shift)?;
            Site { x, base: &base, weight: &self.weight, bias: Some(bias) }
                .adapt(&Attached::in_force(cx, &self.path), cx)
        })
    }

    fn describe(&self) -> Description {
        let kind = if self.spec.centred { "LayerNorm" } else { "RmsNorm" };
        let width = self.weight.count();
        Description::new(kind)
            .path(&self.path)
            .widths(width, width)
            .keeping(width)
            .computing(Operation::Norm { spec: self.spec, adds_one: self.from_one })
    }

    fn parameters(&self) -> Vec<Parameter> {
        std::iter::once(self.weight.clone()).chain(self.bias.clone()).collect()
    }
}
