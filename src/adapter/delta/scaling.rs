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
    /// scale · (vector − 1), flattened, on the same device as `other`. Multiplying by it gives the change that
    /// multiplying by the vector would make, times `scale`.
    fn scaled_offset(&self, other: &Tensor, scale: f32) -> Result<Tensor> {
        let vector = values_beside(&self.vector, other)?.flatten_all()?;
        let scale = f64::from(scale);
        Ok(vector.affine(scale, -scale)?)
    }
}

impl Delta for Ia3 {
    fn difference(&self, target: &TargetModule, scaling: AdapterScale, cx: &mut Context) -> Result<Tensor> {
        let scaled_offset = self.scaled_offset(target.x, scaling.scale)?;
        if !self.on_input {
            return cx.tape.scale_columns(target.base, &scaled_offset);
        }

        let x = cx.tape.scale_columns(target.x, &scaled_offset)?;
        cx.tape.linear(&x, Some(&target.weight.matrix()?), None, Vec::new())
    }

    fn squared_change(&self, weight: &Parameter, scale: f32, compute: &Compute) -> Result<Option<f32>> {
        // The vector scales the columns of the weight if it is on the input, and otherwise the rows.
        let scaled_lines = if self.on_input { weight.matrix()?.t()? } else { weight.matrix()? };
        let squares = compute.backend.squared_row_norms(&scaled_lines)?;
        let changes = (self.scaled_offset(&squares, scale)?.sqr()? * squares)?;
        Ok(Some(to_host(&compute.backend.sum(&changes)?)?[0]))
    }

    fn merged(&self, weight: &Tensor, bias: Option<&Tensor>, scale: f32) -> Result<Merged> {
        let scaled_offset = self.scaled_offset(weight, scale)?;
        if self.on_input {
            return Ok(Merged::of_weight_change(weight.broadcast_mul(&scaled_offset.unsqueeze(0)?)?));
        }

        let mut merged = Merged::of_weight_change(weight.broadcast_mul(&scaled_offset.unsqueeze(1)?)?);
        if let Some(bias) = bias {
            merged.bias_change = Some((bias * &scaled_offset)?);
        }
        Ok(merged)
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

    fn difference(&self, target: &TargetModule, scaling: AdapterScale, cx: &mut Context) -> Result<Tensor> {
        let mut change = self.0.tensor()?;
        if let Some(base_bias) = target.bias {
            change = (change - base_bias.tensor()?.to_dtype(DType::F32)?)?;
        }

        let change = (change * f64::from(scaling.scale))?;
        // With no weight, this repeats the change for every token.
        cx.tape.linear(target.x, None, Some(&change), Vec::new())
    }

    fn merged(&self, weight: &Tensor, bias: Option<&Tensor>, scale: f32) -> Result<Merged> {
        let trained_bias = values_beside(&self.0, weight)?;
        // Only a module that has a bias is given a trained one.
        let Some(base_bias) = bias else {
            return Ok(Merged { weight_change: None, bias_change: None });
        };

        let change = (trained_bias - base_bias)?;
        Ok(Merged { weight_change: None, bias_change: Some((change * f64::from(scale))?) })
    }

    fn parameters(&self) -> Vec<Parameter> {
        vec![self.0.clone()]
    }
}
