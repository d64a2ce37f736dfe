//! Draws the Train view: a run's progress, its curves and a sample of its output.

use ratatui::{
    layout::{Constraint::*, Layout, Rect},
    text::Span,
};

use super::{
    chrome,
    layout::labelled_texts,
    small_charts::{self, edit_markers, plot},
    welcome,
};
use crate::{
    config::Metric,
    engine::protocol::{Phase, RunView},
    files::file_name,
    runs::{Best, Status},
    text::{bytes, figure},
    tui::{
        curves::{Curves, Series},
        state::State,
        theme::Role,
        widget::{
            Painter, below,
            chart::{Chart, Mark, step_axis_range},
            row,
            text::{width, wrap},
        },
    },
};

pub fn draw(painter: &mut Painter, area: Rect, state: &State) {
    let Some(run) = state.shown_run() else { return welcome::draw(painter, area, state) };
    let none = Curves::default();
    let group = state.worker.group.as_ref().filter(|_| state.followed.is_none() && run.error.is_none());
    let sample_height = match group {
        Some(group) => (group.replies.len() as u16 + 4).min(if area.height >= 30 { 12 } else { 8 }),
        None if area.height >= 30 => 7,
        None => 5,
    };
    let curves = state.curves.get(&run.folder).unwrap_or(&none);
    let verdict = verdict(painter, &run, curves, area.width.saturating_sub(4));
    let [top, charts, bottom] =
        Layout::vertical([Length(4 + verdict.len() as u16), Fill(1), Length(sample_height)]).areas(area);
    let [large, side] = Layout::horizontal([Fill(2), Fill(1)]).areas(charts);
    let loads = if state.followed.is_none() { &state.worker.diagnostics.expert_loads[..] } else { &[] };
    let [large, experts] = Layout::vertical([Fill(1), Length(if loads.is_empty() { 0 } else { 4 })]).areas(large);
    super::experts::draw(painter, experts, loads);
    let inside = progress(painter, top, &run, curves);
    painter.lines(below(inside, 2), verdict);

    let x = step_axis_range(run.step, run.total);
    let latest = |painter: &Painter, role, name: &str, series: &Series| {
        series.last.map(|value| painter.span(role, format_args!("{name}{}", figure(value))))
    };
    // GRPO's loss stays near 0 however well it goes, so its reward is drawn instead.
    let eval_reward = curves.metrics.get(&Metric::Reward);
    let (title, trained, evaluated) = match curves.reward.last.is_some() || eval_reward.is_some() {
        true => ("Reward", &curves.reward, eval_reward.unwrap_or(&none.reward)),
        false => ("Loss", &curves.loss, &curves.eval_loss),
    };
    let mut legend: Vec<_> = latest(painter, Role::First, "─ train ", trained)
        .into_iter()
        .chain(latest(painter, Role::Second, "  • eval ", evaluated))
        .collect();
    legend.extend(
        [
            painter.span(Role::Quiet, "  ▲ saved"),
            painter.span(Role::Quiet, if curves.edits.is_empty() { "" } else { "  ◆ edit" }),
        ]
        .into_iter()
        .filter(|_| large.width >= 64),
    );
    let inside = painter.pane(large, title, legend);
    let plots = vec![plot(trained, Role::First, Mark::None), plot(evaluated, Role::Second, Mark::Points('•'))];
    let events =
        run.checkpoints.iter().map(|&step| (step as f64, '▲', Role::Good)).chain(edit_markers(curves)).collect();
    Chart { plots, x, events, ticks: Vec::new() }.draw(painter, inside);

    small_charts::draw(painter, side, &run, curves);
    match group {
        Some(group) => super::group::draw(painter, bottom, group),
        None => sample(painter, bottom, &run, state),
    }
}

/// The lines that name the best checkpoint, and say if the run has ended early, is getting worse, or has not helped.
fn verdict(painter: &Painter, run: &RunView, curves: &Curves, width: u16) -> Vec<Vec<Span<'static>>> {
    let best = run.best.iter().map(|Best { step, metric, value }| {
        painter.span(
            Role::Text,
            format_args!("The best checkpoint is step {step}, with eval_{metric} {}. ", figure(*value)),
        )
    });
    let rising = curves.rising_since().map(|(step, lowest)| match step {
        0 => format!("The validation loss has been rising, and was lowest before step 1 ({}).", figure(lowest)),
        _ => format!("The validation loss has been rising, and was lowest at step {step} ({}).", figure(lowest)),
    });
    let remarks =
        rising.iter().chain(&run.remarks).map(|remark| painter.span(Role::Warning, format_args!("{remark} ")));
    let spans: Vec<_> = best.chain(remarks).collect();
    if spans.is_empty() { Vec::new() } else { wrap(spans, width.into()).into_iter().take(4).collect() }
}

/// Draws the top pane: the progress bar, and a line with the step, the speed, the memory and the last live edit.
/// It returns the area inside the pane.
fn progress(painter: &mut Painter, area: Rect, run: &RunView, curves: &Curves) -> Rect {
    let (role, word) = chrome::phase(run);
    let inside = painter.pane(area, &file_name(&run.folder), vec![painter.span(role, word)]);
    let share = run.step as f64 / run.total.max(1) as f64;
    let left =
        painter.right_aligned(row(inside, 0), [painter.span(Role::Title, format_args!("{:>4.0}%", 100.0 * share))]);
    painter.line(left, painter.bar(role, share, left.width));
    let memory = match (&run.gpu, run.memory) {
        (Some(gpu), _) => {
            Some(format!("GPU {}% busy, {} of {}", gpu.load, bytes(gpu.total - gpu.free), bytes(gpu.total)))
        }
        (_, memory) => memory.map(|used| format!("{} of memory", bytes(used))),
    };
    let next = match run.phase {
        Phase::Ended(Status::Finished) => Some("press `9` for the results, or `8` to chat".into()),
        Phase::Ended(_) => Some("press `R` to resume, or `t` for a new run".into()),
        Phase::Paused => Some("press `p` to go on".into()),
        _ => None,
    };
    let speed = run.tokens_per_second.map(|speed| format!("{speed:.0} tokens/s"));
    let edit = curves.edits.last().map(|edit| {
        let changes = edit.changed.iter().flatten().map(|(key, value)| format!(": {key} is now {value}"));
        format!("◆ step {}{}", edit.step, changes.collect::<String>().replace('`', "'"))
    });
    // The header also shows the time left, so a narrow pane leaves it out.
    let time_left = chrome::time_left(run).filter(|_| inside.width >= 100);
    let facts = [Some(format!("step {} of {}", run.step, run.total)), next, edit, time_left, speed, memory];
    let mut line = Vec::new();
    for fact in facts.into_iter().flatten() {
        let separator = if line.is_empty() { "" } else { "  ·  " };
        let spans = painter.wrap_with_keys(Role::Text, &format!("{separator}{fact}"), u16::MAX).concat();
        // A fact that does not fit is left out whole.
        if line.is_empty() || width(&line) + width(&spans) <= inside.width.into() {
            line.extend(spans);
        }
    }
    painter.line(row(inside, 1), line);
    inside
}

/// Draws the bottom pane: the newest sample that the run generated, or the error if the run failed.
fn sample(painter: &mut Painter, area: Rect, run: &RunView, state: &State) {
    if let Some(error) = &run.error {
        let inside = painter.pane_with_border(area, Role::Error, "Why it failed", Vec::new());
        return painter.lines(inside, painter.wrap_plain(Role::Text, error, inside.width));
    }
    let sample = state.worker.sample.as_ref().filter(|_| state.followed.is_none());
    let inside = painter.pane(
        area,
        "Sample reply",
        sample.iter().map(|sample| painter.span(Role::Quiet, format_args!("at step {}", sample.step))).collect(),
    );
    let Some(sample) = sample else {
        return painter.placeholder(
            inside,
            if state.followed.is_some() {
                "Samples appear only while this workbench trains the run.\nPress `2` or `8` to try its adapter."
            } else {
                "A sample reply appears after the first step."
            },
        );
    };
    let role = if sample.output.trim() == sample.reference.trim() { Role::Good } else { Role::Accent };
    let parts = [
        ("prompt", Role::Text, &sample.input),
        ("reply", role, &sample.output),
        ("reference", Role::Quiet, &sample.reference),
    ];
    let count = if sample.reference.is_empty() { 2 } else { 3 };
    let parts: Vec<(&str, Vec<Span>)> =
        parts.into_iter().take(count).map(|(label, role, text)| (label, vec![painter.span(role, text)])).collect();
    labelled_texts(painter, inside, parts);
}
