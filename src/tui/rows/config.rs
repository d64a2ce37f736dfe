//! The rows of the Config view: the settings whose key or description has the searched text.

use indexmap::IndexMap;
use serde_json::Value;

use crate::{
    config::{self, flatten},
    tui::{action::View, state::State},
};

/// The visible settings by key, from top to bottom.
pub fn rows(state: &State) -> IndexMap<String, Value> {
    let search = state.list_of(View::Config).filter.to_lowercase();
    let mut settings = flatten(state.config());
    settings.retain(|key, _| key.contains(&search) || description(key).to_lowercase().contains(&search));
    settings
}

/// What a setting means. The graph is the one setting that is not in the table of keys.
pub fn description(key: &str) -> &str {
    if key == "graph" { "The steps in graph.yaml, if there is one." } else { config::description(key) }
}
