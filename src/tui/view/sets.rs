//! Draws the Mixer's loss on each set, under the sliders.

use ratatui::layout::Rect;

use super::layout::columns;
use crate::{
    text::figure,
    tui::{
        state::State,
        theme::Role,
        widget::{Painter, chart::letter_and_role, row},
    },
};

/// The lines that the pane needs, which are none if there is no set.
pub fn height(state: &State) -> u16 {
    match state.worker.set_losses.len() {
        0 => 0,
        count => count.min(8) as u16 + 3 + u16::from(state.worker.set_losses.iter().any(|set| set.is_trained_on)),
    }
}

pub fn draw(painter: &mut Painter, area: Rect, state: &State) {
    let sets = &state.worker.set_losses;
    let is_waiting = state.active_run().is_some_and(|run| run.phase != crate::engine::protocol::Phase::Paused);
    let note = match sets.iter().map(|set| set.rows).max() {
        _ if is_waiting => "when paused".into(),
        rows => format!("on {} rows", rows.unwrap_or(0)),
    };
    let inside = painter.pane(area, "Loss on each set", vec![painter.span(Role::Quiet, note)]);
    let widths = [1, 0, 6, 6, 6];
    for (column, heading) in columns(inside, widths).into_iter().zip(["", "set", "weight", "base", "mix"]) {
        painter.text(column, Role::Quiet, heading);
    }
    for (index, set) in sets.iter().enumerate() {
        let [mark, name, weight, base, mix] = columns(row(inside, index + 1), widths);
        let (letter, role) = letter_and_role(index);
        painter.text(mark, role, letter);
        if let Some(failure) = &set.failure {
            painter.text(name.union(mix), Role::Error, format_args!("{}: {failure}", set.name));
            continue;
        }
        let loss = state.mix_loss(set);
        let is_worse = loss.zip(set.base).is_some_and(|(loss, base)| loss > base);
        match set.is_trained_on {
            true => painter.text(name, Role::Warning, format_args!("*{}", set.name)),
            false => painter.text(name, Role::Text, &set.name),
        };
        painter.text(weight, Role::Quiet, state.mixer_state.mix.weight(&set.name));
        painter.text(base, Role::Quiet, set.base.map_or("…".into(), figure));
        painter.text(mix, if is_worse { Role::Warning } else { Role::Title }, loss.map_or("…".into(), figure));
    }
    if sets.iter().any(|set| set.is_trained_on) {
        painter.text(row(inside, sets.len() + 1), Role::Warning, "* has rows that were trained on");
    }
}
