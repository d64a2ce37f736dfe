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

/// How a row that has children is shown until the user toggles it.
#[derive(Clone, Copy)]
pub(super) enum Fold {
    Open,
    Closed,
}

impl Fold {
    pub(super) fn open_if_first(index: usize) -> Self {
        if index == 0 { Self::Open } else { Self::Closed }
    }
}

impl TreeRow {
    pub(super) fn leaf(depth: usize) -> Self {
        Self { depth, ..Self::default() }
    }

    /// A row that has children. While the list has a filter every row is expanded, so that the matches can be seen.
    pub(super) fn branch(depth: usize, id: String, default_fold: Fold, list: &ListState) -> Self {
        let is_toggled = list.toggled.contains(&id);
        let is_unfolded = match default_fold {
            Fold::Open => !is_toggled,
            Fold::Closed => is_toggled,
        };
        let is_open = is_unfolded || !list.filter.is_empty();
        Self { depth, id, open: Some(is_open), ..Self::default() }
    }

    pub(super) fn with_adapter(self, adapter: &str) -> Self {
        Self { adapter: Some(adapter.into()), ..self }
    }

    /// Gives the row a slider for the adapter's targets that match `glob`, or with `None` for the whole adapter.
    pub(super) fn with_slider(self, adapter: &str, glob: Option<&str>) -> Self {
        let slider = Selector { adapter: adapter.into(), glob: glob.map(Into::into) };
        Self { slider: Some(slider), ..self.with_adapter(adapter) }
    }

    pub(super) fn is_open(&self) -> bool {
        self.open == Some(true)
    }

    /// The row's indent, and the arrow that shows whether it is expanded.
    pub fn prefix(&self) -> String {
        let indent = "  ".repeat(self.depth);
        let arrow = self.arrow().unwrap_or(' ');
        format!("{indent}{arrow} ")
    }

    /// The arrow that shows whether the row is expanded. A leaf has none.
    pub fn arrow(&self) -> Option<char> {
        self.open.map(|is_open| if is_open { '▾' } else { '▸' })
    }
}
