//! Draws a slider, and converts between its values and the cells of its track.

use ratatui::layout::Rect;

use super::Painter;
use crate::{
    config::Selector,
    tui::{click::ClickTarget, theme::Role},
};

/// The values that the track shows. A value outside them is drawn as an arrow at that end.
pub const RANGE: (f64, f64) = (-1.0, 2.0);
/// The width of the number beside the track.
pub const VALUE_WIDTH: u16 = 6;

/// The widest track that fits in `cells` and on which the values 0 and 1 each fall exactly on a cell.
pub fn track_width(cells: u16) -> u16 {
    cells.saturating_sub(1) / 3 * 3 + 1
}

fn cell_of(value: f64, width: u16) -> usize {
    ((value.clamp(RANGE.0, RANGE.1) - RANGE.0) / (RANGE.1 - RANGE.0) * f64::from(width.saturating_sub(1))).round()
        as usize
}

/// The value for a click on this cell of a track that is `width` cells wide, to the nearest 0.05.
pub fn value_at(cell: u16, width: u16) -> f64 {
    let value = RANGE.0 + (RANGE.1 - RANGE.0) * f64::from(cell) / f64::from(width.max(2) - 1);
    (value.min(RANGE.1) * 20.0).round() / 20.0 + 0.0
}

/// A value in at most five characters, with as many decimals as fit.
pub fn format_value(value: f64) -> String {
    match value {
        -9.99..=99.99 => format!("{value:.2}"),
        -99.9..=999.9 => format!("{value:.1}"),
        _ => format!("{value:.0e}"),
    }
}

/// Draws the track and its number against the right edge of `area`, and returns the part that is left of them. The
/// slider of an adapter that is muted is faint.
pub fn draw(painter: &mut Painter, area: Rect, width: u16, slider: &Selector, value: f64, is_applied: bool) -> Rect {
    let zero = cell_of(0.0, width);
    let handle = cell_of(value, width);
    let role = if is_applied { Role::Accent } else { Role::Quiet };
    let cell = |at: usize| match at {
        _ if at == handle && value < RANGE.0 => painter.span(role, '←'),
        _ if at == handle && value > RANGE.1 => painter.span(role, '→'),
        _ if at == handle => painter.span(role, '●'),
        _ if at == zero => painter.span(Role::Quiet, '┼'),
        _ if (zero.min(handle)..zero.max(handle)).contains(&at) => painter.span(role, '━'),
        _ => painter.span(Role::Border, '─'),
    };
    let number = painter.span(
        if is_applied { Role::Text } else { Role::Quiet },
        format_args!("{:>1$}", format_value(value), VALUE_WIDTH.into()),
    );
    let spans: Vec<_> = (0..width.into()).map(cell).chain([number]).collect();
    painter.click_targets.push((
        Rect { x: area.right().saturating_sub(width + VALUE_WIDTH), width, ..area },
        ClickTarget::SliderTrack(slider.clone()),
    ));
    painter.right_aligned(area, spans)
}
