//! Line charts drawn in braille dots, of which a cell has 2 across and 4 down. The y axis always includes 0.

use ratatui::layout::Rect;

use super::{Painter, row};
use crate::{text::figure, tui::theme::Role};

/// One curve of a chart, as `(x, y)` points in order of x.
pub struct Plot {
    pub points: Vec<(f64, f64)>,
    pub role: Role,
    pub mark: Mark,
}

/// The character that marks a curve, so that curves can be told apart without colour.
#[derive(Clone, Copy, PartialEq)]
pub enum Mark {
    None,
    /// Draw the character at each point, and no line.
    Points(char),
    /// Draw the line, with the character at its end.
    End(char),
}

/// The letter and the role that identify the `index`-th of several curves, in a chart and in the text beside it.
pub fn letter_and_role(index: usize) -> (char, Role) {
    const ROLES: [Role; 4] = [Role::First, Role::Second, Role::Third, Role::Fourth];
    (char::from(b'A' + (index % 26) as u8), ROLES[index % ROLES.len()])
}

/// Curves on shared axes.
#[derive(Default)]
pub struct Chart {
    pub plots: Vec<Plot>,
    /// The range of the x axis.
    pub x: (f64, f64),
    /// Markers on the x axis, such as checkpoints: the position, character and role of each.
    pub events: Vec<(f64, char, Role)>,
    /// The numbers to write on the x axis. If there are none, the end of its range is written.
    pub ticks: Vec<f64>,
}

/// The cells at the left that are kept for the labels of the y axis.
const LABEL_WIDTH: u16 = 7;

impl Chart {
    /// Draws the chart, or nothing if the area is too small, there are no points, or a value is infinite.
    pub fn draw(&self, painter: &mut Painter, area: Rect) {
        let values = || self.plots.iter().flat_map(|plot| &plot.points).map(|point| point.1);
        let low = values().fold(0.0, f64::min);
        let high = values().fold(0.0, f64::max);
        if area.width < LABEL_WIDTH + 4 || area.height < 2 || !(high - low).is_finite() || values().next().is_none() {
            return;
        }
        let high = round_up(high);
        let plot_area =
            Rect { x: area.x + LABEL_WIDTH, width: area.width - LABEL_WIDTH, height: area.height - 1, ..area };
        let dots_wide = 2 * usize::from(plot_area.width);
        let dots_high = 4 * usize::from(plot_area.height);
        let scale = |value: f64, (low, high): (f64, f64), dots: usize| {
            (((value - low) / (high - low) * (dots - 1) as f64).round() as usize).min(dots - 1)
        };
        let dot =
            |&(x, y): &(f64, f64)| (scale(x, self.x, dots_wide), dots_high - 1 - scale(y, (low, high), dots_high));
        let cell = |(x, y): (usize, usize)| Rect::new(plot_area.x + x as u16 / 2, plot_area.y + y as u16 / 4, 1, 1);

        let label = |value: f64| match figure(value) {
            text if text.len() >= LABEL_WIDTH.into() => format!("{value:.0e}"),
            text if text.contains('e') || value == 0.0 => text,
            text => text.trim_end_matches('0').trim_end_matches('.').into(),
        };
        let last = usize::from(plot_area.height) - 1;
        for (line, value) in [(last, low), (last / 2, (low + high) / 2.0), (0, high)]
            .into_iter()
            .filter(|(line, value)| last >= 6 || *line != last / 2 || *value == high)
        {
            painter.right_aligned(
                Rect { width: LABEL_WIDTH - 1, ..row(area, line) },
                [painter.span(Role::Quiet, label(value))],
            );
        }
        for plot in self.plots.iter().filter(|plot| !matches!(plot.mark, Mark::Points(_))) {
            let mut cells = vec![0u8; dots_wide / 2 * usize::from(plot_area.height)];
            for (x, y) in line_dots(&plot.points.iter().map(dot).collect::<Vec<_>>()) {
                cells[y / 4 * (dots_wide / 2) + x / 2] |=
                    [[0x01, 0x08], [0x02, 0x10], [0x04, 0x20], [0x40, 0x80]][y % 4][x % 2];
            }
            for (at, &dots) in cells.iter().enumerate().filter(|(_, dots)| **dots != 0) {
                painter.text(
                    cell((at % (dots_wide / 2) * 2, at / (dots_wide / 2) * 4)),
                    plot.role,
                    char::from_u32(0x2800 + u32::from(dots)).unwrap_or(' '),
                );
            }
        }
        for plot in &self.plots {
            let (sign, from) = match plot.mark {
                Mark::None => continue,
                Mark::Points(sign) => (sign, 0),
                Mark::End(sign) => (sign, plot.points.len().saturating_sub(1)),
            };
            for point in plot.points[from..].iter() {
                painter.text(cell(dot(point)), plot.role, sign);
            }
        }

        let axis = Rect { y: plot_area.bottom(), height: 1, ..plot_area };
        let on_axis = |x: f64, width: u16| Rect {
            x: (axis.x + scale(x, self.x, dots_wide) as u16 / 2).min(axis.right().saturating_sub(width)),
            width,
            ..axis
        };
        painter.text(axis, Role::Border, "─".repeat(axis.width.into()));
        for tick in if self.ticks.is_empty() { std::slice::from_ref(&self.x.1) } else { &self.ticks } {
            painter.line(
                on_axis(*tick, tick.to_string().len() as u16),
                painter.on_border([painter.span(Role::Quiet, tick)]),
            );
        }
        let room = on_axis(self.x.1, self.x.1.to_string().len() as u16 + 1).x;
        for &(x, sign, role) in &self.events {
            painter.text(Rect { x: on_axis(x, 1).x.min(room), ..on_axis(x, 1) }, role, sign);
        }
    }
}

/// The x range for a run that has done `done` of `total` steps. Early in a long run it ends at a round number with room
/// to grow, so that the curve is not squeezed into the left edge.
pub fn step_axis_range(done: usize, total: usize) -> (f64, f64) {
    (0.0, round_up((1.5 * done as f64).max(100.0)).min(total as f64).max(done.max(1) as f64))
}

/// The smallest round number that is at least about `value`. Axes end at one, so that they seldom change.
fn round_up(value: f64) -> f64 {
    let unit = 10f64.powf(value.log10().floor());
    [1.0, 1.2, 1.5, 2.0, 2.5, 3.0, 4.0, 5.0, 6.0, 8.0, 10.0]
        .into_iter()
        .map(|step| step * unit)
        .find(|&top| top >= value * 0.999 && top > 0.0)
        .unwrap_or(1.0)
}

/// The dots of a line through these points. Points in the same column are replaced by their mean.
fn line_dots(points: &[(usize, usize)]) -> Vec<(usize, usize)> {
    let mean = |column: &[(usize, usize)]| {
        (column[0].0 as f64, column.iter().map(|dot| dot.1 as f64).sum::<f64>() / column.len() as f64)
    };
    let corners: Vec<_> = points.chunk_by(|a, b| a.0 == b.0).map(mean).collect();
    let between = |(from, to): (&(f64, f64), &(f64, f64))| {
        let (from, to, steps) = (*from, *to, (to.0 - from.0).abs().max((to.1 - from.1).abs()).ceil().max(1.0));
        (0..=steps as usize).map(move |step| {
            [(from.0, to.0), (from.1, to.1)].map(|(a, b)| (a + (b - a) * step as f64 / steps).round() as usize).into()
        })
    };
    corners.first().into_iter().chain(&corners).zip(&corners).flat_map(between).collect()
}
