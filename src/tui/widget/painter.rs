//! `Painter`, through which all drawing goes.
//!
//! It styles text by role, removes control codes, clips to the frame so that no window is too small, and records the
//! clickable areas.

use ratatui::{
    buffer::Buffer,
    layout::{Margin, Rect},
    style::Style,
    text::{Line, Span},
    widgets::{Block, BorderType, Widget},
};

use super::text::{self, Spans};
use crate::{
    text::one_line,
    tui::{
        click::{ClickArea, ClickTarget, ClickTargets},
        state::ListState,
        theme::{Role, Theme},
    },
};

/// The cells of a pane's width that are not inside it: the border and one cell of padding, on each side.
pub const PANE_FRAME_WIDTH: u16 = 4;

/// The frame that is being drawn, with its theme and the clickable areas recorded so far.
pub struct Painter<'a> {
    pub buffer: &'a mut Buffer,
    pub theme: &'a Theme,
    pub click_targets: ClickTargets,
}

/// The `index`-th line of an area. It has no height if the area has fewer lines.
pub fn row(area: Rect, index: usize) -> Rect {
    let lines = usize::from(area.height);
    let y = area.y.saturating_add(index.min(lines) as u16);
    let height = if index < lines { 1 } else { 0 };
    Rect { y, height, ..area }
}

/// An area without its first `count` lines.
pub fn below(area: Rect, count: usize) -> Rect {
    let count = count.min(area.height.into()) as u16;
    Rect { y: area.y + count, height: area.height - count, ..area }
}

impl Painter<'_> {
    /// Text in a role's style. All text becomes a span here, which is what keeps control codes off the terminal.
    pub fn span(&self, role: Role, text: impl ToString) -> Span<'static> {
        // Plain text has no style of its own, so that it keeps that of the cells under it, such as a selected row's.
        let style = if role == Role::Text { Style::new() } else { self.theme[role] };
        Span::styled(one_line(&text.to_string()), style)
    }

    /// Restyles spans that are to be written over a border, so that they do not inherit its colour.
    pub fn on_border(&self, spans: impl IntoIterator<Item = Span<'static>>) -> Spans {
        let ground = Style::reset().patch(self.theme[Role::Text]);
        spans.into_iter().map(|span| Span::styled(span.content, ground.patch(span.style))).collect()
    }

    /// Records what a click on an area means.
    pub fn make_clickable(&mut self, area: Rect, target: ClickTarget) {
        self.click_targets.push(ClickArea { area, target });
    }

    /// Renders a ratatui widget, clipped to the frame.
    pub fn widget(&mut self, area: Rect, widget: impl Widget) {
        let area = area.intersection(self.buffer.area);
        if !area.is_empty() {
            widget.render(area, self.buffer);
        }
    }

    /// Draws spans on the first line of an area, ending in an ellipsis if they are too long.
    pub fn line(&mut self, area: Rect, spans: impl IntoIterator<Item = Span<'static>>) {
        let fitted = text::fit(spans.into_iter().collect(), area.width.into());
        self.widget(row(area, 0), Line::from(fitted));
    }

    /// Draws text of one role on the first line of an area.
    pub fn text(&mut self, area: Rect, role: Role, text: impl ToString) {
        self.line(area, [self.span(role, text)]);
    }

    /// Draws spans against the right edge of an area, and returns the part of the area that is left of them.
    pub fn right_aligned(&mut self, area: Rect, spans: impl IntoIterator<Item = Span<'static>>) -> Rect {
        let spans: Spans = spans.into_iter().collect();
        let width = text::width(&spans).min(area.width.into()) as u16;
        self.line(Rect { x: area.right() - width, width, ..area }, spans);

        let gap = if width > 0 { 1 } else { 0 };
        Rect { width: area.width.saturating_sub(width + gap), ..area }
    }

    /// Draws text of one role as [`Self::right_aligned`] does, and returns the part of the area that is left of it.
    pub fn right_aligned_text(&mut self, area: Rect, role: Role, text: impl ToString) -> Rect {
        self.right_aligned(area, [self.span(role, text)])
    }

    pub fn lines(&mut self, area: Rect, lines: impl IntoIterator<Item = Spans>) {
        for (index, line) in lines.into_iter().take(area.height.into()).enumerate() {
            self.line(row(area, index), line);
        }
    }

    /// Wraps text to `width`. Whatever is between backticks is styled as a key to press, and the backticks are removed.
    pub fn wrap_with_keys(&self, role: Role, text: &str, width: u16) -> Vec<Spans> {
        let mut lines = Vec::new();
        for line in text.lines() {
            let mut spans = Vec::new();
            for (index, part) in line.split('`').enumerate() {
                let is_between_backticks = index % 2 == 1;
                let part_role = if is_between_backticks { Role::Key } else { role };
                spans.push(self.span(part_role, part));
            }
            lines.extend(text::wrap(spans, width.into()));
        }
        lines
    }

    /// Text on one line, with its keys styled as in [`Self::wrap_with_keys`].
    pub fn with_keys(&self, role: Role, text: &str) -> Spans {
        self.wrap_with_keys(role, text, u16::MAX).concat()
    }

    /// Wraps text to `width`, leaving any backticks in it.
    pub fn wrap_plain(&self, role: Role, text: &str, width: u16) -> Vec<Spans> {
        text.lines().flat_map(|line| text::wrap(vec![self.span(role, line)], width.into())).collect()
    }

    /// Draws text of one role, wrapped to the area.
    pub fn paragraph(&mut self, area: Rect, role: Role, text: &str) {
        self.lines(area, self.wrap_plain(role, text, area.width));
    }

    /// Draws a box with a title, and `note` at the right of its top edge if that fits. It returns the area inside.
    pub fn pane(&mut self, area: Rect, title: &str, note: Spans) -> Rect {
        self.pane_with_border(area, Role::Border, title, note)
    }

    /// Draws a [`Self::pane`] whose border has the given role, and returns the area inside.
    pub fn pane_with_border(&mut self, area: Rect, border: Role, title: &str, mut note: Spans) -> Rect {
        let frame = Block::bordered().border_type(BorderType::Rounded).border_style(self.theme[border]);
        self.widget(area, frame);

        let mut edge = row(area.inner(Margin::new(1, 0)), 0);
        let title = self.span(Role::Title, format_args!(" {title} "));
        // The note has a space on each side, and a cell of the border parts it from the title.
        let note_fits = text::width(&note) + title.width() + 3 <= edge.width.into();
        if !note.is_empty() && note_fits {
            note.insert(0, Span::raw(" "));
            note.push(Span::raw(" "));
            edge = self.right_aligned(edge, self.on_border(note));
        }
        self.line(edge, self.on_border([title]));

        area.inner(Margin::new(2, 1))
    }

    /// Draws faint text in the middle of a pane that has nothing else to show.
    pub fn placeholder(&mut self, area: Rect, text: &str) {
        let lines = self.wrap_with_keys(Role::Quiet, text, area.width.min(64));
        let spare_lines = usize::from(area.height).saturating_sub(lines.len());
        let area = below(area, spare_lines / 2);
        for (index, line) in lines.into_iter().enumerate() {
            self.widget(row(area, index), Line::from(line).centered());
        }
    }

    /// Draws a scrolling list of `count` rows, with the selected one marked. `draw` is called with the index and the
    /// line of each visible row, and each is made clickable.
    pub fn list(&mut self, area: Rect, list: &ListState, count: usize, draw: impl FnMut(&mut Self, usize, Rect)) {
        self.list_from(area, list, 0, count, draw);
    }

    /// Draws a [`Self::list`] that continues another, with one cursor for both. `first` is the cursor's value on the
    /// first of these rows.
    pub fn list_from(
        &mut self,
        area: Rect,
        list: &ListState,
        first: usize,
        count: usize,
        mut draw: impl FnMut(&mut Self, usize, Rect),
    ) {
        let height = usize::from(area.height).max(1);
        let cursor = list.cursor.checked_sub(first).filter(|cursor| *cursor < count);

        // The two lists share one scroll position, which is that of the one with the cursor.
        let mut top = 0;
        if let Some(cursor) = cursor {
            let previous_top = list.top.get().saturating_sub(first);
            let top_with_cursor_last = (cursor + 1).saturating_sub(height);
            let top_of_last_page = count.saturating_sub(height);
            top = previous_top.clamp(top_with_cursor_last, cursor).min(top_of_last_page);
            list.top.set(first + top);
        }

        for index in (top..count).take(area.height.into()) {
            let line = row(area, index - top);
            // The selection and the click also cover the cell of padding on each side of the line.
            let with_margins = Rect { x: line.x.saturating_sub(1), width: line.width + 2, ..line };
            let with_margins = with_margins.intersection(self.buffer.area);
            self.make_clickable(with_margins, ClickTarget::Row(first + index));
            if Some(index) == cursor {
                self.buffer.set_style(with_margins, self.theme[Role::Selection]);
                self.text(Rect { width: 1, ..with_margins }, Role::Key, "▌");
            }
            draw(self, index, line);
        }

        // A list that scrolls has a scroll bar's thumb on the pane's right border, which is past one cell of padding.
        if count > height && area.width > 0 {
            let thumb_line = top * (height - 1) / (count - height);
            let thumb = Rect { x: area.right() + 1, width: 1, ..row(area, thumb_line) };
            self.text(thumb, Role::Accent, "┃");
        }
    }

    /// A progress bar of `width` cells, of which the fraction `share` is filled.
    pub fn bar(&self, role: Role, share: f64, width: u16) -> [Span<'static>; 2] {
        let filled = (share.clamp(0.0, 1.0) * f64::from(width)).round() as usize;
        let filled = filled.min(width.into());
        let empty = usize::from(width) - filled;
        [self.span(role, "━".repeat(filled)), self.span(Role::Border, "─".repeat(empty))]
    }
}

/// The block character that fills the fraction `share` of a cell's height, and at least an eighth.
pub fn block_glyph(share: f64) -> char {
    const BLOCKS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
    let level = (share * 7.0).round() as usize;
    BLOCKS[level.min(7)]
}
