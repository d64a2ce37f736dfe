//! Curves in braille dots, with their scale at the left and events on the axis.

use ratatui::layout::Rect;

use super::{Painter, row};
use crate::{text::figure, tui::theme::Role};

pub struct Plot {
    pub points: Vec<(f64, f64)>,
    pub role: Role,
    pub mark: Mark,
}

/// A sign tells curves apart where colour cannot.
#[derive(Clone, Copy, PartialEq)]
pub enum Mark {
    None,
    /// The sign at each point, and no line.
    Points(char),
    /// The sign at the line's end.
    End(char),
}

#[derive(Default)]
pub struct Chart {
    pub plots: Vec<Plot>,
    pub x: (f64, f64),
    /// Signs on the axis.
    pub events: Vec<(f64, char, Role)>,
    /// Numbers to write on the axis. Without any, its end is written.
    pub ticks: Vec<f64>,
}

const LABEL: u16 = 7;

impl Chart {
    pub fn draw(&self, p: &mut Painter, area: Rect) {
        let values = || self.plots.iter().flat_map(|plot| &plot.points).map(|point| point.1);
        let low = values().fold(0.0, f64::min);
        let high = values().fold(0.0, f64::max);
        if area.width < LABEL + 4 || area.height < 2 || !(high - low).is_finite() || values().next().is_none() {
            return;
        }
        let high = round_up(high);
        let field = Rect { x: area.x + LABEL, width: area.width - LABEL, height: area.height - 1, ..area };
        let across = 2 * usize::from(field.width);
        let down = 4 * usize::from(field.height);
        let scale = |value: f64, (low, high): (f64, f64), dots: usize| {
            (((value - low) / (high - low) * (dots - 1) as f64).round() as usize).min(dots - 1)
        };
        let dot = |&(x, y): &(f64, f64)| (scale(x, self.x, across), down - 1 - scale(y, (low, high), down));
        let cell = |(x, y): (usize, usize)| Rect::new(field.x + x as u16 / 2, field.y + y as u16 / 4, 1, 1);

        let label = |value: f64| {
            Some(figure(value)).map(|text| {
                if text.contains(['e']) || value == 0.0 {
                    text
                } else {
                    text.trim_end_matches('0').trim_end_matches('.').into()
                }
            })
        };
        let last = usize::from(field.height) - 1;
        for (line, value) in [(last, low), (last / 2, (low + high) / 2.0), (0, high)]
            .into_iter()
            .filter(|(line, value)| last >= 6 || *line != last / 2 || *value == high)
        {
            p.right(
                Rect { width: LABEL - 1, ..row(area, line) },
                [p.span(Role::Quiet, label(value).unwrap_or_default())],
            );
        }
        for plot in self.plots.iter().filter(|plot| !matches!(plot.mark, Mark::Points(_))) {
            let mut cells = vec![0u8; across / 2 * usize::from(field.height)];
            for (x, y) in trace(&plot.points.iter().map(dot).collect::<Vec<_>>()) {
                cells[y / 4 * (across / 2) + x / 2] |=
                    [[0x01, 0x08], [0x02, 0x10], [0x04, 0x20], [0x40, 0x80]][y % 4][x % 2];
            }
            for (at, &dots) in cells.iter().enumerate().filter(|(_, dots)| **dots != 0) {
                p.put(
                    cell((at % (across / 2) * 2, at / (across / 2) * 4)),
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
                p.put(cell(dot(point)), plot.role, sign);
            }
        }

        let axis = Rect { y: field.bottom(), height: 1, ..field };
        let on_axis = |x: f64, width: u16| Rect {
            x: (axis.x + scale(x, self.x, across) as u16 / 2).min(axis.right().saturating_sub(width)),
            width,
            ..axis
        };
        p.put(axis, Role::Border, "─".repeat(axis.width.into()));
        for tick in if self.ticks.is_empty() { std::slice::from_ref(&self.x.1) } else { &self.ticks } {
            p.line(on_axis(*tick, tick.to_string().len() as u16), p.over_line([p.span(Role::Quiet, tick)]));
        }
        let room = on_axis(self.x.1, self.x.1.to_string().len() as u16 + 1).x;
        for &(x, sign, role) in &self.events {
            p.put(Rect { x: on_axis(x, 1).x.min(room), ..on_axis(x, 1) }, role, sign);
        }
    }
}

/// The whole run, or while little of a long one is done, a round number of steps that leaves room to grow.
pub fn steps_axis(done: usize, total: usize) -> (f64, f64) {
    (0.0, round_up((1.5 * done as f64).max(100.0)).min(total as f64).max(done.max(1) as f64))
}

/// The next round number, so that the scale seldom moves.
fn round_up(value: f64) -> f64 {
    let unit = 10f64.powf(value.log10().floor());
    [1.0, 1.2, 1.5, 2.0, 2.5, 3.0, 4.0, 5.0, 6.0, 8.0, 10.0]
        .into_iter()
        .map(|step| step * unit)
        .find(|&top| top >= value * 0.999 && top > 0.0)
        .unwrap_or(1.0)
}

/// The dots of a line through points, of which those in one column count as their mean.
fn trace(points: &[(usize, usize)]) -> Vec<(usize, usize)> {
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
