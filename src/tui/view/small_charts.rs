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
            chart::{Chart, Mark, Plot, letter_and_role, step_axis_range},
        },
    },
};

pub fn plot(series: &Series, role: Role, mark: Mark) -> Plot {
    Plot { points: series.points(), role, mark }
}

/// A marker on the axis of steps for each live edit.
pub fn edit_markers(curves: &Curves) -> impl Iterator<Item = (f64, char, Role)> {
    curves.edits.iter().map(|edit| (edit.step as f64, '◆', Role::Warning))
}

pub fn draw(painter: &mut Painter, side: Rect, run: &RunView, curves: &Curves) {
    let x = step_axis_range(run.step, run.total);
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
    let room = usize::from(side.height / 5).max(if side.height >= 8 { 2 } else { 1 });
    let (own, shared) = evaluated.split_at(if evaluated.len() > room { room - 1 } else { evaluated.len() });
    let evaluation = |(metric, series): &(&Metric, &Series)| {
        (
            format!("eval_{metric}"),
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
        ("Tied groups", &curves.no_spread, None),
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
        Chart { plots, x, events: edit_markers(curves).collect(), ticks: Vec::new() }.draw(painter, inside);
    }
}
