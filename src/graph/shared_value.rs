//! Identifies the values that one module computes for later layers, apart from the output that it hands to the next.

use std::fmt;

use crate::text::quote;

/// A value that a module leaves in the [`Context`](super::Context) for the rest of the pass.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum SharedValue {
    /// The keys of the attention at this path.
    Keys(String),
    /// The values of the attention at this path.
    Values(String),
    /// Gemma 4's per-layer embedding for the layer with this index.
    LayerEmbedding(usize),
}

/// A phrase for messages, such as "the keys of `model.layers.3.self_attn`".
impl fmt::Display for SharedValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Keys(path) => write!(f, "the keys of {}", quote(path)),
            Self::Values(path) => write!(f, "the values of {}", quote(path)),
            Self::LayerEmbedding(layer) => write!(f, "the per-layer embedding for layer {layer}"),
        }
    }
}
