//! What the Results view asks for, and the page of rows that it gets.
//!
//! The worker holds all the rows, and sorts and filters them. A viewer has only those near its cursor, so neither an
//! event's size nor the time for a key depends on the size of the set.

use serde::{Deserialize, Serialize};

use crate::{
    config::Mix,
    eval::{Compared, Listing, ResultRow, Summary},
};

/// How many rows a page has.
pub const PAGE_ROWS: usize = 240;

/// A model whose results are shown.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Scored {
    Base,
    /// The mix that the Mixer has.
    Mix,
    /// A checkpoint or another mix, with a short name for the user.
    Other(String, Box<Mix>),
}

impl Scored {
    pub fn name(&self) -> &str {
        match self {
            Self::Base => "base",
            Self::Mix => "mix",
            Self::Other(name, _) => name,
        }
    }
}

/// What is to be computed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Comparison {
    pub models: Compared<Scored>,
    /// The name of a split or a set. `None` is the first there is.
    pub set: Option<String>,
}

impl Default for Comparison {
    fn default() -> Self {
        Self { models: Compared { judged: Scored::Mix, baseline: Scored::Base }, set: None }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ResultsRequest {
    pub comparison: Comparison,
    pub listing: Listing,
    /// The place in the listing of the page's first row.
    pub first: usize,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ResultsPage {
    /// The request that this answers.
    pub request: ResultsRequest,
    /// The names of the splits and sets that can be shown.
    pub sets: Vec<String>,
    /// The name of the one that is.
    pub set: String,
    /// How many rows the set has.
    pub total: usize,
    /// How many of them pass the filter and the search.
    pub listed: usize,
    pub rows: Vec<ResultRow>,
    pub summary: Summary,
    pub warnings: Vec<String>,
    /// Why there are no results, or no more of them.
    pub failure: Option<String>,
}
