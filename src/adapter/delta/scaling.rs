//! The adapters that are one vector: IA³, and a trained bias.

use candle_core::{DType, Tensor};

use super::values;
use crate::{
    error::Result,
    graph::{Context, Parameter},
    nn::{Delta, Merged, Site, Strength},
};

/// IA³ multiplies a layer's output, bias included, by a vector; or a feed-forward layer's input.
pub struct Ia3 {
    pub vector: Parameter,
    pub on_input: bool,
}

impl Ia3 {
    /// scale · (vector − 1)
    fn excess(&self, beside: &Tensor, scale: f32) -> Result<Tensor> {
        Ok(values(&self.vector, beside)?.flatten_all()?.affine(scale.into(), (-scale).into())?)
    }
}

impl Delta for Ia3 {
    fn difference(&self, site: &Site, strength: Strength, cx: &mut Context) -> Result<Tensor> {
        let excess = self.excess(site.x, strength.scale)?;
        if !self.on_input {
            return cx.tape.scale_columns(site.base, &excess);
        }
        let x = cx.tape.scale_columns(site.x, &excess)?;
        cx.tape.linear(&x, Some(&site.weight.matrix()?), None, Vec::new())
    }

    fn merged(&self, weight: &Tensor, bias: Option<&Tensor>, scale: f32) -> Result<Merged> {
        let excess = self.excess(weight, scale)?;
        let bias = bias.filter(|_| !self.on_input).map(|bias| bias * &excess).transpose()?;
        Ok(Merged { weight: Some(weight.broadcast_mul(&excess.unsqueeze(usize::from(!self.on_input))?)?), bias })
    }

    fn parameters(&self) -> Vec<Parameter> {
        vec![self.vector.clone()]
    }
}

/// A trained bias. Like its file it keeps the sum, so saving and loading lose no bit; a slider scales the difference.
pub struct Bias(pub Parameter);

impl Delta for Bias {
    fn difference(&self, site: &Site, strength: Strength, cx: &mut Context) -> Result<Tensor> {
        let sum = self.0.tensor()?;
        let base = site.bias.map(Parameter::tensor).transpose()?;
        let change = base.map_or(Ok(sum.clone()), |base| sum - base.to_dtype(DType::F32)?)?;
        cx.tape.linear(site.x, None, Some(&(change * f64::from(strength.scale))?), Vec::new())
    }

    fn merged(&self, weight: &Tensor, bias: Option<&Tensor>, scale: f32) -> Result<Merged> {
        let sum = values(&self.0, weight)?;
        Ok(Merged { weight: None, bias: bias.map(|base| (sum - base)? * f64::from(scale)).transpose()? })
    }

    fn parameters(&self) -> Vec<Parameter> {
        vec![self.0.clone()]
    }
}
