//! The index tensors and masks of the composed attention. A packing caches them, so that all layers share one set.

use std::{collections::HashMap, sync::Mutex};

use candle_core::Tensor;

/// The mapping between packed tokens and the padded grid `[rows, length]`, with the causal masks made so far.
pub struct PaddedGrid {
    pub rows: usize,
    pub length: usize,
    /// `None` for a single row, which is its own grid.
    pub indices: Option<GridIndices>,
    pub masks: Mutex<HashMap<MaskShape, Tensor>>,
}

/// The index tensors that gather packed tokens into the grid's cells, and back.
pub struct GridIndices {
    /// For each cell, its packed token. Padding has none.
    pub tokens: Tensor,
    /// For each cell, its packed token, but none for padding or for a shared token's copies after its first.
    pub originals: Tensor,
    /// For each packed token, its first cell.
    pub cells: Tensor,
}

/// All that a causal mask depends on, as the key of their cache. The last query is at the last key's position.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct MaskShape {
    pub queries: usize,
    /// How many query heads share a key head. The mask has that many rows for each query.
    pub group: usize,
    pub keys: usize,
    /// How many keys a query sees at most, with its own.
    pub window: usize,
}
