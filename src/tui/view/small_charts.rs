//! Draws the column of small charts beside the Train view's loss.
//!
//! They are the objective's own figures, the evaluation metrics, the learning rate and the gradient norm, in that order
//! and as many as there is room for.

use ratatui::layout::{Constraint::Fill, Layout, Rect};

use crate::{
    config::Metric,
    engine::protocol::RunView,
    text::figure,
    tui::{
        curves::{Curves, Series},
        theme::Role,
        widget::{
            Painter,
            chart::{AxisRange, Chart, CurveLabel, Mark, Marker, Plot, step_axis_range},
        },
    },
};

/// A marker on the axis of steps for each live edit.
pub fn edit_markers(curves: &Curves) -> Vec<Marker> {
    curves.edits.iter().map(|edit| Marker { x: edit.step as f64, sign: '◆', role: Role::Warning }).collect()
}

pub fn draw(painter: &mut Painter, area: Rect, run: &RunView, curves: &Curves) {
    // A chart gets 5 lines, but two are squeezed into 8.
    let min_charts = if area.height >= 8 { 2 } else { 1 };
    let max_charts = usize::from(area.height / 5).max(min_charts);

    let mut charts = objective_charts(curves);
    let room_left = max_charts.saturating_sub(charts.len()).max(1);
    charts.extend(evaluation_charts(run, curves, room_left));
    charts.push(SmallChart::line("Learning rate", &curves.learning_rate, Role::Third));
    charts.push(SmallChart::line("Gradient norm", &curves.grad_norm, Role::Fourth));
    charts.truncate(max_charts);

    let areas = Layout::vertical(vec![Fill(1); charts.len()]).split(area);
    let x_range = step_axis_range(run.step, run.total);
    for (chart, &area) in charts.into_iter().zip(areas.iter()) {
        chart.draw(painter, area, x_range, edit_markers(curves));
    }
}

/// The charts of the figures that only some objectives report.
fn objective_charts(curves: &Curves) -> Vec<SmallChart> {
    let eval_margin = curves.metrics.get(&Metric::RewardMargin);
    let eval_accuracy = curves.metrics.get(&Metric::RewardAccuracy);
    let charts = [
        objective_chart("Reward margin", &curves.reward_margin, eval_margin),
        objective_chart("Reward accuracy", &curves.reward_accuracy, eval_accuracy),
        objective_chart("Reply length", &curves.completion_length, None),
        // A group is the replies that GRPO samples for one prompt. It is tied if they all get the same reward.
        objective_chart("Tied groups", &curves.no_spread, None),
    ];
    charts.into_iter().flatten().collect()
}

/// The chart of one figure, or `None` if training has not reported it.
fn objective_chart(title: &str, trained: &Series, evaluated: Option<&Series>) -> Option<SmallChart> {
    // A series that has no last value is empty.
    trained.last?;
    let mut chart = SmallChart::line(title, trained, Role::First);
    if let Some(evaluated) = evaluated {
        chart.plots.push(Plot::of(evaluated, Role::Second, Mark::Points('•')));
    }
    Some(chart)
}

/// At most `max_charts` charts of the evaluation metrics, with the run's own metric first. If there are more metrics
/// than that, the last chart is shared.
fn evaluation_charts(run: &RunView, curves: &Curves, max_charts: usize) -> Vec<SmallChart> {
    let mut metrics: Vec<_> = curves.metrics.keys().filter(|metric| is_charted(metric, run)).collect();
    metrics.sort_by_key(|metric| **metric != run.metric);
    let separate_count = if metrics.len() > max_charts { max_charts - 1 } else { metrics.len() };
    let (separate, shared) = metrics.split_at(separate_count);

    let mut charts = Vec::new();
    for &metric in separate {
        let series = &curves.metrics[metric];
        let mut chart = SmallChart::line(&format!("eval_{metric}"), series, Role::Second);
        chart.plots.push(Plot::of(series, Role::Second, Mark::Points('•')));
        charts.push(chart);
    }
    if !shared.is_empty() {
        charts.push(shared_chart(shared, curves));
    }
    charts
}

/// Whether a metric gets a chart: each set's loss does, and so does the run's own metric if it is computed from
/// generated replies.
fn is_charted(metric: &Metric, run: &RunView) -> bool {
    matches!(metric, Metric::SetLoss(_)) || (*metric == run.metric && metric.needs_replies())
}

/// One chart of several metrics, whose title gives the letter of each.
fn shared_chart(metrics: &[&Metric], curves: &Curves) -> SmallChart {
    let mut names = Vec::new();
    let mut plots = Vec::new();
    for (index, &metric) in metrics.iter().enumerate() {
        let CurveLabel { letter, role } = CurveLabel::nth(index);
        match metric {
            Metric::SetLoss(set) => names.push(format!("{letter} {set}")),
            _ => names.push(format!("{letter} {metric}")),
        }
        plots.push(Plot::of(&curves.metrics[metric], role, Mark::End(letter)));
    }
    SmallChart { title: names.join(" "), note: String::new(), plots }
}

struct SmallChart {
    title: String,
    /// The figures on the pane's edge, which are those of the first plot.
    note: String,
    /// There is always one at least.
    plots: Vec<Plot>,
}

impl SmallChart {
    /// A chart of one line, with a note of its value before the first step and its newest value.
    fn line(title: &str, series: &Series, role: Role) -> Self {
        let mut note = String::new();
        if let Some(start) = series.start {
            note += &format!("{} → ", figure(start));
        }
        if let Some(last) = series.last {
            note += &figure(last);
        }
        Self { title: title.into(), note, plots: vec![Plot::of(series, role, Mark::None)] }
    }

    fn draw(self, painter: &mut Painter, area: Rect, x_range: AxisRange, markers: Vec<Marker>) {
        let Self { title, mut note, plots } = self;
        let first_plot = &plots[0];

        // The border and the spaces around the title and the note take 7 cells. A note that does not fit is cut to the
        // curve's last value.
        let edge_width = title.len() + note.chars().count() + 7;
        if edge_width > area.width.into() {
            note = first_plot.points.last().map(|point| figure(point.y)).unwrap_or_default();
        }
        let note = if note.is_empty() { Vec::new() } else { vec![painter.span(first_plot.role, note)] };
        let inside = painter.pane(area, &title, note);

        let chart = Chart { plots, x_range, markers, ticks: Vec::new() };
        chart.draw(painter, inside);
    }
}
