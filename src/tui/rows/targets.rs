//! The rows of the Targets view: a tree of adapters, their layers, and the modules that they adapt.

use std::ops::Range;

use super::tree::{Fold, TreeRow};
use crate::{
    engine::views::{AdapterView, TargetView},
    tui::{
        action::View,
        state::{ListState, State},
    },
};

/// One visible row: an adapter at depth 0, a layer at depth 1, or a target at depth 2.
pub struct TargetRow<'a> {
    pub tree_row: TreeRow,
    pub label: String,
    pub adapter: &'a AdapterView,
    /// The indices in `adapter.targets` of the targets that the row stands for.
    pub span: Range<usize>,
}

impl<'a> TargetRow<'a> {
    /// The targets that the row stands for.
    pub fn targets(&self) -> &'a [TargetView] {
        &self.adapter.targets[self.span.clone()]
    }
}

/// The adapters in the mix, followed by the one that a new run would train unless a run is training.
pub fn adapters(state: &State) -> Vec<&AdapterView> {
    let mut adapters: Vec<_> = state.worker.adapters.iter().collect();
    if let Some(planned) = &state.worker.planned
        && state.active_run().is_none()
    {
        adapters.push(planned);
    }
    adapters
}

/// The visible rows, from top to bottom.
pub fn rows(state: &State) -> Vec<TargetRow<'_>> {
    let list = state.list_of(View::Targets);
    let mut rows = Vec::new();
    for (index, adapter) in adapters(state).into_iter().enumerate() {
        let name = &adapter.name;
        let label = if adapter.is_planned() { format!("{name} · next run") } else { name.clone() };
        let tree_row = TreeRow::branch(0, row_id(adapter), Fold::open_if_first(index), list);
        let tree_row = with_slider_unless_planned(tree_row, adapter, None);
        let is_open = tree_row.is_open();
        rows.push(TargetRow { tree_row, label, adapter, span: 0..adapter.targets.len() });
        if !is_open {
            continue;
        }

        for (layer_index, span) in adapter.layers().into_iter().enumerate() {
            add_layer(&mut rows, adapter, layer_index, span, list);
        }
    }
    rows
}

/// Adds a layer's row, and if that is expanded those of its targets that match the filter. A layer in which none
/// matches is left out.
fn add_layer<'a>(
    rows: &mut Vec<TargetRow<'a>>,
    adapter: &'a AdapterView,
    layer_index: usize,
    span: Range<usize>,
    list: &ListState,
) {
    let matching: Vec<_> = span.clone().filter(|&index| adapter.targets[index].path.contains(&list.filter)).collect();
    if matching.is_empty() {
        return;
    }

    let first = &adapter.targets[span.start];
    let id = format!("{}:{layer_index}", row_id(adapter));
    let mut tree_row = TreeRow::branch(1, id, Fold::open_if_first(layer_index), list);
    if let Some(glob) = &first.layer {
        tree_row = with_slider_unless_planned(tree_row, adapter, Some(glob));
    }
    let is_open = tree_row.is_open();
    rows.push(TargetRow { tree_row, label: first.layer_name().into(), adapter, span });
    if !is_open {
        return;
    }

    for index in matching {
        let target = &adapter.targets[index];
        let tree_row = with_slider_unless_planned(TreeRow::leaf(2), adapter, Some(&target.glob()));
        rows.push(TargetRow { tree_row, label: target.name(), adapter, span: index..index + 1 });
    }
}

/// The id of an adapter's row. A planned adapter may have the name of one that is loaded.
fn row_id(adapter: &AdapterView) -> String {
    format!("{}:{}", adapter.name, adapter.is_planned())
}

fn with_slider_unless_planned(tree_row: TreeRow, adapter: &AdapterView, glob: Option<&str>) -> TreeRow {
    if adapter.is_planned() { tree_row } else { tree_row.with_slider(&adapter.name, glob) }
}
