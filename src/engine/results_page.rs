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
    /// The page that answers the request, unless the device thread has not come to that comparison yet.
    pub fn page(&mut self) -> Option<ResultsPage> {
        let request = Some(&self.request).filter(|request| self.comparison.as_ref() == Some(&request.comparison))?;
        let places = request.first..request.first.saturating_add(PAGE_ROWS);
        let (listed, rows) = self.table.as_mut().map(|table| table.page(&request.listing, places)).unwrap_or_default();
        Some(ResultsPage { request: request.clone(), listed, rows, ..self.heading.clone() })
    }
}
