//! Element-wise activations, alone or as the gate of an MLP.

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

/// A gated activation whose gate and up values come from one projection, `[tokens, 2·inner]`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Glu {
    /// f(gate)·up, where the gate is the first half of the columns.
    Halves(Activation),
    /// gpt-oss's g·σ(α·g)·(u + 1), where the columns alternate, g = min(gate, limit) and u = clamp(up, ±limit).
    Clamped { alpha: f32, limit: f32 },
}
