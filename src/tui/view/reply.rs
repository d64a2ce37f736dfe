//! Draws a reply's parts: its reasoning, dimmed and folded, then its content, and then its tool calls.

use unicode_width::UnicodeWidthChar;

use super::layout::marked_words;
use crate::{
    data::{ReplyParts, ToolCall},
    engine::protocol::Reply,
    text::plural,
    tui::{
        state::State,
        theme::Role,
        widget::{
            Painter, Spans,
            text::{width, wrap},
        },
    },
};

/// How a reply is drawn.
#[derive(Clone, Copy)]
pub struct ReplyStyle<'a> {
    /// The role of its content and its calls.
    pub role: Role,
    pub shows_reasoning: bool,
    /// Whether the model is still writing it.
    pub is_growing: bool,
    /// In [`reply_spans`], the words and calls that this other reply lacks are marked.
    pub compared_with: Option<&'a ReplyParts>,
}

impl ReplyStyle<'_> {
    /// The style of a finished reply, with its reasoning folded or not as the user has chosen.
    pub fn new(state: &State, role: Role) -> Self {
        Self { role, shows_reasoning: state.shows_reasoning, is_growing: false, compared_with: None }
    }
}

/// A reply as one run of text, for a pane that has little room.
pub fn reply_spans(painter: &Painter, parts: &ReplyParts, style: ReplyStyle) -> Spans {
    let mut spans = reasoning_heading(painter, parts, style);
    if style.shows_reasoning && !parts.reasoning.is_empty() {
        spans.push(painter.span(Role::Quiet, format_args!("{} ", parts.reasoning)));
    }
    spans.extend(answer_spans(painter, parts, style));
    spans
}

/// As [`reply_spans`], for a reply that the worker streams. One that was cut off ends in an ellipsis.
pub fn streamed_spans(painter: &Painter, reply: &Reply, style: ReplyStyle) -> Spans {
    let mut spans = reply_spans(painter, &reply.parts, ReplyStyle { is_growing: !reply.done, ..style });
    if reply.is_cut {
        spans.push(painter.span(style.role, '…'));
    }
    spans
}

/// A reply's content and calls as one run of text, without its reasoning.
pub fn answer_spans(painter: &Painter, parts: &ReplyParts, style: ReplyStyle) -> Spans {
    if has_ended_in_reasoning(parts, style) {
        return vec![painter.span(Role::Warning, "no answer")];
    }

    let other = style.compared_with;
    let mut spans = marked_words(painter, &parts.content, other.map(|other| other.content.as_str()), style.role);
    for call in &parts.tool_calls {
        if !spans.is_empty() {
            spans.push(painter.span(style.role, ' '));
        }
        let is_different = other.is_some_and(|other| !other.tool_calls.contains(call));
        spans.extend(call_spans(painter, call, if is_different { Role::Different } else { style.role }));
    }
    spans
}

/// A reply with its own line breaks, wrapped to a width. Each part begins a line.
pub fn reply_lines(painter: &Painter, parts: &ReplyParts, style: ReplyStyle, cells: u16) -> Vec<Spans> {
    let mut lines = reasoning_lines(painter, parts, style, cells);
    if has_ended_in_reasoning(parts, style) {
        lines.push(answer_spans(painter, parts, style));
    }
    lines.extend(painter.wrap_plain(style.role, &parts.content, cells));
    for call in &parts.tool_calls {
        lines.extend(wrap(call_spans(painter, call, style.role), cells.into()));
    }
    lines
}

/// What stands for a reply's reasoning, if it has any: its length, and the key that unfolds it.
pub fn reasoning_heading(painter: &Painter, parts: &ReplyParts, style: ReplyStyle) -> Spans {
    if parts.reasoning.is_empty() {
        return Vec::new();
    }

    let sign = if style.shows_reasoning { '▾' } else { '▸' };
    let verb = if is_thinking(parts, style) { "thinking…" } else { "thought" };
    let length = plural(parts.reasoning.split_whitespace().count(), "word");
    painter.with_keys(Role::Quiet, &format!("{sign} {verb} {length} (`z`) "))
}

fn reasoning_lines(painter: &Painter, parts: &ReplyParts, style: ReplyStyle, cells: u16) -> Vec<Spans> {
    let mut heading = reasoning_heading(painter, parts, style);
    if heading.is_empty() {
        return Vec::new();
    }

    if !style.shows_reasoning {
        if is_thinking(parts, style) {
            let room = usize::from(cells).saturating_sub(width(&heading));
            heading.push(painter.span(Role::Quiet, latest_words(&parts.reasoning, room)));
        }
        return wrap(heading, cells.into());
    }

    let mut lines = wrap(heading, cells.into());
    for mut line in painter.wrap_plain(Role::Quiet, &parts.reasoning, cells.saturating_sub(2)) {
        line.insert(0, painter.span(Role::Quiet, "│ "));
        lines.push(line);
    }
    lines
}

/// As much of the end of a text's last line as fits in a width.
fn latest_words(text: &str, cells: usize) -> &str {
    let line = text.lines().next_back().unwrap_or_default();
    let mut used = 0;
    for (start, letter) in line.char_indices().rev() {
        used += letter.width().unwrap_or(1);
        if used > cells {
            return &line[start + letter.len_utf8()..];
        }
    }
    line
}

/// A call as `→ name(key: value)`, with each value as JSON.
fn call_spans(painter: &Painter, call: &ToolCall, role: Role) -> Spans {
    let arguments: Vec<_> = call.arguments.iter().map(|(key, value)| format!("{key}: {value}")).collect();
    vec![painter.span(Role::Accent, "→ "), painter.span(role, format_args!("{}({})", call.name, arguments.join(", ")))]
}

fn is_thinking(parts: &ReplyParts, style: ReplyStyle) -> bool {
    style.is_growing && parts.is_only_reasoning()
}

fn has_ended_in_reasoning(parts: &ReplyParts, style: ReplyStyle) -> bool {
    !style.is_growing && parts.is_only_reasoning()
}
