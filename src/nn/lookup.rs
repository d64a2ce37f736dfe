//! The embedding lookup, which both an embedding and the adapters that replace its table use.

use candle_core::Tensor;

use crate::{
    error::Result,
    graph::{Context, Parameter},
};

/// The rows of a `table` for `ids`, `[tokens]`, in the type of the activations.
pub(super) fn look_up(table: &Parameter, ids: &Tensor, cx: &mut Context) -> Result<Tensor> {
    // A table that is trained gets its gradient from candle.
    let rows = if table.is_trained() && cx.tape.recording() {
        table.tensor()?.index_select(ids, 0)?
    } else {
        cx.compute().backend.select_rows(&table.values()?, ids)?
    };
    Ok(rows.to_dtype(cx.compute().dtype)?)
}
