//! The rows of the Mixer view: each adapter, and under it sliders for its layers, its projections and any other globs.

use std::path::Path;

use indexmap::IndexSet;

use super::tree::{Fold, TreeRow};
use crate::{
    config::MixEntry,
    engine::views::{AdapterView, TargetView},
    tui::{
        action::View,
        state::{ListState, State},
    },
};

/// One visible row of the Mixer view.
pub struct MixerRow {
    pub tree_row: TreeRow,
    pub label: String,
    /// For an adapter: muted, solo, or the step that it has been trained to.
    pub status: Option<String>,
    /// For a group: the values of its sliders.
    pub levels: Vec<f64>,
}

impl MixerRow {
    fn new(tree_row: TreeRow, label: String) -> Self {
        Self { tree_row, label, status: None, levels: Vec::new() }
    }
}

/// The visible rows, from top to bottom.
pub fn rows(state: &State) -> Vec<MixerRow> {
    let list = state.list_of(View::Mixer);
    let mut rows = Vec::new();
    let adapters = &state.mixer_state.mix.adapters;
    // Several adapters begin folded, so that the slider of each is in view.
    let fold = if adapters.len() == 1 { Fold::Open } else { Fold::Closed };
    for (name, entry) in adapters {
        let tree_row = TreeRow::branch(0, name.clone(), fold, list).with_slider(name, None);
        let is_open = tree_row.is_open();
        rows.push(MixerRow { status: status(state, entry), ..MixerRow::new(tree_row, name.clone()) });
        if !is_open {
            continue;
        }

        let Some(adapter) = state.worker.adapters.iter().find(|adapter| adapter.name == *name) else { continue };
        for group in groups(adapter, entry) {
            if !group.sliders.is_empty() {
                add_group(&mut rows, name, entry, group, list);
            }
        }
    }
    rows
}

/// Adds a group's heading, and if that is expanded its sliders.
fn add_group(rows: &mut Vec<MixerRow>, adapter: &str, entry: &MixEntry, group: Group, list: &ListState) {
    let id = format!("{adapter}:{}", group.label);
    let tree_row = TreeRow::branch(1, id, group.default_fold, list).with_adapter(adapter);
    let is_open = tree_row.is_open();
    let level = |slider: &Slider| entry.scales.get(&slider.glob).copied().unwrap_or(1.0);
    let levels = group.sliders.iter().map(level).collect();
    rows.push(MixerRow { levels, ..MixerRow::new(tree_row, group.label.into()) });
    if !is_open {
        return;
    }

    for slider in group.sliders {
        add_slider(rows, adapter, slider, list);
    }
}

/// Adds a slider's row, and if that is expanded a row for each of its targets.
fn add_slider(rows: &mut Vec<MixerRow>, adapter: &str, slider: Slider, list: &ListState) {
    let Slider { label, glob, targets } = slider;
    let tree_row = if targets.is_empty() {
        TreeRow::leaf(2)
    } else {
        TreeRow::branch(2, format!("{adapter}:{glob}"), Fold::Closed, list)
    };
    let is_open = tree_row.is_open();
    rows.push(MixerRow::new(tree_row.with_slider(adapter, Some(&glob)), label));
    if !is_open {
        return;
    }

    // A bias has its module's path, so its slider would be the same as the weight's.
    for target in targets.iter().filter(|target| !target.is_bias) {
        let tree_row = TreeRow::leaf(3).with_slider(adapter, Some(&target.glob()));
        rows.push(MixerRow::new(tree_row, target.leaf().into()));
    }
}

/// The word after an adapter's name. One that another's solo has silenced counts as muted.
fn status(state: &State, entry: &MixEntry) -> Option<String> {
    if entry.solo {
        return Some("solo".into());
    }
    if !state.mixer_state.mix.is_applied(entry) {
        return Some("muted".into());
    }
    let training_run = state.active_run().filter(|run| run.folder == Path::new(&entry.path))?;
    Some(format!("step {}", training_run.step))
}

/// A heading under an adapter, with the sliders that it folds.
struct Group<'a> {
    label: &'static str,
    default_fold: Fold,
    sliders: Vec<Slider<'a>>,
}

/// A slider that scales the targets whose paths match `glob`. A layer's slider expands to show its `targets`.
struct Slider<'a> {
    label: String,
    glob: String,
    targets: &'a [TargetView],
}

/// An adapter's sliders: one for each layer, one for each kind of projection, and one for each other glob in the mix.
fn groups<'a>(adapter: &'a AdapterView, entry: &MixEntry) -> [Group<'a>; 3] {
    let layers = layer_sliders(adapter);
    let projections = projection_sliders(adapter);

    let mut others = Vec::new();
    for glob in entry.scales.keys() {
        let is_in_a_group = layers.iter().chain(&projections).any(|slider| slider.glob == *glob);
        let is_target_of_a_layer = adapter.targets.iter().any(|target| target.layer.is_some() && target.path == *glob);
        if !is_in_a_group && !is_target_of_a_layer {
            others.push(Slider { label: glob.clone(), glob: glob.clone(), targets: &[] });
        }
    }

    [
        Group { label: "by layer", default_fold: Fold::Closed, sliders: layers },
        Group { label: "by projection", default_fold: Fold::Open, sliders: projections },
        Group { label: "other patterns", default_fold: Fold::Open, sliders: others },
    ]
}

fn layer_sliders(adapter: &AdapterView) -> Vec<Slider<'_>> {
    let mut sliders = Vec::new();
    for span in adapter.layers() {
        let targets = &adapter.targets[span];
        let first = &targets[0];
        // A target's `layer` is a glob for all of that layer's modules. One outside the layers has none.
        let Some(glob) = &first.layer else { continue };
        // A layer is named like `model.layers.7`.
        let number = first.layer_name().rsplit('.').next().unwrap_or_default();
        sliders.push(Slider { label: format!("layer {number}"), glob: glob.clone(), targets });
    }
    sliders
}

/// A slider for each last part of a target's path, such as `q_proj`. Its glob, `*.q_proj`, needs a path with a dot.
fn projection_sliders(adapter: &AdapterView) -> Vec<Slider<'_>> {
    let nested = adapter.targets.iter().filter(|target| target.path.contains('.'));
    let leaves: IndexSet<_> = nested.map(TargetView::leaf).collect();

    let mut sliders = Vec::new();
    for leaf in leaves {
        let glob = format!("*.{}", glob::Pattern::escape(leaf));
        sliders.push(Slider { label: leaf.into(), glob, targets: &[] });
    }
    sliders
}
