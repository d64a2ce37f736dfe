use candle_core::Tensor;

use super::{Attached, Site, as_rows};
use crate::{
    error::{Result, refuse},
    graph::{Context, Description, Init, Module, Operation, Parameter},
};

/// y = x·Wᵀ + b. This is the module that takes adapters.
pub struct Linear {
    path: String,
    weight: Parameter,
    bias: Option<Parameter>,
}

impl Linear {
    /// With a bias. Both start uniform in ±1/√`input`.
    pub fn new(path: impl Into<String>, input: usize, output: usize) -> Self {
        Self::starting(path, input, output, Init::Uniform((input as f32).sqrt().recip()))
    }

    pub(crate) fn starting(path: impl Into<String>, input: usize, output: usize, init: Init) -> Self {
        let path = path.into();
        let bias = Some(Parameter::new(format!("{path}.bias"), &[output], init));
        Self { weight: Parameter::new(format!("{path}.weight"), &[output, input], init), bias, path }
    }

    /// Keeps or drops the bias.
    pub fn bias(self, bias: bool) -> Self {
        Self { bias: self.bias.filter(|_| bias), ..self }
    }

    /// An output head that shares an embedding's weight.
    pub(crate) fn tied(path: impl Into<String>, weight: Parameter) -> Self {
        Self { path: path.into(), weight, bias: None }
    }

    pub(crate) fn path(&self) -> &str {
        &self.path
    }

    /// Input and output.
    pub(crate) fn widths(&self) -> (usize, usize) {
        (self.weight.shape()[1], self.weight.shape()[0])
    }

    fn rows(&self, x: &Tensor, cx: &mut Context) -> Result<Tensor> {
        if x.dim(1)? != self.widths().0 {
            refuse!("{} takes a width of {}, but got {}", self.describe().name(), self.widths().0, x.dim(1)?);
        }
        let weight = &self.weight.matrix()?;
        let bias = self.bias.as_ref().map(Parameter::tensor).transpose()?;
        let deltas = Attached::in_force(cx, &self.path);
        let plain: Option<Vec<_>> =
            deltas.iter().map(|(delta, strength)| Some((delta.factors()?, *strength))).collect();
        if let Some(plain) = plain {
            let terms =
                plain.into_iter().map(|(factors, strength)| factors.term(x, strength, cx)).collect::<Result<_>>()?;
            return cx.tape.linear(x, Some(weight), bias.as_ref(), terms);
        }
        let base = cx.tape.linear(x, Some(weight), bias.as_ref(), Vec::new())?;
        Site { x, base: &base, weight: &self.weight, bias: self.bias.as_ref() }.adapt(&deltas, cx)
    }
}

impl Module for Linear {
    fn forward(&self, x: &Tensor, cx: &mut Context) -> Result<Tensor> {
        as_rows(x, |x| self.rows(x, cx))
    }

    fn describe(&self) -> Description {
        let (input, output) = self.widths();
        Description::new("Linear")
            .path(&self.path)
            .widths(input, output)
            .keeping(input)
            .detail(if self.bias.is_some() { "bias" } else { "" })
            .computing(Operation::Linear { has_bias: self.bias.is_some() })
    }

    fn parameters(&self) -> Vec<Parameter> {
        std::iter::once(self.weight.clone()).chain(self.bias.clone()).collect()
    }
}
