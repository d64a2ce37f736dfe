//! Element-wise activations, alone or as the gate of an MLP.

use candle_core::Tensor;

use super::Tape;
use crate::error::Result;

/// An element-wise function. It is also a module.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Activation {
    /// max(x, 0)
    Relu,
    /// x·σ(x)
    Silu,
    /// x·Φ(x)
    Gelu,
    /// GELU by its tanh approximation, as in GPT-2 and Gemma.
    GeluTanh,
    /// tanh(x)
    Tanh,
    /// σ(x) = 1 / (1 + e⁻ˣ)
    Sigmoid,
}

impl Activation {
    pub(crate) const ALL: [Self; 6] = [Self::Relu, Self::Silu, Self::Gelu, Self::GeluTanh, Self::Tanh, Self::Sigmoid];

    /// The approximation is x·σ(x·(C + D·x²)), with C = 2√(2/π) and D = 0.044715·C.
    pub(super) const GELU_TANH: (f32, f32) = (1.595_769, 0.071_354_814);
    /// 1/√(2π), the height of the normal density.
    pub(super) const NORMAL_PEAK: f32 = 0.398_942_3;

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Relu => "relu",
            Self::Silu => "silu",
            Self::Gelu => "gelu",
            Self::GeluTanh => "gelu_tanh",
            Self::Tanh => "tanh",
            Self::Sigmoid => "sigmoid",
        }
    }
}

impl Tape {
    /// y = f(x), or f(x)·up.
    pub fn activate(&mut self, f: Activation, x: &Tensor, up: Option<&Tensor>) -> Result<Tensor> {
        let kernels = self.kernels;
        let (x, to_x) = self.input(x);
        let (up, to_up) = up.map(|up| self.input(up)).unzip();
        let y = kernels.activate(f, &x, up.as_ref())?;
        self.output(y, to_x.wanted() || to_up.is_some_and(|slot| slot.wanted()), move |dy, gradients| {
            let (dx, d_up) = kernels.activate_backward(f, &x, up.as_ref(), &dy)?;
            gradients.add(to_x, || Ok(dx))?;
            to_up.zip(d_up).map_or(Ok(()), |(slot, d_up)| gradients.add(slot, || Ok(d_up)))
        })
    }
}
