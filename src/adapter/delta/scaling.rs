//! Implements the adapters that are a single vector: IA³, and a trained bias.

use candle_core::{DType, Tensor};

use super::tensors::values_beside;
use crate::{
    error::Result,
    graph::{Context, Parameter},
    nn::{AdapterScale, Delta, Merged, TargetModule},
    ops::{Compute, to_host},
};

/// IA³, which multiplies a layer's output (bias included) by a vector, or for a feed-forward layer its input.
pub struct Ia3 {
    /// `[1, in]` if it multiplies the input, and `[out, 1]` otherwise.
    pub vector: Parameter,
    pub on_input: bool,
}

impl Ia3 {
    /// scale · (vector − 1), flattened, on the same device as `other`.
    fn scaled_offset(&self, other: &Tensor, scale: f32) -> Result<Tensor> {
        Ok(values_beside(&self.vector, other)?.flatten_all()?.affine(scale.into(), (-scale).into())?)
    }
}

impl Delta for Ia3 {
    fn difference(&self, site: &TargetModule, strength: AdapterScale, cx: &mut Context) -> Result<Tensor> {
        let scaled_offset = self.scaled_offset(site.x, strength.scale)?;
        if !self.on_input {
            return cx.tape.scale_columns(site.base, &scaled_offset);
        }
        let x = cx.tape.scale_columns(site.x, &scaled_offset)?;
        cx.tape.linear(&x, Some(&site.weight.matrix()?), None, Vec::new())
    }

    fn squared_change(&self, weight: &Parameter, scale: f32, compute: &Compute) -> Result<Option<f32>> {
        let scaled_lines = if self.on_input { weight.matrix()?.t()? } else { weight.matrix()? };
        let squares = compute.backend.squared_row_norms(&scaled_lines)?;
        let changes = (self.scaled_offset(&squares, scale)?.sqr()? * squares)?;
        Ok(Some(to_host(&compute.backend.sum(&changes)?)?[0]))
    }

    fn merged(&self, weight: &Tensor, bias: Option<&Tensor>, scale: f32) -> Result<Merged> {
        let scaled_offset = self.scaled_offset(weight, scale)?;
        let bias = bias.filter(|_| !self.on_input).map(|bias| bias * &scaled_offset).transpose()?;
        Ok(Merged { weight: Some(weight.broadcast_mul(&scaled_offset.unsqueeze(usize::from(!self.on_input))?)?), bias })
    }

    fn parameters(&self) -> Vec<Parameter> {
        vec![self.vector.clone()]
    }
}

/// A trained bias, `[out]`. Like PEFT's file it holds the whole bias and not the change, so saving and loading are
/// exact. A slider scales its difference from the base's bias.
pub struct Bias(pub Parameter);

impl Delta for Bias {
    fn label(&self) -> Option<&'static str> {
        Some("bias")
    }

    fn difference(&self, site: &TargetModule, strength: AdapterScale, cx: &mut Context) -> Result<Tensor> {
        let trained_bias = self.0.tensor()?;
        let base = site.bias.map(Parameter::tensor).transpose()?;
        let change = base.map_or(Ok(trained_bias.clone()), |base| trained_bias - base.to_dtype(DType::F32)?)?;
        cx.tape.linear(site.x, None, Some(&(change * f64::from(strength.scale))?), Vec::new())
    }

    fn merged(&self, weight: &Tensor, bias: Option<&Tensor>, scale: f32) -> Result<Merged> {
        let trained_bias = values_beside(&self.0, weight)?;
        Ok(Merged { weight: None, bias: bias.map(|base| (trained_bias - base)? * f64::from(scale)).transpose()? })
    }

    fn parameters(&self) -> Vec<Parameter> {
        vec![self.0.clone()]
    }
}
