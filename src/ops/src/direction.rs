//! Tells a linear map from its transpose, for the operations whose backward pass is the same kernel run the other way.

/// Which way a linear map is applied. Its backward pass is its transpose, which for a rotation is the opposite one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Forward,
    Backward,
}

impl Direction {
    /// The factor on the sines of a rotary position embedding.
    pub(crate) fn sign(self) -> f32 {
        if self == Self::Forward { 1.0 } else { -1.0 }
    }
}
