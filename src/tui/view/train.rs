//! Draws the Train view: a run's progress, its curves and a sample of its output.

use ratatui::layout::{
    Constraint::{Fill, Length},
    Layout, Rect,
};

use super::{
    chrome::{PhaseLabel, time_left},
    experts, group,
    layout::{Labelled, labelled_texts},
    reply::{ReplyStyle, reply_spans, streamed_spans},
    small_charts::{self, edit_markers},
    welcome,
};
use crate::{
    config::Metric,
    data::ReplyParts,
    engine::protocol::{Phase, RunView, Sample},
    files::file_name,
    runs::{Best, Status, metrics::MetricsRow},
    text::{bytes, figure},
    tui::{
        curves::{Curves, LowestLoss, Series},
        state::State,
        theme::Role,
        widget::{
            PANE_FRAME_WIDTH, Painter, Spans, below,
            chart::{Chart, Mark, Marker, Plot, step_axis_range},
            row,
            text::{width, wrap},
        },
    },
};

pub fn draw(painter: &mut Painter, area: Rect, state: &State) {
    let Some(run) = state.shown_run() else {
        welcome::draw(painter, area, state);
        return;
    };
    let no_curves = Curves::default();
    let curves = state.curves.get(&run.folder).unwrap_or(&no_curves);
    // A followed run is one that is shown from its files, in place of the connected worker's.
    let is_trained_here = state.followed.is_none();
    // A group is the replies that GRPO has sampled for one prompt. It is shown in place of the sample.
    let group = if is_trained_here && run.error.is_none() { state.worker.group.as_ref() } else { None };
    let expert_loads = if is_trained_here { &state.worker.diagnostics.expert_loads[..] } else { &[] };
    let verdict = verdict(painter, &run, curves, area.width.saturating_sub(PANE_FRAME_WIDTH));

    let is_tall = area.height >= 30;
    // Each height includes two lines of border. The progress has its bar and its facts above the verdict.
    let progress_height = 4 + verdict.len() as u16;
    let experts_height = if expert_loads.is_empty() { 0 } else { 4 };
    let sample_height = match group {
        Some(group) => {
            // The replies have a line each, below one for the prompt and one for the headings.
            let max_height = if is_tall { 12 } else { 8 };
            (group.replies.len() as u16 + 4).min(max_height)
        }
        None if is_tall => 7,
        None => 5,
    };
    let [top, middle, bottom] = Layout::vertical([Length(progress_height), Fill(1), Length(sample_height)]).areas(area);
    let [left, right] = Layout::horizontal([Fill(2), Fill(1)]).areas(middle);
    let [chart_area, experts_area] = Layout::vertical([Fill(1), Length(experts_height)]).areas(left);

    experts::draw(painter, experts_area, expert_loads);
    progress(painter, top, &run, curves, verdict);
    large_chart(painter, chart_area, &run, curves);
    small_charts::draw(painter, right, &run, curves);
    if let Some(error) = &run.error {
        failure(painter, bottom, error);
    } else if let Some(group) = group {
        group::draw(painter, bottom, state, group);
    } else {
        sample(painter, bottom, state);
    }
}

/// The lines that name the best checkpoint, and say if the run has ended early, is getting worse, or has not helped.
fn verdict(painter: &Painter, run: &RunView, curves: &Curves, width: u16) -> Vec<Spans> {
    let mut sentences = Vec::new();
    if let Some(Best { step, metric, value }) = &run.best {
        let best = format!("The best checkpoint is step {step}, with eval_{metric} {}. ", figure(*value));
        sentences.push(painter.span(Role::Text, best));
    }
    if let Some(LowestLoss { step, loss }) = curves.rising_since() {
        let when = if step == 0 { "before step 1".into() } else { format!("at step {step}") };
        let rising = format!("The validation loss has been rising, and was lowest {when} ({}). ", figure(loss));
        sentences.push(painter.span(Role::Warning, rising));
    }
    for remark in &run.remarks {
        sentences.push(painter.span(Role::Warning, format_args!("{remark} ")));
    }
    if sentences.is_empty() {
        return Vec::new();
    }

    let mut lines = wrap(sentences, width.into());
    lines.truncate(4);
    lines
}

/// Draws the top pane: the progress bar, a line of facts about the run, and the verdict.
fn progress(painter: &mut Painter, area: Rect, run: &RunView, curves: &Curves, verdict: Vec<Spans>) {
    let phase = PhaseLabel::of(run.phase);
    let inside = painter.pane(area, &file_name(&run.folder), vec![painter.span(phase.role, phase.word)]);

    let share = run.step as f64 / run.total.max(1) as f64;
    let bar_area = painter.right_aligned_text(row(inside, 0), Role::Title, format_args!("{:>4.0}%", 100.0 * share));
    painter.line(bar_area, painter.bar(phase.role, share, bar_area.width));

    let mut line = Vec::new();
    for fact in facts(run, curves, inside.width) {
        let separator = if line.is_empty() { "" } else { "  ·  " };
        let spans = painter.with_keys(Role::Text, &format!("{separator}{fact}"));
        // A fact that does not fit is left out whole.
        if line.is_empty() || width(&line) + width(&spans) <= inside.width.into() {
            line.extend(spans);
        }
    }
    painter.line(row(inside, 1), line);

    painter.lines(below(inside, 2), verdict);
}

/// The step, what to press next, the last live edit, the time left, the speed and the memory, where they are known.
fn facts(run: &RunView, curves: &Curves, pane_width: u16) -> Vec<String> {
    let mut facts = vec![format!("step {} of {}", run.step, run.total)];
    match run.phase {
        Phase::Ended(Status::Finished) => facts.push("press `9` for the results, or `8` to chat".into()),
        Phase::Ended(_) => facts.push("press `R` to resume, or `t` for a new run".into()),
        Phase::Paused => facts.push("press `p` to go on".into()),
        _ => {}
    }
    if let Some(edit) = curves.edits.last() {
        facts.push(describe_edit(edit));
    }
    // The header also shows the time left, so a narrow pane leaves it out.
    if let Some(time) = time_left(run)
        && pane_width >= 100
    {
        facts.push(time);
    }
    if let Some(speed) = run.tokens_per_second {
        facts.push(format!("{speed:.0} tokens/s"));
    }
    if let Some(gpu) = &run.gpu {
        facts.push(format!("GPU {}% busy, {} of {}", gpu.load, bytes(gpu.total - gpu.free), bytes(gpu.total)));
    } else if let Some(used) = run.memory {
        facts.push(format!("{} of memory", bytes(used)));
    }
    facts
}

fn describe_edit(edit: &MetricsRow) -> String {
    let mut text = format!("◆ step {}", edit.step);
    if let Some(changed) = &edit.changed {
        for (key, value) in changed {
            text += &format!(": {key} is now {value}");
        }
    }
    // A backtick would begin the name of a key to press.
    text.replace('`', "'")
}

/// Draws the loss in training and in evaluation, with a marker for each checkpoint and each live edit.
fn large_chart(painter: &mut Painter, area: Rect, run: &RunView, curves: &Curves) {
    let no_series = Series::default();
    let eval_reward = curves.metrics.get(&Metric::Reward);
    // GRPO's loss stays near 0 however well it goes, so its reward is drawn instead.
    let shows_reward = curves.reward.last.is_some() || eval_reward.is_some();
    let title = if shows_reward { "Reward" } else { "Loss" };
    let trained = if shows_reward { &curves.reward } else { &curves.loss };
    let evaluated = if shows_reward { eval_reward.unwrap_or(&no_series) } else { &curves.eval_loss };

    let mut legend = Vec::new();
    if let Some(value) = trained.last {
        legend.push(painter.span(Role::First, format_args!("─ train {}", figure(value))));
    }
    if let Some(value) = evaluated.last {
        legend.push(painter.span(Role::Second, format_args!("  • eval {}", figure(value))));
    }
    // A narrow pane has no room to explain the markers.
    if area.width >= 64 {
        legend.push(painter.span(Role::Quiet, "  ▲ saved"));
        if !curves.edits.is_empty() {
            legend.push(painter.span(Role::Quiet, "  ◆ edit"));
        }
    }
    let inside = painter.pane(area, title, legend);

    let plots = vec![Plot::of(trained, Role::First, Mark::None), Plot::of(evaluated, Role::Second, Mark::Points('•'))];
    let mut markers = Vec::new();
    for &step in &run.checkpoints {
        markers.push(Marker { x: step as f64, sign: '▲', role: Role::Good });
    }
    markers.extend(edit_markers(curves));
    let chart = Chart { plots, x_range: step_axis_range(run.step, run.total), markers, ticks: Vec::new() };
    chart.draw(painter, inside);
}

/// Draws the bottom pane of a run that has failed.
fn failure(painter: &mut Painter, area: Rect, error: &str) {
    let inside = painter.pane_with_border(area, Role::Error, "Why it failed", Vec::new());
    painter.paragraph(inside, Role::Text, error);
}

/// Draws the bottom pane, with the newest sample that the run generated.
fn sample(painter: &mut Painter, area: Rect, state: &State) {
    const TITLE: &str = "Sample reply";
    if state.followed.is_some() {
        let inside = painter.pane(area, TITLE, Vec::new());
        let advice = "Samples appear only while this workbench trains the run.\nPress `2` or `8` to try its adapter.";
        painter.placeholder(inside, advice);
        return;
    }
    let Some(sample) = &state.worker.sample else {
        let inside = painter.pane(area, TITLE, Vec::new());
        painter.placeholder(inside, "A sample reply appears after the first step.");
        return;
    };

    let note = painter.span(Role::Quiet, format_args!("at step {}", sample.step));
    let inside = painter.pane(area, TITLE, vec![note]);

    let reply_role = if is_right(sample) { Role::Good } else { Role::Accent };
    let mut parts = vec![
        Labelled { label: "prompt", text: vec![painter.span(Role::Text, &sample.input)] },
        Labelled { label: "reply", text: streamed_spans(painter, &sample.output, ReplyStyle::new(state, reply_role)) },
    ];
    if sample.reference != ReplyParts::default() {
        let text = reply_spans(painter, &sample.reference, ReplyStyle::new(state, Role::Quiet));
        parts.push(Labelled { label: "reference", text });
    }
    labelled_texts(painter, inside, parts);
}

/// Whether a sample has come to its reference's answer, by whatever reasoning.
fn is_right(Sample { output, reference, .. }: &Sample) -> bool {
    let is_whole = output.done && !output.is_cut;
    is_whole
        && output.parts.content.trim() == reference.content.trim()
        && output.parts.tool_calls == reference.tool_calls
}
