//! Draws a slider, and converts between its values and the cells of its track.

use ratatui::layout::Rect;

use super::{Painter, chart::AxisRange};
use crate::{
    config::Selector,
    tui::{click::ClickTarget, theme::Role},
};

/// The values that the track shows. A value outside them is drawn as an arrow at that end.
pub const RANGE: AxisRange = AxisRange { low: -1.0, high: 2.0 };
/// The width of the number beside the track.
pub const VALUE_WIDTH: u16 = 6;

/// The widest track that fits in `cells` and on which the values 0 and 1 each fall exactly on a cell.
pub fn track_width(cells: u16) -> u16 {
    // The range is 3 units long, and the track has one more cell for its end.
    let cells_per_unit = cells.saturating_sub(1) / 3;
    3 * cells_per_unit + 1
}

fn cell_of(value: f64, width: u16) -> usize {
    let share = RANGE.share(value.clamp(RANGE.low, RANGE.high));
    let last_cell = f64::from(width.saturating_sub(1));
    (share * last_cell).round() as usize
}

/// The value for a click on this cell of a track that is `width` cells wide, to the nearest 0.05.
pub fn value_at(cell: u16, width: u16) -> f64 {
    let last_cell = f64::from(width.max(2) - 1);
    let value = RANGE.low + (RANGE.high - RANGE.low) * f64::from(cell) / last_cell;
    let rounded = (value.min(RANGE.high) * 20.0).round() / 20.0;
    // Adding 0 turns -0 into 0.
    rounded + 0.0
}

/// A value in at most five characters, with as many decimals as fit.
pub fn format_value(value: f64) -> String {
    match value {
        -9.99..=99.99 => format!("{value:.2}"),
        -99.9..=999.9 => format!("{value:.1}"),
        _ => format!("{value:.0e}"),
    }
}

fn handle_sign(value: f64) -> char {
    if value < RANGE.low {
        '←'
    } else if value > RANGE.high {
        '→'
    } else {
        '●'
    }
}

/// Draws the track and its number against the right edge of `area`, and returns the part that is left of them. The
/// slider of an adapter that is muted is faint.
pub fn draw(painter: &mut Painter, area: Rect, width: u16, slider: &Selector, value: f64, is_applied: bool) -> Rect {
    let track_role = if is_applied { Role::Accent } else { Role::Quiet };
    let number_role = if is_applied { Role::Text } else { Role::Quiet };
    let zero_cell = cell_of(0.0, width);
    let handle_cell = cell_of(value, width);
    let filled = zero_cell.min(handle_cell)..zero_cell.max(handle_cell);

    let mut spans = Vec::with_capacity(usize::from(width) + 1);
    for cell in 0..usize::from(width) {
        let span = if cell == handle_cell {
            painter.span(track_role, handle_sign(value))
        } else if cell == zero_cell {
            painter.span(Role::Quiet, '┼')
        } else if filled.contains(&cell) {
            painter.span(track_role, '━')
        } else {
            painter.span(Role::Border, '─')
        };
        spans.push(span);
    }
    let number = format_value(value);
    let number_width = usize::from(VALUE_WIDTH);
    spans.push(painter.span(number_role, format_args!("{number:>number_width$}")));

    let track = Rect { x: area.right().saturating_sub(width + VALUE_WIDTH), width, ..area };
    painter.make_clickable(track, ClickTarget::SliderTrack(slider.clone()));
    painter.right_aligned(area, spans)
}
