//! The rows of the Results view, as the device thread and the server thread share them.
//!
//! The device thread fills the table. The server thread answers a request for another page by itself, so scrolling and
//! sorting never wait for the model.

use super::protocol::{Comparison, PAGE_ROWS, ResultsPage, ResultsRequest};
use crate::eval::Table;

#[derive(Default)]
pub struct SharedResults {
    /// The newest request.
    pub request: ResultsRequest,
    /// What the table and the heading are of.
    pub comparison: Option<Comparison>,
    /// The parts of a page that do not depend on the listing.
    pub heading: ResultsPage,
    pub table: Option<Table>,
}

impl SharedResults {
    /// Brings the heading's figures up to date with the table.
    pub fn update_summary(&mut self) {
        if let Some(table) = &mut self.table {
            self.heading.summary = table.summary();
        }
    }

    /// The page that answers the request, unless the device thread has not come to that comparison yet.
    pub fn page(&mut self) -> Option<ResultsPage> {
        let request = &self.request;
        if self.comparison.as_ref() != Some(&request.comparison) {
            return None;
        }

        let mut page = ResultsPage { request: request.clone(), ..self.heading.clone() };
        if let Some(table) = &mut self.table {
            page.listed = table.list(&request.listing);
            page.rows = table.listed_rows(request.first, PAGE_ROWS);
        }
        Some(page)
    }
}
