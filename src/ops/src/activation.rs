//! Element-wise activations, alone or as the gate of an MLP.

use candle_core::Tensor;

use crate::{Backend, Tape, tape::TapeError};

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
    #[doc(hidden)]
    pub const ALL: [Self; 6] = [Self::Relu, Self::Silu, Self::Gelu, Self::GeluTanh, Self::Tanh, Self::Sigmoid];

    /// The approximation is x·σ(x·(C + D·x²)), with C = 2√(2/π) and D = 0.044715·C.
    pub(crate) const GELU_TANH: (f32, f32) = (1.595_769, 0.071_354_814);
    /// 1/√(2π), the height of the normal density.
    pub(crate) const NORMAL_PEAK: f32 = 0.398_942_3;

    /// Its name in graph.yaml, which the stored hashes of a graph also use.
    #[doc(hidden)]
    pub fn name(self) -> &'static str {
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

/// An activation and its inputs, from which its result can be computed again.
#[derive(Clone)]
pub(crate) struct Activated {
    f: Activation,
    x: Tensor,
    up: Option<Tensor>,
}

impl Activated {
    pub fn compute(&self, backend: &dyn Backend) -> candle_core::Result<Tensor> {
        backend.activate(self.f, &self.x, self.up.as_ref())
    }
}

impl<E: TapeError> Tape<E> {
    /// y = f(x), or f(x)·up.
    ///
    /// With `up`, the backward pass may write the two gradients over the two inputs, so nothing else may keep those.
    pub fn activate(&mut self, f: Activation, x: &Tensor, up: Option<&Tensor>) -> Result<Tensor, E> {
        let backend = self.backend.clone();
        let (x, to_x) = self.input(x);
        let (up, to_up) = up.map(|up| self.input(up)).unzip();
        let activated = Activated { f, x: x.clone(), up: up.clone() };
        let wanted = to_x.wanted() || to_up.is_some_and(|slot| slot.wanted());
        let y = self.output(activated.compute(&*backend)?, wanted, move |dy, gradients| {
            let Some((up, to_up)) = up.zip(to_up) else {
                return Ok(gradients.add(to_x, || backend.activate_backward(f, &x, &dy))?);
            };
            let [dx, d_up] = backend.gated_backward(f, x, up, &dy)?;
            gradients.add(to_x, || Ok(dx))?;
            Ok(gradients.add(to_up, || Ok(d_up))?)
        })?;
        // The inputs are kept in any case, and whatever takes y has its backward pass before they are overwritten.
        self.recomputable = (wanted && self.kind.recomputes_activations()).then(|| (y.id(), activated));
        Ok(y)
    }
}
