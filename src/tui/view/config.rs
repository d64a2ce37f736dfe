//! Draws the Config view: every setting, when an edit of it takes effect, and any error in the files.

use indexmap::IndexMap;
use ratatui::layout::{
    Constraint::{Fill, Length},
    Layout, Rect,
};
use serde_json::Value;

use super::layout::{NO_MATCH, columns, headings, search_note};
use crate::{
    config::{Change, Setting, Timing, default_text, keys, show},
    files::file_name,
    text::display_path,
    tui::{
        rows::config::{description, rows},
        state::State,
        theme::Role,
        widget::{PANE_FRAME_WIDTH, Painter, Spans, below},
    },
};

pub fn draw(painter: &mut Painter, area: Rect, state: &State) {
    let settings = rows(state);
    let text_width = area.width.saturating_sub(PANE_FRAME_WIDTH);
    let error_lines = state.problem().map(|problem| painter.wrap_plain(Role::Text, &problem.to_string(), text_width));

    // The error's pane has two lines of border, and takes at most half of the view.
    let error_height = match &error_lines {
        Some(lines) => (lines.len().min(100) as u16 + 2).min(area.height / 2),
        None => 0,
    };
    let [top, middle, bottom] = Layout::vertical([Length(error_height), Fill(1), Length(4)]).areas(area);

    if let Some(lines) = error_lines {
        error_pane(painter, top, state, lines);
    }
    table(painter, middle, state, &settings);
    if let Some((key, _)) = settings.get_index(state.list().cursor) {
        selected_setting(painter, bottom, state, key);
    }
}

fn error_pane(painter: &mut Painter, area: Rect, state: &State, lines: Vec<Spans>) {
    let note = if state.worker.accepted.is_some() { "the last good config is in use · `e` edit" } else { "`e` edit" };
    let inside = painter.pane_with_border(area, Role::Error, "Error", painter.with_keys(Role::Quiet, note));
    painter.lines(inside, lines);
}

fn table(painter: &mut Painter, area: Rect, state: &State, settings: &IndexMap<String, Value>) {
    let title = state.config().train_file().map_or("Defaults".into(), display_path);
    let mut note = search_note(painter, state);
    if note.is_empty() {
        note.push(painter.span(Role::Quiet, "defaults are faint"));
    }
    let inside = painter.pane(area, &title, note);
    if settings.is_empty() {
        painter.placeholder(inside, NO_MATCH);
        return;
    }

    // Only a wide window has the last column, which takes what is left after 86 cells for the others.
    let meaning_width = if inside.width >= 130 { inside.width - 86 } else { 0 };
    // The first width of 0 takes the spare room, and a later one hides its column.
    let widths = [28, 0, 15, meaning_width];
    headings(painter, inside, widths, ["key", "value", "an edit applies", "meaning"]);

    let pending = state.pending_changes();
    painter.list(below(inside, 1), state.list(), settings.len(), |painter, index, line| {
        if let Some((key, value)) = settings.get_index(index) {
            setting_row(painter, columns(line, widths), key, value, &pending);
        }
    });
}

fn setting_row(painter: &mut Painter, cells: [Rect; 4], key: &str, value: &Value, pending: &[Change]) {
    let [key_cell, value_cell, timing_cell, meaning_cell] = cells;
    painter.text(key_cell, Role::Text, key);

    if let Some(change) = pending.iter().find(|change| change.key == key) {
        let from = painter.span(Role::Text, value_text(key, &change.from));
        let to = painter.span(Role::Warning, format_args!(" → {} (pending)", value_text(key, &change.to)));
        painter.line(value_cell, [from, to]);
    } else {
        let role = if is_default(key, value) { Role::Quiet } else { Role::Accent };
        painter.text(value_cell, role, value_text(key, value));
    }

    match Timing::of(key) {
        Timing::Live => painter.text(timing_cell, Role::Good, "● next step"),
        Timing::AtOnce => painter.text(timing_cell, Role::Good, "● at once"),
        Timing::NewRun => painter.text(timing_cell, Role::Quiet, "  in a new run"),
    }
    painter.text(meaning_cell, Role::Quiet, description(key).replace('`', ""));
}

fn value_text(key: &str, value: &Value) -> String {
    let text = show(value);
    if keys::holds_path(key) { display_path(text.as_ref()) } else { text }
}

fn is_default(key: &str, value: &Value) -> bool {
    // The default is parsed as a typed setting is, so that both values are written in the same way.
    let default = format!("{key}={}", default_text(key)).parse::<Setting>();
    default.is_ok_and(|default| show(&default.value) == show(value))
}

/// Draws what the selected setting means, and names the file that it belongs in.
fn selected_setting(painter: &mut Painter, area: Rect, state: &State, key: &str) {
    let mut note = Vec::new();
    if let Some(file) = state.config().file_of(key) {
        note.push(painter.span(Role::Quiet, file_name(&file)));
    }
    let inside = painter.pane(area, key, note);
    painter.lines(inside, painter.wrap_with_keys(Role::Text, description(key), inside.width));
}
