//! A slider's track, which shows −1 to 2.

use ratatui::layout::Rect;

use super::Painter;
use crate::{
    config::Selector,
    tui::{theme::Role, view::Hit},
};

pub const RANGE: (f64, f64) = (-1.0, 2.0);
/// The cells of the number beside the track.
pub const FIGURE: u16 = 6;

/// The widest track in `cells` on which 0 and 1 each fall on a cell.
pub fn track_width(cells: u16) -> u16 {
    cells.saturating_sub(1) / 3 * 3 + 1
}

fn cell_of(value: f64, width: u16) -> usize {
    ((value.clamp(RANGE.0, RANGE.1) - RANGE.0) / (RANGE.1 - RANGE.0) * f64::from(width.saturating_sub(1))).round()
        as usize
}

/// What a click on a cell means, to the nearest 0.05.
pub fn value_at(cell: u16, width: u16) -> f64 {
    let value = RANGE.0 + (RANGE.1 - RANGE.0) * f64::from(cell) / f64::from(width.max(2) - 1);
    (value.min(RANGE.1) * 20.0).round() / 20.0 + 0.0
}

pub fn figure(value: f64) -> String {
    match value {
        -9.99..=99.99 => format!("{value:.2}"),
        -99.9..=999.9 => format!("{value:.1}"),
        _ => format!("{value:.0e}"),
    }
}

/// The track and its number, against the right edge of `area`. Gives what is left of it.
pub fn draw(p: &mut Painter, area: Rect, width: u16, slider: &Selector, value: f64, is_heard: bool) -> Rect {
    let zero = cell_of(0.0, width);
    let handle = cell_of(value, width);
    let role = if is_heard { Role::Accent } else { Role::Quiet };
    let cell = |at: usize| match at {
        _ if at == handle && value < RANGE.0 => p.span(role, '←'),
        _ if at == handle && value > RANGE.1 => p.span(role, '→'),
        _ if at == handle => p.span(role, '●'),
        _ if at == zero => p.span(Role::Quiet, '┼'),
        _ if (zero.min(handle)..zero.max(handle)).contains(&at) => p.span(role, '━'),
        _ => p.span(Role::Border, '─'),
    };
    let number =
        p.span(if is_heard { Role::Text } else { Role::Quiet }, format_args!("{:>1$}", figure(value), FIGURE.into()));
    let spans: Vec<_> = (0..width.into()).map(cell).chain([number]).collect();
    p.hits.push((Rect { x: area.right().saturating_sub(width + FIGURE), width, ..area }, Hit::Track(slider.clone())));
    p.right(area, spans)
}
