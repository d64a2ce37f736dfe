//! The angles of rotary position embeddings, and the direction in which they are applied.

use candle_core::Tensor;

/// For each token, the angles by which element i of a head turns with element i + size/2: `[tokens, size/2]` in f32.
#[derive(Clone)]
pub struct Angles {
    pub(crate) cos: Tensor,
    pub(crate) sin: Tensor,
}

/// The backward pass of a rotation is the opposite rotation.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Forward,
    Backward,
}

impl Direction {
    /// The factor on the sines.
    pub(crate) fn sign(self) -> f32 {
        if self == Self::Forward { 1.0 } else { -1.0 }
    }
}
