//! Lays out the Results view's figures as lines: the table of metrics, and for labels the confusion table.

use std::cmp::Reverse;

use ratatui::text::Span;
use unicode_width::UnicodeWidthStr;

use crate::{
    engine::protocol::Scored,
    eval::{Compared, Confusion, Figure, FigureCells},
    text::clip,
    tui::{
        theme::Role,
        widget::{Painter, Spans, text},
    },
};

/// The width of a line of the table of metrics.
pub const TABLE_WIDTH: u16 = 76;

/// The widths of that table's columns, from left to right.
const COLUMN_WIDTHS: [usize; 6] = [15, 11, 11, 11, 19, 8];

/// The heading in the confusion table's corner.
const CORNER: &str = "↓reference reply→";

#[derive(Clone, Copy)]
enum Align {
    Left,
    Right,
}

/// Text that is cut or padded to this width.
fn cell(painter: &Painter, role: Role, content: impl ToString, width: usize, align: Align) -> Spans {
    let mut spans = text::fit(vec![painter.span(role, content)], width);
    let padding = Span::raw(" ".repeat(width.saturating_sub(text::width(&spans))));
    match align {
        Align::Left => spans.push(padding),
        Align::Right => spans.insert(0, padding),
    }
    spans
}

/// A heading, and a line for each figure.
pub fn figure_lines(painter: &Painter, figures: &[Figure], models: &Compared<Scored>) -> Vec<Spans> {
    let Compared { judged, baseline } = models;
    let headings = ["", baseline.name(), judged.name(), "difference", "95% interval", ""];
    let mut lines = vec![figure_line(painter, &headings, [Role::Quiet; 6])];

    for figure in figures {
        let verdict_role = match figure.is_better() {
            Some(true) => Role::Good,
            Some(false) => Role::Error,
            None => Role::Quiet,
        };
        let FigureCells { name, other, value, difference, interval, verdict } = figure.cells();
        let texts = [name, other, value, difference, interval, verdict];
        let roles = [Role::Text, Role::Text, Role::Title, Role::Text, Role::Quiet, verdict_role];
        lines.push(figure_line(painter, &texts, roles));
    }
    lines
}

fn figure_line(painter: &Painter, texts: &[impl AsRef<str>; 6], roles: [Role; 6]) -> Spans {
    let mut line = Vec::new();
    for (column, content) in texts.iter().enumerate() {
        let align = if column == 0 { Align::Left } else { Align::Right };
        line.extend(cell(painter, roles[column], content.as_ref(), COLUMN_WIDTHS[column], align));
    }
    line
}

/// The confusion table, and the replies that are no label. A table that is wider than `width` is given as a list of each
/// label's mistakes.
pub fn confusion_lines(painter: &Painter, confusion: &Confusion, width: usize) -> Vec<Spans> {
    let mut names: Vec<_> = confusion.labels.iter().map(String::as_str).collect();
    names.push("no label");
    // A label is cut at 20 cells, and the counts share the rest of the width, with a space before each heading.
    let label_width = names.iter().map(|name| name.width()).fold(CORNER.width(), usize::max).min(20);
    let column_width = (width.saturating_sub(label_width) / names.len()).min(label_width + 1);
    let largest_count = confusion.counts.iter().flatten().max();
    let digits = largest_count.map_or(1, |count| count.to_string().len());
    // A column needs room for its counts and for 4 letters of its heading, and a space before them.
    let fits_as_table = column_width > digits.max(4);

    let mut lines = Vec::new();
    if fits_as_table {
        let mut heading = cell(painter, Role::Quiet, CORNER, label_width, Align::Left);
        for name in &names {
            heading.push(Span::raw(" "));
            heading.extend(cell(painter, Role::Quiet, name, column_width - 1, Align::Right));
        }
        lines.push(heading);
    }

    for (reference, counts) in confusion.counts.iter().enumerate() {
        let mut line = cell(painter, Role::Text, names[reference], label_width, Align::Left);
        if fits_as_table {
            line.extend(count_cells(painter, reference, counts, column_width));
        } else {
            line.extend(mistake_list(painter, reference, counts, &names));
        }
        lines.push(line);
    }

    if !confusion.other_replies.is_empty() {
        lines.push(vec![painter.span(Role::Quiet, "Replies that are not a label:")]);
    }
    for (reply, count) in &confusion.other_replies {
        let count = painter.span(Role::Error, format_args!("{count:>4}  "));
        lines.push(vec![count, painter.span(Role::Text, clip(reply, width))]);
    }
    lines
}

/// How often each label was given where the label `reference` was the right one, as cells of the table.
fn count_cells(painter: &Painter, reference: usize, counts: &[usize], column_width: usize) -> Spans {
    let mut cells = Vec::new();
    for (given, &count) in counts.iter().enumerate() {
        let role = if count == 0 {
            Role::Quiet
        } else if given == reference {
            Role::Good
        } else {
            Role::Error
        };
        cells.extend(cell(painter, role, count, column_width, Align::Right));
    }
    cells
}

/// How often the label `reference` was given rightly, and then what was given in its place, the most frequent first.
fn mistake_list(painter: &Painter, reference: usize, counts: &[usize], names: &[&str]) -> Spans {
    let mut mistakes: Vec<_> = (0..counts.len()).filter(|&given| given != reference && counts[given] > 0).collect();
    mistakes.sort_by_key(|&given| Reverse(counts[given]));

    let mut spans = vec![painter.span(Role::Good, format_args!(" {} right", counts[reference]))];
    for given in mistakes {
        spans.push(painter.span(Role::Error, format_args!(", {} as {}", counts[given], names[given])));
    }
    spans
}
