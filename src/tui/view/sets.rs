//! Draws the Mixer's loss on each set, under the sliders.

use ratatui::layout::Rect;

use super::layout::{columns, headings, loss_text};
use crate::{
    engine::protocol::{Phase, SetLoss},
    tui::{
        state::State,
        theme::Role,
        widget::{Painter, chart::CurveLabel, row},
    },
};

/// Those of a set's letter, its name, which takes the spare room, its weight and its two losses.
const COLUMN_WIDTHS: [u16; 5] = [1, 0, 6, 6, 6];

/// The lines that the pane needs, which are none if there is no set.
pub fn height(state: &State) -> u16 {
    let sets = &state.worker.set_losses;
    if sets.is_empty() {
        return 0;
    }
    // At most 8 sets are shown. The headings take one more line, and the border two.
    let table_height = sets.len().min(8) as u16 + 3;
    if has_footnote(sets) { table_height + 1 } else { table_height }
}

fn has_footnote(sets: &[SetLoss]) -> bool {
    sets.iter().any(|set| set.is_trained_on)
}

pub fn draw(painter: &mut Painter, area: Rect, state: &State) {
    let sets = &state.worker.set_losses;
    let is_training = state.active_run().is_some_and(|run| run.phase != Phase::Paused);
    let most_rows = sets.iter().map(|set| set.rows).max().unwrap_or(0);
    let note = if is_training { "when paused".into() } else { format!("on {most_rows} rows") };
    let inside = painter.pane(area, "Loss on each set", vec![painter.span(Role::Quiet, note)]);

    headings(painter, inside, COLUMN_WIDTHS, ["", "set", "weight", "base", "mix"]);
    for (index, set) in sets.iter().enumerate() {
        set_row(painter, row(inside, index + 1), state, set, CurveLabel::nth(index));
    }
    if has_footnote(sets) {
        painter.text(row(inside, sets.len() + 1), Role::Warning, "* has rows that were trained on");
    }
}

fn set_row(painter: &mut Painter, line: Rect, state: &State, set: &SetLoss, label: CurveLabel) {
    let [mark_cell, name_cell, weight_cell, base_cell, mix_cell] = columns(line, COLUMN_WIDTHS);
    painter.text(mark_cell, label.role, label.letter);
    if let Some(failure) = &set.failure {
        painter.text(name_cell.union(mix_cell), Role::Error, format_args!("{}: {failure}", set.name));
        return;
    }

    if set.is_trained_on {
        painter.text(name_cell, Role::Warning, format_args!("*{}", set.name));
    } else {
        painter.text(name_cell, Role::Text, &set.name);
    }
    painter.text(weight_cell, Role::Quiet, state.mixer_state.mix.weight(&set.name));
    painter.text(base_cell, Role::Quiet, loss_text(set.base));

    let mix_loss = state.mix_loss(set);
    let mix_role = match (mix_loss, set.base) {
        (Some(mix), Some(base)) if mix > base => Role::Warning,
        _ => Role::Title,
    };
    painter.text(mix_cell, mix_role, loss_text(mix_loss));
}
