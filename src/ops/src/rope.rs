//! The settings and angles of rotary position embeddings (RoPE).

use std::ops::Range;

use candle_core::{Result, Tensor};

/// A layer's RoPE settings. With n frequencies, elements i and i + n of each head are rotated as a pair, and those from
/// 2n on are left as they are.
#[derive(Clone, Copy)]
pub struct Rotary<'a> {
    /// In radians per position.
    pub frequencies: &'a [f32],
    /// A factor on the rotated elements, as YaRN and LongRoPE have.
    pub amplitude: f32,
    pub head_size: usize,
}

/// The cosines and sines of each token's angles, times the amplitude: `[tokens, frequencies]` in f32.
#[derive(Clone)]
pub struct Angles {
    pub(crate) cos: Tensor,
    pub(crate) sin: Tensor,
    pub(crate) head_size: usize,
}

impl Angles {
    /// Joins the given tokens of each of several sets of angles, which are for one head size.
    pub fn join(parts: &[(&Self, Range<usize>)]) -> Result<Self> {
        let mut cos = Vec::new();
        let mut sin = Vec::new();
        for (angles, tokens) in parts {
            cos.push(angles.cos.narrow(0, tokens.start, tokens.len())?);
            sin.push(angles.sin.narrow(0, tokens.start, tokens.len())?);
        }

        let cos = Tensor::cat(&cos, 0)?;
        let sin = Tensor::cat(&sin, 0)?;
        let (first, _) = parts[0];
        Ok(Self { cos, sin, head_size: first.head_size })
    }
}
