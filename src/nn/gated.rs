//! A module whose output is weighted by one learned gate for each token, as Qwen3.5's shared expert is.

use std::sync::Arc;

use candle_core::Tensor;

use super::{Activation, Linear};
use crate::{
    error::Result,
    graph::{Context, Description, Module, Operation},
    random::Key,
};

/// y = σ(gate(x))·body(x), where the gate gives one value.
pub struct Gated {
    pub body: Arc<dyn Module>,
    pub gate: Arc<Linear>,
}

impl Module for Gated {
    fn forward(&self, x: &Tensor, cx: &mut Context) -> Result<Tensor> {
        let y = cx.run(0, &*self.body, x)?;
        let gate = cx.run(1, &*self.gate, x)?;
        let weights = cx.tape.activate(Activation::Sigmoid, &gate, None)?;
        cx.tape.multiply(&y, &weights)
    }

    fn describe(&self) -> Description {
        // Besides what its body saves, it keeps the body's result for the gate's gradient.
        let width = self.gate.input_width();
        Description::new("Gated")
            .widths(width, width)
            .with_saved_activations(self.body.describe().saved_activations + width)
            .with_operation(Operation::Named("Gated", Key::default()))
    }

    fn children(&self) -> Vec<Arc<dyn Module>> {
        vec![self.body.clone(), self.gate.clone()]
    }
}
