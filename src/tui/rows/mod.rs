//! Derives the rows of each view's list from the state.
//!
//! Rows are not stored. `update` and `view` both compute them here, so they always agree on what the cursor points at.

pub mod config;
pub mod graph;
pub mod mixer;
pub mod targets;
mod tree;

use super::{action::View, state::State};
use crate::config::Selector;
use tree::TreeRow;

/// How many rows the list of the view that is showing has.
pub fn count(state: &State) -> usize {
    match state.view {
        View::Data => {
            let split = state.worker.data.as_ref().and_then(|data| data.splits.get(state.split));
            split.map_or(0, |split| split.samples.len())
        }
        View::Runs => state.listed_run_count() + state.queue.len(),
        View::Config => config::rows(state).len(),
        View::Results => state.results_page().map_or(0, |page| page.listed),
        View::Train | View::Mixer | View::Graph | View::Targets | View::Chat => tree_rows(state).len(),
    }
}

/// The rows of the view that is showing, if they can be folded or have sliders.
pub fn tree_rows(state: &State) -> Vec<TreeRow> {
    match state.view {
        View::Train | View::Data | View::Runs | View::Config | View::Results => Vec::new(),
        View::Mixer => mixer::rows(state).into_iter().map(|row| row.tree_row).collect(),
        View::Graph => graph::rows(state).into_iter().map(|row| row.tree_row).collect(),
        View::Targets => targets::rows(state).into_iter().map(|row| row.tree_row).collect(),
        View::Chat => {
            let names = state.mixer_state.mix.adapters.keys();
            names.map(|name| chat_row(name)).collect()
        }
    }
}

/// The Chat view has one row for each adapter, with its slider.
fn chat_row(adapter: &str) -> TreeRow {
    TreeRow { adapter: Some(adapter.into()), slider: Some(Selector::adapter(adapter)), ..TreeRow::default() }
}

/// The row under the cursor in the view that is showing.
pub fn selected(state: &State) -> Option<TreeRow> {
    tree_rows(state).into_iter().nth(state.list().cursor)
}
