//! The run: its progress, its curves, and a sample that improves as it trains.

use ratatui::{
    layout::{Constraint::*, Layout, Rect},
    text::Span,
};

use super::{chrome, evidence::labelled};
use crate::{
    engine::protocol::{Phase, RunView},
    files::file_name,
    text::{self, bytes, figure, plural},
    train::folder::Status,
    tui::{
        curves::{Curves, Series},
        state::State,
        theme::Role,
        widget::{
            Painter, below,
            chart::{Chart, Mark, Plot, steps_axis},
            row,
        },
    },
};

pub fn draw(p: &mut Painter, area: Rect, state: &State) {
    let Some(run) = state.shown_run() else { return welcome(p, area, state) };
    let none = Curves::default();
    let sample_height = if area.height >= 30 { 7 } else { 5 };
    let [top, charts, bottom] = Layout::vertical([Length(4), Fill(1), Length(sample_height)]).areas(area);
    let [large, side] = Layout::horizontal([Fill(2), Fill(1)]).areas(charts);
    let [upper, lower] = Layout::vertical([Fill(1), Fill(1)]).areas(side);
    let curves = state.curves.get(&run.folder).unwrap_or(&none);
    progress(p, top, &run, curves);

    let x = steps_axis(run.step, run.total);
    let edits = || curves.edits.iter().map(|edit| (edit.step as f64, '◆', Role::Warning));
    let plot = |series: &Series, role, mark| Plot { points: series.points(), role, mark };
    let latest = |p: &Painter, role, name: &str, series: &Series| {
        series.last.map(|value| p.span(role, format_args!("{name}{}", figure(value))))
    };
    let mut legend: Vec<_> = latest(p, Role::First, "─ train ", &curves.loss)
        .into_iter()
        .chain(latest(p, Role::Second, "  • eval ", &curves.eval_loss))
        .collect();
    legend.extend(
        [p.span(Role::Quiet, "  ▲ saved"), p.span(Role::Quiet, if curves.edits.is_empty() { "" } else { "  ◆ edit" })]
            .into_iter()
            .filter(|_| large.width >= 64),
    );
    let inside = p.pane(large, "Loss", legend);
    let plots =
        vec![plot(&curves.loss, Role::First, Mark::None), plot(&curves.eval_loss, Role::Second, Mark::Points('•'))];
    let events = run.checkpoints.iter().map(|&step| (step as f64, '▲', Role::Good)).chain(edits()).collect();
    Chart { plots, x, events, ticks: Vec::new() }.draw(p, inside);
    for (area, title, series, role) in [
        (upper, "Learning rate", &curves.learning_rate, Role::Third),
        (lower, "Gradient norm", &curves.grad_norm, Role::Fourth),
    ] {
        let inside = p.pane(area, title, latest(p, role, "", series).into_iter().collect());
        Chart { plots: vec![plot(series, role, Mark::None)], x, events: edits().collect(), ticks: Vec::new() }
            .draw(p, inside);
    }
    sample(p, bottom, &run, state);
}

fn progress(p: &mut Painter, area: Rect, run: &RunView, curves: &Curves) {
    let (role, word) = chrome::phase(run);
    let inside = p.pane(area, &file_name(&run.folder), vec![p.span(role, word)]);
    let share = run.step as f64 / run.total.max(1) as f64;
    let left = p.right(row(inside, 0), [p.span(Role::Title, format_args!("{:>4.0}%", 100.0 * share))]);
    p.line(left, p.bar(role, share, left.width));
    let memory = match (&run.gpu, run.memory) {
        (Some(gpu), _) => {
            Some(format!("GPU {}% busy, {} of {}", gpu.load, bytes(gpu.total - gpu.free), bytes(gpu.total)))
        }
        (_, memory) => memory.map(|used| format!("{} of memory", bytes(used))),
    };
    let next = match run.phase {
        Phase::Ended(Status::Finished) => Some("`2` mixes it, `t` trains again".into()),
        Phase::Ended(_) => Some("`R` resumes it, `t` starts afresh".into()),
        Phase::Paused => Some("`p` goes on".into()),
        _ => None,
    };
    let speed = run.tokens_per_second.map(|speed| format!("{speed:.0} tokens/s"));
    let edit = curves.edits.last().map(|edit| format!("◆ {}", edit.to_string().replace("  ", ": ").replace('`', "'")));
    // The header has it too, so it is the first to give way.
    let time_left = chrome::time_left(run).filter(|_| inside.width >= 100);
    let facts = [Some(format!("step {} of {}", run.step, run.total)), next, time_left, speed, memory, edit];
    p.line(
        row(inside, 1),
        p.prose(Role::Text, &facts.into_iter().flatten().collect::<Vec<_>>().join("  ·  "), u16::MAX).concat(),
    );
}

fn sample(p: &mut Painter, area: Rect, run: &RunView, state: &State) {
    if let Some(error) = &run.error {
        let inside = p.framed(area, Role::Error, "Why it failed", Vec::new());
        return p.lines(inside, p.verbatim(Role::Text, error, inside.width));
    }
    let sample = state.known.sample.as_ref().filter(|_| state.followed.is_none());
    let inside = p.pane(
        area,
        "Sample",
        sample.iter().map(|sample| p.span(Role::Quiet, format_args!("at step {}", sample.step))).collect(),
    );
    let Some(sample) = sample else {
        return p.empty(
            inside,
            if state.followed.is_some() {
                "`2` shows what its adapter does."
            } else {
                "One comes after the first step."
            },
        );
    };
    let role = if sample.output.trim() == sample.want.trim() { Role::Good } else { Role::Accent };
    let parts =
        [("input", Role::Text, &sample.input), ("output", role, &sample.output), ("want", Role::Quiet, &sample.want)];
    let parts: Vec<(&str, Vec<Span>)> = parts
        .into_iter()
        .filter(|(label, _, text)| *label != "want" || !text.is_empty())
        .map(|(label, role, text)| (label, vec![p.span(role, text)]))
        .collect();
    labelled(p, inside, parts);
}

/// Before any run: what `t` would do.
fn welcome(p: &mut Painter, area: Rect, state: &State) {
    let inside = p.pane(area, "Train", Vec::new());
    if state.experiment.file().is_none() {
        return p
            .empty(inside, "This is only the mixer: `2` opens it.\n`loradeck init` writes a config to train with.");
    }
    let known = &state.known;
    let config = &state.config().train;
    let Some((model, planned, data)) =
        known.model.as_ref().zip(known.planned.as_ref()).zip(known.data.as_ref()).map(|((a, b), c)| (a, b, c))
    else {
        return super::waiting(p, inside, state, "model and its data");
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
        .map(|(label, fact)| vec![p.span(Role::Quiet, format_args!("{label:<9}")), p.span(Role::Text, fact)])
        .collect();
    lines.extend(
        data.warnings.iter().take(3).map(|warning| vec![p.span(Role::Warning, format_args!("{:<9}{warning}", "note"))]),
    );
    let width = inside.width.min(70);
    let call = match state.busy() {
        _ if known.launching.is_some() => {
            vec![p.span(Role::Accent, "Training starts as soon as the weights are here.")]
        }
        _ => p.prose(Role::Title, "Press `t` to train.", width).concat(),
    };
    lines.extend([Vec::new(), call, state.busy().map(|busy| chrome::transfer(p, busy, 20)).unwrap_or_default()]);
    let file = state.experiment.file().map(text::display_path).unwrap_or_default().replace('`', "'");
    lines.extend(p.prose(Role::Quiet, &format!("Then `2` opens the Mixer, where the adapter has a live slider.\nSave {file} at any time, and the run follows."), width));
    let card = below(inside, usize::from(inside.height).saturating_sub(lines.len()) / 2);
    p.lines(Rect { x: card.x + (card.width - width) / 2, width, ..card }, lines);
}
