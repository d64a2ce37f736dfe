//! The embedding lookup, which both an embedding and the adapters that replace its table use.

use candle_core::Tensor;

use crate::{
    error::Result,
    graph::{Context, Parameter},
};

/// The rows of a `table` for `ids`, `[tokens]`, in the type of the activations.
pub(super) fn look_up(table: &Parameter, ids: &Tensor, cx: &mut Context) -> Result<Tensor> {
    // A table that is trained gets its gradient from candle.
    let rows = match table.is_trained() && cx.tape.recording() {
        true => table.tensor()?.index_select(ids, 0)?,
        false => cx.compute().backend.select_rows(&table.values()?, ids)?,
    };
    Ok(rows.to_dtype(cx.compute().dtype)?)
}
