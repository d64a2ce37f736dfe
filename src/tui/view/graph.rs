//! The graph that really runs.

use std::collections::HashMap;

use ratatui::{
    layout::{Constraint::*, Layout, Rect},
    text::Span,
};

use super::{WIDEST, columns};
use crate::{
    graph::Times,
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

pub fn draw(p: &mut Painter, area: Rect, state: &State) {
    let [upper, lower] = Layout::vertical([Fill(1), Length(3)]).areas(area);
    let filter = Some(&state.list().filter).filter(|filter| !filter.is_empty());
    let inside =
        p.pane(upper, "Graph", filter.iter().map(|filter| p.span(Role::Accent, format_args!("/{filter}"))).collect());
    let Some(model) = &state.known.model else { return super::waiting(p, inside, state, "graph") };
    let rows = rows(state);
    let mut totals = Times::new();
    let whole = model.tree.total(Key::default(), &state.known.insight.times.iter().copied().collect(), &mut totals);
    let mut adapted: HashMap<&str, Vec<String>> = HashMap::new();
    for (adapter, target) in
        adapters(state).flat_map(|adapter| adapter.targets.iter().map(move |target| (adapter, target)))
    {
        let rank = target.rank.map(|rank| format!(" r{rank}")).unwrap_or_default();
        let own = adapted.entry(&target.path).or_default();
        own.extend(
            Some(format!("{}{rank}", if target.is_bias { "bias" } else { &adapter.method }))
                .filter(|label| !own.contains(label)),
        );
    }

    let is_wide = inside.width >= 110;
    let narrowed = |area: Rect| Rect { width: area.width.min(WIDEST), ..area };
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
        columns(narrowed(inside), widths).into_iter().zip(["module", "shape", "params", "trains", "time"])
    {
        p.put(column, Role::Quiet, heading);
    }
    p.list(below(inside, 1), state.list(), rows.len(), |p, index, line| {
        let [name, shape, size, trains, time] = columns(narrowed(line), widths);
        let row = &rows[index];
        let node = row.node.node;
        p.line(name, label(p, row, state, is_wide));
        p.put(shape, Role::Quiet, row.node.shape().replace(" → ", if is_wide { " → " } else { "→" }));
        p.right(size, (node.parameters > 0).then(|| p.span(Role::Text, count(node.parameters * row.repeats))));
        match node.path.as_deref().and_then(|path| adapted.get(path)) {
            Some(adapters) => p.put(trains, Role::Accent, adapters.join(", ")),
            None if node.parameters > 0 && node.trained == node.parameters => p.put(trains, Role::Good, "in full"),
            None if node.parameters > 0 && node.children.is_empty() => p.put(trains, Role::Quiet, "frozen"),
            None if node.kind == "Linear" => p.put(trains, Role::Quiet, "shared"),
            None => {}
        }
        let share =
            row.node.keys.iter().filter_map(|key| totals.get(key)).sum::<std::time::Duration>().div_duration_f64(whole);
        let left = p.right(time, [p.span(Role::Quiet, format_args!("{:>3.0}%", 100.0 * share))]);
        p.line(left, p.bar(Role::Third, share, left.width));
    });

    let Some(Row { node: selected, .. }) = rows.get(state.list().cursor) else { return };
    let inside = p.pane(lower, selected.node.path.as_deref().unwrap_or(&selected.name()), Vec::new());
    let node = selected.node;
    let names = adapters(state)
        .filter(|adapter| adapter.targets.iter().any(|target| Some(&target.path) == selected.node.path.as_ref()));
    let names: indexmap::IndexSet<_> = names.map(|adapter| &adapter.name).collect();
    let facts = [
        Some(selected.about()).filter(|about| !about.is_empty()),
        (node.parameters > 0)
            .then(|| format!("{} parameters, {} trained in full", count(node.parameters), count(node.trained))),
        (!names.is_empty()).then(|| format!("adapted by {}", list(names))),
        whole.is_zero().then(|| "times appear while training".into()),
    ];
    p.put(inside, Role::Text, facts.into_iter().flatten().collect::<Vec<_>>().join(" · "));
}

fn label(
    p: &Painter,
    Row { twig, guides, node: row, repeats }: &Row,
    state: &State,
    is_wide: bool,
) -> Vec<Span<'static>> {
    let node = row.node;
    let sign = match node.kind.as_str() {
        "also" => "⊕ ",
        "fork" => "↳ ",
        "split" => "≡ ",
        "loop" => "↻ ",
        "switch" => "◇ ",
        "gate" => "Σ ",
        "map" => "⋮ ",
        _ => "",
    };
    let mut spans = vec![
        p.span(Role::Border, guides),
        p.span(Role::Quiet, twig.open.map_or("─ ", |open| if open { "▾ " } else { "▸ " })),
    ];
    spans.extend(row.role.iter().map(|role| p.span(Role::Quiet, format_args!("{role}: "))));
    spans.push(p.span(if sign.is_empty() { Role::Text } else { Role::Third }, format_args!("{sign}{}", row.name())));
    if *repeats > 1 {
        spans.push(p.span(Role::Title, format_args!(" × {repeats}")));
    }
    // A step's settings are its shape, so they come first. A module's are the first thing that can go.
    let about = p.span(Role::Quiet, format_args!("  {}", row.about()));
    spans.extend(Some(about.clone()).filter(|_| !sign.is_empty()));
    spans.extend(row.wiring().into_iter().map(|wire| p.span(Role::Second, format_args!(" {wire}"))));
    for (_, name, values) in state.known.insight.values.iter().filter(|(key, name, _)| row.holds(*key, name)) {
        let figures: Vec<_> = values
            .iter()
            .map(|&value| if name.is_empty() { format!("{value:.2}") } else { figure(value.into()) })
            .collect();
        spans.push(
            p.span(Role::Good, format_args!(" {} {}", if name.is_empty() { "w" } else { "rms" }, figures.join(" "))),
        );
    }
    spans.extend(Some(about).filter(|_| sign.is_empty() && (is_wide || node.path.is_none())));
    spans
}
