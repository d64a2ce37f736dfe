//! Lays out the Results view's figures as lines: the table of metrics, and for labels the confusion table.

use ratatui::text::Span;
use unicode_width::UnicodeWidthStr;

use crate::{
    engine::protocol::Scored,
    eval::{Confusion, Figure},
    text::clip,
    tui::{
        theme::Role,
        widget::{Painter, text::fit},
    },
};

/// The width of a line of the table of metrics.
pub const TABLE_WIDTH: u16 = 76;

/// The heading in the confusion table's corner.
const CORNER: &str = "↓reference reply→";

type Line = Vec<Span<'static>>;

/// Text in a cell of this width, at its left or its right.
fn cell(painter: &Painter, role: Role, text: impl ToString, width: usize, is_left: bool) -> Line {
    let mut spans = fit(vec![painter.span(role, text)], width);
    let padding = Span::raw(" ".repeat(width.saturating_sub(spans.iter().map(Span::width).sum())));
    spans.insert(if is_left { spans.len() } else { 0 }, padding);
    spans
}

/// A heading, and a line for each figure.
pub fn figure_lines(painter: &Painter, figures: &[Figure], models: &[Scored; 2]) -> Vec<Line> {
    let line = |cells: [String; 6], roles: [Role; 6]| {
        let cells = cells.into_iter().zip(roles).zip([15, 11, 11, 11, 19, 8]).enumerate();
        cells.flat_map(|(column, ((text, role), width))| cell(painter, role, text, width, column == 0)).collect()
    };
    let heading = ["", models[1].name(), models[0].name(), "difference", "95% interval", ""].map(String::from);
    let lines = figures.iter().map(|figure| {
        let verdict =
            figure.is_better().map_or(Role::Quiet, |is_better| if is_better { Role::Good } else { Role::Error });
        line(figure.cells(), [Role::Text, Role::Text, Role::Title, Role::Text, Role::Quiet, verdict])
    });
    [line(heading, [Role::Quiet; 6])].into_iter().chain(lines).collect()
}

/// The confusion table, and the replies that are no label. A table that is wider than `width` is given as a list of each
/// label's mistakes.
pub fn confusion_lines(painter: &Painter, confusion: &Confusion, width: usize) -> Vec<Line> {
    let Confusion { labels, counts, other_replies } = confusion;
    let names: Vec<_> = labels.iter().map(String::as_str).chain(["no label"]).collect();
    let label_width = names.iter().map(|name| name.width()).fold(CORNER.width(), usize::max).min(20);
    let column = (width.saturating_sub(label_width) / names.len()).min(label_width + 1);
    let digits = counts.iter().flatten().max().map_or(1, |most| most.to_string().len());
    let is_table = column > digits.max(4);
    let mut lines = Vec::new();
    if is_table {
        let heading = names
            .iter()
            .flat_map(|name| [vec![Span::raw(" ")], cell(painter, Role::Quiet, name, column - 1, false)].concat());
        lines.push(cell(painter, Role::Quiet, CORNER, label_width, true).into_iter().chain(heading).collect());
    }
    for (wanted, counts) in counts.iter().enumerate() {
        let mut line = cell(painter, Role::Text, names[wanted], label_width, true);
        let role = |given, count| {
            if count == 0 {
                Role::Quiet
            } else if given == wanted {
                Role::Good
            } else {
                Role::Error
            }
        };
        if is_table {
            line.extend(
                counts
                    .iter()
                    .enumerate()
                    .flat_map(|(given, &count)| cell(painter, role(given, count), count, column, false)),
            );
        } else {
            let mut mistakes: Vec<_> =
                counts.iter().enumerate().filter(|&(given, count)| given != wanted && *count > 0).collect();
            mistakes.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
            line.push(painter.span(Role::Good, format_args!(" {} right", counts[wanted])));
            line.extend(
                mistakes
                    .into_iter()
                    .map(|(given, count)| painter.span(Role::Error, format_args!(", {count} as {}", names[given]))),
            );
        }
        lines.push(line);
    }
    lines.extend((!other_replies.is_empty()).then(|| vec![painter.span(Role::Quiet, "Replies that are not a label:")]));
    let other = |(reply, count): &(String, usize)| {
        vec![painter.span(Role::Error, format_args!("{count:>4}  ")), painter.span(Role::Text, clip(reply, width))]
    };
    lines.into_iter().chain(other_replies.iter().map(other)).collect()
}
