//! What the views are drawn with.

pub mod chart;
pub mod slider;
pub mod text;

use ratatui::{
    buffer::Buffer,
    layout::{Margin, Rect},
    style::Style,
    text::{Line, Span},
    widgets::{Block, BorderType, Widget},
};

use super::{
    Theme,
    state::List,
    theme::Role,
    view::{Hit, Hits},
};
use crate::text::one_line;

/// The frame that is being drawn. Whatever is drawn is cut to it, so no size of window can be too small.
pub struct Painter<'a> {
    pub buffer: &'a mut Buffer,
    pub theme: &'a Theme,
    pub hits: Hits,
}

/// The `index`-th line of an area, which is empty beyond its end.
pub fn row(area: Rect, index: usize) -> Rect {
    let y = area.y.saturating_add(index.min(area.height.into()) as u16);
    Rect { y, height: u16::from(index < area.height.into()), ..area }
}

/// An area without its first `count` lines.
pub fn below(area: Rect, count: usize) -> Rect {
    let count = count.min(area.height.into()) as u16;
    Rect { y: area.y + count, height: area.height - count, ..area }
}

impl Painter<'_> {
    /// Text in a role's style. All text becomes a span here, which is what keeps control codes off the terminal.
    pub fn span(&self, role: Role, text: impl ToString) -> Span<'static> {
        Span::styled(one_line(&text.to_string()), if role == Role::Text { Style::new() } else { self.theme[role] })
    }

    /// The same spans, taking no colour from a line that they are written over.
    pub fn over_line(&self, spans: impl IntoIterator<Item = Span<'static>>) -> Vec<Span<'static>> {
        let ground = Style::reset().patch(self.theme[Role::Text]);
        spans.into_iter().map(|span| Span::styled(span.content, ground.patch(span.style))).collect()
    }

    pub fn widget(&mut self, area: Rect, widget: impl Widget) {
        let area = area.intersection(self.buffer.area);
        if !area.is_empty() {
            widget.render(area, self.buffer);
        }
    }

    /// One line, ending in an ellipsis if it is too long.
    pub fn line(&mut self, area: Rect, spans: impl IntoIterator<Item = Span<'static>>) {
        self.widget(row(area, 0), Line::from(text::fit(spans.into_iter().collect(), area.width.into())));
    }

    pub fn put(&mut self, area: Rect, role: Role, text: impl ToString) {
        self.line(area, [self.span(role, text)]);
    }

    /// A line against the right edge. Gives what is left of the area.
    pub fn right(&mut self, area: Rect, spans: impl IntoIterator<Item = Span<'static>>) -> Rect {
        let spans: Vec<_> = spans.into_iter().collect();
        let width = text::width(&spans).min(area.width.into()) as u16;
        self.line(Rect { x: area.right() - width, width, ..area }, spans);
        Rect { width: area.width.saturating_sub(width + u16::from(width > 0)), ..area }
    }

    pub fn lines(&mut self, area: Rect, lines: impl IntoIterator<Item = Vec<Span<'static>>>) {
        for (index, line) in lines.into_iter().take(area.height.into()).enumerate() {
            self.line(row(area, index), line);
        }
    }

    /// Text in which `backticks` mark what to press or type, broken into lines.
    pub fn prose(&self, role: Role, text: &str, width: u16) -> Vec<Vec<Span<'static>>> {
        let spans = |line: &str| {
            line.split('`')
                .enumerate()
                .map(|(index, part)| self.span(if index % 2 == 1 { Role::Key } else { role }, part))
                .collect()
        };
        text.lines().flat_map(|line| text::wrap(spans(line), width.into())).collect()
    }

    /// A message as it was written, broken into lines.
    pub fn verbatim(&self, role: Role, text: &str, width: u16) -> Vec<Vec<Span<'static>>> {
        text.lines().flat_map(|line| text::wrap(vec![self.span(role, line)], width.into())).collect()
    }

    /// A box with a title, and a note at the right of its top edge. Gives its inside.
    pub fn pane(&mut self, area: Rect, title: &str, note: Vec<Span<'static>>) -> Rect {
        self.framed(area, Role::Border, title, note)
    }

    pub fn framed(&mut self, area: Rect, border: Role, title: &str, note: Vec<Span<'static>>) -> Rect {
        self.widget(area, Block::bordered().border_type(BorderType::Rounded).border_style(self.theme[border]));
        let edge = row(area.inner(Margin::new(1, 0)), 0);
        let title = self.span(Role::Title, format_args!(" {title} "));
        let fits = !note.is_empty() && text::width(&note) + title.width() + 3 <= edge.width.into();
        let note = [vec![Span::raw(" ")], note, vec![Span::raw(" ")]].concat();
        let edge = if fits { self.right(edge, self.over_line(note)) } else { edge };
        self.line(edge, self.over_line([title]));
        area.inner(Margin::new(2, 1))
    }

    /// What an empty pane says, in its middle.
    pub fn empty(&mut self, area: Rect, text: &str) {
        let lines = self.prose(Role::Quiet, text, area.width.min(64));
        let area = below(area, usize::from(area.height).saturating_sub(lines.len()) / 2);
        for (index, line) in lines.into_iter().enumerate() {
            self.widget(row(area, index), Line::from(line).centered());
        }
    }

    /// Draws the rows of a list that are on screen, with the selected one marked, and makes them clickable.
    pub fn list(&mut self, area: Rect, list: &List, count: usize, mut draw: impl FnMut(&mut Self, usize, Rect)) {
        let height = usize::from(area.height).max(1);
        let top = list
            .top
            .get()
            .clamp((list.cursor + 1).saturating_sub(height), list.cursor)
            .min(count.saturating_sub(height));
        list.top.set(top);
        for index in (top..count).take(area.height.into()) {
            let line = row(area, index - top);
            let wide =
                Rect { x: line.x.saturating_sub(1), width: line.width + 2, ..line }.intersection(self.buffer.area);
            self.hits.push((wide, Hit::Row(index)));
            if index == list.cursor {
                self.buffer.set_style(wide, self.theme[Role::Selection]);
                self.put(Rect { width: 1, ..wide }, Role::Key, "▌");
            }
            draw(self, index, line);
        }
        if count > height && area.width > 0 {
            let thumb = top * (height - 1) / (count - height);
            self.put(Rect { x: area.right() + 1, width: 1, ..row(area, thumb) }, Role::Accent, "┃");
        }
    }

    /// A bar of `width` cells, filled by `share`.
    pub fn bar(&self, role: Role, share: f64, width: u16) -> [Span<'static>; 2] {
        let filled = ((share.clamp(0.0, 1.0) * f64::from(width)).round() as usize).min(width.into());
        [self.span(role, "━".repeat(filled)), self.span(Role::Border, "─".repeat(usize::from(width) - filled))]
    }
}

/// A block whose height is `share` of a line.
pub fn level(share: f64) -> char {
    ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'][((share * 7.0).round() as usize).min(7)]
}
