//! Draws the Results view: the metrics of two models on a set, the set's rows, and the selected row in full.

use std::path::Path;

use ratatui::layout::{
    Constraint::{Fill, Length},
    Layout, Rect,
};

use super::{
    layout::{Labelled, columns, headings, labelled_texts, loss_text, waiting},
    metrics::{TABLE_WIDTH, confusion_lines, figure_lines},
    reply::{ReplyStyle, answer_spans, reply_spans},
};
use crate::{
    data::ReplyParts,
    engine::protocol::{ResultsPage, Scored},
    eval::{Compared, Measure, Order, RejectedReply, ResultRow, RowFilter, Side},
    files::file_name,
    text::{plural, quote},
    tui::{
        state::State,
        theme::Role,
        widget::{Painter, Spans, below, row},
    },
};

const MAX_WARNINGS: usize = 2;

pub fn draw(painter: &mut Painter, area: Rect, state: &State) {
    let page = if state.worker.ready { state.results_page() } else { None };
    let Some(page) = page else {
        let inside = painter.pane(area, "Results", Vec::new());
        waiting(painter, inside, state, "model and its data");
        return;
    };

    if let Some(reason) = &page.failure {
        failure(painter, area, state, page, reason);
    } else if state.results.shows_metrics {
        all_metrics(painter, area, state, page);
    } else {
        metrics_and_rows(painter, area, state, page);
    }
}

fn comparison_title(state: &State) -> String {
    let Compared { judged, baseline } = &state.results.comparison.models;
    format!("{} against {}", judged.name(), baseline.name())
}

/// Draws why the models could not be scored.
fn failure(painter: &mut Painter, area: Rect, state: &State, page: &ResultsPage, reason: &str) {
    let inside = painter.pane(area, &comparison_title(state), set_names(painter, page, area.width));

    let advice = "\nPress `[` or `]` for other rows, and `o` or `b` for other models.";
    let mut lines = painter.wrap_plain(Role::Warning, reason, inside.width);
    lines.extend(painter.wrap_with_keys(Role::Quiet, advice, inside.width));
    painter.lines(inside, lines);
}

/// Draws every metric and the confusion table, in a pane that scrolls and fills the view.
fn all_metrics(painter: &mut Painter, area: Rect, state: &State, page: &ResultsPage) {
    let inside = metrics_pane(painter, area, state, page, &warnings(state, page));

    let mut lines = figure_lines(painter, &page.summary.figures, &state.results.comparison.models);
    lines.push(Vec::new());
    if let Some(confusion) = &page.summary.confusion {
        lines.extend(confusion_lines(painter, confusion, inside.width.into()));
    }
    let hidden = lines.len().saturating_sub(inside.height.into());
    painter.lines(inside, lines.into_iter().skip(state.results.metrics_scroll.min(hidden)));
}

/// Draws the first metrics, with the confusion table beside them if there is room, over the rows and the selected row.
fn metrics_and_rows(painter: &mut Painter, area: Rect, state: &State, page: &ResultsPage) {
    let models = &state.results.comparison.models;
    let figures = figure_lines(painter, &page.summary.figures, models);
    let warnings = warnings(state, page);
    let is_tall = area.height >= 30;
    // The confusion table is shown only if 44 cells are left beside the table of metrics.
    let has_room_beside_table = area.width >= TABLE_WIDTH + 44;
    let shows_confusion = page.summary.confusion.is_some() && has_room_beside_table;

    // The metrics get from 5 to 8 lines, their heading included, so that the rows keep their room. The pane also has
    // the warnings and two lines of border.
    let figures_height = if !is_tall {
        5
    } else if shows_confusion {
        8
    } else {
        figures.len().clamp(5, 8)
    };
    let top_height = (figures_height + warnings.len() + 2) as u16;
    let mut detail_height = if is_tall { 10 } else { 6 };
    if state.shows_reasoning {
        // The list gives up half its room for the unfolded reasoning.
        detail_height += area.height.saturating_sub(top_height + detail_height) / 2;
    }
    let [top, lower] = Layout::vertical([Length(top_height), Fill(1)]).areas(area);
    let [list_area, detail_area] = Layout::vertical([Fill(1), Length(detail_height)]).areas(lower);

    let inside = metrics_pane(painter, top, state, page, &warnings);
    // The first width of 0 takes the spare room, and a second one hides its column.
    let widths = if shows_confusion { [TABLE_WIDTH + 2, 0] } else { [0, 0] };
    let [left, right] = columns(inside, widths);
    painter.lines(left, figures);
    if let Some(confusion) = &page.summary.confusion {
        painter.lines(right, confusion_lines(painter, confusion, right.width.into()));
    }

    row_list(painter, list_area, state, page);
    selected_row(painter, detail_area, state);
}

/// Draws the frame of the metrics with the warnings at its top, and returns the area that is left inside.
fn metrics_pane(painter: &mut Painter, area: Rect, state: &State, page: &ResultsPage, warnings: &[String]) -> Rect {
    let done = page.summary.rows;
    let total = plural(page.total, "row");
    let progress = if done < page.total { format!("{done} of {total} so far") } else { total };
    let title = format!("{}, {progress}", comparison_title(state));
    // The corners of the border and the spaces around the title and the note are allowed 8 cells.
    let note_room = area.width.saturating_sub(title.len() as u16 + 8);
    let inside = painter.pane(area, &title, set_names(painter, page, note_room));

    for (index, warning) in warnings.iter().enumerate() {
        painter.text(row(inside, index), Role::Warning, warning);
    }
    below(inside, warnings.len())
}

/// What the user must know to trust the figures.
fn warnings(state: &State, page: &ResultsPage) -> Vec<String> {
    let mut warnings = Vec::new();
    if state.results.comparison.models.judged == Scored::Mix
        && let Some(warning) = mix_warning(state)
    {
        warnings.push(warning.to_owned());
    }
    warnings.extend(page.warnings.iter().cloned());
    warnings.truncate(MAX_WARNINGS);

    let Compared { judged, baseline } = page.summary.cuts;
    if judged.replies + baseline.replies > 0 {
        let names = state.results.comparison.models.map(Scored::name);
        warnings.push(format!(
            "Replies cut at their limit: {baseline} of {}, {judged} of {}. Lengths stop there.",
            names.baseline, names.judged
        ));
    }
    warnings
}

fn mix_warning(state: &State) -> Option<&'static str> {
    let mix = &state.mixer_state.mix;
    let applied: Vec<_> = mix.adapters.values().filter(|entry| mix.is_applied(entry)).collect();
    if applied.is_empty() {
        return Some("The mix has no adapter, so it is the base model. Press t to train one.");
    }

    let run = state.active_run()?;
    let is_training = applied.iter().any(|entry| run.folder == Path::new(&entry.path));
    is_training.then_some("The run is still training, so this is its best saved checkpoint.")
}

/// The names of the splits and sets with the shown one marked, or only that one if they are wider than `room`.
fn set_names(painter: &Painter, page: &ResultsPage, room: u16) -> Spans {
    let width_of_all: usize = page.sets.iter().map(|name| name.len() + 2).sum();
    let all_fit = width_of_all <= room.into();

    let mut names = Vec::new();
    for name in &page.sets {
        if *name == page.set {
            names.push(painter.span(Role::Selection, format_args!("[{name}]")));
        } else if all_fit {
            names.push(painter.span(Role::Quiet, format_args!(" {name} ")));
        }
    }
    names
}

fn row_list(painter: &mut Painter, area: Rect, state: &State, page: &ResultsPage) {
    let order = match page.request.listing.order {
        Order::File => "in the file's order",
        Order::Loss => "highest loss first",
        Order::Change => "largest rise in loss first",
    };
    let inside = painter.pane(area, &list_title(page), vec![painter.span(Role::Quiet, order)]);
    if page.listed == 0 {
        painter.placeholder(inside, "No row so far is one of those.\nPress `f` or `/` to change the list.");
        return;
    }

    let shows_reference = inside.width >= 110;
    let text_columns = if shows_reference { 3 } else { 2 };
    // The line number, the mark, the two losses and the gaps take about 28 cells, and the texts share the rest.
    let text_width = inside.width.saturating_sub(28) / text_columns;
    let reference_width = if shows_reference { text_width } else { 0 };
    // The prompt's 0 takes the spare room. A later 0, as the reference's may be, hides its column.
    let widths = [6, 1, 0, reference_width, text_width, 7, 7];
    let baseline_name = state.results.comparison.models.baseline.name();
    headings(painter, inside, widths, ["line", "", "prompt", "reference", "reply", "loss", baseline_name]);

    painter.list(below(inside, 1), state.list(), page.listed, |painter, place, line| {
        result_row(painter, columns(line, widths), state, place);
    });
}

/// Says how many rows are listed, and which.
fn list_title(page: &ResultsPage) -> String {
    let listing = &page.request.listing;
    let has_pairs = page.summary.figures.iter().any(|figure| figure.measure == Measure::PairAccuracy);
    let mut title = match listing.filter {
        RowFilter::All => plural(page.listed, "row"),
        RowFilter::Wrong if has_pairs => plural(page.listed, "pair") + " ranked wrongly",
        RowFilter::Wrong => plural(page.listed, "wrong row"),
        RowFilter::Worse => plural(page.listed, "row") + " that got worse",
    };
    if !listing.search.is_empty() {
        title += &format!(" with {}", quote(&listing.search));
    }
    title
}

/// Draws one row of the list, or an ellipsis if the worker has not sent it yet.
fn result_row(painter: &mut Painter, cells: [Rect; 7], state: &State, place: usize) {
    let [line_cell, mark_cell, input_cell, reference_cell, reply_cell, loss_cell, baseline_loss_cell] = cells;
    let Some(row) = state.result_row(place) else {
        painter.text(line_cell, Role::Quiet, "…");
        return;
    };
    let is_wrong = row.are_right.judged == Some(false);
    let reply_role = if is_wrong { Role::Warning } else { Role::Text };

    painter.text(line_cell, Role::Quiet, row.line);
    if is_wrong {
        painter.text(mark_cell, Role::Error, "✗");
    }
    painter.text(input_cell, Role::Text, &row.input);
    painter.line(reference_cell, answer_spans(painter, &row.reference, ReplyStyle::new(state, Role::Text)));
    match &row.replies.judged {
        Some(reply) => {
            painter.line(reply_cell, answer_spans(painter, &reply.parts, ReplyStyle::new(state, reply_role)));
        }
        None => painter.text(reply_cell, reply_role, "…"),
    }
    painter.text(loss_cell, Role::Text, loss_text(row.losses.judged));
    painter.text(baseline_loss_cell, Role::Quiet, loss_text(row.losses.baseline));
}

fn selected_row(painter: &mut Painter, area: Rect, state: &State) {
    let Some(row) = state.result_row(state.list().cursor) else {
        painter.pane(area, "Row", Vec::new());
        return;
    };
    let mut title = format!("{}, line {}", file_name(&row.file), row.line);
    if row.turn_count > 1 {
        title += &format!(", reply {} of {}", row.turn + 1, row.turn_count);
    }
    let legend = vec![painter.span(Role::Different, "marked"), painter.span(Role::Quiet, " words differ")];
    let inside = painter.pane(area, &title, legend);

    let models = &state.results.comparison.models;
    let plain = ReplyStyle::new(state, Role::Text);
    let quiet = ReplyStyle::new(state, Role::Quiet);
    let mut parts = vec![Labelled { label: "prompt", text: vec![painter.span(Role::Text, &row.input)] }];
    if let Some(RejectedReply { parts: rejected, loss: rejected_loss }) = &row.rejected {
        let chosen = &row.reference;
        parts.extend([
            Labelled { label: "chosen", text: side_of_pair(painter, chosen, rejected, row.losses.judged, plain) },
            Labelled { label: "rejected", text: side_of_pair(painter, rejected, chosen, *rejected_loss, plain) },
            Labelled { label: models.judged.name(), text: reply(painter, row, Side::Judged, quiet) },
        ]);
    } else {
        let compared_with = row.replies.judged.as_ref().map(|reply| &reply.parts);
        let reference = reply_spans(painter, &row.reference, ReplyStyle { compared_with, ..plain });
        parts.extend([
            Labelled { label: "reference", text: reference },
            Labelled { label: models.judged.name(), text: reply(painter, row, Side::Judged, plain) },
            Labelled { label: models.baseline.name(), text: reply(painter, row, Side::Baseline, quiet) },
        ]);
    }
    labelled_texts(painter, inside, parts);
}

/// A model's reply after any reward, with the words and calls that the reference lacks marked.
fn reply(painter: &Painter, row: &ResultRow, side: Side, style: ReplyStyle) -> Spans {
    let Some(reply) = &row.replies[side] else {
        return vec![painter.span(Role::Quiet, "…")];
    };

    let mut spans = Vec::new();
    if let Some(reward) = row.rewards[side] {
        spans.push(painter.span(Role::Quiet, format_args!("reward {}  ", Measure::Reward.format(reward))));
    }
    spans.extend(reply_spans(painter, &reply.parts, ReplyStyle { compared_with: Some(&row.reference), ..style }));
    if reply.is_cut {
        spans.push(painter.span(Role::Quiet, " (cut)"));
    }
    spans
}

/// The loss and the text of one side of a preference pair, with the words that the other side lacks marked.
fn side_of_pair(
    painter: &Painter,
    side: &ReplyParts,
    other_side: &ReplyParts,
    loss: Option<f64>,
    style: ReplyStyle,
) -> Spans {
    let mut spans = vec![painter.span(Role::Quiet, format_args!("loss {}  ", loss_text(loss)))];
    spans.extend(reply_spans(painter, side, ReplyStyle { compared_with: Some(other_side), ..style }));
    spans
}
