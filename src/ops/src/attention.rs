//! The settings and the result of causal attention over a packed batch.
//!
//! Every backend takes queries a block at a time and computes the scores again in the backward pass, so memory grows
//! with a row's length and not with its square.

use std::ops::Range;

use candle_core::Tensor;

/// The shape and settings of an attention layer.
#[derive(Clone, Copy, Debug)]
pub struct Heads {
    /// The number of query heads.
    pub query: usize,
    /// Each key and value head serves `query / key_value` neighbouring query heads.
    pub key_value: usize,
    /// The size of each head, which transformers calls `head_dim`.
    pub size: usize,
    /// The factor on q·k.
    pub scale: f32,
    /// The sliding window: a token sees this many positions, its own included.
    pub window: Option<usize>,
}

impl Heads {
    /// How many query heads share each key and value head.
    pub(crate) fn group(self) -> usize {
        self.query / self.key_value
    }

    /// The positions that the queries at `positions` see between them.
    pub(crate) fn seen(self, positions: Range<usize>) -> Range<usize> {
        let first = match self.window {
            Some(window) => (positions.start + 1).saturating_sub(window),
            None => 0,
        };
        first..positions.end
    }
}

/// The result of attention's forward pass, with what its backward pass needs.
pub struct AttentionOutput {
    /// `[tokens, query heads·size]`
    pub y: Tensor,
    /// The attention sinks that it was given: for each query head, a score that joins the softmax and has no value.
    pub sinks: Option<Tensor>,
    /// The logarithm of each softmax's denominator, as `[query heads, tokens]`, if the backward pass will need it.
    pub log_sums: Option<Tensor>,
}
