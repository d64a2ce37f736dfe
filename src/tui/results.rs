//! What the Results view has been asked to show. The rows themselves are the worker's, which sends a page of them.

use crate::{
    engine::protocol::{Comparison, ResultsRequest},
    eval::{Order, RowFilter},
};

#[derive(Default)]
pub struct ResultsState {
    pub comparison: Comparison,
    pub order: Order,
    pub filter: RowFilter,
    /// Whether all the metrics are shown in place of the rows.
    pub shows_metrics: bool,
    /// How many lines those are scrolled by.
    pub metrics_scroll: usize,
    /// The request that the worker has.
    pub sent: Option<ResultsRequest>,
}
