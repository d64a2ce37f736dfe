//! Draws the Runs view: a table of all runs, and the loss curves and config differences of those being compared.

use std::path::{Path, PathBuf};

use ratatui::layout::{Constraint::*, Layout, Rect};

use super::{
    chrome::{phase, status_role},
    layout::columns,
    small_charts::plot,
};
use crate::{
    config::Metric,
    files::file_name,
    runs::{Record, differing},
    text::{figure, plural},
    tui::{
        state::State,
        theme::Role,
        widget::{
            Painter, below,
            chart::{Chart, Mark, letter_and_role, step_axis_range},
            text::wrap,
        },
    },
};

pub fn draw(painter: &mut Painter, area: Rect, state: &State) {
    let runs = state.sorted_runs();
    let queue_height =
        if state.queue.is_empty() { 0 } else { (state.queue.len().min(100) as u16 + 2).min(area.height / 3) };
    let compared = state.compared_runs();
    let height = (runs.len().min(1000) as u16 + 3).clamp(6, (area.height / 2).max(6));
    let height = if runs.is_empty() { Fill(1) } else { Length(height.min((area.height - queue_height) / 2).max(6)) };
    let [table, queue, lower] =
        Layout::vertical([height, Length(queue_height), Fill((!runs.is_empty()).into())]).areas(area);
    super::queue::draw(painter, queue, state, runs.len());
    let inside = painter.pane(
        table,
        "Runs",
        vec![
            painter
                .span(Role::Quiet, format_args!("{}, sorted by {}", plural(runs.len(), "run"), state.run_order.name())),
        ],
    );
    if runs.is_empty() {
        return painter.placeholder(
            inside,
            if state.runs.is_some() {
                "There is no run yet.\nPress `t` to start one, or `Q` to queue several."
            } else {
                ""
            },
        );
    }
    let keys = differing(runs.iter().map(|(_, record)| record));
    // If all runs pick their best checkpoint by one metric, the heading names it. Otherwise each row does.
    let metrics: indexmap::IndexSet<_> =
        runs.iter().filter_map(|(_, record)| Some(record.best.as_ref()?.metric.to_string())).collect();
    let common_metric = (metrics.len() <= 1).then(|| metrics.first().map_or("loss", String::as_str));
    let best_heading = common_metric.map_or("best evaluation".into(), |metric| format!("best eval_{metric}"));
    let widths = {
        let steps =
            runs.iter().map(|(_, record)| 2 * record.total_steps.to_string().len() as u16 + 1).fold(5, u16::max);
        let name = runs.iter().map(|(run, _)| title(run).len().min(48) as u16).fold(4, u16::max);
        [
            1,
            name.min(inside.width / 3),
            11,
            steps,
            11,
            if common_metric.is_some() { best_heading.len().min(24) as u16 + 1 } else { 19 },
            0,
        ]
    };
    let has_sets = runs.iter().any(|(_, record)| record.set_losses().next().is_some());
    let last_heading = if has_sets { "set losses, settings" } else { "settings" };
    for (column, heading) in columns(inside, widths).into_iter().zip([
        "",
        "run",
        "status",
        "step",
        "train loss",
        &best_heading,
        last_heading,
    ]) {
        painter.text(column, Role::Quiet, heading);
    }
    painter.list(below(inside, 1), state.list(), runs.len(), |painter, index, line| {
        let [mark, name, status, step, loss, best, settings] = columns(line, widths);
        let (run, record) = runs[index];
        if let Some((letter, role)) = compared.iter().position(|(other, _)| other == run).map(letter_and_role) {
            painter.text(mark, role, letter);
        }
        painter.text(name, Role::Text, title(run));
        let own = state.active_run().filter(|own| own.folder == *run);
        let (role, word) = own.map_or((status_role(record.status), record.status.name()), phase);
        painter.text(status, role, word);
        let live = own.map(|own| own.step).or(state.curves.get(run).map(|curves| curves.step));
        painter.text(step, Role::Text, format_args!("{}/{}", live.unwrap_or(0).max(record.step), record.total_steps));
        let latest = own.and_then(|own| own.loss).or(record.loss).filter(|_| record.is_judged_by_loss());
        painter.text(loss, Role::Text, latest.map(figure).unwrap_or_default());
        if let Some(own) = &record.best {
            let metric = common_metric.is_none().then(|| painter.span(Role::Quiet, format_args!(" {}", own.metric)));
            painter.line(best, [painter.span(Role::Text, figure(own.value))].into_iter().chain(metric));
        }
        let losses = record
            .set_losses()
            .map(|(set, _, loss)| painter.span(Role::Text, format_args!("{set} {}  ", figure(loss))));
        let differing = keys.iter().map(|key| painter.span(Role::Quiet, format_args!("{key}={} ", record.brief(key))));
        painter.line(settings, losses.chain(differing).collect::<Vec<_>>());
    });

    let [left, right] = Layout::horizontal([Fill(3), Fill(2)]).areas(lower);
    let shows_reward = !compared.is_empty() && compared.iter().all(|(_, record)| !record.is_judged_by_loss());
    let inside = painter.pane(
        left,
        if shows_reward { "Reward" } else { "Loss" },
        vec![painter.span(Role::Quiet, "─ train  • eval")],
    );
    let plots = compared.iter().enumerate().filter_map(|(index, (run, _))| {
        let curves = state.curves.get(run)?;
        let (letter, role) = letter_and_role(index);
        let (trained, evaluated) = match shows_reward {
            true => (&curves.reward, curves.metrics.get(&Metric::Reward)),
            false => (&curves.loss, Some(&curves.eval_loss)),
        };
        let evaluated = evaluated.map(|series| plot(series, role, Mark::Points('•')));
        Some(evaluated.into_iter().chain([plot(trained, role, Mark::End(letter))]))
    });
    let done =
        compared.iter().filter_map(|(run, _)| state.curves.get(run)).map(|curves| curves.step).max().unwrap_or(0);
    let x = step_axis_range(done, compared.iter().map(|(_, record)| record.total_steps).max().unwrap_or(0));
    Chart { plots: plots.flatten().collect(), x, ..Chart::default() }.draw(painter, inside);
    differences(painter, right, &compared);
}

/// A run's name in the table, which is its folder's name. The runs of a sweep are named `key=value,key=value` with the
/// same keys, so for them only the values are shown.
fn title(run: &Path) -> String {
    let name = file_name(run);
    let values: Vec<_> = name.split(',').filter_map(|setting| Some(setting.split_once('=')?.1)).collect();
    if values.len() > 1 { values.join(", ") } else { name }
}

/// Draws the settings in which the compared runs differ. For a single run, it draws the error or what its
/// evaluations have shown.
fn differences(painter: &mut Painter, area: Rect, compared: &[&(PathBuf, Record)]) {
    let inside = painter.pane(area, "Differences", Vec::new());
    let keys = differing(compared.iter().map(|(_, record)| record));
    match compared {
        [(_, Record { error: Some(error), .. })] => {
            return painter.lines(inside, painter.wrap_plain(Role::Warning, error, inside.width));
        }
        [(_, record)] if record.set_losses().next().is_some() || !record.remarks().is_empty() => {
            let inside = painter.pane(area, "Evaluation", Vec::new());
            let sets = record.set_losses().map(|(set, before, loss)| {
                format!(
                    "loss on {set}: {}{}",
                    before.map(|before| format!("{} → ", figure(before))).unwrap_or_default(),
                    figure(loss)
                )
            });
            let text = sets.chain(record.remarks()).collect::<Vec<_>>().join("\n");
            return painter.lines(inside, painter.wrap_plain(Role::Text, &text, inside.width));
        }
        [] | [_] => {
            return painter.placeholder(inside, "Press `space` to mark a run, and select another to compare them.");
        }
        _ if keys.is_empty() => return painter.placeholder(inside, "Their configs are the same."),
        _ => {}
    }
    let lines = keys.iter().flat_map(|key| {
        let values = compared.iter().enumerate().flat_map(|(index, (_, record))| {
            [
                painter.span(letter_and_role(index).1, format_args!("  {} ", letter_and_role(index).0)),
                painter.span(Role::Text, record.brief(key)),
            ]
        });
        wrap([painter.span(Role::Title, key)].into_iter().chain(values).collect(), inside.width.into())
    });
    painter.lines(inside, lines.collect::<Vec<_>>());
}
