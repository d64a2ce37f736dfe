//! Line charts drawn in braille dots, of which a cell has 2 across and 4 down. The y axis always includes 0.

use ratatui::layout::Rect;

use super::{Painter, row};
use crate::{
    text::figure,
    tui::{curves::Series, theme::Role},
};

#[derive(Clone, Copy)]
pub struct Point {
    pub x: f64,
    pub y: f64,
}

/// The values at the two ends of an axis.
#[derive(Clone, Copy, Default)]
pub struct AxisRange {
    pub low: f64,
    pub high: f64,
}

impl AxisRange {
    pub fn contains(self, value: f64) -> bool {
        (self.low..=self.high).contains(&value)
    }

    /// How far along the axis a value is: 0 at the low end, and 1 at the high end.
    pub fn share(self, value: f64) -> f64 {
        (value - self.low) / (self.high - self.low)
    }

    /// The index of the dot that is nearest to a value, on an axis of `dots` dots.
    fn nearest_dot(self, value: f64, dots: usize) -> usize {
        let last = dots - 1;
        let nearest = (self.share(value) * last as f64).round() as usize;
        nearest.min(last)
    }
}

/// One curve of a chart, with its points in order of x.
pub struct Plot {
    pub points: Vec<Point>,
    pub role: Role,
    pub mark: Mark,
}

impl Plot {
    /// The curve of a metric over the steps of a run.
    pub fn of(series: &Series, role: Role, mark: Mark) -> Self {
        let points = series.points().into_iter().map(|(x, y)| Point { x, y }).collect();
        Self { points, role, mark }
    }

    /// The points that get a character, each with that.
    fn marks(&self) -> Vec<(Point, char)> {
        match self.mark {
            Mark::None => Vec::new(),
            Mark::Points(sign) => self.points.iter().map(|&point| (point, sign)).collect(),
            Mark::End(sign) => self.points.last().map(|&point| (point, sign)).into_iter().collect(),
        }
    }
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

/// The letter and the role that identify one of several curves, in a chart and in the text beside it.
#[derive(Clone, Copy)]
pub struct CurveLabel {
    pub letter: char,
    pub role: Role,
}

impl CurveLabel {
    pub fn nth(index: usize) -> Self {
        const ROLES: [Role; 4] = [Role::First, Role::Second, Role::Third, Role::Fourth];
        Self { letter: char::from(b'A' + (index % 26) as u8), role: ROLES[index % ROLES.len()] }
    }
}

/// A sign on the x axis for an event, such as a checkpoint.
pub struct Marker {
    pub x: f64,
    pub sign: char,
    pub role: Role,
}

/// Curves on shared axes.
#[derive(Default)]
pub struct Chart {
    pub plots: Vec<Plot>,
    pub x_range: AxisRange,
    pub markers: Vec<Marker>,
    /// The numbers to write on the x axis. If there are none, the end of its range is written.
    pub ticks: Vec<f64>,
}

/// The cells at the left that are kept for the labels of the y axis.
const LABEL_WIDTH: u16 = 7;

/// The braille character that has no dot.
const EMPTY_BRAILLE: u32 = 0x2800;
/// The bit that each dot adds to a braille character, by its line and its column in the cell.
const BRAILLE_BITS: [[u8; 2]; 4] = [[0x01, 0x08], [0x02, 0x10], [0x04, 0x20], [0x40, 0x80]];

impl Chart {
    /// Draws the chart, or nothing if the area is too small, there are no points, or a value is infinite.
    pub fn draw(&self, painter: &mut Painter, area: Rect) {
        let Some(canvas) = self.draw_axes(painter, area) else { return };
        for plot in self.lines() {
            canvas.draw_lines(painter, &[plot]);
        }
        // The marks are drawn after all the lines, so that no line hides one.
        for plot in &self.plots {
            for (point, sign) in plot.marks() {
                painter.text(canvas.cell_of(point), plot.role, sign);
            }
        }
    }

    /// Draws it so that no curve hides another. Lines that share cells take turns in their colours, and a mark whose cell
    /// is taken goes beside it.
    pub fn draw_interleaved(&self, painter: &mut Painter, area: Rect) {
        let Some(canvas) = self.draw_axes(painter, area) else { return };
        canvas.draw_lines(painter, &self.lines().collect::<Vec<_>>());

        let mut taken = Vec::new();
        for plot in &self.plots {
            for (point, sign) in plot.marks() {
                let cell = canvas.free_cell_near(point, &taken);
                painter.text(cell, plot.role, sign);
                taken.push(cell);
            }
        }
    }

    fn lines(&self) -> impl Iterator<Item = &Plot> {
        self.plots.iter().filter(|plot| !matches!(plot.mark, Mark::Points(_)))
    }

    /// Draws the axes and gives the area within them, unless nothing can be drawn.
    fn draw_axes(&self, painter: &mut Painter, area: Rect) -> Option<Canvas> {
        if area.width < LABEL_WIDTH + 4 || area.height < 2 {
            return None;
        }
        let y_range = self.y_range()?;
        let plot_area =
            Rect { x: area.x + LABEL_WIDTH, y: area.y, width: area.width - LABEL_WIDTH, height: area.height - 1 };
        let label_area = Rect { x: area.x, width: LABEL_WIDTH - 1, ..plot_area };
        let canvas = Canvas { area: plot_area, x_range: self.x_range, y_range };

        draw_y_labels(painter, label_area, y_range);
        self.draw_x_axis(painter, &canvas);
        Some(canvas)
    }

    /// The range of the y axis, or `None` if there are no points or a value is infinite.
    fn y_range(&self) -> Option<AxisRange> {
        if self.plots.iter().all(|plot| plot.points.is_empty()) {
            return None;
        }

        let mut low = 0.0_f64;
        let mut high = 0.0_f64;
        for point in self.plots.iter().flat_map(|plot| &plot.points) {
            low = low.min(point.y);
            high = high.max(point.y);
        }
        if !(high - low).is_finite() {
            return None;
        }
        Some(AxisRange { low, high: round_up(high) })
    }

    fn draw_x_axis(&self, painter: &mut Painter, canvas: &Canvas) {
        let axis = canvas.x_axis();
        painter.text(axis, Role::Border, "─".repeat(axis.width.into()));

        let end = self.x_range.high;
        let ticks: &[f64] = if self.ticks.is_empty() { &[end] } else { &self.ticks };
        for &tick in ticks {
            let number = tick.to_string();
            let place = canvas.on_x_axis(tick, number.len() as u16);
            painter.line(place, painter.on_border([painter.span(Role::Quiet, number)]));
        }

        // Markers stay to the left of the number at the end of the axis.
        let rightmost = canvas.on_x_axis(end, end.to_string().len() as u16 + 1).x;
        for marker in &self.markers {
            let mut place = canvas.on_x_axis(marker.x, 1);
            place.x = place.x.min(rightmost);
            painter.text(place, marker.role, marker.sign);
        }
    }
}

/// Writes the values at the ends of the y axis, and the one in its middle if the axis is tall.
fn draw_y_labels(painter: &mut Painter, area: Rect, range: AxisRange) {
    let last_line = usize::from(area.height) - 1;
    if last_line > 0 {
        painter.right_aligned_text(row(area, last_line), Role::Quiet, y_label(range.low));
    }
    if last_line >= 6 {
        let middle = (range.low + range.high) / 2.0;
        painter.right_aligned_text(row(area, last_line / 2), Role::Quiet, y_label(middle));
    }
    painter.right_aligned_text(row(area, 0), Role::Quiet, y_label(range.high));
}

/// A value that is short enough for the axis, without the zeros that end its decimals.
fn y_label(value: f64) -> String {
    let text = figure(value);
    if text.len() >= LABEL_WIDTH.into() {
        return format!("{value:.0e}");
    }
    if text.contains('e') || value == 0.0 {
        return text;
    }
    // Any other figure has a decimal point, so the zeros of a whole number such as 100 are safe.
    text.trim_end_matches('0').trim_end_matches('.').into()
}

/// A braille dot, counted from the top left corner of the canvas.
#[derive(Clone, Copy)]
struct Dot {
    x: usize,
    y: usize,
}

/// The area in which the curves are drawn, and the values at its edges.
struct Canvas {
    area: Rect,
    x_range: AxisRange,
    y_range: AxisRange,
}

impl Canvas {
    fn dots_wide(&self) -> usize {
        2 * usize::from(self.area.width)
    }

    fn dot_of(&self, point: Point) -> Dot {
        let dots_high = 4 * usize::from(self.area.height);
        let x = self.x_range.nearest_dot(point.x, self.dots_wide());
        let from_bottom = self.y_range.nearest_dot(point.y, dots_high);
        Dot { x, y: dots_high - 1 - from_bottom }
    }

    fn cell(&self, column: usize, line: usize) -> Rect {
        Rect::new(self.area.x + column as u16, self.area.y + line as u16, 1, 1)
    }

    /// The line under the canvas.
    fn x_axis(&self) -> Rect {
        Rect { y: self.area.bottom(), height: 1, ..self.area }
    }

    /// The `width` cells of the x axis that begin at the value `x`, moved left if they would pass its end.
    fn on_x_axis(&self, x: f64, width: u16) -> Rect {
        let axis = self.x_axis();
        let dot = self.x_range.nearest_dot(x, self.dots_wide());
        let column = dot as u16 / 2;
        let rightmost = axis.right().saturating_sub(width);
        Rect { x: (axis.x + column).min(rightmost), width, ..axis }
    }

    /// For each cell, the bits of those of its 2 by 4 dots that a plot's line goes through.
    fn dots_of_line(&self, plot: &Plot) -> Vec<u8> {
        let columns = usize::from(self.area.width);
        let corners: Vec<_> = plot.points.iter().map(|&point| self.dot_of(point)).collect();

        let mut cells = vec![0; columns * usize::from(self.area.height)];
        for Dot { x, y } in line_through(&corners) {
            let cell_index = y / 4 * columns + x / 2;
            cells[cell_index] |= BRAILLE_BITS[y % 4][x % 2];
        }
        cells
    }

    /// Draws lines together. A cell has the dots of all that pass through it, and the colour of one of them.
    fn draw_lines(&self, painter: &mut Painter, plots: &[&Plot]) {
        let columns = usize::from(self.area.width);
        let dots: Vec<_> = plots.iter().map(|plot| self.dots_of_line(plot)).collect();

        for index in 0..columns * usize::from(self.area.height) {
            let mut bits = 0;
            let mut roles = Vec::new();
            for (plot, dots) in plots.iter().zip(&dots) {
                if dots[index] != 0 {
                    bits |= dots[index];
                    roles.push(plot.role);
                }
            }
            if roles.is_empty() {
                continue;
            }

            let column = index % columns;
            let braille = char::from_u32(EMPTY_BRAILLE + u32::from(bits)).unwrap_or(' ');
            painter.text(self.cell(column, index / columns), roles[column % roles.len()], braille);
        }
    }

    fn cell_of(&self, point: Point) -> Rect {
        let dot = self.dot_of(point);
        self.cell(dot.x / 2, dot.y / 4)
    }

    /// The cell of a point, or the nearest on its line that is not `taken`.
    fn free_cell_near(&self, point: Point, taken: &[Rect]) -> Rect {
        let wanted = self.cell_of(point);
        let on_line = (self.area.left()..self.area.right()).rev().map(|x| Rect { x, ..wanted });
        let free = on_line.filter(|cell| !taken.contains(cell));
        free.min_by_key(|cell| cell.x.abs_diff(wanted.x)).unwrap_or(wanted)
    }
}

/// The x range for a run that has done `done` of `total` steps. Early in a long run it ends at a round number with room
/// to grow, so that the curve is not squeezed into the left edge.
pub fn step_axis_range(done: usize, total: usize) -> AxisRange {
    let with_room = round_up((1.5 * done as f64).max(100.0));
    let within_run = with_room.min(total as f64);
    AxisRange { low: 0.0, high: within_run.max(done.max(1) as f64) }
}

/// The smallest round number that is at least about `value`. Axes end at one, so that they seldom change.
fn round_up(value: f64) -> f64 {
    let power_of_ten = 10f64.powf(value.log10().floor());
    for factor in [1.0, 1.2, 1.5, 2.0, 2.5, 3.0, 4.0, 5.0, 6.0, 8.0, 10.0] {
        let round = factor * power_of_ten;
        // The margin keeps a value that is round but for a rounding error from going up to the next number.
        if round >= value * 0.999 && round > 0.0 {
            return round;
        }
    }
    // A value of 0 has no power of ten.
    1.0
}

/// The dots of a line through these corners. Corners in the same column are replaced by their mean.
fn line_through(corners: &[Dot]) -> Vec<Dot> {
    let mut dots = Vec::new();
    let mut previous = None;
    for column in corners.chunk_by(|a, b| a.x == b.x) {
        let y_sum: f64 = column.iter().map(|dot| dot.y as f64).sum();
        let to = Point { x: column[0].x as f64, y: y_sum / column.len() as f64 };
        let from = previous.unwrap_or(to);
        add_segment(&mut dots, from, to);
        previous = Some(to);
    }
    dots
}

/// Adds the dots of a straight line between two points whose coordinates are in dots.
fn add_segment(dots: &mut Vec<Dot>, from: Point, to: Point) {
    let across = to.x - from.x;
    let down = to.y - from.y;
    let steps = across.abs().max(down.abs()).ceil().max(1.0);
    for step in 0..=steps as usize {
        let x = from.x + across * step as f64 / steps;
        let y = from.y + down * step as f64 / steps;
        dots.push(Dot { x: x.round() as usize, y: y.round() as usize });
    }
}
