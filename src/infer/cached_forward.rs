//! One forward pass in which each row goes on from its cached state, with its own adapters.

use std::{ops::Range, sync::Arc};

use candle_core::Tensor;

use crate::{
    error::Result,
    graph::{CachedPass, Context, KvPool, Pause, RowState},
    model::Model,
    nn::Attached,
    ops::{BatchIndices, Compute, Packing},
};

/// One row's part in a pass.
pub struct Continuation<'a> {
    pub state: &'a RowState,
    /// The row's tokens from the first on. Those that the state has not seen are computed, up to `end`.
    pub ids: &'a [u32],
    pub end: usize,
    /// The number of tokens, up to `end`, whose logits are wanted.
    pub logits: usize,
    pub attached: &'a Arc<Attached>,
}

impl Continuation<'_> {
    /// The positions of the tokens that this pass computes.
    fn new_positions(&self) -> Range<usize> {
        self.state.tokens()..self.end
    }
}

/// What a pass has computed.
pub struct PassOutput {
    /// Each row's new state.
    pub states: Vec<RowState>,
    /// The wanted logits of all the rows in order, if there are any.
    pub logits: Option<Tensor>,
}

/// Runs the pass. It is fastest if the rows with one new token come first. `pause` is called between layers.
pub fn forward(model: &Model, pool: &mut KvPool, rows: &[Continuation], pause: Pause) -> Result<PassOutput> {
    let compute = &model.compute()?.for_generation();
    let positions_and_lengths: Vec<_> = rows.iter().map(|row| (row.new_positions(), row.ids.len())).collect();
    let packing = Arc::new(Packing::continuing(&positions_and_lengths));

    let mut ids = Vec::new();
    let mut logit_positions = Vec::new();
    for (row, in_packing) in rows.iter().zip(packing.rows()) {
        ids.extend(&row.ids[row.new_positions()]);
        let first_with_logits = in_packing.end - row.logits;
        logit_positions.extend(first_with_logits as u32..in_packing.end as u32);
    }
    let no_targets: &[u32] = &[];
    let indices = BatchIndices::upload(&packing, &ids, &logit_positions, no_targets, &compute.device)?;

    let old_states = rows.iter().map(|row| row.state.clone()).collect();
    let cache = CachedPass::new(pool, old_states, &packing, compute)?;
    let adapters = adapters_by_token(rows, |row| row.new_positions().len(), compute)?;
    // The context must not outlive the cache, so the callback is borrowed again for that long.
    let mut pause = || pause();
    let mut cx = Context::new(compute, None).packed(packing).pausing(&mut pause).cached(cache).attaching(adapters);

    let features = model.features(&indices.ids, &mut cx)?.detach();
    let states = cx.take_cache().map(|cache| cache.rows).unwrap_or_default();
    if logit_positions.is_empty() {
        return Ok(PassOutput { states, logits: None });
    }

    // The head runs only on the tokens whose logits are wanted, so the adapters are laid out again for those.
    let logit_rows = &indices.sources.rows;
    let features = compute.backend.select_rows(&features, logit_rows)?;
    let mut cx = cx.attaching(adapters_by_token(rows, |row| row.logits, compute)?);
    let logits = model.logits(&features, &mut cx)?.detach();
    Ok(PassOutput { states, logits: Some(logits) })
}

/// The adapters for a batch that has `tokens_of(row)` tokens of each row, one row after another.
fn adapters_by_token(
    rows: &[Continuation],
    tokens_of: fn(&Continuation) -> usize,
    compute: &Compute,
) -> Result<Arc<Attached>> {
    let mut counted = Vec::new();
    for row in rows {
        if tokens_of(row) > 0 {
            counted.push((row.attached, tokens_of(row)));
        }
    }
    Attached::for_rows(&counted, compute)
}

/// The length of the common prefix of two rows.
pub fn common_length(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}
