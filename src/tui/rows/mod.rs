//! The rows of each list, from the state. Both the keys and the drawing go by these.

pub mod graph;
pub mod mixer;
pub mod runs;
pub mod targets;

use super::{
    action::View,
    state::{List, State},
};
use crate::config::Selector;

/// A row's place in a tree that folds.
#[derive(Clone, Debug, Default)]
pub struct Twig {
    pub depth: usize,
    /// Names it across changes of the tree.
    pub id: String,
    /// `None` for a leaf.
    pub open: Option<bool>,
    /// The adapter that it is a part of, and its own slider if it has one.
    pub adapter: Option<String>,
    pub slider: Option<Selector>,
}

impl Twig {
    fn leaf(depth: usize) -> Self {
        Self { depth, ..Self::default() }
    }

    /// A filter opens everything, so that what it finds can be seen.
    fn branch(depth: usize, id: String, begins_open: bool, list: &List) -> Self {
        Self {
            depth,
            open: Some(!list.filter.is_empty() || begins_open != list.toggled.contains(&id)),
            id,
            ..Self::default()
        }
    }

    fn of(self, adapter: &str) -> Self {
        Self { adapter: Some(adapter.into()), ..self }
    }

    fn sliding(self, adapter: &str, glob: Option<&str>) -> Self {
        Self { slider: Some(Selector { adapter: adapter.into(), glob: glob.map(Into::into) }), ..self.of(adapter) }
    }

    fn is_open(&self) -> bool {
        self.open == Some(true)
    }

    /// Its indent, and the sign of its fold.
    pub fn lead(&self) -> String {
        format!("{}{} ", "  ".repeat(self.depth), self.open.map_or(' ', |open| if open { '▾' } else { '▸' }))
    }
}

/// The rows of the view that is showing.
pub fn twigs(state: &State) -> Vec<Twig> {
    let leaves = |count: usize| vec![Twig::default(); count];
    match state.view {
        View::Train => Vec::new(),
        View::Mixer => mixer::rows(state).into_iter().map(|row| row.twig).collect(),
        View::Graph => graph::rows(state).into_iter().map(|row| row.twig).collect(),
        View::Targets => targets::rows(state).into_iter().map(|row| row.twig).collect(),
        View::Data => leaves(
            state
                .known
                .data
                .as_ref()
                .and_then(|data| data.splits.get(state.split))
                .map_or(0, |split| split.samples.len()),
        ),
        View::Runs => leaves(state.runs.as_ref().map_or(0, Vec::len)),
        View::Config => leaves(crate::config::flatten(state.config()).len()),
    }
}

pub fn selected(state: &State) -> Option<Twig> {
    twigs(state).into_iter().nth(state.list().cursor)
}
