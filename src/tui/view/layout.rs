//! The pieces of layout that several views share: columns, labelled texts and placeholders.

use ratatui::layout::Rect;
use similar::{Algorithm, DiffTag, capture_diff_slices};

use crate::{
    text::figure,
    tui::{
        state::State,
        theme::Role,
        widget::{Painter, Spans, row, text::wrap},
    },
};

/// The least width of the labels beside texts.
const MIN_LABEL_WIDTH: u16 = 7;
/// A longer label does not widen their column.
const MAX_LABEL_CHARS: usize = 16;
/// The least height of an area in which texts may have empty lines between them.
const MIN_HEIGHT_FOR_GAPS: usize = 9;

/// Tables grow no wider than this, so that the eye can follow a row.
const MAX_TABLE_WIDTH: u16 = 124;

/// The placeholder of a list in which the search has found nothing.
pub const NO_MATCH: &str = "Nothing matches the search.\nPress `esc` to clear it.";

/// The placeholder of a view that needs a train file, where there is none.
pub const NO_TRAIN_FILE: &str = "There is no train.yaml, so there is nothing to train.\n\
    Press `2` to try adapters, or quit and run `loradeck init`.";

/// Draws the placeholder of a view whose content, named by `what`, has not come from the worker yet.
pub fn waiting(painter: &mut Painter, area: Rect, state: &State, what: &str) {
    let text = match state.problem() {
        Some(_) => format!("The {what} cannot be read, because of an error.\nPress `7` to see it."),
        None => format!("Reading the {what}…"),
    };
    painter.placeholder(area, &text);
}

/// A loss, or an ellipsis until it has been computed.
pub fn loss_text(loss: Option<f64>) -> String {
    loss.map_or("…".into(), figure)
}

/// The left part of an area, as wide as a table may be.
pub fn table_area(area: Rect) -> Rect {
    Rect { width: area.width.min(MAX_TABLE_WIDTH), ..area }
}

/// Splits an area into columns of these widths, one cell apart. The first whose width is 0 takes the spare room, and
/// any later one of width 0 is hidden.
pub fn columns<const N: usize>(area: Rect, mut widths: [u16; N]) -> [Rect; N] {
    let taken: u16 = widths.into_iter().map(with_gap).sum();
    if let Some(flexible) = widths.iter_mut().find(|width| **width == 0) {
        *flexible = area.width.saturating_sub(taken);
    }

    let mut columns = [Rect::ZERO; N];
    let mut x = area.x;
    for (column, width) in columns.iter_mut().zip(widths) {
        *column = Rect { x, width, ..area }.intersection(area);
        x += with_gap(width);
    }
    columns
}

/// The cells that a column takes with the gap after it. A hidden column has no gap.
fn with_gap(width: u16) -> u16 {
    if width > 0 { width + 1 } else { 0 }
}

/// Draws the headings of [`columns`] on the first line of an area.
pub fn headings<const N: usize>(painter: &mut Painter, area: Rect, widths: [u16; N], headings: [&str; N]) {
    for (column, heading) in columns(area, widths).into_iter().zip(headings) {
        painter.text(column, Role::Quiet, heading);
    }
}

/// A text with the label that is shown at its left.
pub struct Labelled<'a> {
    pub label: &'a str,
    pub text: Spans,
}

/// Draws wrapped texts under one another, each after its label. The longest are cut short until all fit.
pub fn labelled_texts(painter: &mut Painter, area: Rect, parts: Vec<Labelled>) {
    let longest_label = parts.iter().map(|part| part.label.len()).max().unwrap_or(0);
    let label_width = (longest_label.min(MAX_LABEL_CHARS) as u16 + 1).max(MIN_LABEL_WIDTH);
    let label_column = Rect { width: label_width.min(area.width), ..area };
    let text_column = Rect { x: area.x + label_width, width: area.width.saturating_sub(label_width), ..area };
    let height = usize::from(area.height);

    let labels: Vec<_> = parts.iter().map(|part| part.label).collect();
    let texts: Vec<_> = parts.into_iter().map(|part| wrap(part.text, text_column.width.into())).collect();

    // Each text may have as many lines as lets them all fit, and one at least.
    let mut max_lines = 1;
    while max_lines < height && total_lines(&texts, max_lines + 1) <= height {
        max_lines += 1;
    }
    let height_with_gaps = total_lines(&texts, max_lines) + texts.len() - 1;
    let has_gaps = height_with_gaps <= height && height >= MIN_HEIGHT_FOR_GAPS;

    let mut next_line = 0;
    for (label, mut lines) in labels.into_iter().zip(texts) {
        if lines.len() > max_lines {
            lines.truncate(max_lines);
            lines[max_lines - 1].push(painter.span(Role::Quiet, '…'));
        }

        painter.text(row(label_column, next_line), Role::Quiet, label);
        for line in lines {
            painter.line(row(text_column, next_line), line);
            next_line += 1;
        }
        if has_gaps {
            next_line += 1;
        }
    }
}

/// The lines that wrapped texts take if each is cut to `max_lines`.
fn total_lines(texts: &[Vec<Spans>], max_lines: usize) -> usize {
    texts.iter().map(|lines| lines.len().min(max_lines)).sum()
}

/// The words of `text`, with those that `other` lacks marked. With no `other`, none is marked.
pub fn marked_words(painter: &Painter, text: &str, other: Option<&str>, role: Role) -> Spans {
    let mut rest = text.trim();
    let mut spans = Vec::new();
    for (word, is_shared) in compare_words(text, other.unwrap_or(text)) {
        let (space, after_word) = rest.split_once(word).unwrap_or_default();
        spans.push(painter.span(role, space));
        spans.push(painter.span(if is_shared { role } else { Role::Different }, word));
        rest = after_word;
    }
    spans
}

/// Each word of `text`, and whether `other` has it in the same order. The spaces are left out of the comparison, since
/// they would match each other in place of the words.
fn compare_words<'a>(text: &'a str, other: &str) -> Vec<(&'a str, bool)> {
    let words: Vec<_> = text.split_whitespace().collect();
    let other_words: Vec<_> = other.split_whitespace().collect();

    let mut compared = Vec::new();
    for operation in capture_diff_slices(Algorithm::Myers, &other_words, &words) {
        let is_shared = operation.tag() == DiffTag::Equal;
        for &word in &words[operation.new_range()] {
            compared.push((word, is_shared));
        }
    }
    compared
}

/// The note on a pane's edge that shows what the view's list is being searched for.
pub fn search_note(painter: &Painter, state: &State) -> Spans {
    let search = &state.list().filter;
    if search.is_empty() {
        return Vec::new();
    }
    vec![painter.span(Role::Accent, format_args!("/{search}"))]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_word_that_both_texts_have_is_shared_wherever_it_stands() {
        let mut compared = compare_words("one two three four cells five", "cells six seven eight nine ten");
        compared.retain(|(_, is_shared)| *is_shared);
        assert_eq!(compared, [("cells", true)]);
    }
}
