//! Draws the Mixer's preview: the replies of the base model and of the mix to one prompt, the reference reply shaded by
//! each token's probability, and the losses on that.
//!
//! That prompt is called the probe. It is one of the examples, a row of a set, or what the user has typed.

use ratatui::{layout::Rect, text::Span};

use super::{
    layout::{Labelled, labelled_texts, waiting},
    reply::{ReplyStyle, answer_spans, reasoning_heading, streamed_spans},
};
use crate::{
    engine::protocol::{Preview, ProbeScores},
    tui::{
        state::State,
        theme::Role,
        widget::{Painter, Spans, row},
    },
};

pub fn draw(painter: &mut Painter, area: Rect, state: &State) {
    let preview = if state.worker.ready { state.worker.preview.as_ref() } else { None };
    // Until the new one comes, the preview is that of an earlier mix or prompt.
    let is_current = state.current_preview().is_some();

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

    let texts_area = Rect { height: inside.height.saturating_sub(1), ..inside };
    labelled_texts(painter, texts_area, probe_texts(painter, state, preview, is_current));
    let scores = if is_current { preview.scores } else { None };
    painter.line(row(inside, texts_area.height.into()), score_line(painter, scores, inside.width));

    if !preview.has_reference {
        return;
    }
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

    let mut texts = vec![
        Labelled { label: "prompt", text: vec![painter.span(Role::Text, &preview.input)] },
        Labelled { label: "base", text: base },
        Labelled { label: "mix", text: mix },
    ];
    // Without a reference the base model's reply is scored, and that is on screen already.
    if preview.has_reference {
        texts.push(Labelled { label: "reference", text: reference(painter, preview, quiet, is_current) });
    }
    texts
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

/// The losses of the mix and of the base model on the probe, and if there is room their divergence.
fn score_line(painter: &Painter, scores: Option<ProbeScores>, width: u16) -> Spans {
    let mut line = vec![
        painter.span(Role::Quiet, "loss "),
        painter.span(Role::Key, score_text(scores.map(|scores| scores.loss))),
        painter.span(Role::Quiet, " · base "),
        painter.span(Role::Text, score_text(scores.map(|scores| scores.base_loss))),
    ];
    if width >= 34 {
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
