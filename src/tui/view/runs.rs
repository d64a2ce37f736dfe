//! Draws the Runs view: a table of all runs, and the loss curves and config differences of those being compared.

use std::path::Path;

use indexmap::IndexSet;
use ratatui::layout::{
    Constraint::{Fill, Length},
    Layout, Rect,
};

use super::{
    chrome::PhaseLabel,
    layout::{columns, headings},
    queue,
};
use crate::{
    config::Metric,
    files::file_name,
    runs::{self, Conditions, Difference, Groups, ListedRun, LossOnSet, Record, Unlike},
    text::{figure, plural},
    tui::{
        state::State,
        theme::Role,
        widget::{
            Painter, Spans, below,
            chart::{Chart, CurveLabel, Mark, Plot, step_axis_range},
            text::wrap,
        },
    },
};

pub fn draw(painter: &mut Painter, area: Rect, state: &State) {
    let runs = state.sorted_runs();
    let compared = state.compared_runs();

    let mut queue_height = 0;
    if !state.queue.is_empty() {
        // The border takes two lines. The limit on the count, here and below, keeps the sum within a u16.
        queue_height = (state.queue.len().min(100) as u16 + 2).min(area.height / 3);
    }
    let heights = if runs.is_empty() {
        [Fill(1), Length(queue_height), Fill(0)]
    } else {
        // The headings take one line, and the border two.
        let whole_table = runs.len().min(1000) as u16 + 3;
        // The table takes up to half of what the queue leaves, but has room for at least three runs.
        let table_height = whole_table.min((area.height - queue_height) / 2).max(6);
        [Length(table_height), Length(queue_height), Fill(1)]
    };
    let [table_area, queue_area, lower] = Layout::vertical(heights).areas(area);
    let [left, right] = Layout::horizontal([Fill(3), Fill(2)]).areas(lower);

    queue::draw(painter, queue_area, state, runs.len());
    table(painter, table_area, state, &runs, &compared);
    if !runs.is_empty() {
        compared_curves(painter, left, state, &compared);
        differences(painter, right, &compared);
    }
}

fn table(painter: &mut Painter, area: Rect, state: &State, runs: &[&ListedRun], compared: &[&ListedRun]) {
    let records: Vec<_> = runs.iter().map(|run| &run.record).collect();
    // A group is the runs whose figures can be compared. There is a `cause` only if two groups differ.
    let groups = Groups::of(&records, state.run_order.figure());
    let has_several_groups = groups.cause.is_some();

    let mut note = format!("{}, sorted by {}", plural(runs.len(), "run"), state.run_order.name());
    if has_several_groups {
        note += "; compare within a [group]";
    }
    let inside = painter.pane(area, "Runs", vec![painter.span(Role::Quiet, note)]);
    if runs.is_empty() {
        let has_been_listed = state.runs.is_some();
        if has_been_listed {
            painter.placeholder(inside, "There is no run yet.\nPress `t` to start one, or `Q` to queue several.");
        }
        return;
    }

    // If all runs pick their best checkpoint by one metric, the heading names it. Otherwise each row does.
    let common_metric = common_metric(runs);
    let best_heading = match &common_metric {
        Some(metric) => format!("best eval_{metric}"),
        None => "best evaluation".into(),
    };
    let has_sets = runs.iter().any(|run| run.record.set_losses().next().is_some());
    let last_heading = if has_sets { "set losses, settings" } else { "settings" };

    let longest_name = runs.iter().map(|run| title(&run.folder).len()).max().unwrap_or(0);
    let name_width = (longest_name.clamp(4, 48) as u16).min(inside.width / 3);
    let most_steps = runs.iter().map(|run| run.record.total_steps).max().unwrap_or(0);
    let step_digits = most_steps.to_string().len().max(2) as u16;
    // A step is written as `done/total`.
    let step_width = 2 * step_digits + 1;
    let best_width = if common_metric.is_some() { best_heading.len().min(24) as u16 + 1 } else { 19 };
    // The column of width 0 takes the spare room.
    let widths = [1, name_width, 11, step_width, 11, best_width, 0];
    headings(painter, inside, widths, ["", "run", "status", "step", "train loss", &best_heading, last_heading]);

    let table = Table {
        state,
        compared,
        widths,
        differences: runs::differences(&records),
        names_metric_in_rows: common_metric.is_none(),
    };
    painter.list(below(inside, 1), state.list(), runs.len(), |painter, index, line| {
        let ListedRun { folder, record } = runs[index];
        let group = if has_several_groups { groups.numbers[index] } else { None };
        table.draw_row(painter, line, folder, record, group);
    });
}

/// The metric by which the runs picked their best checkpoints, or `None` if they used several. While none has a best
/// checkpoint, it is the default.
fn common_metric(runs: &[&ListedRun]) -> Option<String> {
    let bests = runs.iter().filter_map(|run| run.record.best.as_ref());
    let mut metrics: IndexSet<_> = bests.map(|best| best.metric.to_string()).collect();
    match metrics.len() {
        0 => Some("loss".into()),
        1 => metrics.pop(),
        _ => None,
    }
}

/// A run's name in the table, which is its folder's name. The runs of a sweep are named `key=value,key=value` with the
/// same keys, so where there are several keys only the values are shown.
fn title(folder: &Path) -> String {
    let name = file_name(folder);
    let settings = name.split(',').filter_map(|setting| setting.split_once('='));
    let values: Vec<_> = settings.map(|(_, value)| value).collect();
    if values.len() > 1 { values.join(", ") } else { name }
}

/// What the rows of the table have in common.
struct Table<'a> {
    state: &'a State,
    compared: &'a [&'a ListedRun],
    widths: [u16; 7],
    /// What is not the same in all runs.
    differences: Vec<Difference>,
    /// Whether each row names the metric of its best evaluation.
    names_metric_in_rows: bool,
}

impl Table<'_> {
    fn draw_row(&self, painter: &mut Painter, line: Rect, folder: &Path, record: &Record, group: Option<usize>) {
        let [mark_cell, name_cell, status_cell, step_cell, loss_cell, best_cell, settings_cell] =
            columns(line, self.widths);

        if let Some(index) = self.compared.iter().position(|run| run.folder == folder) {
            let label = CurveLabel::nth(index);
            painter.text(mark_cell, label.role, label.letter);
        }
        painter.text(name_cell, Role::Text, title(folder));

        // What the worker reports of its run is newer than that run's record.
        let live = self.state.active_run().filter(|run| run.folder == folder);
        let status = match live {
            Some(run) => PhaseLabel::of(run.phase),
            None => PhaseLabel::of_status(record.status),
        };
        painter.text(status_cell, status.role, status.word);

        let live_step = match live {
            Some(run) => run.step,
            None => self.state.curves.get(folder).map_or(0, |curves| curves.step),
        };
        painter.text(step_cell, Role::Text, format_args!("{}/{}", live_step.max(record.step), record.total_steps));

        if let Some(loss) = live.and_then(|run| run.loss).or(record.loss)
            && record.is_judged_by_loss()
        {
            painter.text(loss_cell, Role::Text, figure(loss));
        }

        if let Some(best) = &record.best {
            let mut spans = vec![painter.span(Role::Text, figure(best.value))];
            if self.names_metric_in_rows {
                spans.push(painter.span(Role::Quiet, format_args!(" {}", best.metric)));
            }
            painter.line(best_cell, spans);
        }

        let mut spans = self.set_losses_and_settings(painter, record);
        if let Some(number) = group {
            spans.insert(0, painter.span(Role::Text, format_args!("[{number}]  ")));
        }
        painter.line(settings_cell, spans);
    }

    fn set_losses_and_settings(&self, painter: &Painter, record: &Record) -> Spans {
        let mut spans = Vec::new();
        for LossOnSet { set, loss, .. } in record.set_losses() {
            spans.push(painter.span(Role::Text, format_args!("{set} {}  ", figure(loss))));
        }
        for difference in &self.differences {
            spans.push(painter.span(Role::Quiet, format_args!("{difference}={} ", difference.brief_in(record))));
        }
        spans
    }
}

/// Draws the losses of the compared runs, or their rewards if none of them is judged by its loss.
fn compared_curves(painter: &mut Painter, area: Rect, state: &State, compared: &[&ListedRun]) {
    let shows_reward = !compared.is_empty() && compared.iter().all(|run| !run.record.is_judged_by_loss());
    let title = if shows_reward { "Reward" } else { "Loss" };
    let inside = painter.pane(area, title, vec![painter.span(Role::Quiet, "─ train  • eval")]);

    let mut plots = Vec::new();
    let mut steps_done = 0;
    for (index, run) in compared.iter().enumerate() {
        let Some(curves) = state.curves.get(&run.folder) else { continue };
        let trained = if shows_reward { &curves.reward } else { &curves.loss };
        let evaluated = if shows_reward { curves.metrics.get(&Metric::Reward) } else { Some(&curves.eval_loss) };

        let CurveLabel { letter, role } = CurveLabel::nth(index);
        if let Some(evaluated) = evaluated {
            plots.push(Plot::of(evaluated, role, Mark::Points('•')));
        }
        plots.push(Plot::of(trained, role, Mark::End(letter)));
        steps_done = steps_done.max(curves.step);
    }

    let total_steps = compared.iter().map(|run| run.record.total_steps).max().unwrap_or(0);
    let chart = Chart { plots, x_range: step_axis_range(steps_done, total_steps), ..Chart::default() };
    chart.draw(painter, inside);
}

/// Draws the settings in which the compared runs differ. For a single run, it draws the error or what its
/// evaluations have shown.
fn differences(painter: &mut Painter, area: Rect, compared: &[&ListedRun]) {
    if let [ListedRun { record, .. }] = compared {
        if let Some(error) = &record.error {
            let inside = painter.pane(area, "Differences", Vec::new());
            painter.paragraph(inside, Role::Warning, error);
            return;
        }
        let findings = findings(record);
        if !findings.is_empty() {
            let inside = painter.pane(area, "Evaluation", Vec::new());
            painter.paragraph(inside, Role::Text, &findings.join("\n"));
            return;
        }
    }

    let inside = painter.pane(area, "Differences", Vec::new());
    if compared.len() < 2 {
        painter.placeholder(inside, "Press `space` to mark a run, and select another to compare them.");
        return;
    }

    let mut lines = Vec::new();
    if let Some(cause) = unlike(compared) {
        let warning = painter.span(Role::Warning, format_args!("Their figures cannot be compared: {cause}."));
        lines.extend(wrap(vec![warning], inside.width.into()));
    }
    let records: Vec<_> = compared.iter().map(|run| &run.record).collect();
    for difference in runs::differences(&records) {
        lines.extend(wrap(sides_of(painter, difference, compared), inside.width.into()));
    }

    if lines.is_empty() {
        painter.placeholder(inside, "Their configs and their data are the same.");
    } else {
        painter.lines(inside, lines);
    }
}

/// Why the runs' figures cannot be compared, if they cannot. GRPO runs without validation rows get no warning: they
/// cannot be ranked, but the curves of their rewards can be compared.
fn unlike(compared: &[&ListedRun]) -> Option<Unlike> {
    let (first, others) = compared.split_first()?;
    let first = Conditions::of(&first.record);
    let mut causes = others.iter().filter_map(|other| first.unlike(&Conditions::of(&other.record)));
    causes.find(|cause| *cause != Unlike::GrpoWithoutValidation)
}

/// What a run's evaluations have shown: its loss on each set, and any remarks.
fn findings(record: &Record) -> Vec<String> {
    let mut findings = Vec::new();
    for LossOnSet { set, before, loss } in record.set_losses() {
        match before {
            Some(before) => findings.push(format!("loss on {set}: {} → {}", figure(before), figure(loss))),
            None => findings.push(format!("loss on {set}: {}", figure(loss))),
        }
    }
    findings.extend(record.remarks());
    findings
}

/// What differs, and its value in each run after that run's letter.
fn sides_of(painter: &Painter, difference: Difference, compared: &[&ListedRun]) -> Spans {
    let mut spans = vec![painter.span(Role::Title, difference)];
    for (index, run) in compared.iter().enumerate() {
        let CurveLabel { letter, role } = CurveLabel::nth(index);
        spans.push(painter.span(role, format_args!("  {letter} ")));
        spans.push(painter.span(Role::Text, difference.brief_in(&run.record)));
    }
    spans
}
