//! Draws the right half of the Mixer view, which shows what the mix does.
//!
//! The upper pane has the replies of the base model and of the mix to one prompt, and the reference reply shaded by
//! each token's probability. The lower pane charts each set's loss against the selected slider.

use ratatui::{
    layout::{Constraint::*, Layout, Rect},
    text::Span,
};

use super::layout::{labelled_texts, marked_words, waiting};
use crate::{
    engine::protocol::{Curve, Preview, ProbeScores, Reply},
    text::figure,
    tui::{
        state::State,
        theme::Role,
        widget::{
            Painter,
            chart::{Chart, Mark, Plot, letter_and_role},
            slider,
        },
    },
};

pub fn draw(painter: &mut Painter, area: Rect, state: &State) {
    let [upper, lower] = Layout::vertical([Length((area.height * 3 / 5).min(16)), Fill(1)]).areas(area);
    let preview = state.worker.preview.as_ref().filter(|_| state.worker.ready);
    let current = preview.filter(|preview| preview.state_hash == state.mixer_state.state_hash());
    probe(painter, upper, state, preview, current.is_some());
    curve(painter, lower, state, current.and_then(|preview| preview.scores));
}

/// Draws the upper pane. `is_current` is false while the preview is still that of an earlier mix or prompt.
fn probe(painter: &mut Painter, area: Rect, state: &State, preview: Option<&Preview>, is_current: bool) {
    let title = match (&state.mixer_state.typed, preview) {
        (Some(_), _) => "Your prompt".into(),
        _ if let Some(row) = &state.mixer_state.row => format!("A row of {}", row.set),
        (_, Some(Preview { probes: count @ 1.., .. })) => {
            format!("Example {}/{count}", state.mixer_state.probe % count + 1)
        }
        _ => "Example".into(),
    };
    let keys = painter
        .wrap_with_keys(
            Role::Quiet,
            if is_current || preview.is_none() { "`]` next  `i` your own" } else { "computing…" },
            u16::MAX,
        )
        .concat();
    let inside = painter.pane(area, &title, keys);
    let preview = match (preview, state.current_progress()) {
        (Some(Preview { failure: Some(failure), .. }), _) if is_current => {
            return painter.lines(inside, painter.wrap_plain(Role::Warning, failure, inside.width));
        }
        (Some(preview), _) if !preview.input.is_empty() => preview,
        (Some(_), _) if is_current => {
            return painter.placeholder(inside, "There is no example to try the mix on.\nPress `i` to type a prompt.");
        }
        (_, Some(busy)) => return painter.placeholder(inside, &format!("{}…", busy.what)),
        _ => return waiting(painter, inside, state, "model"),
    };
    // A preview of an earlier mix is drawn faint and without highlights, so that it is not taken for the present one.
    let live = |role| if is_current { role } else { Role::Quiet };
    let cursor = |reply: &Reply| (!reply.done && is_current).then(|| painter.span(Role::Accent, '▌'));
    let (base, mix) = (&preview.base, &preview.mix);
    let marked = marked_words(painter, &mix.text, (is_current && base.done).then_some(&*base.text), live(Role::Text));
    let shade = |probability: f32| {
        if probability >= 0.7 {
            Role::Likely
        } else if probability >= 0.2 {
            Role::Unsure
        } else {
            Role::Unlikely
        }
    };
    let shaded = preview.reference.iter().map(|(token, probability)| painter.span(live(shade(*probability)), token));
    let parts = vec![
        ("prompt", vec![painter.span(Role::Text, &preview.input)]),
        (
            "base",
            [painter.span(Role::Quiet, &base.text)].into_iter().chain(cursor(base).filter(|_| mix.done)).collect(),
        ),
        ("mix", marked.into_iter().chain(cursor(mix)).collect()),
        (if preview.has_reference { "reference" } else { "scored text" }, shaded.collect()),
    ];
    let legend = [(Role::Unlikely, "low"), (Role::Unsure, "medium"), (Role::Likely, "high")]
        .into_iter()
        .flat_map(|(role, text)| [Span::raw(" "), painter.span(role, text)]);
    let legend: Vec<_> =
        [painter.span(Role::Quiet, " token probability:")].into_iter().chain(legend).chain([Span::raw(" ")]).collect();
    labelled_texts(painter, inside, parts);
    painter.right_aligned(Rect { y: inside.bottom(), height: area.height.min(1), ..inside }, painter.on_border(legend));
}

/// Draws the lower pane. `scores` has the losses of the present mix, once they have been computed.
fn curve(painter: &mut Painter, area: Rect, state: &State, scores: Option<ProbeScores>) {
    let Some(own) = &state.mixer_state.slider else {
        let inside = painter.pane(
            area,
            "Loss",
            scores
                .iter()
                .map(|scores| {
                    painter
                        .span(Role::Quiet, format_args!("base, on this example: {}", figure(scores.base_loss.into())))
                })
                .collect(),
        );
        return painter.placeholder(inside, "Select a slider to see the loss at each of its values.");
    };
    let inside = painter.pane(area, &format!("Loss by scale of {own}"), Vec::new());
    let number = |pick: fn(ProbeScores) -> f32| scores.map_or("…".into(), |scores| format!("{:.2}", pick(scores)));
    let parts = [
        ("this example: ", Role::Key, number(|f| f.loss)),
        (" · base ", Role::Text, number(|f| f.base_loss)),
        (" · KL ", Role::Text, number(|f| f.divergence)),
    ];
    painter.line(
        inside,
        parts
            .into_iter()
            .take(if inside.width >= 42 { 3 } else { 2 })
            .flat_map(|(name, role, value)| [painter.span(Role::Quiet, name), painter.span(role, value)])
            .collect::<Vec<_>>(),
    );
    let field = crate::tui::widget::below(inside, 1);
    let curve_hash = state.mixer_state.curve_hash();
    let current = |curve: &Curve| if Some(curve.state_hash) == curve_hash { curve.points.clone() } else { Vec::new() };
    let points = current(&state.worker.curve);
    let sets: Vec<_> = state.worker.set_losses.iter().map(|set| (current(&set.curve), state.mix_loss(set))).collect();
    if points.is_empty() && state.active_run().is_some() {
        return painter.placeholder(
            field,
            "The curve is computed when the run has ended.\nPress `p` to pause it and see the curve now.",
        );
    }
    let scale =
        Some(state.mixer_state.mix.value(own)).filter(|scale| (slider::RANGE.0..=slider::RANGE.1).contains(scale));
    // The probe's curve is quick, and stands in until those of the sets have a shape.
    let curves: Vec<_> = if sets.iter().any(|(points, _)| points.len() >= 4) {
        let of_set =
            |(index, (points, loss)): (usize, (_, Option<f64>))| (points, scale.zip(loss), letter_and_role(index));
        sets.into_iter().enumerate().map(of_set).collect()
    } else {
        vec![(points, scale.zip(scores.map(|scores| scores.loss.into())), ('●', Role::Quiet))]
    };
    // Far from the trained scale the loss can be huge, which would flatten the rest of the curve. So points above twice
    // the highest loss between the scales 0 and 1 are left out.
    let inner = curves
        .iter()
        .flat_map(|(points, here, _)| points.iter().filter(|(scale, _)| (0.0..=1.0).contains(scale)).chain(here));
    let inner = inner.map(|point| point.1).fold(0.0, f64::max);
    let between = |pair: &[(f64, f64)]| {
        let (x, y) = pair[0];
        let dx = pair[1].0 - pair[0].0;
        let dy = pair[1].1 - pair[0].1;
        (0..=32).map(move |part| (x + dx * f64::from(part) / 32.0, y + dy * f64::from(part) / 32.0))
    };
    let plots = curves.into_iter().flat_map(|(points, here, (letter, role))| {
        let points = points.windows(2).flat_map(between).filter(|(_, loss)| *loss <= 2.0 * inner).collect();
        [
            Plot { points, role, mark: Mark::None },
            Plot { points: here.into_iter().collect(), role, mark: Mark::Points(letter) },
        ]
    });
    let plots = plots.collect();
    Chart { plots, x: slider::RANGE, events: Vec::new(), ticks: vec![-1.0, 0.0, 1.0, 2.0] }.draw(painter, field);
}
