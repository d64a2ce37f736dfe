//! Draws the Runs view's list of the runs that are queued.

use ratatui::layout::Rect;

use super::layout::columns;
use crate::{
    queue::EntryState,
    tui::{state::State, theme::Role, widget::Painter},
};

/// The cursor comes to these rows after `runs` others.
pub fn draw(painter: &mut Painter, area: Rect, state: &State, runs: usize) {
    let note = match &state.queue_host {
        Some(host) => format!("trained on {host}"),
        None => "each starts when a device is free".into(),
    };
    let inside = painter.pane(area, "Queue", vec![painter.span(Role::Quiet, note)]);
    painter.list_from(inside, state.list(), runs, state.queue.len(), |painter, index, line| {
        let (entry, [number, status, label]) = (&state.queue[index], columns(line, [3, 10, 0]));
        let (role, error) = match &entry.state {
            EntryState::Waiting | EntryState::AtHalving(_) => (Role::Quiet, ""),
            EntryState::Started(_) => (Role::Good, ""),
            EntryState::Failed(error) => (Role::Error, error.as_str()),
        };
        painter.text(number, Role::Quiet, index + 1);
        painter.text(status, role, entry.state.name());
        painter.line(
            label,
            [painter.span(Role::Text, &entry.point.label), painter.span(Role::Warning, format_args!("  {error}"))],
        );
    });
}
