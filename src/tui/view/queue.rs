//! Draws the Runs view's list of the runs that are queued.

use ratatui::layout::Rect;

use super::layout::columns;
use crate::{
    queue::{Entry, EntryState},
    tui::{state::State, theme::Role, widget::Painter},
};

/// Draws the queue. Its rows share a cursor with the `run_count` rows of the table above it.
pub fn draw(painter: &mut Painter, area: Rect, state: &State, run_count: usize) {
    let note = match &state.queue_host {
        Some(host) => format!("trained on {host}"),
        None => "each starts when a device is free".into(),
    };
    let inside = painter.pane(area, "Queue", vec![painter.span(Role::Quiet, note)]);

    painter.list_from(inside, state.list(), run_count, state.queue.len(), |painter, index, line| {
        entry_row(painter, line, index + 1, &state.queue[index]);
    });
}

fn entry_row(painter: &mut Painter, line: Rect, number: usize, entry: &Entry) {
    let [number_cell, status_cell, label_cell] = columns(line, [3, 10, 0]);
    let status_role = match entry.state {
        EntryState::Waiting | EntryState::AtHalving(_) => Role::Quiet,
        EntryState::Started(_) => Role::Good,
        EntryState::Failed(_) => Role::Error,
    };
    let error = match &entry.state {
        EntryState::Failed(error) => error.as_str(),
        _ => "",
    };

    painter.text(number_cell, Role::Quiet, number);
    painter.text(status_cell, status_role, entry.state.name());
    let label = painter.span(Role::Text, &entry.point.label);
    painter.line(label_cell, [label, painter.span(Role::Warning, format_args!("  {error}"))]);
}
