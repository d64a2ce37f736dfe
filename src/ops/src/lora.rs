//! The three thin matrix products of a LoRA branch, as jobs for a backend.
//!
//! A factor is always given as an f32 view of `[width, rank]`: B as it is stored, or A transposed. Then the forward and
//! the backward pass use the same three products, and a backend can do several jobs of one kind at once.

use candle_core::Tensor;

use crate::{Mask, Matrix};

/// `scale · dropout(x)·factor`, for `x: [tokens, width]`.
pub struct LoraProjection<'a> {
    pub x: &'a Tensor,
    pub mask: Option<&'a Mask>,
    pub factor: &'a Tensor,
    pub scale: f32,
}

/// `bias + Σ products + Σ terms`, for an f32 `bias: [width]`. It has at least one of these parts.
///
/// The products are the base layers'. They are part of the job so that the backend chooses what is added to what.
pub struct LoraExpansion<'a> {
    pub bias: Option<&'a Tensor>,
    /// Each is a `[tokens, k]` matrix, and the `[k, width]` weight that it is multiplied by.
    pub products: Vec<(&'a Tensor, Matrix)>,
    pub terms: Vec<LoraTerm<'a>>,
}

/// `dropout(u·factorᵀ)`, for `u: [tokens, rank]`.
pub struct LoraTerm<'a> {
    pub u: &'a Tensor,
    pub factor: &'a Tensor,
    pub mask: Option<&'a Mask>,
}

/// `sum += dropout(x)ᵀ·u`, for `x: [tokens, width]` and `u: [tokens, rank]`. `sum` is laid out as its factor is.
pub struct LoraGradient<'a> {
    pub x: &'a Tensor,
    pub mask: Option<&'a Mask>,
    pub u: &'a Tensor,
    pub sum: Tensor,
}
