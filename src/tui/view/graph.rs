//! Draws the Graph view: the graph that the worker executes, with each node's shape, parameters, adapters and share of
//! the time.

use std::collections::HashMap;

use ratatui::{
    layout::{Constraint::*, Layout, Rect},
    text::Span,
};

use super::layout::{MAX_TABLE_WIDTH, NO_MATCH, columns, search_note, waiting};
use crate::{
    graph::{NodeKind, Times},
    random::Key,
    text::{count, figure, list},
    tui::{
        rows::{
            graph::{Row, rows},
            targets::adapters,
        },
        state::State,
        theme::Role,
        widget::{Painter, below},
    },
};

pub fn draw(painter: &mut Painter, area: Rect, state: &State) {
    let [upper, lower] = Layout::vertical([Fill(1), Length(3)]).areas(area);
    let inside = painter.pane(upper, "Graph", search_note(painter, state));
    let Some(model) = &state.worker.model else { return waiting(painter, inside, state, "graph") };
    let rows = rows(state);
    if rows.len() == 1 && !state.list().filter.is_empty() {
        painter.placeholder(below(inside, 2), NO_MATCH);
    }
    let mut totals = Times::new();
    let whole =
        model.tree.total(Key::default(), &state.worker.diagnostics.times.iter().copied().collect(), &mut totals);
    let mut adapted: HashMap<&str, Vec<String>> = HashMap::new();
    for target in adapters(state).flat_map(|adapter| &adapter.targets) {
        let rank = target.rank.map(|rank| format!(" r{rank}")).unwrap_or_default();
        let own = adapted.entry(&target.path).or_default();
        own.extend(Some(format!("{}{rank}", target.method)).filter(|label| !own.contains(label)));
    }

    let is_wide = inside.width >= 110;
    let narrowed = |area: Rect| Rect { width: area.width.min(MAX_TABLE_WIDTH), ..area };
    let widths = [
        0,
        if is_wide { 13 } else { 11 },
        6,
        if is_wide { 12 } else { 8 },
        if whole.is_zero() {
            0
        } else if is_wide {
            18
        } else {
            4
        },
    ];
    for (column, heading) in
        columns(narrowed(inside), widths).into_iter().zip(["module", "shape", "params", "training", "time"])
    {
        painter.text(column, Role::Quiet, heading);
    }
    painter.list(below(inside, 1), state.list(), rows.len(), |painter, index, line| {
        let [name, shape, size, trains, time] = columns(narrowed(line), widths);
        let row = &rows[index];
        let node = row.node.node;
        painter.line(name, label(painter, row, state, is_wide));
        painter.text(shape, Role::Quiet, row.node.shape().replace(" → ", if is_wide { " → " } else { "→" }));
        painter.right_aligned(
            size,
            (node.parameters > 0).then(|| painter.span(Role::Text, count(node.parameters * row.repeats))),
        );
        match node.path.as_deref().and_then(|path| adapted.get(path)) {
            Some(adapters) => painter.text(trains, Role::Accent, adapters.join(", ")),
            None if node.parameters > 0 && node.trained == node.parameters => {
                painter.text(trains, Role::Good, "in full")
            }
            None if node.parameters > 0 && node.children.is_empty() => painter.text(trains, Role::Quiet, "frozen"),
            None if node.known_kind() == Some(NodeKind::Linear) => painter.text(trains, Role::Quiet, "tied"),
            None => {}
        }
        let share =
            row.node.keys.iter().filter_map(|key| totals.get(key)).sum::<std::time::Duration>().div_duration_f64(whole);
        let left = painter.right_aligned(time, [painter.span(Role::Quiet, format_args!("{:>3.0}%", 100.0 * share))]);
        painter.line(left, painter.bar(Role::Third, share, left.width));
    });

    let Some(Row { node: selected, .. }) = rows.get(state.list().cursor) else { return };
    let inside = painter.pane(lower, selected.node.path.as_deref().unwrap_or(&selected.name()), Vec::new());
    let node = selected.node;
    let names = adapters(state)
        .filter(|adapter| adapter.targets.iter().any(|target| Some(&target.path) == selected.node.path.as_ref()));
    let names: indexmap::IndexSet<_> = names.map(|adapter| &adapter.name).collect();
    let facts = [
        Some(selected.about()).filter(|about| !about.is_empty()),
        (node.parameters > 0).then(|| format!("{} parameters", count(node.parameters))),
        (node.trained > 0).then(|| format!("{} trained in full", count(node.trained))),
        (!names.is_empty()).then(|| format!("adapted by {}", list(names))),
        whole.is_zero().then(|| "times appear during training".into()),
    ];
    painter.text(inside, Role::Text, facts.into_iter().flatten().collect::<Vec<_>>().join(" · "));
}

/// The first column of a row: guide lines, the node's name, its settings, its wiring and any values measured at it.
fn label(
    painter: &Painter,
    Row { tree_row, guides, node: row, repeats }: &Row,
    state: &State,
    is_wide: bool,
) -> Vec<Span<'static>> {
    let node = row.node;
    let sign = match node.known_kind() {
        Some(NodeKind::Also) => "⊕ ",
        Some(NodeKind::Fork) => "↳ ",
        Some(NodeKind::Split) => "≡ ",
        Some(NodeKind::Loop) => "↻ ",
        Some(NodeKind::Switch) => "◇ ",
        Some(NodeKind::Gate) => "Σ ",
        Some(NodeKind::Map) => "⋮ ",
        _ => "",
    };
    let mut spans = vec![
        painter.span(Role::Border, guides),
        painter.span(Role::Quiet, tree_row.open.map_or("─ ", |open| if open { "▾ " } else { "▸ " })),
    ];
    spans.extend(row.role.iter().map(|role| painter.span(Role::Quiet, format_args!("{role}: "))));
    spans.push(
        painter.span(if sign.is_empty() { Role::Text } else { Role::Third }, format_args!("{sign}{}", row.name())),
    );
    if *repeats > 1 {
        spans.push(painter.span(Role::Title, format_args!(" × {repeats}")));
    }
    // A step's settings say what it does, so they come first. A module's come last, and a narrow window omits them.
    let about = painter.span(Role::Quiet, format_args!("  {}", row.about()));
    spans.extend(Some(about.clone()).filter(|_| !sign.is_empty()));
    spans.extend(row.wiring().into_iter().map(|wire| painter.span(Role::Second, format_args!(" {wire}"))));
    for (_, name, values) in state.worker.diagnostics.values.iter().filter(|(key, name, _)| row.holds(*key, name)) {
        let figures: Vec<_> = values
            .iter()
            .map(|&value| if name.is_empty() { format!("{value:.2}") } else { figure(value.into()) })
            .collect();
        spans.push(painter.span(
            Role::Good,
            format_args!(" {} {}", if name.is_empty() { "weights" } else { "rms" }, figures.join(" ")),
        ));
    }
    spans.extend(Some(about).filter(|_| sign.is_empty() && (is_wide || node.path.is_none())));
    spans
}
