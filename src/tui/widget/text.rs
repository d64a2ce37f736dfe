//! Measures, truncates and wraps styled text. Widths are in terminal cells, of which a wide character takes two.

use ratatui::text::Span;
use unicode_width::UnicodeWidthChar;

/// One line of styled text.
pub type Spans = Vec<Span<'static>>;

pub fn width(spans: &[Span]) -> usize {
    spans.iter().map(Span::width).sum()
}

/// The longest prefix of `text` that is at most `cells` wide.
fn prefix_within(text: &str, cells: usize) -> &str {
    let mut used = 0;
    for (start, letter) in text.char_indices() {
        used += letter.width().unwrap_or(0);
        if used > cells {
            return &text[..start];
        }
    }
    text
}

/// Cuts a line to a width, with an ellipsis if anything is lost.
pub fn fit(spans: Spans, cells: usize) -> Spans {
    if width(&spans) <= cells {
        return spans;
    }

    // One cell is kept for the ellipsis.
    let mut room = cells.saturating_sub(1);
    let mut kept = Vec::new();
    for span in spans {
        if span.width() > room {
            let head = prefix_within(&span.content, room);
            kept.push(Span::styled(format!("{head}…"), span.style));
            break;
        }
        room -= span.width();
        kept.push(span);
    }
    kept
}

/// Breaks a line at spaces, and inside a word only if that is wider than a line. There is always one line at least.
pub fn wrap(spans: Spans, cells: usize) -> Vec<Spans> {
    let mut wrapper = Wrapper { cells, lines: Vec::new(), line: Vec::new(), used: 0 };

    // A word has several pieces if its style changes within it.
    let mut word = Vec::new();
    for span in &spans {
        for piece in span.content.split_inclusive(' ') {
            word.push(Span::styled(piece, span.style));
            if piece.ends_with(' ') {
                wrapper.add_word(&word);
                word.clear();
            }
        }
    }
    wrapper.add_word(&word);

    wrapper.end_line();
    wrapper.lines
}

/// Fills lines of `cells` cells with words.
struct Wrapper {
    cells: usize,
    /// The lines that are complete.
    lines: Vec<Spans>,
    /// The line that is being filled.
    line: Spans,
    /// The width of `line`.
    used: usize,
}

impl Wrapper {
    /// Adds a word, on a new line if it does not fit on this one. The space after it need not fit.
    fn add_word(&mut self, pieces: &[Span]) {
        let Some(last) = pieces.last() else { return };
        let trailing_space = if last.content.ends_with(' ') { 1 } else { 0 };
        let used_with_word = self.used + width(pieces) - trailing_space;
        if self.used > 0 && used_with_word > self.cells {
            self.end_line();
        }

        for piece in pieces {
            self.add_piece(piece);
        }
    }

    /// Adds a piece of a word, and breaks it wherever a line is full.
    fn add_piece(&mut self, piece: &Span) {
        let mut rest = &*piece.content;
        loop {
            // A line counts as two cells at least, so that a wide character fits on it.
            let room = self.cells.max(2).saturating_sub(self.used);
            let head = prefix_within(rest, room);
            self.line.push(Span::styled(head.to_owned(), piece.style));
            self.used += Span::raw(head).width();

            rest = &rest[head.len()..];
            // The space after a word is dropped if it does not fit.
            if rest.is_empty() || rest == " " {
                return;
            }
            if self.used == 0 {
                // Not even one character fits a whole line.
                return;
            }
            self.end_line();
        }
    }

    fn end_line(&mut self) {
        self.lines.push(std::mem::take(&mut self.line));
        self.used = 0;
    }
}
