//! The rows of the Mixer view: each adapter, and under it sliders for its layers, its projections and any other globs.

use indexmap::IndexSet;

use super::tree::TreeRow;
use crate::{
    config::MixEntry,
    engine::views::{AdapterView, TargetView},
    tui::{action::View, state::State},
};

/// One visible row of the Mixer view.
pub struct Row {
    pub tree_row: TreeRow,
    pub label: String,
    /// For an adapter: muted, solo, or the step that it has been trained to.
    pub status: Option<String>,
    /// For a group: the values of its sliders.
    pub levels: Vec<f64>,
}

/// The visible rows, from top to bottom.
pub fn rows(state: &State) -> Vec<Row> {
    let list = &state.lists[View::Mixer as usize];
    let mut rows = Vec::new();
    for (index, (name, entry)) in state.mixer_state.mix.adapters.iter().enumerate() {
        let tree_row = TreeRow::branch(0, name.clone(), index == 0, list).with_slider(name, None);
        let is_open = tree_row.is_open();
        let view = state.worker.adapters.iter().find(|view| view.name == *name);
        rows.push(Row { tree_row, label: name.clone(), status: status(state, entry), levels: Vec::new() });
        for Group { label: group, open_by_default, sliders } in view
            .filter(|_| is_open)
            .into_iter()
            .flat_map(|view| groups(view, entry))
            .filter(|group| !group.sliders.is_empty())
        {
            let tree_row = TreeRow::branch(1, format!("{name}:{group}"), open_by_default, list).with_adapter(name);
            let is_open = tree_row.is_open();
            let levels = sliders.iter().map(|slider| entry.scales.get(&slider.glob).copied().unwrap_or(1.0)).collect();
            rows.push(Row { tree_row, label: group.into(), status: None, levels });
            for Slider { label, glob, targets } in sliders.into_iter().filter(|_| is_open) {
                let tree_row = if targets.is_empty() {
                    TreeRow::leaf(2)
                } else {
                    TreeRow::branch(2, format!("{name}:{glob}"), false, list)
                };
                let inside = if tree_row.is_open() { targets } else { &[] };
                rows.push(Row {
                    tree_row: tree_row.with_slider(name, Some(&glob)),
                    label,
                    status: None,
                    levels: Vec::new(),
                });
                let row = |target: &TargetView| Row {
                    tree_row: TreeRow::leaf(3).with_slider(name, Some(&target.glob())),
                    label: target.leaf().into(),
                    status: None,
                    levels: Vec::new(),
                };
                rows.extend(inside.iter().filter(|target| !target.is_bias).map(row));
            }
        }
    }
    rows
}

fn status(state: &State, entry: &MixEntry) -> Option<String> {
    let training = state.active_run().filter(|run| run.folder == std::path::Path::new(&entry.path));
    match (entry.solo, state.mixer_state.mix.is_applied(entry)) {
        (true, _) => Some("solo".into()),
        (_, false) => Some("muted".into()),
        _ => training.map(|run| format!("step {}", run.step)),
    }
}

/// A heading under an adapter, with the sliders that it folds.
struct Group<'a> {
    label: &'static str,
    open_by_default: bool,
    sliders: Vec<Slider<'a>>,
}

/// A slider that scales the targets whose paths match `glob`. A layer's slider expands to show its `targets`.
struct Slider<'a> {
    label: String,
    glob: String,
    targets: &'a [TargetView],
}

/// An adapter's sliders: one for each layer, one for each kind of projection, and one for each other glob in the mix.
fn groups<'a>(view: &'a AdapterView, entry: &MixEntry) -> [Group<'a>; 3] {
    let layer = |span: std::ops::Range<usize>| {
        let first = &view.targets[span.start];
        Some(Slider {
            label: format!("layer {}", first.layer_name().rsplit('.').next()?),
            glob: first.layer.clone()?,
            targets: &view.targets[span],
        })
    };
    let layers: Vec<_> = view.layers().into_iter().filter_map(layer).collect();
    let leaves: IndexSet<_> =
        view.targets.iter().filter(|target| target.path.contains('.')).map(TargetView::leaf).collect();
    let projections: Vec<_> = leaves
        .iter()
        .map(|leaf| Slider {
            label: leaf.to_string(),
            glob: format!("*.{}", glob::Pattern::escape(leaf)),
            targets: &[],
        })
        .collect();
    let is_listed = |glob: &String| {
        layers.iter().chain(&projections).any(|slider| slider.glob == *glob)
            || view.targets.iter().any(|target| target.layer.is_some() && target.path == *glob)
    };
    let others = entry
        .scales
        .keys()
        .filter(|glob| !is_listed(glob))
        .map(|glob| Slider { label: glob.clone(), glob: glob.clone(), targets: &[] })
        .collect();
    [
        Group { label: "by layer", open_by_default: false, sliders: layers },
        Group { label: "by projection", open_by_default: true, sliders: projections },
        Group { label: "other patterns", open_by_default: true, sliders: others },
    ]
}
