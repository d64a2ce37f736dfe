//! Implements LoRA: ΔW = scale · B·A, with A `[rank, in]` and B `[out, rank]`.

use candle_core::Tensor;

use super::tensors::values_beside;
use crate::{
    error::Result,
    graph::{Context, Parameter},
    nn::{Delta, Factors, Merged, Site, Strength},
};

impl Delta for Factors {
    fn difference(&self, site: &Site, strength: Strength, cx: &mut Context) -> Result<Tensor> {
        let term = self.term(site.x, strength, cx)?;
        cx.tape.linear(site.x, None, None, vec![term])
    }

    fn factors(&self) -> Option<&Factors> {
        Some(self)
    }

    fn merged(&self, weight: &Tensor, _: Option<&Tensor>, scale: f32) -> Result<Merged> {
        Ok(Merged::weight(
            (values_beside(&self.b, weight)? * f64::from(scale))?.matmul(&values_beside(&self.a, weight)?)?,
        ))
    }

    fn parameters(&self) -> Vec<Parameter> {
        vec![self.a.clone(), self.b.clone()]
    }
}
