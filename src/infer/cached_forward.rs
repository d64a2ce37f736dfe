//! One forward pass in which each row goes on from its cached state, with its own adapters.

use std::sync::Arc;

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
    let positions: Vec<_> = rows.iter().map(|row| (row.state.tokens()..row.end, row.ids.len())).collect();
    let packing = Arc::new(Packing::continuing(&positions));

    let mut ids = Vec::new();
    let mut wanted = Vec::new();
    for (row, tokens) in rows.iter().zip(packing.rows()) {
        ids.extend(&row.ids[row.state.tokens()..row.end]);
        wanted.extend((tokens.end - row.logits) as u32..tokens.end as u32);
    }
    let indices = BatchIndices::upload(&packing, &ids, &wanted, &[], &compute.device)?;

    let states = rows.iter().map(|row| row.state.clone()).collect();
    let cache = CachedPass::new(pool, states, &packing, compute)?;
    let of_new_tokens = adapters_by_token(rows, |row| row.end - row.state.tokens(), compute)?;
    // The context must not outlive the cache, so the callback is borrowed again for that long.
    let mut pause = || pause();
    let mut cx = Context::new(compute, None).packed(packing).pausing(&mut pause).cached(cache).attaching(of_new_tokens);

    let features = model.features(&indices.ids, &mut cx)?.detach();
    let states = cx.take_cache().map(|cache| cache.rows).unwrap_or_default();
    if wanted.is_empty() {
        return Ok(PassOutput { states, logits: None });
    }

    let features = compute.backend.select_rows(&features, &indices.sources.rows)?;
    let mut cx = cx.attaching(adapters_by_token(rows, |row| row.logits, compute)?);
    let logits = model.logits(&features, &mut cx)?.detach();
    Ok(PassOutput { states, logits: Some(logits) })
}

/// The adapters for a matrix in which each row has `tokens_of` lines.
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
