//! Draws the Mixer's chart, which has one quantity of each set against the scale of the selected slider.

use ratatui::layout::Rect;

use crate::{
    engine::protocol::{ProbeScores, SetFigures},
    eval::{Observations, Quantity},
    tui::{
        state::State,
        theme::Role,
        widget::{
            Painter,
            chart::{Chart, CurveLabel, Mark, Plot, Point},
            slider,
        },
    },
};

/// With fewer points than this, a set's loss has no shape yet.
const MIN_CURVE_POINTS: usize = 4;

/// A quantity of a set or the loss on the example, as y, against the selected slider's scale, as x.
struct ScaleCurve {
    points: Vec<Point>,
    /// The point of the present mix.
    present: Option<Point>,
    label: CurveLabel,
}

pub fn draw(painter: &mut Painter, area: Rect, state: &State) {
    let quantity = state.charted_quantity();
    let heading = match quantity {
        Quantity::Loss => "Loss",
        Quantity::Metric => "Metric",
        Quantity::Length => "Length",
        Quantity::Reward => "Reward",
        Quantity::Drift => "Drift",
    };
    let note = painter.with_keys(Role::Quiet, "`c` next");
    let Some(selector) = &state.mixer_state.slider else {
        let inside = painter.pane(area, heading, note);
        painter.placeholder(inside, &format!("Select a slider to see the {quantity} at each of its values."));
        return;
    };

    let scale = state.mixer_state.mix.value(selector);
    let mut curves = curves_of_sets(state, quantity, scale);
    let mut title = format!("{heading} by scale of {selector}");
    // The example's curve is quick, and stands in until those of the sets have a shape.
    if quantity == Quantity::Loss && curves.iter().all(|curve| curve.points.len() < MIN_CURVE_POINTS) {
        curves = vec![curve_of_example(state, scale)];
        title = format!("Example's loss by {selector}");
    }
    let inside = painter.pane(area, &title, note);

    if curves.iter().all(|curve| curve.points.len() < 2) {
        painter.placeholder(inside, waiting_text(state, quantity));
        return;
    }
    chart(&curves, quantity).draw_interleaved(painter, inside);

    if quantity == Quantity::Length && state.worker.sets.iter().any(has_cut_point) {
        let bottom_edge = Rect { y: inside.bottom(), height: area.height.min(1), ..inside };
        let note = painter.span(Role::Quiet, " cut replies count to their limit ");
        painter.right_aligned(bottom_edge, painter.on_border([note]));
    }
}

fn waiting_text(state: &State, quantity: Quantity) -> &'static str {
    if state.active_run().is_some() {
        "The curve waits for the run.\nPress `p` to pause it."
    } else if quantity == Quantity::Reward && state.worker.sets.iter().any(|set| set.awaits_program) {
        "Press `P` to run the reward program."
    } else {
        "computing…"
    }
}

fn has_cut_point(set: &SetFigures) -> bool {
    set.curve.iter().filter_map(|point| point.values.get(Quantity::Length)).any(|length| length.cut_replies > 0)
}

/// The curve of each set that has the quantity. It has no points if those were computed for another mix or slider.
fn curves_of_sets(state: &State, quantity: Quantity, scale: f64) -> Vec<ScaleCurve> {
    let curve_hash = state.mixer_state.curve_hash();
    let mut curves = Vec::new();
    for (index, set) in state.worker.sets.iter().enumerate() {
        let mut points = Vec::new();
        if Some(set.curve_hash) == curve_hash {
            points.extend(set.curve.iter().filter_map(|point| point_at(point.scale, set, &point.values, quantity)));
        }
        let present = state.figures_of_mix(set).and_then(|figures| point_at(scale, set, &figures.values, quantity));
        curves.push(ScaleCurve { points, present, label: CurveLabel::nth(index) });
    }
    curves
}

/// The point of a mix, if its value is known.
fn point_at(scale: f64, set: &SetFigures, values: &Observations, quantity: Quantity) -> Option<Point> {
    let value = values.value(quantity)?;
    let full_score = match &set.metric {
        Some(metric) if quantity == Quantity::Metric => metric.full_score(),
        _ => 1.0,
    };
    Some(Point { x: scale, y: value / full_score })
}

fn curve_of_example(state: &State, scale: f64) -> ScaleCurve {
    let curve = &state.worker.curve;
    let mut points = Vec::new();
    if Some(curve.state_hash) == state.mixer_state.curve_hash() {
        points.extend(curve.points.iter().map(|&(x, y)| Point { x, y }));
    }

    let scores = state.current_preview().and_then(|preview| preview.scores);
    let present = scores.map(|ProbeScores { loss, .. }| Point { x: scale, y: loss.into() });
    ScaleCurve { points, present, label: CurveLabel { letter: '●', role: Role::Quiet } }
}

fn chart(curves: &[ScaleCurve], quantity: Quantity) -> Chart {
    let has_no_bound = matches!(quantity, Quantity::Loss | Quantity::Drift);
    let max_value = if has_no_bound { max_charted_value(curves) } else { f64::INFINITY };

    let mut plots = Vec::new();
    for curve in curves {
        let CurveLabel { letter, role } = curve.label;
        let mut points = interpolated(&curve.points);
        points.retain(|point| point.y <= max_value);
        plots.push(Plot { points, role, mark: Mark::None });

        if let Some(present) = curve.present
            && slider::RANGE.contains(present.x)
        {
            plots.push(Plot { points: vec![present], role, mark: Mark::Points(letter) });
        }
    }
    Chart { plots, x_range: slider::RANGE, markers: Vec::new(), ticks: vec![-1.0, 0.0, 1.0, 2.0] }
}

/// Far from the trained scale a loss can be huge, which would flatten the rest of the curve. So the chart ends at twice
/// the highest value between the scales 0 and 1, or of the present mix.
fn max_charted_value(curves: &[ScaleCurve]) -> f64 {
    let mut highest = 0.0_f64;
    for curve in curves {
        for point in &curve.points {
            if (0.0..=1.0).contains(&point.x) {
                highest = highest.max(point.y);
            }
        }
        if let Some(present) = curve.present
            && slider::RANGE.contains(present.x)
        {
            highest = highest.max(present.y);
        }
    }
    2.0 * highest
}

/// Many points along the straight lines between these, so that a line can be cut off between two of them.
fn interpolated(corners: &[Point]) -> Vec<Point> {
    const PARTS: u32 = 32;
    let mut points = Vec::new();
    for [from, to] in corners.array_windows() {
        for part in 0..=PARTS {
            let x = from.x + (to.x - from.x) * f64::from(part) / f64::from(PARTS);
            let y = from.y + (to.y - from.y) * f64::from(part) / f64::from(PARTS);
            points.push(Point { x, y });
        }
    }
    points
}
