//! What the Results view has been asked to show. The rows themselves are the worker's, which sends a page of them.

use super::State;
use crate::{
    engine::protocol::{Comparison, PAGE_ROWS, ResultsPage, ResultsRequest},
    eval::{Listing, Order, ResultRow, RowFilter},
    tui::action::View,
};

/// The longest name of a model in the Results view.
pub const MAX_MODEL_NAME_CHARS: usize = 11;
/// Pages begin at multiples of this, so that most moves of the cursor need no new page.
const PAGE_STEP: usize = PAGE_ROWS / 5;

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
        let list = self.list_of(View::Results);
        let listing = Listing { order: self.results.order, filter: self.results.filter, search: list.filter.clone() };
        // A page is five steps long. It begins two steps back, so that the cursor is in its middle step.
        let cursor_step = list.cursor / PAGE_STEP;
        let first = cursor_step.saturating_sub(2) * PAGE_STEP;
        ResultsRequest { comparison: self.results.comparison.clone(), listing, first }
    }

    /// The newest page, unless it is of other models or another set.
    pub fn results_page(&self) -> Option<&ResultsPage> {
        self.worker.results.as_ref().filter(|page| page.request.comparison == self.results.comparison)
    }

    /// The row at this place in the listing, if the page has it.
    pub fn result_row(&self, place: usize) -> Option<&ResultRow> {
        let page = self.results_page()?;
        let index = place.checked_sub(page.request.first)?;
        page.rows.get(index)
    }
}
