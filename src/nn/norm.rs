//! RMSNorm and LayerNorm as one module. An adapter may bring its own weight or bias for one.

use std::sync::OnceLock;

use candle_core::{DType, Device, Tensor};

use super::{Attached, TargetKind, TargetModule, adapter_hook::take_replacement, flatten::as_rows};
use crate::{
    error::Result,
    graph::{Context, Description, Init, Module, NormParameters, Operation, Parameter},
    ops::{NormSpec, NormWeights, get_or_try_init},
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

    /// An RMSNorm whose weight has the norm's own path as its name.
    pub(crate) fn rms_of_weight(name: String, width: usize, epsilon: f32) -> Self {
        let mut norm = Self::rms(&name, width, epsilon);
        norm.parameters.weight = Parameter::new(name, &[width], Init::Constant(1.0));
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
        let NormParameters { weight, bias, spec } = &self.parameters;
        let mut deltas = Attached::from_context(cx, &self.path);
        // A delta that stands in for the whole weight is taken out of `deltas`.
        let replacement = take_replacement(&mut deltas);
        let weights = NormWeights {
            weight: replacement.as_ref().unwrap_or(weight).operand()?,
            bias: bias.as_ref().map(Parameter::operand).transpose()?,
            spec: *spec,
        };
        if deltas.is_empty() {
            return cx.tape.norm(x, &weights);
        }

        // Deltas take their input as `[tokens, width]`.
        as_rows(x, |x| {
            let base = cx.tape.norm(x, &weights)?;
            let target = TargetModule { kind: TargetKind::Norm(*spec), x, base: &base, weight, bias: bias.as_ref() };
            target.adapt(&deltas, cx)
        })
    }

    fn describe(&self) -> Description {
        let NormParameters { weight, spec, .. } = &self.parameters;
        let kind = if spec.centred { "LayerNorm" } else { "RmsNorm" };
        let width = weight.count();
        Description::new(kind)
            .path(&self.path)
            .widths(width, width)
            .with_saved_activations(width)
            .with_operation(Operation::Norm(*spec))
    }

    fn parameters(&self) -> Vec<Parameter> {
        let mut parameters = vec![self.parameters.weight.clone()];
        if let Some(bias) = &self.parameters.bias {
            parameters.push(bias.clone());
        }
        parameters
    }
}

/// An RMSNorm with a constant gain and no parameter. It is a step within a module.
pub(super) struct FixedNorm {
    width: usize,
    pub epsilon: f32,
    gain: f32,
    weight: OnceLock<Tensor>,
}

impl FixedNorm {
    pub fn rms(width: usize, epsilon: f32) -> Self {
        Self { width, epsilon, gain: 1.0, weight: OnceLock::new() }
    }

    /// L2 normalisation to a given length: y = length · x / √(Σx² + ε).
    pub fn to_length(width: usize, epsilon: f32, length: f32) -> Self {
        // An RMSNorm takes the mean of the squares and not their sum, which the gain and ε make up for.
        let gain = length / (width as f32).sqrt();
        Self { gain, ..Self::rms(width, epsilon / width as f32) }
    }

    /// Normalises each run of its width in `x`.
    pub fn apply(&self, x: &Tensor, cx: &mut Context) -> Result<Tensor> {
        let gain = get_or_try_init(&self.weight, || self.constant_gain(x.device()))?;
        self.apply_with_gain(x, gain.clone(), cx)
    }

    fn constant_gain(&self, device: &Device) -> Result<Tensor> {
        let ones = Tensor::ones(self.width, DType::F32, device)?;
        Ok((ones * f64::from(self.gain))?)
    }

    /// Normalises as [`Self::apply`] does, with an f32 `gain` in place of the constant. The gain is as wide as one run,
    /// or as all of them.
    pub fn apply_with_gain(&self, x: &Tensor, gain: Tensor, cx: &mut Context) -> Result<Tensor> {
        // The tape's norm takes runs as long as its weight, so a wider gain is applied afterwards.
        if gain.elem_count() > self.width {
            let unit = self.apply(x, cx)?;
            return cx.tape.scale_columns(&unit, &gain);
        }

        let spec = NormSpec { epsilon: self.epsilon, centred: false, adds_one: false };
        cx.tape.norm(x, &NormWeights { weight: gain, bias: None, spec })
    }
}
