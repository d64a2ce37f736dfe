//! What the Results view has been asked to show. The rows themselves are the worker's, which sends a page of them.

use super::{action::View, state::State};
use crate::{
    engine::protocol::{Comparison, PAGE_ROWS, ResultsPage, ResultsRequest},
    results::{Listing, Order, ResultRow, RowFilter},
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

impl State {
    /// The request for a page that reaches well past the cursor on both sides.
    pub fn results_request(&self) -> ResultsRequest {
        let ResultsState { comparison, order, filter, .. } = &self.results;
        let (list, step) = (&self.lists[View::Results as usize], PAGE_ROWS / 5);
        ResultsRequest {
            comparison: comparison.clone(),
            listing: Listing { order: *order, filter: *filter, search: list.filter.clone() },
            first: (list.cursor / step).saturating_sub(2) * step,
        }
    }

    /// The newest page, unless it is of other models or another set.
    pub fn results_page(&self) -> Option<&ResultsPage> {
        self.worker.results.as_ref().filter(|page| page.request.comparison == self.results.comparison)
    }

    /// The row at this place in the listing, if the page has it.
    pub fn result_row(&self, place: usize) -> Option<&ResultRow> {
        let page = self.results_page()?;
        page.rows.get(place.checked_sub(page.request.first)?)
    }
}
