//! `TreeRow`, the part of a row that all lists share: its depth, whether it is expanded, and its slider.

use crate::{config::Selector, tui::state::ListState};

/// A row's place in a collapsible tree.
#[derive(Clone, Debug, Default)]
pub struct TreeRow {
    pub depth: usize,
    /// Identifies the row when the tree changes, so that it stays expanded or collapsed.
    pub id: String,
    /// Whether it is expanded, or `None` for a leaf.
    pub open: Option<bool>,
    /// The name of the adapter that the row belongs to.
    pub adapter: Option<String>,
    /// The slider on this row, if it has one.
    pub slider: Option<Selector>,
}

impl TreeRow {
    pub(super) fn leaf(depth: usize) -> Self {
        Self { depth, ..Self::default() }
    }

    /// A row that has children. While the list has a filter every row is expanded, so that the matches can be seen.
    pub(super) fn branch(depth: usize, id: String, open_by_default: bool, list: &ListState) -> Self {
        Self {
            depth,
            open: Some(!list.filter.is_empty() || open_by_default != list.toggled.contains(&id)),
            id,
            ..Self::default()
        }
    }

    pub(super) fn with_adapter(self, adapter: &str) -> Self {
        Self { adapter: Some(adapter.into()), ..self }
    }

    /// Gives the row a slider for the adapter's targets that match `glob`, or with `None` for the whole adapter.
    pub(super) fn with_slider(self, adapter: &str, glob: Option<&str>) -> Self {
        Self {
            slider: Some(Selector { adapter: adapter.into(), glob: glob.map(Into::into) }),
            ..self.with_adapter(adapter)
        }
    }

    pub(super) fn is_open(&self) -> bool {
        self.open == Some(true)
    }

    /// The row's indent, and the arrow that shows whether it is expanded.
    pub fn prefix(&self) -> String {
        format!("{}{} ", "  ".repeat(self.depth), self.open.map_or(' ', |open| if open { '▾' } else { '▸' }))
    }
}
