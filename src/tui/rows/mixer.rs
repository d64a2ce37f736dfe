//! Each adapter, which unfolds into its layers and its projections.

use indexmap::IndexSet;

use super::Twig;
use crate::{
    config::Channel,
    engine::views::{AdapterView, TargetView},
    tui::{action::View, state::State},
};

pub struct Row {
    pub twig: Twig,
    pub label: String,
    /// For an adapter: muted, solo, or the step that it has been trained to.
    pub status: Option<String>,
    /// For a group: the values of its sliders.
    pub levels: Vec<f64>,
}

pub fn rows(state: &State) -> Vec<Row> {
    let list = &state.lists[View::Mixer as usize];
    let mut rows = Vec::new();
    for (index, (name, channel)) in state.mixer_state.mix.adapters.iter().enumerate() {
        let twig = Twig::branch(0, name.clone(), index == 0, list).sliding(name, None);
        let is_open = twig.is_open();
        let view = state.known.adapters.iter().find(|view| view.name == *name);
        rows.push(Row { twig, label: name.clone(), status: status(state, channel), levels: Vec::new() });
        for (group, sliders) in view
            .filter(|_| is_open)
            .into_iter()
            .flat_map(|view| groups(view, channel))
            .filter(|(_, sliders)| !sliders.is_empty())
        {
            let twig = Twig::branch(1, format!("{name}:{group}"), group != "by layer", list).of(name);
            let is_open = twig.is_open();
            let levels =
                sliders.iter().map(|slider| channel.scales.get(&slider.glob).copied().unwrap_or(1.0)).collect();
            rows.push(Row { twig, label: group.into(), status: None, levels });
            for Slider { label, glob, targets } in sliders.into_iter().filter(|_| is_open) {
                let twig = if targets.is_empty() {
                    Twig::leaf(2)
                } else {
                    Twig::branch(2, format!("{name}:{glob}"), false, list)
                };
                let inside = if twig.is_open() { targets } else { &[] };
                rows.push(Row { twig: twig.sliding(name, Some(&glob)), label, status: None, levels: Vec::new() });
                let row = |target: &TargetView| Row {
                    twig: Twig::leaf(3).sliding(name, Some(&target.glob())),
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

fn status(state: &State, channel: &Channel) -> Option<String> {
    let training = state.active_run().filter(|run| run.folder == std::path::Path::new(&channel.path));
    match (channel.solo, state.mixer_state.mix.is_heard(channel)) {
        (true, _) => Some("solo".into()),
        (_, false) => Some("muted".into()),
        _ => training.map(|run| format!("step {}", run.step)),
    }
}

struct Slider<'a> {
    label: String,
    glob: String,
    targets: &'a [TargetView],
}

fn groups<'a>(view: &'a AdapterView, channel: &Channel) -> [(&'static str, Vec<Slider<'a>>); 3] {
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
    let others = channel
        .scales
        .keys()
        .filter(|glob| !is_listed(glob))
        .map(|glob| Slider { label: glob.clone(), glob: glob.clone(), targets: &[] })
        .collect();
    [("by layer", layers), ("by projection", projections), ("other globs", others)]
}
