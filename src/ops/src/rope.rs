//! The angles of rotary position embeddings, and the direction in which they are applied.

use std::ops::Range;

use candle_core::{Result, Tensor};

/// How the heads of a layer turn. With n frequencies, element i turns with element i + n, and those from 2n on stay.
#[derive(Clone, Copy)]
pub struct Rotary<'a> {
    /// In radians per position.
    pub frequencies: &'a [f32],
    /// A factor on the elements that turn, as YaRN and LongRoPE have.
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
        let join = |table: fn(&Self) -> &Tensor| {
            let rows = parts.iter().map(|(angles, tokens)| table(angles).narrow(0, tokens.start, tokens.len()));
            Tensor::cat(&rows.collect::<Result<Vec<_>>>()?, 0)
        };
        Ok(Self { cos: join(|angles| &angles.cos)?, sin: join(|angles| &angles.sin)?, head_size: parts[0].0.head_size })
    }
}

/// Which way a linear map is applied. Its backward pass is its transpose, which for a rotation is the opposite one.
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
