//! Draws the Train view before there is any run: the model, the adapter, the data and the number of steps.

use ratatui::layout::Rect;

use super::{
    chrome,
    layout::{NO_TRAIN_FILE, waiting},
};
use crate::{
    config::{ObjectiveName, spelled},
    text::{self, figure, plural},
    tui::{
        state::State,
        theme::Role,
        widget::{Painter, below},
    },
};

pub fn draw(painter: &mut Painter, area: Rect, state: &State) {
    let inside = painter.pane(area, "Train", Vec::new());
    if state.experiment.file().is_none() {
        return painter.placeholder(inside, NO_TRAIN_FILE);
    }
    let worker = &state.worker;
    let config = &state.config().train;
    let (Some(model), Some(planned), Some(data)) = (&worker.model, &worker.planned, &worker.data) else {
        return waiting(painter, inside, state, "model and its data");
    };
    let rows: Vec<_> =
        data.splits.iter().map(|split| plural(split.stats.rows, &format!("{} row", split.name))).collect();
    let adapter = (!planned.targets.is_empty()).then(|| {
        format!(
            "a {} adapter of {} parameters, on {}",
            planned.method,
            text::count(planned.parameters),
            plural(planned.targets.len(), "module")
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
    facts.extend(config.init_adapter.as_ref().map(|path| ("starts as", text::display_path(path.as_ref()))));
    facts.extend((config.objective != ObjectiveName::Sft).then(|| ("objective", spelled(config.objective))));
    facts.extend(data.splits[0].samples.first().map(|sample| ("a prompt", sample.input.clone())));
    let mut lines: Vec<_> = facts
        .into_iter()
        .map(|(label, fact)| {
            vec![painter.span(Role::Quiet, format_args!("{label:<10}")), painter.span(Role::Text, fact)]
        })
        .collect();
    lines.extend(
        data.warnings
            .iter()
            .take(3)
            .map(|warning| vec![painter.span(Role::Warning, format_args!("{:<10}{warning}", "note"))]),
    );
    let width = inside.width.min(70);
    let call = match state.current_progress() {
        _ if worker.launching.is_some() => {
            vec![painter.span(Role::Accent, "Training starts as soon as the model has loaded.")]
        }
        _ => painter.wrap_with_keys(Role::Title, "Press `t` to train.", width).concat(),
    };
    lines.extend([
        Vec::new(),
        call,
        state.current_progress().map(|busy| chrome::transfer(painter, busy, 20)).unwrap_or_default(),
    ]);
    let file = state.experiment.file().map(text::display_path).unwrap_or_default().replace('`', "'");
    let advice =
        format!("Then press `2` to try the adapter while it learns.\nEdits to {file} are read as you save them.");
    lines.extend(painter.wrap_with_keys(Role::Quiet, &advice, width));
    let card = below(inside, usize::from(inside.height).saturating_sub(lines.len()) / 2);
    painter.lines(Rect { x: card.x + (card.width - width) / 2, width, ..card }, lines);
}
