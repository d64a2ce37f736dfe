//! Draws the Mixer view: the adapters' sliders and the sets' losses at the left, and the preview of the mix at the right.

use ratatui::layout::{Constraint::*, Layout, Rect};

use super::{preview, sets};
use crate::{
    text::plural,
    tui::{
        rows::mixer::rows,
        state::State,
        theme::Role,
        widget::{
            Painter, block_glyph, row, slider,
            text::{fit, width},
        },
    },
};

pub fn draw(painter: &mut Painter, area: Rect, state: &State) {
    let [left, right] = Layout::horizontal([Length((area.width * 2 / 5).clamp(38, 72)), Fill(1)]).areas(area);
    let [upper, lower] = Layout::vertical([Fill(1), Length(sets::height(state).min(area.height / 2))]).areas(left);
    sliders(painter, upper, state);
    sets::draw(painter, lower, state);
    preview::draw(painter, right, state);
}

/// Draws the tree of sliders, and under it where the selected adapter is from and how many of its targets were set.
fn sliders(painter: &mut Painter, area: Rect, state: &State) {
    let mix = &state.mixer_state.mix;
    let history = &state.history;
    let rows = rows(state);
    let side = history.other.as_ref().map(|_| painter.span(Role::Accent, if history.on_b { "mix B" } else { "mix A" }));
    let saved = (!mix.adapters.is_empty()).then(|| {
        let word = if state.is_mix_saved() { "saved" } else { "not saved" };
        painter.span(Role::Quiet, format_args!("{}{word}", if side.is_some() { " · " } else { "" }))
    });
    let inside = painter.pane(area, "Adapters", side.into_iter().chain(saved).collect());
    if rows.is_empty() {
        let train = if state.experiment.file().is_some() {
            "Press `t` to train one. Its slider works while it learns.\n\n"
        } else {
            ""
        };
        return painter.placeholder(
            inside,
            &format!("There is no adapter yet.\n\n{train}Press `o` to add one from a run, a folder or the hub."),
        );
    }
    let list = Rect { height: inside.height.saturating_sub(3), ..inside };
    let track = slider::track_width(inside.width.saturating_sub(32).clamp(10, 37));
    painter.list(list, state.list(), rows.len(), |painter, index, line| {
        let tree_row = &rows[index].tree_row;
        let label = &rows[index].label;
        let levels = &rows[index].levels;
        let is_applied = tree_row
            .adapter
            .as_ref()
            .and_then(|name| mix.adapters.get(name))
            .is_some_and(|entry| mix.is_applied(entry));
        let left = match &tree_row.slider {
            Some(own) => slider::draw(painter, line, track, own, mix.value(own), is_applied),
            None if tree_row.open == Some(true) => line,
            None => {
                let cells = levels.len().min((track + slider::VALUE_WIDTH).into());
                let bars: String = (0..cells)
                    .map(|cell| block_glyph(levels[cell * levels.len() / cells].abs() / slider::RANGE.1))
                    .collect();
                painter.right_aligned(
                    line,
                    [painter.span(
                        if is_applied { Role::Accent } else { Role::Quiet },
                        format_args!("{bars:<0$}", (track + slider::VALUE_WIDTH).into()),
                    )],
                )
            }
        };
        let role = match (index == state.list().cursor, tree_row.depth, &tree_row.slider) {
            (false, 0, _) if is_applied => Role::Title,
            (false, _, None) | (false, 0, _) => Role::Quiet,
            _ => Role::Text,
        };
        // If both do not fit, the name is truncated and the status is kept.
        let status = rows[index]
            .status
            .iter()
            .map(|status| painter.span(Role::Quiet, format_args!(" · {status}")))
            .collect::<Vec<_>>();
        let name = fit(
            vec![painter.span(Role::Quiet, tree_row.prefix()), painter.span(role, label)],
            usize::from(left.width).saturating_sub(width(&status)),
        );
        painter.line(left, [name, status].concat());
    });
    let selected = rows.get(state.list().cursor).and_then(|row| row.tree_row.adapter.as_ref());
    let from_end = |back: usize| row(inside, usize::from(inside.height).saturating_sub(back));
    if let Some(entry) = selected.and_then(|name| mix.adapters.get(name)) {
        painter.text(from_end(3), Role::Quiet, format_args!("from {}", entry.origin()));
    }
    if let Some(report) = state.worker.reports.iter().find(|report| Some(&report.adapter) == selected) {
        let skipped = Some(report.skipped_by_kind.values().sum::<usize>()).filter(|count| *count > 0);
        let skipped = skipped.map(|count| format!(", {count} skipped")).unwrap_or_default();
        painter.text(
            from_end(2),
            Role::Quiet,
            format_args!("changes {}{skipped}", plural(report.modified_total, "module")),
        );
        let kinds = report.modified_by_kind.keys().map(|kind| kind.meaning());
        painter.text(from_end(1), Role::Quiet, crate::text::list(kinds));
    }
}
