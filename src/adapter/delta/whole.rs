//! Implements PEFT's `modules_to_save`: a whole weight in place of a linear layer's, a norm's or an embedding's own.

use candle_core::Tensor;

use super::tensors::values_beside;
use crate::{
    error::Result,
    graph::{Context, Parameter},
    nn::{AdapterScale, Delta, Merged, TargetModule},
};

/// Like PEFT's file it holds the weight W′ and not its change. A slider scales W′ − W.
pub struct WholeWeight(pub Parameter);

impl Delta for WholeWeight {
    fn label(&self) -> Option<&'static str> {
        Some("in full")
    }

    fn difference(&self, target: &TargetModule, scaling: AdapterScale, cx: &mut Context) -> Result<Tensor> {
        let output = target.output_with(&self.0, cx)?;
        let negated_base = cx.tape.scale(target.base, -1.0)?;
        let difference = cx.tape.add(&output, &negated_base)?;
        cx.tape.scale(&difference, scaling.scale)
    }

    fn replacement(&self) -> Option<&Parameter> {
        Some(&self.0)
    }

    fn merged(&self, weight: &Tensor, _: Option<&Tensor>, scale: f32) -> Result<Merged> {
        let change = (values_beside(&self.0, weight)? - weight)?;
        Ok(Merged::of_weight_change((change * f64::from(scale))?))
    }

    fn parameters(&self) -> Vec<Parameter> {
        vec![self.0.clone()]
    }
}
