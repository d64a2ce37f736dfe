//! The rows of the Targets view: a tree of adapters, their layers, and the modules that they adapt.

use std::ops::Range;

use super::tree::TreeRow;
use crate::{
    engine::views::AdapterView,
    tui::{action::View, state::State},
};

/// One visible row: an adapter at depth 0, a layer at depth 1, or a target at depth 2.
pub struct Row<'a> {
    pub tree_row: TreeRow,
    pub label: String,
    pub adapter: &'a AdapterView,
    /// The indices in `adapter.targets` of the targets that the row stands for.
    pub span: Range<usize>,
}

/// The adapters in the mix, followed by the one that a new run would train unless a run is training.
pub fn adapters(state: &State) -> impl Iterator<Item = &AdapterView> {
    state.worker.adapters.iter().chain(state.worker.planned.iter().filter(|_| state.active_run().is_none()))
}

/// The visible rows, from top to bottom.
pub fn rows(state: &State) -> Vec<Row<'_>> {
    let list = &state.lists[View::Targets as usize];
    let mut rows = Vec::new();
    for (number, adapter) in adapters(state).enumerate() {
        let name = &adapter.name;
        let is_planned = adapter.is_planned();
        let slide = |tree_row: TreeRow, glob: Option<&str>| {
            if is_planned { tree_row } else { tree_row.with_slider(name, glob) }
        };
        let tree_row = TreeRow::branch(0, format!("{name}:{is_planned}"), number == 0, list);
        let is_open = tree_row.is_open();
        let label = if is_planned { format!("{name} · next run") } else { name.clone() };
        rows.push(Row { tree_row: slide(tree_row, None), label, adapter, span: 0..adapter.targets.len() });
        for (index, span) in adapter.layers().into_iter().enumerate().filter(|_| is_open) {
            let first = &adapter.targets[span.start];
            let found = span.clone().filter(|&at| adapter.targets[at].path.contains(&list.filter));
            let found: Vec<_> = found.collect();
            let tree_row = TreeRow::branch(1, format!("{name}:{is_planned}:{index}"), index == 0, list);
            let inside = if tree_row.is_open() { &found[..] } else { &[] };
            let tree_row = if first.layer.is_some() { slide(tree_row, first.layer.as_deref()) } else { tree_row };
            if !found.is_empty() {
                rows.push(Row { tree_row, label: first.layer_name().into(), adapter, span });
            }
            rows.extend(inside.iter().map(|&at| {
                let target = &adapter.targets[at];
                Row {
                    tree_row: slide(TreeRow::leaf(2), Some(&target.glob())),
                    label: target.name(),
                    adapter,
                    span: at..at + 1,
                }
            }));
        }
    }
    rows
}
