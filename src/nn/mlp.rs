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

    fn inner_width(&self) -> usize {
        self.linears[self.linears.len() - 1].widths().0
    }

    /// Whether the gate and up projections are one layer.
    fn is_fused(&self) -> bool {
        self.linears[0].widths().1 != self.inner_width()
    }
}

impl Module for Mlp {
    fn forward(&self, x: &Tensor, cx: &mut Context) -> Result<Tensor> {
        let last = self.linears.len() - 1;
        let parts = Linear::forward_all(&self.linears[..last], x, cx)?;
        let hidden = match self.is_fused() {
            true => as_rows(&parts[0], |both| cx.tape.glu(Glu::Halves(self.activation), both))?,
            false => cx.tape.activate(self.activation, &parts[0], parts.get(1))?,
        };
        cx.run(last, &*self.linears[last], &hidden)
    }

    fn describe(&self) -> Description {
        let width = self.linears[0].widths().0;
        let gated = self.linears.len() == 3 || self.is_fused();
        let detail = format!("{}{}", if gated { "gated " } else { "" }, self.activation.name());
        Description::new("Mlp")
            .path(&self.path)
            .detail(detail)
            .widths(width, width)
            .with_saved_activations(width + (2 + usize::from(gated)) * self.inner_width())
            .with_recomputable(self.inner_width())
            .with_operation(Operation::Mlp { activation: self.activation, is_gated: gated })
    }

    fn children(&self) -> Vec<Arc<dyn Module>> {
        self.linears.iter().map(|linear| linear.clone() as Arc<dyn Module>).collect()
    }
}
