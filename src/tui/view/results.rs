//! Draws the Results view: the metrics of two models on a set, the set's rows, and the selected row in full.

use ratatui::{
    layout::{Constraint::*, Layout, Rect},
    text::Span,
};

use super::{
    layout::{columns, labelled_texts, marked_words, waiting},
    metrics::{TABLE_WIDTH, confusion_lines, figure_lines},
};
use crate::{
    engine::protocol::{ResultsPage, Scored},
    eval::{Measure, Order, ResultRow, RowFilter},
    text::{figure, plural, quote},
    tui::{
        state::State,
        theme::Role,
        widget::{Painter, below, row},
    },
};

pub fn draw(painter: &mut Painter, area: Rect, state: &State) {
    let models = &state.results.comparison.models;
    let Some(page) = state.results_page().filter(|_| state.worker.ready) else {
        let inside = painter.pane(area, "Results", Vec::new());
        return waiting(painter, inside, state, "model and its data");
    };
    let title = format!("{} against {}", models[0].name(), models[1].name());
    if let Some(failure) = &page.failure {
        let inside = painter.pane(area, &title, set_names(painter, page, area.width));
        let keys = painter.wrap_with_keys(
            Role::Quiet,
            "\nPress `[` or `]` for other rows, and `o` or `b` for other models.",
            inside.width,
        );
        return painter.lines(inside, [painter.wrap_plain(Role::Warning, failure, inside.width), keys].concat());
    }
    let figures = figure_lines(painter, &page.summary.figures, models);
    let is_tall = area.height >= 30;
    let has_side = page.summary.confusion.is_some() && area.width >= TABLE_WIDTH + 44;
    let warnings = warnings(state, page);
    let shown = if is_tall { if has_side { 8 } else { figures.len().clamp(5, 8) } } else { 5 };
    let top_height = if state.results.shows_metrics { Fill(1) } else { Length((shown + warnings.len() + 2) as u16) };
    let [top, lower] = Layout::vertical([top_height, Fill((!state.results.shows_metrics).into())]).areas(area);
    let progress = match page.summary.rows {
        done if done < page.total => format!("{done} of {} so far", plural(page.total, "row")),
        _ => plural(page.total, "row"),
    };
    let title = format!("{title}, {progress}");
    let room = area.width.saturating_sub(title.len() as u16 + 8);
    let inside = painter.pane(top, &title, set_names(painter, page, room));
    warnings.iter().enumerate().for_each(|(index, warning)| painter.text(row(inside, index), Role::Warning, warning));
    let inside = below(inside, warnings.len());
    let confusion = |painter: &Painter, width: u16| {
        page.summary
            .confusion
            .as_ref()
            .map(|confusion| confusion_lines(painter, confusion, width.into()))
            .unwrap_or_default()
    };
    if state.results.shows_metrics {
        let lines = [figures, vec![Vec::new()], confusion(painter, inside.width)].concat();
        let hidden = lines.len().saturating_sub(inside.height.into());
        return painter.lines(inside, lines.into_iter().skip(state.results.metrics_scroll.min(hidden)));
    }
    let [left, right] = columns(inside, [if has_side { TABLE_WIDTH + 2 } else { 0 }, 0]);
    painter.lines(left, figures);
    painter.lines(right, confusion(painter, right.width));
    let [list, detail] = Layout::vertical([Fill(1), Length(if is_tall { 10 } else { 6 })]).areas(lower);
    rows(painter, list, state, page);
    selected_row(painter, detail, state.result_row(state.list().cursor), models);
}

/// What the user must know to trust the figures.
fn warnings(state: &State, page: &ResultsPage) -> Vec<String> {
    let (mix, is_of_mix) = (&state.mixer_state.mix, state.results.comparison.models[0] == Scored::Mix);
    let is_training = |path: &String| state.active_run().is_some_and(|run| run.folder == std::path::Path::new(path));
    let own = match mix
        .adapters
        .values()
        .filter(|entry| mix.is_applied(entry))
        .map(|entry| &entry.path)
        .collect::<Vec<_>>()
    {
        paths if paths.is_empty() => Some("The mix has no adapter, so it is the base model. Press t to train one."),
        paths => paths
            .into_iter()
            .any(is_training)
            .then_some("The run is still training, so this is its best saved checkpoint."),
    };
    own.filter(|_| is_of_mix).map(String::from).into_iter().chain(page.warnings.clone()).take(2).collect()
}

/// The names of the splits and sets with the shown one marked, or only that one if they are wider than `room`.
fn set_names(painter: &Painter, page: &ResultsPage, room: u16) -> Vec<Span<'static>> {
    let fits = page.sets.iter().map(|name| name.len() + 2).sum::<usize>() <= room.into();
    let name = |name: &String| match *name == page.set {
        true => Some(painter.span(Role::Selection, format_args!("[{name}]"))),
        false => fits.then(|| painter.span(Role::Quiet, format_args!(" {name} "))),
    };
    page.sets.iter().filter_map(name).collect()
}

fn loss_text(loss: Option<f64>) -> String {
    loss.map_or("…".into(), figure)
}

fn rows(painter: &mut Painter, area: Rect, state: &State, page: &ResultsPage) {
    let listing = &page.request.listing;
    let has_pairs = page.summary.figures.iter().any(|figure| figure.measure == Measure::PairAccuracy);
    let which = match listing.filter {
        RowFilter::All => plural(page.listed, "row"),
        RowFilter::Wrong if has_pairs => plural(page.listed, "pair") + " ranked wrongly",
        RowFilter::Wrong => plural(page.listed, "wrong row"),
        RowFilter::Worse => plural(page.listed, "row") + " that got worse",
    };
    let order = match listing.order {
        Order::File => "in the file's order",
        Order::Loss => "highest loss first",
        Order::Change => "largest rise in loss first",
    };
    let search = Some(&listing.search).filter(|text| !text.is_empty()).map(|text| format!(" with {}", quote(text)));
    let title = which + &search.unwrap_or_default();
    let inside = painter.pane(area, &title, vec![painter.span(Role::Quiet, order)]);
    if page.listed == 0 {
        return painter.placeholder(inside, "No row so far is one of those.\nPress `f` or `/` to change the list.");
    }
    let text_width = inside.width.saturating_sub(28) / if inside.width >= 110 { 3 } else { 2 };
    let widths = [6, 1, 0, if inside.width >= 110 { text_width } else { 0 }, text_width, 7, 7];
    let other = state.results.comparison.models[1].name();
    for (column, heading) in
        columns(inside, widths).into_iter().zip(["line", "", "prompt", "reference", "reply", "loss", other])
    {
        painter.text(column, Role::Quiet, heading);
    }
    painter.list(below(inside, 1), state.list(), page.listed, |painter, place, area| {
        let [line, mark, input, reference, reply, loss, other_loss] = columns(area, widths);
        let Some(own) = state.result_row(place) else { return painter.text(line, Role::Quiet, "…") };
        let is_wrong = own.are_right[0] == Some(false);
        painter.text(line, Role::Quiet, own.line);
        painter.text(mark, Role::Error, if is_wrong { "✗" } else { "" });
        painter.text(input, Role::Text, &own.input);
        painter.text(reference, Role::Text, &own.reference);
        painter.text(
            reply,
            if is_wrong { Role::Warning } else { Role::Text },
            own.replies[0].as_deref().unwrap_or("…"),
        );
        painter.text(loss, Role::Text, loss_text(own.losses[0]));
        painter.text(other_loss, Role::Quiet, loss_text(own.losses[1]));
    });
}

fn selected_row(painter: &mut Painter, area: Rect, row: Option<&ResultRow>, models: &[Scored; 2]) {
    let Some(row) = row else {
        painter.pane(area, "Row", Vec::new());
        return;
    };
    let title = format!("{}, line {}", crate::files::file_name(&row.file), row.line);
    let legend = vec![painter.span(Role::Different, "marked"), painter.span(Role::Quiet, " words differ")];
    let inside = painter.pane(area, &title, legend);
    let reply = |side: usize, role| match &row.replies[side] {
        Some(reply) => marked_words(painter, reply, Some(&row.reference), role),
        None => vec![painter.span(Role::Quiet, "…")],
    };
    if let Some((rejected, loss)) = &row.rejected {
        let side = |text, other, loss| {
            [
                vec![painter.span(Role::Quiet, format_args!("loss {}  ", loss_text(loss)))],
                marked_words(painter, text, Some(other), Role::Text),
            ]
            .concat()
        };
        let parts = vec![
            ("prompt", vec![painter.span(Role::Text, &row.input)]),
            ("chosen", side(&row.reference, rejected, row.losses[0])),
            ("rejected", side(rejected, &row.reference, *loss)),
            (models[0].name(), reply(0, Role::Quiet)),
        ];
        return labelled_texts(painter, inside, parts);
    }
    let parts = vec![
        ("prompt", vec![painter.span(Role::Text, &row.input)]),
        ("reference", marked_words(painter, &row.reference, row.replies[0].as_deref(), Role::Text)),
        (models[0].name(), reply(0, Role::Text)),
        (models[1].name(), reply(1, Role::Quiet)),
    ];
    labelled_texts(painter, inside, parts);
}
