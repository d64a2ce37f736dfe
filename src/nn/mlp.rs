//! A transformer's feed-forward block, plain or gated (as in SwiGLU).
//!
//! Its linear layers are child modules, so adapters attach to them by their paths.

use std::sync::Arc;

use candle_core::Tensor;

use super::{Activation, Linear, flatten::as_rows};
use crate::{
    error::Result,
    graph::{Context, Description, Module, Operation},
    ops::Glu,
};

/// A transformer's feed-forward block.
pub struct Mlp {
    path: String,
    /// The last is the down projection. Before it come the gate and up projections, or a single layer.
    linears: Vec<Arc<Linear>>,
    activation: Activation,
}

impl Mlp {
    /// down(f(up(x))), with biases.
    pub fn new(path: impl Into<String>, width: usize, inner: usize, activation: Activation) -> Self {
        let path = path.into();
        let linears = [
            Linear::new(format!("{path}.up_proj"), width, inner),
            Linear::new(format!("{path}.down_proj"), inner, width),
        ];
        Self::of(path, linears, activation)
    }

    /// down(f(gate(x)) · up(x)), without biases.
    pub fn gated(path: impl Into<String>, width: usize, inner: usize, activation: Activation) -> Self {
        let path = path.into();
        let linear = |name, input, output| Linear::new(format!("{path}.{name}_proj"), input, output).bias(false);
        let linears = [linear("gate", width, inner), linear("up", width, inner), linear("down", inner, width)];
        Self::of(path, linears, activation)
    }

    /// Builds it from two or three layers. If the first gives twice the width that the last takes, it is the gate and
    /// up projections fused into one.
    pub(crate) fn of<const N: usize>(path: String, linears: [Linear; N], activation: Activation) -> Self {
        const { assert!(N == 2 || N == 3) };
        Self { path, linears: linears.map(Arc::new).into(), activation }
    }

    fn first_layer(&self) -> &Linear {
        &self.linears[0]
    }

    /// The index of the down projection among its children.
    fn down_index(&self) -> usize {
        self.linears.len() - 1
    }

    fn inner_width(&self) -> usize {
        self.linears[self.down_index()].input_width()
    }

    /// Whether the gate and up projections are one layer.
    fn is_fused(&self) -> bool {
        self.first_layer().output_width() != self.inner_width()
    }
}

impl Module for Mlp {
    fn forward(&self, x: &Tensor, cx: &mut Context) -> Result<Tensor> {
        let down = self.down_index();
        let projected = Linear::forward_all(&self.linears[..down], x, cx)?;

        let hidden = if self.is_fused() {
            as_rows(&projected[0], |gate_and_up| cx.tape.glu(Glu::Halves(self.activation), gate_and_up))?
        } else {
            // With two projections, the first is the gate, and the second multiplies its activation.
            let multiplier = projected.get(1);
            cx.tape.activate(self.activation, &projected[0], multiplier)?
        };

        cx.run(down, &*self.linears[down], &hidden)
    }

    fn describe(&self) -> Description {
        let width = self.first_layer().input_width();
        let is_gated = self.linears.len() == 3 || self.is_fused();
        let activation = self.activation.name();
        let detail = if is_gated { format!("gated {activation}") } else { activation.into() };
        // Besides its input, it saves what each projection gives, and the down projection's input. That last one is the
        // activation's result, which a backend may compute again instead.
        let saved_inner_copies = if is_gated { 3 } else { 2 };

        Description::new("Mlp")
            .path(&self.path)
            .detail(detail)
            .widths(width, width)
            .with_saved_activations(width + saved_inner_copies * self.inner_width())
            .with_recomputable(self.inner_width())
            .with_operation(Operation::Mlp { activation: self.activation, is_gated })
    }

    fn children(&self) -> Vec<Arc<dyn Module>> {
        self.linears.iter().map(|linear| linear.clone() as Arc<dyn Module>).collect()
    }
}
