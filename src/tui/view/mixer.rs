//! Draws the Mixer view: the sliders over their curves at the left, the preview at the right, and the sets below.

use ratatui::layout::{
    Constraint::{Fill, Length},
    Layout, Rect,
};

use super::{grid, preview, scale_curves, sets};
use crate::{
    text::{list, plural},
    tui::{
        rows::mixer::{MixerRow, rows},
        state::State,
        theme::Role,
        widget::{
            Painter, Spans, below, block_glyph, row, slider,
            text::{fit, width},
        },
    },
};

/// The lines of a pane's border.
const BORDER_HEIGHT: u16 = 2;
/// The curves get this many lines, unless the adapters' own sliders need them.
const MIN_CURVES_HEIGHT: u16 = 8;
/// The lines of an adapter's details. They give way until the list has `MIN_LIST_HEIGHT` lines, or all its rows.
const DETAILS_HEIGHT: u16 = 3;
const MIN_LIST_HEIGHT: usize = 6;

pub fn draw(painter: &mut Painter, area: Rect, state: &State) {
    if state.mixer_state.grid.is_some() {
        let list_area = grid::draw(painter, area, state);
        slider_list(painter, list_area, state, &rows(state));
        return;
    }

    let left_width = (area.width / 20 * 9).clamp(38, 72);
    let sets_height = sets::height(state).min(area.height * 2 / 5);
    let [upper, sets_area] = Layout::vertical([Fill(1), Length(sets_height)]).areas(area);
    let [left, right] = Layout::horizontal([Length(left_width), Fill(1)]).areas(upper);
    let sliders_height = sliders_height(state, left.height, sentence_lines(painter, state).len());
    let [sliders_area, curves_area] = Layout::vertical([Length(sliders_height), Fill(1)]).areas(left);

    sliders(painter, sliders_area, state);
    scale_curves::draw(painter, curves_area, state);
    preview::draw(painter, right, state);
    sets::draw(painter, sets_area, state);
}

/// How many of the left column's lines the sliders get. The curves have the rest.
fn sliders_height(state: &State, column_height: u16, sentences: usize) -> u16 {
    let adapters = state.mixer_state.mix.adapters.len();
    if adapters == 0 {
        return column_height;
    }

    let lines_for = |rows: usize| rows.min(column_height.into()) as u16 + BORDER_HEIGHT;
    let wanted = lines_for(rows(state).len() + sentences) + DETAILS_HEIGHT;
    let beside_curves = column_height.saturating_sub(MIN_CURVES_HEIGHT.max(column_height / 5 * 2));
    let height = wanted.min(beside_curves).max(lines_for(adapters));

    // A chart needs a line for its curves and one for its axis.
    let has_room_for_curves = height + BORDER_HEIGHT + 2 <= column_height;
    if has_room_for_curves { height } else { column_height }
}

/// Draws the tree of sliders, and under it the details of the selected adapter.
fn sliders(painter: &mut Painter, area: Rect, state: &State) {
    let inside = painter.pane(area, "Adapters", mix_note(painter, state));
    let rows = rows(state);
    if rows.is_empty() {
        painter.placeholder(inside, &no_adapter_text(state));
        return;
    }

    // The sentences give way only to the adapters' own sliders.
    let sentences = sentence_lines(painter, state);
    let sentences_height = sentences.len().min(inside.height.into()) as u16;
    let spare_height = inside.height.saturating_sub(sentences_height + rows.len().min(MIN_LIST_HEIGHT) as u16);
    let details_height = sentences_height + spare_height.min(DETAILS_HEIGHT);
    let adapters = state.mixer_state.mix.adapters.len().min(inside.height.into()) as u16;
    let list_area = Rect { height: (inside.height - details_height).max(adapters), ..inside };
    slider_list(painter, list_area, state, &rows);
    let under_list = below(inside, list_area.height.into());
    painter.lines(under_list, sentences);

    if let Some(selected) = rows.get(state.list().cursor)
        && let Some(adapter) = &selected.tree_row.adapter
    {
        adapter_details(painter, below(under_list, sentences_height.into()), state, adapter);
    }
}

/// The ends of each slider from words. The selected one's come first, and the others' have their names.
fn sentence_lines(painter: &Painter, state: &State) -> Vec<Spans> {
    let selected = state.mixer_state.slider.as_ref().map(|slider| &slider.adapter);
    let mut of_selected = Vec::new();
    let mut of_others = Vec::new();
    for name in state.mixer_state.mix.adapters.keys() {
        let Some(sentences) = state.sentences_of(name) else { continue };
        for mut line in grid::sentence_lines(painter, sentences) {
            if Some(name) == selected {
                of_selected.push(line);
            } else {
                line.insert(0, painter.span(Role::Quiet, format_args!("{name} ")));
                of_others.push(line);
            }
        }
    }
    [of_selected, of_others].concat()
}

fn slider_list(painter: &mut Painter, area: Rect, state: &State, rows: &[MixerRow]) {
    // The names and the numbers keep 32 cells, and the track gets the rest, within limits.
    let track_width = slider::track_width(area.width.saturating_sub(32).clamp(10, 37));
    let cursor = state.list().cursor;
    painter.list(area, state.list(), rows.len(), |painter, index, line| {
        slider_row(painter, line, state, &rows[index], track_width, index == cursor);
    });
}

/// Says which of the mixes 1 and 2 is in use, and whether it is saved.
fn mix_note(painter: &Painter, state: &State) -> Spans {
    let mut note = Vec::new();
    if state.history.other.is_some() {
        let name = if state.history.is_on_second { "mix 2" } else { "mix 1" };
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
    text += "Press `n` to make a slider from a sentence.\n\n";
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

/// Draws where an adapter is from and how many of its targets were set.
fn adapter_details(painter: &mut Painter, area: Rect, state: &State, adapter: &str) {
    let [origin_line, count_line, kinds_line] = [0, 1, 2].map(|index| row(area, index));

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
