//! Draws the Mixer's grid, which takes the whole view: a few prompts, each with a reply in every column.
//!
//! The columns are five scales of the selected slider. Before a slider is made from words, they are the base model with
//! each of its sentences and with none.

use ratatui::layout::{Constraint::Fill, Layout, Rect};

use super::{
    layout::waiting,
    reply::{ReplyStyle, streamed_spans},
};
use crate::{
    config::SliderSentences,
    engine::protocol::{Grid, GridCell, GridRow, Phase},
    tui::{
        rows,
        state::State,
        theme::Role,
        widget::{Painter, Spans, below, row, text::wrap},
    },
};

/// The sliders get one line of this many, and at least one.
const LINES_FOR_EACH_SLIDER: u16 = 10;

/// Draws all but the sliders, and returns the area that is kept for them.
pub fn draw(painter: &mut Painter, area: Rect, state: &State) -> Rect {
    let tried = state.tried_sentences();
    let inside = if tried.is_some() {
        let keys = painter.with_keys(Role::Quiet, "a slider copies this, bad habits too");
        painter.pane(area, "The base model with your sentences", keys)
    } else {
        painter.pane(
            area,
            "Replies at five scales",
            painter.with_keys(Role::Quiet, "`↑↓` slider  `i` your prompt  `v` back"),
        )
    };

    let slider_count = if tried.is_some() { 0 } else { rows::count(state) };
    let slider_lines = usize::from(inside.height / LINES_FOR_EACH_SLIDER).max(1).min(slider_count);
    let mut rest = below(inside, slider_lines);

    let selected = state.mixer_state.slider.as_ref().and_then(|slider| state.sentences_of(&slider.adapter));
    if let Some(sentences) = tried.or(selected) {
        let lines = sentence_lines(painter, sentences);
        let line_count = lines.len();
        painter.lines(rest, lines);
        rest = below(rest, line_count);
    }

    replies(painter, rest, state);
    Rect { height: inside.height.min(slider_lines as u16), ..inside }
}

/// A line for each end of a slider from words: its scale and its sentence.
pub fn sentence_lines(painter: &Painter, sentences: &SliderSentences) -> Vec<Spans> {
    let line =
        |scale: &str, sentence: &str| vec![painter.span(Role::Accent, scale), painter.span(Role::Text, sentence)];

    let mut lines = Vec::new();
    if let Some(less) = &sentences.less {
        lines.push(line("at -1  ", less));
    }
    lines.push(line("at  1  ", &sentences.more));
    lines
}

/// Why there is no grid to show, if that is not just for lack of time.
fn obstacle(state: &State) -> Option<String> {
    let is_training = state.active_run().is_some_and(|run| run.phase != Phase::Paused);
    if is_training || state.worker.launching.is_some() {
        return Some(
            "The grid is computed when the run has ended.\nPress `p` to pause it and see the grid now.".into(),
        );
    }
    if state.tried_sentences().is_some() {
        return None;
    }

    let mix = &state.mixer_state.mix;
    let Some(slider) = &state.mixer_state.slider else {
        return Some(
            "There is no slider yet.\nPress `n` to make one from a sentence, or `o` to add an adapter.".into(),
        );
    };
    if mix.adapters.get(&slider.adapter).is_some_and(|entry| !mix.is_applied(entry)) {
        return Some(
            "This adapter is turned off, so its scale changes nothing.\nPress `m` or `s` to turn it on.".into(),
        );
    }
    None
}

/// Draws the columns' headings and the rows, or says why there are none.
fn replies(painter: &mut Painter, area: Rect, state: &State) {
    if let Some(text) = obstacle(state) {
        painter.placeholder(area, &text);
        return;
    }
    let grid = &state.worker.grid;
    if !state.worker.ready {
        waiting(painter, area, state, "model");
        return;
    }
    if Some(grid.state_hash) != state.mixer_state.grid_hash() {
        painter.placeholder(area, "computing…");
        return;
    }
    if let Some(failure) = &grid.failure {
        painter.paragraph(below(area, 1), Role::Warning, failure);
        return;
    }

    headings(painter, row(area, 0), grid, state.tried_sentences().is_some());
    let longest = grid.rows.iter().flat_map(|row| &row.cells).map(|cell| cell.tokens).max().unwrap_or(0);
    let bands = Layout::vertical(vec![Fill(1); grid.rows.len()]).split(below(area, 1));
    for (band, grid_row) in bands.iter().zip(&grid.rows) {
        prompt_with_replies(painter, *band, state, grid_row, longest);
    }

    // The legend is written over the pane's bottom border.
    let bottom_edge = Rect { y: area.bottom(), height: area.height.min(1), ..area };
    let legend = format!(" lengths in tokens  `[]` prompts {}/{} ", grid.page + 1, grid.pages);
    painter.right_aligned(bottom_edge, painter.on_border(painter.with_keys(Role::Quiet, &legend)));
}

/// Splits an area into columns of one width, with a gap between them.
fn equal_columns(area: Rect, count: usize) -> Vec<Rect> {
    let gap = if area.width >= 100 { 3 } else { 2 };
    Layout::horizontal(vec![Fill(1); count]).spacing(gap).split(area).to_vec()
}

/// Draws each column's scale, or which sentence it has, and the mean length of its replies once they have ended.
fn headings(painter: &mut Painter, line: Rect, grid: &Grid, are_sentences: bool) {
    /// The width of the longest heading of a scale, `-0.5 mean ≥160`.
    const MIN_WIDTH_FOR_MEAN: u16 = 15;

    for (index, (area, &scale)) in equal_columns(line, grid.scales.len()).into_iter().zip(&grid.scales).enumerate() {
        let name = if !are_sentences {
            scale.to_string()
        } else if scale == 0.0 {
            "no sentence".into()
        } else {
            format!("sentence {scale}")
        };
        let mut spans = vec![painter.span(Role::Title, name)];

        let cells: Vec<_> = grid.rows.iter().filter_map(|row| row.cells.get(index)).collect();
        if !cells.is_empty() && cells.iter().all(|cell| cell.reply.done) {
            let tokens: usize = cells.iter().map(|cell| cell.tokens).sum();
            let mean = tokens as f64 / cells.len() as f64;
            let at_least = if cells.iter().any(|cell| cell.reply.is_cut) { "≥" } else { "" };
            let has_room_for_word = area.width >= MIN_WIDTH_FOR_MEAN;
            let word = if has_room_for_word { "mean" } else { "→" };
            spans.push(painter.span(Role::Quiet, format_args!(" {word} {at_least}{mean:.0}")));
        }
        painter.line(area, spans);
    }
}

/// Draws a prompt on a rule across the band, and under it each reply's length and then its text.
fn prompt_with_replies(painter: &mut Painter, band: Rect, state: &State, grid_row: &GridRow, longest: usize) {
    painter.text(band, Role::Border, "─".repeat(band.width.into()));
    painter.line(band, painter.on_border([painter.span(Role::Key, format_args!("{} ", grid_row.prompt))]));

    let columns = equal_columns(below(band, 1), grid_row.cells.len());
    for (area, cell) in columns.into_iter().zip(&grid_row.cells) {
        painter.line(area, length_line(painter, cell, longest, area.width));
        reply_text(painter, below(area, 1), state, cell);
    }
}

/// A reply's length, with a `≥` if it was cut off, and a bar that compares it with the `longest` in the grid.
fn length_line(painter: &Painter, cell: &GridCell, longest: usize, width: u16) -> Spans {
    const NUMBER_WIDTH: usize = 5;

    let at_least = if cell.reply.is_cut { "≥" } else { "" };
    let number = format!("{at_least}{}", cell.tokens);
    let room = usize::from(width).saturating_sub(NUMBER_WIDTH);
    let bar = "━".repeat((room * cell.tokens).div_ceil(longest.max(1)));

    let role = if cell.reply.done { Role::Accent } else { Role::Quiet };
    vec![painter.span(role, format_args!("{number:<NUMBER_WIDTH$}{bar}"))]
}

/// Draws as much of a reply as fits.
fn reply_text(painter: &mut Painter, area: Rect, state: &State, cell: &GridCell) {
    let spans = streamed_spans(painter, &cell.reply, ReplyStyle::new(state, Role::Text));
    let mut lines = wrap(spans, area.width.into());

    let height = usize::from(area.height);
    if lines.len() > height && height > 0 {
        // The last line takes as much of the next as there is room for, and ends in an ellipsis.
        let next = lines[height].clone();
        lines[height - 1].extend(next);
        lines[height - 1].push(painter.span(Role::Text, '…'));
    }
    painter.lines(area, lines);
}
