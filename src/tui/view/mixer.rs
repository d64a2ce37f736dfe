//! Draws the Mixer view: the adapters' sliders and the sets' losses at the left, and the mix's preview at the right.

use ratatui::layout::{
    Constraint::{Fill, Length},
    Layout, Rect,
};

use super::{preview, sets};
use crate::{
    text::{list, plural},
    tui::{
        rows::mixer::{MixerRow, rows},
        state::State,
        theme::Role,
        widget::{
            Painter, Spans, block_glyph, row, slider,
            text::{fit, width},
        },
    },
};

pub fn draw(painter: &mut Painter, area: Rect, state: &State) {
    let left_width = (area.width * 2 / 5).clamp(38, 72);
    let sets_height = sets::height(state).min(area.height / 2);
    let [left, right] = Layout::horizontal([Length(left_width), Fill(1)]).areas(area);
    let [upper, lower] = Layout::vertical([Fill(1), Length(sets_height)]).areas(left);

    sliders(painter, upper, state);
    sets::draw(painter, lower, state);
    preview::draw(painter, right, state);
}

/// Draws the tree of sliders, and under it the details of the selected adapter.
fn sliders(painter: &mut Painter, area: Rect, state: &State) {
    let inside = painter.pane(area, "Adapters", mix_note(painter, state));
    let rows = rows(state);
    if rows.is_empty() {
        painter.placeholder(inside, &no_adapter_text(state));
        return;
    }

    // The last three lines are kept for the details.
    let list_area = Rect { height: inside.height.saturating_sub(3), ..inside };
    // The names and the numbers keep 32 cells, and the track gets the rest, within limits.
    let track_width = slider::track_width(inside.width.saturating_sub(32).clamp(10, 37));
    let cursor = state.list().cursor;
    painter.list(list_area, state.list(), rows.len(), |painter, index, line| {
        slider_row(painter, line, state, &rows[index], track_width, index == cursor);
    });

    if let Some(selected) = rows.get(cursor)
        && let Some(adapter) = &selected.tree_row.adapter
    {
        adapter_details(painter, inside, state, adapter);
    }
}

/// Says which of the mixes A and B is in use, and whether it is saved.
fn mix_note(painter: &Painter, state: &State) -> Spans {
    let mut note = Vec::new();
    if state.history.other.is_some() {
        let name = if state.history.on_b { "mix B" } else { "mix A" };
        note.push(painter.span(Role::Accent, name));
    }
    if !state.mixer_state.mix.adapters.is_empty() {
        let separator = if note.is_empty() { "" } else { " · " };
        let word = if state.is_mix_saved() { "saved" } else { "not saved" };
        note.push(painter.span(Role::Quiet, format_args!("{separator}{word}")));
    }
    note
}

fn no_adapter_text(state: &State) -> String {
    let mut text = String::from("There is no adapter yet.\n\n");
    if state.experiment.train_file().is_some() {
        text += "Press `t` to train one. Its slider works while it learns.\n\n";
    }
    text + "Press `o` to add one from a run, a folder or the hub."
}

/// Draws a row's name, and at the right its slider. A row that has none only groups the rows below it in the tree.
/// While it is collapsed, it shows a small bar for the value, or level, of each of their sliders.
fn slider_row(painter: &mut Painter, line: Rect, state: &State, row: &MixerRow, track_width: u16, is_selected: bool) {
    let mix = &state.mixer_state.mix;
    let tree_row = &row.tree_row;
    let entry = tree_row.adapter.as_ref().and_then(|name| mix.adapters.get(name));
    let is_applied = entry.is_some_and(|entry| mix.is_applied(entry));

    let name_area = if let Some(selector) = &tree_row.slider {
        slider::draw(painter, line, track_width, selector, mix.value(selector), is_applied)
    } else if tree_row.open == Some(true) {
        line
    } else {
        let role = if is_applied { Role::Accent } else { Role::Quiet };
        let bars = level_bars(&row.levels, (track_width + slider::VALUE_WIDTH).into());
        painter.right_aligned_text(line, role, bars)
    };

    let is_adapter = tree_row.depth == 0;
    let name_role = if is_selected {
        Role::Text
    } else if is_adapter && is_applied {
        Role::Title
    } else if is_adapter || tree_row.slider.is_none() {
        Role::Quiet
    } else {
        Role::Text
    };
    let name = vec![painter.span(Role::Quiet, tree_row.prefix()), painter.span(name_role, &row.label)];
    let status = match &row.status {
        Some(status) => vec![painter.span(Role::Quiet, format_args!(" · {status}"))],
        None => Vec::new(),
    };

    // If both do not fit, the name is truncated and the status is kept.
    let name_width = usize::from(name_area.width).saturating_sub(width(&status));
    let mut spans = fit(name, name_width);
    spans.extend(status);
    painter.line(name_area, spans);
}

/// A bar for each level, padded to `width`. If there are more levels than that, they are sampled evenly.
fn level_bars(levels: &[f64], width: usize) -> String {
    let cells = levels.len().min(width);
    let mut bars = String::new();
    for cell in 0..cells {
        let level = levels[cell * levels.len() / cells];
        bars.push(block_glyph(level.abs() / slider::RANGE.high));
    }
    format!("{bars:<width$}")
}

/// Draws, on the last three lines of `area`, where an adapter is from and how many of its targets were set.
fn adapter_details(painter: &mut Painter, area: Rect, state: &State, adapter: &str) {
    let height = usize::from(area.height);
    let origin_line = row(area, height.saturating_sub(3));
    let count_line = row(area, height.saturating_sub(2));
    let kinds_line = row(area, height.saturating_sub(1));

    if let Some(entry) = state.mixer_state.mix.adapters.get(adapter) {
        painter.text(origin_line, Role::Quiet, format_args!("from {}", entry.origin()));
    }

    let Some(report) = state.worker.reports.iter().find(|report| report.adapter == adapter) else { return };
    let mut counts = format!("changes {}", plural(report.modified_total, "module"));
    let skipped: usize = report.skipped_by_kind.values().sum();
    if skipped > 0 {
        counts += &format!(", {skipped} skipped");
    }
    painter.text(count_line, Role::Quiet, counts);

    let kinds = report.modified_by_kind.keys().map(|kind| kind.meaning());
    painter.text(kinds_line, Role::Quiet, list(kinds));
}
