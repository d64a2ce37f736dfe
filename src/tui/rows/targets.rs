//! The registry: adapter, layer, target.

use std::ops::Range;

use super::Twig;
use crate::{
    engine::views::AdapterView,
    tui::{action::View, state::State},
};

pub struct Row<'a> {
    pub twig: Twig,
    pub label: String,
    pub adapter: &'a AdapterView,
    /// The targets that it stands for.
    pub span: Range<usize>,
}

/// The adapters in the mix, and unless one is in training, the one that a run would train.
pub fn adapters(state: &State) -> impl Iterator<Item = &AdapterView> {
    state.known.adapters.iter().chain(state.known.planned.iter().filter(|_| state.active_run().is_none()))
}

pub fn rows(state: &State) -> Vec<Row<'_>> {
    let list = &state.lists[View::Targets as usize];
    let mut rows = Vec::new();
    for (number, adapter) in adapters(state).enumerate() {
        let name = &adapter.name;
        let is_planned = adapter.path.is_empty();
        let slide = |twig: Twig, glob: Option<&str>| if is_planned { twig } else { twig.sliding(name, glob) };
        let twig = Twig::branch(0, format!("{name}:{is_planned}"), number == 0, list);
        let is_open = twig.is_open();
        let label = if is_planned { format!("{name} · next run") } else { name.clone() };
        rows.push(Row { twig: slide(twig, None), label, adapter, span: 0..adapter.targets.len() });
        for (index, span) in adapter.layers().into_iter().enumerate().filter(|_| is_open) {
            let first = &adapter.targets[span.start];
            let found = span.clone().filter(|&at| adapter.targets[at].path.contains(&list.filter));
            let found: Vec<_> = found.collect();
            let twig = Twig::branch(1, format!("{name}:{is_planned}:{index}"), index == 0, list);
            let inside = if twig.is_open() { &found[..] } else { &[] };
            let twig = if first.layer.is_some() { slide(twig, first.layer.as_deref()) } else { twig };
            if !found.is_empty() {
                rows.push(Row { twig, label: first.layer_name().into(), adapter, span });
            }
            rows.extend(inside.iter().map(|&at| {
                let target = &adapter.targets[at];
                Row {
                    twig: slide(Twig::leaf(2), Some(&target.glob())),
                    label: target.name(),
                    adapter,
                    span: at..at + 1,
                }
            }));
        }
    }
    rows
}
