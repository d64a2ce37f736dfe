//! Draws the Train view: a run's progress, its curves and a sample of its output, or before any run, what would be
//! trained.

use ratatui::{
    layout::{Constraint::*, Layout, Rect},
    text::Span,
};

use super::{chrome, preview::labelled_texts};
use crate::{
    config::Metric,
    engine::protocol::{Phase, RunView},
    files::file_name,
    runs::{Best, Status},
    text::{self, bytes, figure, plural},
    tui::{
        curves::{Curves, Series},
        state::State,
        theme::Role,
        widget::{
            Painter, below,
            chart::{Chart, Mark, Plot, letter_and_role, step_axis_range},
            row,
            text::wrap,
        },
    },
};

pub fn draw(painter: &mut Painter, area: Rect, state: &State) {
    let Some(run) = state.shown_run() else { return welcome(painter, area, state) };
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
    let edits = || curves.edits.iter().map(|edit| (edit.step as f64, '◆', Role::Warning));
    let plot = |series: &Series, role, mark| Plot { points: series.points(), role, mark };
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
    let events = run.checkpoints.iter().map(|&step| (step as f64, '▲', Role::Good)).chain(edits()).collect();
    Chart { plots, x, events, ticks: Vec::new() }.draw(painter, inside);

    // The small charts, the most telling first. As many are drawn as there is room for.
    let change = |series: &Series| {
        let start = series.start.map(|start| format!("{} → ", figure(start))).unwrap_or_default();
        start + &series.last.map(figure).unwrap_or_default()
    };
    let mut evaluated: Vec<_> = curves
        .metrics
        .iter()
        .filter(|(metric, _)| matches!(metric, Metric::SetLoss(_)) || **metric == run.metric && metric.needs_replies())
        .collect();
    evaluated.sort_by_key(|(metric, _)| **metric != run.metric);
    let room = usize::from(side.height / 5).max(2);
    let (own, shared) = evaluated.split_at(if evaluated.len() > room { room - 1 } else { evaluated.len() });
    let evaluation = |(metric, series): &(&Metric, &Series)| {
        (
            metric.to_string(),
            change(series),
            vec![plot(series, Role::Second, Mark::None), plot(series, Role::Second, Mark::Points('•'))],
        )
    };
    let others = (!shared.is_empty()).then(|| {
        let name = |metric: &Metric| if let Metric::SetLoss(set) = metric { set.clone() } else { metric.to_string() };
        let names = shared
            .iter()
            .enumerate()
            .map(|(index, (metric, _))| format!("{} {}", letter_and_role(index).0, name(metric)));
        let plots = shared
            .iter()
            .enumerate()
            .map(|(index, (_, series))| plot(series, letter_and_role(index).1, Mark::End(letter_and_role(index).0)));
        (names.collect::<Vec<_>>().join(" "), String::new(), plots.collect())
    });
    let training =
        [("Learning rate", &curves.learning_rate, Role::Third), ("Gradient norm", &curves.grad_norm, Role::Fourth)]
            .map(|(title, series, role)| (title.to_owned(), change(series), vec![plot(series, role, Mark::None)]));
    let of_objective = [
        ("Reward margin", &curves.reward_margin, curves.metrics.get(&Metric::RewardMargin)),
        ("Reward accuracy", &curves.reward_accuracy, curves.metrics.get(&Metric::RewardAccuracy)),
        ("Reply length", &curves.completion_length, None),
        ("Groups with no spread", &curves.no_spread, None),
    ];
    let of_objective =
        of_objective.into_iter().filter(|(_, series, _)| series.last.is_some()).map(|(title, series, evaluated)| {
            let points = evaluated.map(|series| plot(series, Role::Second, Mark::Points('•')));
            (
                title.to_owned(),
                change(series),
                [plot(series, Role::First, Mark::None)].into_iter().chain(points).collect(),
            )
        });
    let small: Vec<(String, String, Vec<Plot>)> =
        of_objective.chain(own.iter().map(evaluation)).chain(others).chain(training).take(room).collect();
    for (area, (title, mut note, plots)) in Layout::vertical(vec![Fill(1); small.len()]).split(side).iter().zip(small) {
        // Where the value from before the first step does not fit, the curve still shows it.
        if title.len() + note.chars().count() + 7 > area.width.into() {
            note = plots.first().and_then(|plot| plot.points.last()).map(|point| figure(point.1)).unwrap_or_default();
        }
        let note = plots.first().filter(|_| !note.is_empty()).map(|plot| painter.span(plot.role, note));
        let inside = painter.pane(*area, &title, note.into_iter().collect());
        Chart { plots, x, events: edits().collect(), ticks: Vec::new() }.draw(painter, inside);
    }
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
        Phase::Ended(Status::Finished) => Some("`9` shows its results, `2` its slider".into()),
        Phase::Ended(_) => Some("`R` resumes it, `t` starts afresh".into()),
        Phase::Paused => Some("`p` goes on".into()),
        _ => None,
    };
    let speed = run.tokens_per_second.map(|speed| format!("{speed:.0} tokens/s"));
    let edit = curves.edits.last().map(|edit| {
        let changes = edit.changed.iter().flatten().map(|(key, value)| format!(": {key} is now {value}"));
        format!("◆ step {}{}", edit.step, changes.collect::<String>().replace('`', "'"))
    });
    // The header also shows the time left, so a narrow pane leaves it out.
    let time_left = chrome::time_left(run).filter(|_| inside.width >= 100);
    let facts = [Some(format!("step {} of {}", run.step, run.total)), next, time_left, speed, memory, edit];
    painter.line(
        row(inside, 1),
        painter
            .wrap_with_keys(Role::Text, &facts.into_iter().flatten().collect::<Vec<_>>().join("  ·  "), u16::MAX)
            .concat(),
    );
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
        "Sample",
        sample.iter().map(|sample| painter.span(Role::Quiet, format_args!("at step {}", sample.step))).collect(),
    );
    let Some(sample) = sample else {
        return painter.placeholder(
            inside,
            if state.followed.is_some() {
                "`2` shows what its adapter does."
            } else {
                "One comes after the first step."
            },
        );
    };
    let role = if sample.output.trim() == sample.reference.trim() { Role::Good } else { Role::Accent };
    let parts = [
        ("input", Role::Text, &sample.input),
        ("output", role, &sample.output),
        ("reference", Role::Quiet, &sample.reference),
    ];
    let count = if sample.reference.is_empty() { 2 } else { 3 };
    let parts: Vec<(&str, Vec<Span>)> =
        parts.into_iter().take(count).map(|(label, role, text)| (label, vec![painter.span(role, text)])).collect();
    labelled_texts(painter, inside, parts);
}

/// Draws the summary that is shown before any run: the model, the adapter, the data and the number of steps.
fn welcome(painter: &mut Painter, area: Rect, state: &State) {
    let inside = painter.pane(area, "Train", Vec::new());
    if state.experiment.file().is_none() {
        return painter.placeholder(
            inside,
            "There is no train.yaml, so nothing can be trained.\n`2` opens the Mixer, and `loradeck init` writes a config.",
        );
    }
    let worker = &state.worker;
    let config = &state.config().train;
    let Some((model, planned, data)) =
        worker.model.as_ref().zip(worker.planned.as_ref()).zip(worker.data.as_ref()).map(|((a, b), c)| (a, b, c))
    else {
        return super::layout::waiting(painter, inside, state, "model and its data");
    };
    let rows: Vec<_> =
        data.splits.iter().map(|split| plural(split.stats.rows, &format!("{} row", split.name))).collect();
    let adapter = (!planned.targets.is_empty()).then(|| {
        format!(
            "a {} of {} parameters on {}",
            planned.method,
            text::count(planned.parameters),
            plural(planned.targets.len(), "target")
        )
    });
    let modules =
        (model.tree.trained > 0).then(|| format!("{} parameters in new modules", text::count(model.tree.trained)));
    let mut facts = vec![
        ("model", format!("{}, {} parameters, on {}", model.name, text::count(model.tree.parameters), model.device)),
        ("trains", adapter.into_iter().chain(modules).collect::<Vec<_>>().join(", and ")),
        ("data", rows.join(", ")),
        ("steps", format!("{}, at a learning rate of {}", data.steps, figure(config.learning_rate))),
    ];
    facts.extend(data.splits[0].samples.first().map(|sample| ("such as", sample.input.clone())));
    let mut lines: Vec<_> = facts
        .into_iter()
        .map(|(label, fact)| {
            vec![painter.span(Role::Quiet, format_args!("{label:<9}")), painter.span(Role::Text, fact)]
        })
        .collect();
    lines.extend(
        data.warnings
            .iter()
            .take(3)
            .map(|warning| vec![painter.span(Role::Warning, format_args!("{:<9}{warning}", "note"))]),
    );
    let width = inside.width.min(70);
    let call = match state.current_progress() {
        _ if worker.launching.is_some() => {
            vec![painter.span(Role::Accent, "Training starts as soon as the weights are here.")]
        }
        _ => painter.wrap_with_keys(Role::Title, "Press `t` to train.", width).concat(),
    };
    lines.extend([
        Vec::new(),
        call,
        state.current_progress().map(|busy| chrome::transfer(painter, busy, 20)).unwrap_or_default(),
    ]);
    let file = state.experiment.file().map(text::display_path).unwrap_or_default().replace('`', "'");
    lines.extend(painter.wrap_with_keys(Role::Quiet, &format!("Then `2` opens the Mixer, where the adapter has a live slider.\nSave {file} at any time, and the run follows."), width));
    let card = below(inside, usize::from(inside.height).saturating_sub(lines.len()) / 2);
    painter.lines(Rect { x: card.x + (card.width - width) / 2, width, ..card }, lines);
}
