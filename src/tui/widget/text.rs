//! Measures, truncates and wraps styled text. Widths are in terminal cells, of which a wide character takes two.

use ratatui::text::Span;
use unicode_width::UnicodeWidthChar;

pub fn width(spans: &[Span]) -> usize {
    spans.iter().map(Span::width).sum()
}

/// The longest prefix of `text` that is at most `cells` wide.
fn prefix_within(text: &str, cells: usize) -> &str {
    let mut used = 0;
    let over = text.char_indices().find(|(_, c)| {
        used += c.width().unwrap_or(0);
        used > cells
    });
    over.map_or(text, |(end, _)| &text[..end])
}

/// Cuts a line to a width, with an ellipsis if anything is lost.
pub fn fit(spans: Vec<Span<'static>>, cells: usize) -> Vec<Span<'static>> {
    if width(&spans) <= cells {
        return spans;
    }
    let mut left = cells.saturating_sub(1);
    let mut kept = Vec::new();
    for span in spans {
        if span.width() > left {
            kept.push(Span::styled(format!("{}…", prefix_within(&span.content, left)), span.style));
            break;
        }
        left -= span.width();
        kept.push(span);
    }
    kept
}

/// Breaks a line at spaces, and inside a word only if that is wider than a line. There is always one line at least.
pub fn wrap(spans: Vec<Span<'static>>, cells: usize) -> Vec<Vec<Span<'static>>> {
    let mut lines = Vec::new();
    let mut line = Vec::new();
    let mut word = Vec::<Span>::new();
    let mut used = 0;
    let pieces = spans
        .iter()
        .flat_map(|span| span.content.split_inclusive(' ').map(|piece| Span::styled(piece.to_owned(), span.style)));
    let mut pieces = pieces.peekable();
    while let Some(piece) = pieces.next() {
        let space = usize::from(piece.content.ends_with(' '));
        word.push(piece);
        if space == 0 && pieces.peek().is_some() {
            continue;
        }
        if used > 0 && used + width(&word) - space > cells {
            lines.push(std::mem::take(&mut line));
            used = 0;
        }
        for piece in word.drain(..) {
            let mut rest = &*piece.content;
            while !rest.is_empty() {
                let head = prefix_within(rest, cells.max(2).saturating_sub(used));
                line.push(Span::styled(head.to_owned(), piece.style));
                used += Span::raw(head).width();
                rest = &rest[head.len()..];
                match rest {
                    "" | " " => break,
                    // Not even one character fits a whole line.
                    _ if used == 0 => rest = "",
                    _ => lines.push(std::mem::take(&mut line)),
                }
                used = 0;
            }
        }
    }
    lines.push(line);
    lines
}
