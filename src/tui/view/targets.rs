//! Draws the Targets view: each module that an adapter changes, with its scale, the size of its update and its
//! gradient.

use ratatui::layout::{Constraint::*, Layout, Rect};

use super::layout::{MAX_TABLE_WIDTH, NO_MATCH, columns, search_note, waiting};
use crate::{
    adapter::Globs,
    engine::views::{AdapterView, TargetView},
    text::{count, display_path, figure, plural},
    tui::{
        rows::targets::{Row, rows},
        state::State,
        theme::Role,
        widget::{Painter, below, slider},
    },
};

pub fn draw(painter: &mut Painter, area: Rect, state: &State) {
    let [upper, lower] = Layout::vertical([Fill(1), Length(4)]).areas(area);
    let rows = rows(state);
    let mix = &state.mixer_state.mix;
    let inside = painter.pane(upper, "Modules that each adapter changes", search_note(painter, state));
    if rows.is_empty() {
        return match state.worker.model {
            Some(_) if state.experiment.file().is_none() => {
                painter.placeholder(inside, "There is no adapter yet.\nPress `2`, and then `o`, to add one.")
            }
            _ => waiting(painter, inside, state, "adapters"),
        };
    }
    if !state.list().filter.is_empty() && rows.iter().all(|row| row.tree_row.depth == 0) {
        painter.placeholder(below(inside, rows.len() + 1), NO_MATCH);
    }
    let is_wide = inside.width >= 116;
    let narrowed = |area: Rect| Rect { width: area.width.min(MAX_TABLE_WIDTH), ..area };
    // What a narrow window leaves out is in the pane below, for the selected row.
    let (kind, anchor, track, bar) = match inside.width {
        _ if is_wide => (17, 7, 13, 16),
        96.. => (17, 7, 7, 8),
        _ => (0, 0, 10, 8),
    };
    let widths = [0, kind, 3, anchor, track + slider::VALUE_WIDTH, 6, bar, bar];
    for (column, heading) in columns(narrowed(inside), widths).into_iter().zip([
        "target",
        "kind",
        "  r",
        "initial",
        "  slider",
        " scale",
        "‖ΔW‖/‖W‖",
        "gradient",
    ]) {
        painter.text(column, Role::Quiet, heading);
    }
    let globs: Vec<_> = mix.adapters.values().map(|entry| Globs::new(&entry.scales).ok()).collect();
    painter.list(below(inside, 1), state.list(), rows.len(), |painter, index, line| {
        let [name, kind, rank, anchor, own, scale, size, gradient] = columns(narrowed(line), widths);
        let Row { tree_row, label, adapter, span } = &rows[index];
        let entry = mix.adapters.get_full(&adapter.name).filter(|_| !adapter.is_planned());
        let is_applied = entry.is_some_and(|(.., entry)| mix.is_applied(entry));
        painter.line(
            name,
            [
                painter.span(Role::Quiet, tree_row.prefix()),
                painter.span(
                    if tree_row.depth == 0 && index != state.list().cursor { Role::Title } else { Role::Text },
                    label,
                ),
            ],
        );
        if let Some(selector) = &tree_row.slider {
            slider::draw(painter, own, track, selector, mix.value(selector), is_applied);
        }
        for (column, role, values) in
            [(size, Role::Second, sizes(state, adapter)), (gradient, Role::Third, gradients(state, adapter))]
        {
            let Some(part) = values.get(span.clone()).filter(|part| !part.is_empty()) else { continue };
            let mean = part.iter().sum::<f32>() / part.len() as f32;
            let most = values.iter().copied().fold(f32::MIN_POSITIVE, f32::max);
            let left =
                painter.right_aligned(column, [painter.span(Role::Quiet, format_args!("{:>6}", figure(mean.into())))]);
            if is_wide {
                painter.line(left, painter.bar(role, (mean / most).into(), left.width));
            }
        }
        // A row that stands for several targets shows what they have in common.
        let [target, others @ ..] = &adapter.targets[span.clone()] else { return };
        painter.text(
            kind,
            Role::Quiet,
            if others.iter().all(|other| other.kind == target.kind) { target.kind.name() } else { "several" },
        );
        painter.right_aligned(
            rank,
            target
                .rank
                .filter(|_| others.iter().all(|other| other.rank == target.rank))
                .map(|rank| painter.span(Role::Text, rank)),
        );
        if tree_row.depth < 2 {
            return;
        }
        let Some(value) = target.anchor else {
            return painter.text(Rect { width: line.right() - scale.x, ..scale }, Role::Warning, TargetView::SKIPPED);
        };
        painter.right_aligned(anchor, [painter.span(Role::Quiet, slider::format_value(value.into()))]);
        let factor = entry.map_or(1.0, |(at, _, entry)| {
            f64::from(is_applied) * entry.scale * globs[at].as_ref().map_or(1.0, |globs| globs.factor(&target.path))
        });
        painter.right_aligned(
            scale,
            [painter.span(Role::Text, slider::format_value(factor * f64::from(target.own_scale) + 0.0))],
        );
    });

    let Some(Row { tree_row, label, adapter, span }) = rows.get(state.list().cursor) else { return };
    let (title, facts) = match &adapter.targets[span.clone()] {
        [target] if tree_row.depth == 2 => {
            let figures =
                [("size of change ‖ΔW‖/‖W‖", sizes(state, adapter)), ("gradient norm", gradients(state, adapter))];
            let figures: String = figures
                .iter()
                .filter_map(|(name, values)| Some(format!(" · {name} {}", figure((*values.get(span.start)?).into()))))
                .collect();
            (
                &target.path,
                target.anchor.map_or(TargetView::SKIPPED.into(), |anchor| format!("initial setting {anchor}"))
                    + &figures,
            )
        }
        targets => {
            let place =
                if adapter.is_planned() { "not trained yet".into() } else { display_path(adapter.path.as_ref()) };
            let size = if tree_row.depth == 0 {
                format!(" · {} parameters · {place}", count(adapter.parameters))
            } else {
                String::new()
            };
            (label, format!("{} · {}{size}", adapter.method, plural(targets.len(), "module")))
        }
    };
    let inside = painter.pane(lower, title, Vec::new());
    painter.text(inside, Role::Text, facts);
    let kinds: indexmap::IndexSet<_> = adapter.targets[span.clone()].iter().map(|target| target.kind).collect();
    let meanings = kinds.iter().map(|kind| format!("{} means that {}", kind.name(), kind.meaning()));
    painter.text(below(inside, 1), Role::Quiet, crate::text::list(meanings));
}

/// ‖ΔW‖/‖W‖ for each of the adapter's targets. It is empty until the worker has measured them.
fn sizes<'a>(state: &'a State, adapter: &AdapterView) -> &'a [f32] {
    state
        .worker
        .sizes
        .iter()
        .find(|(name, _)| *name == adapter.name && !adapter.is_planned())
        .map_or(&[], |(_, sizes)| sizes)
}

/// The gradient norm of each of the adapter's targets. It is empty unless the worker's run trains this adapter.
fn gradients<'a>(state: &'a State, adapter: &AdapterView) -> &'a [f32] {
    let is_trained_here =
        state.worker.run.as_ref().is_some_and(|run| run.folder == std::path::Path::new(&adapter.path));
    if is_trained_here { &state.worker.diagnostics.grad_norms } else { &[] }
}
