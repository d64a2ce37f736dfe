//! One forward pass in which each row goes on from its cached state, with its own adapters.

use std::sync::Arc;

use candle_core::Tensor;

use crate::{
    error::Result,
    graph::{CachedPass, Context, KvPool, Pause, RowState},
    model::Model,
    nn::Attached,
    ops::{BatchIndices, Packing},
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

/// Gives each row's new state, and the wanted logits of all the rows in order, if there are any. It is fastest if the
/// rows with one new token come first. `pause` is called between layers.
pub fn forward(
    model: &Model,
    pool: &mut KvPool,
    rows: &[Continuation],
    pause: Pause,
) -> Result<(Vec<RowState>, Option<Tensor>)> {
    let compute = &model.compute()?.for_generation();
    let positions: Vec<_> = rows.iter().map(|row| (row.state.tokens()..row.end, row.ids.len())).collect();
    let packing = Arc::new(Packing::continuing(&positions));
    let ids: Vec<_> = rows.iter().flat_map(|row| &row.ids[row.state.tokens()..row.end]).copied().collect();
    let wanted = rows.iter().zip(packing.rows()).flat_map(|(row, tokens)| tokens.end - row.logits..tokens.end);
    let wanted: Vec<_> = wanted.map(|token| token as u32).collect();
    let indices = BatchIndices::upload(&packing, &ids, &wanted, &[], &compute.device)?;
    let attached = |tokens: fn(&Continuation) -> usize| {
        let counted: Vec<_> =
            rows.iter().map(|row| (row.attached, tokens(row))).filter(|(_, count)| *count > 0).collect();
        Attached::for_rows(&counted, compute)
    };

    let cache = CachedPass::new(pool, rows.iter().map(|row| row.state.clone()).collect(), &packing, compute)?;
    let mut pause = || pause();
    let cx = Context::new(compute, None).packed(packing).pausing(&mut pause).cached(cache);
    let mut cx = cx.attaching(attached(|row| row.end - row.state.tokens())?);
    let features = model.features(&indices.ids, &mut cx)?.detach();
    let states = cx.take_cache().map_or(Vec::new(), |cache| cache.rows);
    if wanted.is_empty() {
        return Ok((states, None));
    }
    let features = compute.backend.select_rows(&features, &indices.sources.rows)?;
    Ok((states, Some(model.logits(&features, &mut cx.attaching(attached(|row| row.logits)?))?.detach())))
}

/// The length of the common prefix of two rows.
pub fn common_length(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}
