//! The settings and the result of causal attention over a packed batch.
//!
//! Every backend takes queries a block at a time and computes the scores again in the backward pass, so memory grows
//! with a row's length and not with its square.

use std::ops::Range;

use candle_core::Tensor;

/// The shape and settings of an attention layer.
#[derive(Clone, Copy, Debug)]
pub struct Heads {
    pub query: usize,
    /// Each key and value head serves `query / key_value` neighbouring query heads.
    pub key_value: usize,
    pub size: usize,
    /// The factor on q·k.
    pub scale: f32,
    /// A token sees this many positions, its own included.
    pub window: Option<usize>,
}

impl Heads {
    pub(crate) fn group(self) -> usize {
        self.query / self.key_value
    }

    /// The positions that the queries at `positions` see between them.
    pub(crate) fn seen(self, positions: Range<usize>) -> Range<usize> {
        self.window.map_or(0, |window| (positions.start + 1).saturating_sub(window))..positions.end
    }
}

/// What attention's forward pass gives.
pub struct Attended {
    /// `[tokens, query heads·size]`
    pub y: Tensor,
    /// The sinks that it was given.
    pub sinks: Option<Tensor>,
    /// The logarithm of each softmax's denominator, as `[query heads, tokens]`, if the backward pass will need it.
    pub log_sums: Option<Tensor>,
}
