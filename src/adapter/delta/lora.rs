//! LoRA: ΔW = scale · B·A.

use candle_core::Tensor;

use super::values;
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
        Ok(Merged::weight((values(&self.b, weight)? * f64::from(scale))?.matmul(&values(&self.a, weight)?)?))
    }

    fn parameters(&self) -> Vec<Parameter> {
        vec![self.a.clone(), self.b.clone()]
    }
}
