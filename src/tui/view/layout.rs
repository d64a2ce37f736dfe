//! The pieces of layout that several views share: columns, labelled texts and placeholders.

use ratatui::{layout::Rect, text::Span};
use similar::{ChangeTag, TextDiff};

use crate::tui::{
    state::State,
    theme::Role,
    widget::{Painter, row, text::wrap},
};

/// The least width of the labels beside texts.
const LABEL_WIDTH: u16 = 7;

/// Tables grow no wider than this, so that the eye can follow a row.
pub const MAX_TABLE_WIDTH: u16 = 124;

/// Draws the placeholder of a view whose content, named by `what`, has not come from the worker yet.
pub fn waiting(painter: &mut Painter, area: Rect, state: &State, what: &str) {
    let text = match state.problem() {
        Some(_) => format!("The {what} cannot be read, because of an error.\nPress `7` to see it."),
        None => format!("Reading the {what}…"),
    };
    painter.placeholder(area, &text);
}

/// Splits an area into columns of these widths, one cell apart. The first whose width is 0 takes the spare room, and
/// any later one of width 0 is hidden.
pub fn columns<const N: usize>(area: Rect, widths: [u16; N]) -> [Rect; N] {
    let taken: u16 = widths.iter().map(|width| width + u16::from(*width > 0)).sum();
    let mut x = area.x;
    let mut spare = area.width.saturating_sub(taken);
    widths.map(|width| {
        let width = if width == 0 { std::mem::take(&mut spare) } else { width };
        let column = Rect { x, width, ..area }.intersection(area);
        x += width + u16::from(width > 0);
        column
    })
}

/// Draws wrapped texts under one another, each after its label. The longest are cut short until all fit.
pub fn labelled_texts(painter: &mut Painter, area: Rect, parts: Vec<(&str, Vec<Span<'static>>)>) {
    let label = parts.iter().map(|(label, _)| label.len().min(16) as u16 + 1).fold(LABEL_WIDTH, u16::max);
    let height = usize::from(area.height);
    let width = usize::from(area.width.saturating_sub(label));
    let wrapped: Vec<_> = parts.into_iter().map(|(label, spans)| (label, wrap(spans, width))).collect();
    let total = |most: usize| wrapped.iter().map(|(_, lines)| lines.len().min(most)).sum::<usize>();
    let most = (1..=height).take_while(|&most| total(most) <= height).last().unwrap_or(1);
    let gap = usize::from(total(most) + wrapped.len() - 1 <= height && height >= 9);
    let mut at = 0;
    for (name, lines) in wrapped {
        painter.text(Rect { width: label.min(area.width), ..row(area, at) }, Role::Quiet, name);
        for (index, line) in lines.iter().enumerate().take(most) {
            let line = line
                .iter()
                .cloned()
                .chain((index + 1 == most && lines.len() > most).then(|| painter.span(Role::Quiet, '…')));
            painter.line(Rect { x: area.x + label, width: width as u16, ..row(area, at) }, line);
            at += 1;
        }
        at += gap;
    }
}

/// The words of `text`, with those that `other` lacks marked.
pub fn marked_words(painter: &Painter, text: &str, other: Option<&str>, role: Role) -> Vec<Span<'static>> {
    let words = TextDiff::from_words(other.unwrap_or(text).trim(), text.trim());
    let own = words.iter_all_changes().filter(|change| change.tag() != ChangeTag::Delete);
    own.map(|change| {
        painter.span(if change.tag() == ChangeTag::Insert { Role::Different } else { role }, change.value())
    })
    .collect()
}

/// The note on a pane's edge that shows what the view's list is being searched for.
pub fn search_note(painter: &Painter, state: &State) -> Vec<Span<'static>> {
    let search = &state.list().filter;
    (!search.is_empty()).then(|| painter.span(Role::Accent, format_args!("/{search}"))).into_iter().collect()
}

/// The placeholder of a list in which the search has found nothing.
pub const NO_MATCH: &str = "Nothing matches the search.\nPress `esc` to clear it.";

/// The placeholder of a view that needs a train file, where there is none.
pub const NO_TRAIN_FILE: &str = "There is no train.yaml, so there is nothing to train.\n\
    Press `2` to try adapters, or quit and run `loradeck init`.";
