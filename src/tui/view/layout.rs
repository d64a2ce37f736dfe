//! The table layout and the placeholder that several views share.

use ratatui::layout::Rect;

use crate::tui::{state::State, widget::Painter};

/// Tables grow no wider than this, so that the eye can follow a row.
pub const MAX_TABLE_WIDTH: u16 = 124;

/// Draws the placeholder of a view whose content, named by `what`, has not come from the worker yet.
pub fn waiting(painter: &mut Painter, area: Rect, state: &State, what: &str) {
    let text = match state.problem() {
        Some(_) => format!("There is no {what} until the config is mended.\n`7` shows what is wrong."),
        None => format!("Reading the {what}…"),
    };
    painter.placeholder(area, &text);
}

/// Splits an area into columns of these widths, one cell apart. The first whose width is 0 takes the spare room, and
/// any later one of width 0 is hidden.
pub fn columns<const N: usize>(area: Rect, widths: [u16; N]) -> [Rect; N] {
    let taken: u16 = widths.iter().map(|width| width + u16::from(*width > 0)).sum();
    let mut x = area.x;
    let mut spare = area.width.saturating_sub(taken);
    widths.map(|width| {
        let width = if width == 0 { std::mem::take(&mut spare) } else { width };
        let column = Rect { x, width, ..area }.intersection(area);
        x += width + u16::from(width > 0);
        column
    })
}
