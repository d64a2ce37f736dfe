//! Draws the Train view before there is any run: the model, the adapter, the data and the number of steps.

use ratatui::layout::Rect;

use super::{
    chrome::progress_line,
    layout::{NO_TRAIN_FILE, waiting},
};
use crate::{
    config::{ObjectiveName, spelled},
    engine::views::{AdapterView, DataView, ModelView},
    text::{self, figure, plural},
    tui::{
        state::State,
        theme::Role,
        widget::{Painter, Spans, below},
    },
};

pub fn draw(painter: &mut Painter, area: Rect, state: &State) {
    let inside = painter.pane(area, "Train", Vec::new());
    if state.experiment.train_file().is_none() {
        painter.placeholder(inside, NO_TRAIN_FILE);
        return;
    }
    let Some(mut lines) = plan_lines(painter, state) else {
        waiting(painter, inside, state, "model and its data");
        return;
    };

    let width = inside.width.min(70);
    lines.push(Vec::new());
    lines.extend(advice_lines(painter, state, width));

    let spare_lines = usize::from(inside.height).saturating_sub(lines.len());
    let card = Rect { x: inside.x + (inside.width - width) / 2, width, ..below(inside, spare_lines / 2) };
    painter.lines(card, lines);
}

/// What a run would do, or `None` until the worker has read the model and the data.
fn plan_lines(painter: &Painter, state: &State) -> Option<Vec<Spans>> {
    let model = state.worker.model.as_ref()?;
    let planned = state.worker.planned.as_ref()?;
    let data = state.worker.data.as_ref()?;
    let config = &state.config().train;

    let parameters = text::count(model.tree.parameters);
    let learning_rate = figure(config.learning_rate);
    let mut lines = vec![
        fact(painter, "model", &format!("{}, {parameters} parameters, on {}", model.name, model.device)),
        fact(painter, "trains", &what_is_trained(model, planned)),
        fact(painter, "data", &row_counts(data)),
        fact(painter, "steps", &format!("{}, at a learning rate of {learning_rate}", data.steps)),
    ];
    if let Some(path) = &config.init_adapter {
        lines.push(fact(painter, "starts as", &text::display_path(path.as_ref())));
    }
    if config.objective != ObjectiveName::Sft {
        lines.push(fact(painter, "objective", &spelled(config.objective)));
    }
    // The first split is the training split.
    if let Some(sample) = data.splits[0].samples.first() {
        lines.push(fact(painter, "a prompt", &sample.input));
    }
    for warning in data.warnings.iter().take(3) {
        lines.push(vec![painter.span(Role::Warning, format_args!("{:<10}{warning}", "note"))]);
    }
    Some(lines)
}

fn fact(painter: &Painter, label: &str, text: &str) -> Spans {
    vec![painter.span(Role::Quiet, format_args!("{label:<10}")), painter.span(Role::Text, text)]
}

fn what_is_trained(model: &ModelView, planned: &AdapterView) -> String {
    let mut parts = Vec::new();
    if !planned.targets.is_empty() {
        let parameters = text::count(planned.parameters);
        let modules = plural(planned.targets.len(), "module");
        parts.push(format!("a {} adapter of {parameters} parameters, on {modules}", planned.method));
    }
    if model.tree.trained > 0 {
        parts.push(format!("{} parameters in new modules", text::count(model.tree.trained)));
    }
    parts.join(", and ")
}

fn row_counts(data: &DataView) -> String {
    let mut counts = Vec::new();
    for split in &data.splits {
        counts.push(plural(split.stats.rows_kept(), &format!("{} row", split.name)));
    }
    counts.join(", ")
}

/// How to start the run, the progress of whatever the worker is doing, and what to do next.
fn advice_lines(painter: &Painter, state: &State, width: u16) -> Vec<Spans> {
    let how_to_start = if state.worker.launching.is_some() {
        vec![painter.span(Role::Accent, "Training starts as soon as the model has loaded.")]
    } else {
        painter.wrap_with_keys(Role::Title, "Press `t` to train.", width).concat()
    };
    let progress = match state.current_progress() {
        Some(progress) => progress_line(painter, progress, 20),
        None => Vec::new(),
    };
    let mut lines = vec![how_to_start, progress];

    let file = state.experiment.train_file().map(text::display_path).unwrap_or_default();
    // A backtick would begin the name of a key to press.
    let file = file.replace('`', "'");
    let advice =
        format!("Then press `2` to try the adapter while it learns.\nEdits to {file} are read as you save them.");
    lines.extend(painter.wrap_with_keys(Role::Quiet, &advice, width));
    lines
}
