//! Draws the right half of the Mixer view, which shows what the mix does.
//!
//! The upper pane has the replies of the base model and of the mix to one prompt, and the reference reply shaded by
//! each token's probability. The lower pane charts each set's loss against the selected slider.
//!
//! That prompt is called the probe. It is one of the examples, a row of a set, or what the user has typed.

use ratatui::{
    layout::{
        Constraint::{Fill, Length},
        Layout, Rect,
    },
    text::Span,
};

use super::{
    layout::{Labelled, labelled_texts, waiting},
    reply::{ReplyStyle, answer_spans, reasoning_heading, streamed_spans},
};
use crate::{
    engine::protocol::{Curve, Preview, ProbeScores},
    random::Key,
    text::figure,
    tui::{
        state::State,
        theme::Role,
        widget::{
            Painter, Spans, below,
            chart::{Chart, CurveLabel, Mark, Plot, Point},
            slider,
        },
    },
};

/// With fewer points than this, a set's curve has no shape yet.
const MIN_CURVE_POINTS: usize = 4;

pub fn draw(painter: &mut Painter, area: Rect, state: &State) {
    let probe_height = (area.height * 3 / 5).min(16);
    let [upper, lower] = Layout::vertical([Length(probe_height), Fill(1)]).areas(area);

    let preview = if state.worker.ready { state.worker.preview.as_ref() } else { None };
    let current_preview = preview.filter(|preview| preview.state_hash == state.mixer_state.state_hash());
    probe(painter, upper, state, preview, current_preview.is_some());
    loss_by_scale(painter, lower, state, current_preview.and_then(|preview| preview.scores));
}

/// Draws the upper pane. `is_current` is false while the preview is still that of an earlier mix or prompt.
fn probe(painter: &mut Painter, area: Rect, state: &State, preview: Option<&Preview>, is_current: bool) {
    let note = if is_current || preview.is_none() { "`]` next  `i` your own" } else { "computing…" };
    let inside = painter.pane(area, &probe_title(state, preview), painter.with_keys(Role::Quiet, note));

    let Some(preview) = preview else {
        waiting_for_preview(painter, inside, state);
        return;
    };
    if is_current && let Some(failure) = &preview.failure {
        painter.paragraph(inside, Role::Warning, failure);
        return;
    }
    if preview.input.is_empty() {
        if is_current {
            painter.placeholder(inside, "There is no example to try the mix on.\nPress `i` to type a prompt.");
        } else {
            waiting_for_preview(painter, inside, state);
        }
        return;
    }

    labelled_texts(painter, inside, probe_texts(painter, state, preview, is_current));
    // The legend is written over the pane's bottom border.
    let bottom_edge = Rect { y: inside.bottom(), height: area.height.min(1), ..inside };
    painter.right_aligned(bottom_edge, painter.on_border(probability_legend(painter)));
}

fn probe_title(state: &State, preview: Option<&Preview>) -> String {
    let mixer_state = &state.mixer_state;
    if mixer_state.typed.is_some() {
        return "Your prompt".into();
    }
    if let Some(row) = &mixer_state.row {
        return format!("A row of {}", row.set);
    }
    let count = preview.map_or(0, |preview| preview.probes);
    // The probe's index wraps around, so it may be past the number of examples.
    if count > 0 { format!("Example {}/{count}", mixer_state.probe % count + 1) } else { "Example".into() }
}

fn waiting_for_preview(painter: &mut Painter, area: Rect, state: &State) {
    match state.current_progress() {
        Some(progress) => painter.placeholder(area, &format!("{}…", progress.what)),
        None => waiting(painter, area, state, "model"),
    }
}

/// The prompt, the two replies and the reference. A preview of an earlier mix is faint and has no highlights, so that it
/// is not taken for the present one.
fn probe_texts(painter: &Painter, state: &State, preview: &Preview, is_current: bool) -> Vec<Labelled<'static>> {
    let quiet = ReplyStyle::new(state, Role::Quiet);
    let mut base = streamed_spans(painter, &preview.base, quiet);
    let compared_with = if is_current && preview.base.done { Some(&preview.base.parts) } else { None };
    let role = if is_current { Role::Text } else { Role::Quiet };
    let mut mix = streamed_spans(painter, &preview.mix, ReplyStyle { role, compared_with, ..quiet });

    // A cursor follows the reply that is being written. The mix's is written first.
    if is_current {
        let cursor = painter.span(Role::Accent, '▌');
        if !preview.mix.done {
            mix.push(cursor);
        } else if !preview.base.done {
            base.push(cursor);
        }
    }

    let reference_label = if preview.has_reference { "reference" } else { "scored text" };

    vec![
        Labelled { label: "prompt", text: vec![painter.span(Role::Text, &preview.input)] },
        Labelled { label: "base", text: base },
        Labelled { label: "mix", text: mix },
        Labelled { label: reference_label, text: reference(painter, preview, quiet, is_current) },
    ]
}

/// The reference's scored tokens, each shaded by its probability. Unless they are unfolded, those of its reasoning are
/// left out, and an answer with calls has the shade of its least likely token.
fn reference(painter: &Painter, preview: &Preview, style: ReplyStyle, is_current: bool) -> Spans {
    let parts = &preview.reference_parts;
    let folded_tokens = if style.shows_reasoning { 0 } else { preview.reasoning_tokens };
    let tokens = preview.reference.get(folded_tokens..).unwrap_or_default();
    let role_of = |probability| if is_current { shade(probability) } else { Role::Quiet };

    let mut spans = reasoning_heading(painter, parts, style);
    if tokens.is_empty() {
        // After long reasoning, the answer is beyond the tokens that are scored.
        if !parts.is_only_reasoning() {
            spans.extend(answer_spans(painter, parts, style));
        }
    } else if !parts.tool_calls.is_empty() && !style.shows_reasoning {
        let least = tokens.iter().map(|(_, probability)| *probability).fold(1.0, f32::min);
        spans.extend(answer_spans(painter, parts, ReplyStyle { role: role_of(least), ..style }));
    } else {
        for (token, probability) in tokens {
            spans.push(painter.span(role_of(*probability), token));
        }
    }
    spans
}

fn shade(probability: f32) -> Role {
    if probability >= 0.7 {
        Role::Likely
    } else if probability >= 0.2 {
        Role::Unsure
    } else {
        Role::Unlikely
    }
}

fn probability_legend(painter: &Painter) -> Spans {
    vec![
        painter.span(Role::Quiet, " token probability:"),
        Span::raw(" "),
        painter.span(Role::Unlikely, "low"),
        Span::raw(" "),
        painter.span(Role::Unsure, "medium"),
        Span::raw(" "),
        painter.span(Role::Likely, "high"),
        Span::raw(" "),
    ]
}

/// Draws the lower pane. `scores` has the losses of the present mix, once they have been computed.
fn loss_by_scale(painter: &mut Painter, area: Rect, state: &State, scores: Option<ProbeScores>) {
    let Some(selector) = &state.mixer_state.slider else {
        no_slider(painter, area, scores);
        return;
    };
    let inside = painter.pane(area, &format!("Loss by scale of {selector}"), Vec::new());
    let chart_area = below(inside, 1);

    painter.line(inside, score_line(painter, scores, inside.width));

    let curve_hash = state.mixer_state.curve_hash();
    let probe_points = current_points(&state.worker.curve, curve_hash);
    if probe_points.is_empty() && state.active_run().is_some() {
        let advice = "The curve is computed when the run has ended.\nPress `p` to pause it and see the curve now.";
        painter.placeholder(chart_area, advice);
        return;
    }

    let scale = state.mixer_state.mix.value(selector);
    let mut curves = Vec::new();
    for (index, set) in state.worker.set_losses.iter().enumerate() {
        let points = current_points(&set.curve, curve_hash);
        let present = present_point(scale, state.mix_loss(set));
        curves.push(LossCurve { points, present, label: CurveLabel::nth(index) });
    }
    // The probe's curve is quick, and stands in until those of the sets have a shape.
    if curves.iter().all(|curve| curve.points.len() < MIN_CURVE_POINTS) {
        let present = present_point(scale, scores.map(|scores| scores.loss.into()));
        let label = CurveLabel { letter: '●', role: Role::Quiet };
        curves = vec![LossCurve { points: probe_points, present, label }];
    }
    loss_chart(&curves).draw(painter, chart_area);
}

/// Draws the lower pane while no slider is selected.
fn no_slider(painter: &mut Painter, area: Rect, scores: Option<ProbeScores>) {
    let mut note = Vec::new();
    if let Some(scores) = scores {
        let loss = figure(scores.base_loss.into());
        note.push(painter.span(Role::Quiet, format_args!("base, on this example: {loss}")));
    }
    let inside = painter.pane(area, "Loss", note);
    painter.placeholder(inside, "Select a slider to see the loss at each of its values.");
}

/// The losses of the mix and of the base model on the probe, and if there is room their divergence.
fn score_line(painter: &Painter, scores: Option<ProbeScores>, width: u16) -> Spans {
    let mut line = vec![
        painter.span(Role::Quiet, "this example: "),
        painter.span(Role::Key, score_text(scores.map(|scores| scores.loss))),
        painter.span(Role::Quiet, " · base "),
        painter.span(Role::Text, score_text(scores.map(|scores| scores.base_loss))),
    ];
    if width >= 42 {
        line.push(painter.span(Role::Quiet, " · KL "));
        line.push(painter.span(Role::Text, score_text(scores.map(|scores| scores.divergence))));
    }
    line
}

fn score_text(score: Option<f32>) -> String {
    match score {
        Some(score) => format!("{score:.2}"),
        None => "…".into(),
    }
}

/// The loss of a set or of the probe, as y, against the selected slider's scale, as x.
struct LossCurve {
    points: Vec<Point>,
    /// The point of the present mix.
    present: Option<Point>,
    label: CurveLabel,
}

/// A curve's points, or none if it was computed for another mix or slider.
fn current_points(curve: &Curve, curve_hash: Option<Key>) -> Vec<Point> {
    if Some(curve.state_hash) != curve_hash {
        return Vec::new();
    }
    curve.points.iter().map(|&(x, y)| Point { x, y }).collect()
}

/// The point of the present mix, if its loss is known and its scale is on the chart.
fn present_point(scale: f64, loss: Option<f64>) -> Option<Point> {
    if !slider::RANGE.contains(scale) {
        return None;
    }
    Some(Point { x: scale, y: loss? })
}

fn loss_chart(curves: &[LossCurve]) -> Chart {
    let max_loss = max_charted_loss(curves);
    let mut plots = Vec::new();
    for curve in curves {
        let CurveLabel { letter, role } = curve.label;
        let mut points = interpolated(&curve.points);
        points.retain(|point| point.y <= max_loss);
        plots.push(Plot { points, role, mark: Mark::None });
        if let Some(present) = curve.present {
            plots.push(Plot { points: vec![present], role, mark: Mark::Points(letter) });
        }
    }
    Chart { plots, x_range: slider::RANGE, markers: Vec::new(), ticks: vec![-1.0, 0.0, 1.0, 2.0] }
}

/// Far from the trained scale the loss can be huge, which would flatten the rest of the curve. So the chart ends at
/// twice the highest loss between the scales 0 and 1, or of the present mix.
fn max_charted_loss(curves: &[LossCurve]) -> f64 {
    let mut highest = 0.0_f64;
    for curve in curves {
        for point in &curve.points {
            if (0.0..=1.0).contains(&point.x) {
                highest = highest.max(point.y);
            }
        }
        if let Some(present) = curve.present {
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
