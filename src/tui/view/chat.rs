//! Draws the Chat view: each adapter's slider, the conversation, and the editor.

use std::path::Path;

use ratatui::layout::{
    Constraint::{Fill, Length},
    Layout, Rect,
};
use ratatui_textarea::TextArea;
use unicode_width::UnicodeWidthStr;

use super::reply::{ReplyStyle, reply_lines};
use crate::{
    config::Selector,
    data::ReplyParts,
    text::{display_path, shell_word},
    tui::{
        state::{Conversation, Mode, PAIRS_FILE, State, Turn},
        theme::Role,
        widget::{Painter, Spans, below, slider, text::width},
    },
};

const MAX_SLIDER_ROWS: usize = 3;
const MAX_EDITOR_ROWS: usize = 8;

pub fn is_editing(state: &State) -> bool {
    !matches!(state.chat.mode, Mode::Reading)
}

pub fn draw(painter: &mut Painter, area: Rect, state: &State) {
    let slider_rows = state.mixer_state.mix.adapters.len().min(MAX_SLIDER_ROWS) as u16;
    // The pane's border takes two lines.
    let sliders_height = if slider_rows == 0 { 0 } else { slider_rows + 2 };
    let editor_height = editor_height(shown_editor(&state.chat), area.width);
    let [top, middle, bottom] = Layout::vertical([Length(sliders_height), Fill(1), Length(editor_height)]).areas(area);

    if slider_rows > 0 {
        sliders(painter, top, state);
    }
    conversation(painter, middle, state);
    editor_pane(painter, bottom, state);
}

/// The reply that is being corrected, or else the draft.
fn shown_editor(chat: &Conversation) -> &TextArea<'static> {
    match &chat.mode {
        Mode::Correcting(editor) => editor,
        Mode::Reading | Mode::Writing => &chat.draft,
    }
}

/// The height of the editor's pane, with its border.
fn editor_height(editor: &TextArea, pane_width: u16) -> u16 {
    // The border and its padding take two cells on each side.
    let text_width = usize::from(pane_width.saturating_sub(4)).max(1);
    let rows: usize = editor.lines().iter().take(MAX_EDITOR_ROWS).map(|line| line.width() / text_width + 1).sum();
    rows.min(MAX_EDITOR_ROWS) as u16 + 2
}

fn editor_pane(painter: &mut Painter, area: Rect, state: &State) {
    let editor = shown_editor(&state.chat);
    let title = if matches!(state.chat.mode, Mode::Correcting(_)) { "Correct the reply" } else { "Message" };
    if is_editing(state) {
        let inside = painter.pane_with_border(area, Role::Accent, title, Vec::new());
        painter.widget(inside, editor);
        return;
    }

    let inside = painter.pane(area, title, Vec::new());
    let lines = if editor.is_empty() {
        painter.wrap_with_keys(Role::Quiet, "Press `i` to write a message.", inside.width)
    } else {
        editor.lines().iter().take(MAX_EDITOR_ROWS).map(|line| vec![painter.span(Role::Quiet, line)]).collect()
    };
    painter.lines(inside, lines);
}

/// Draws the footer while the editor has the keys.
pub fn editor_keys(painter: &mut Painter, area: Rect, state: &State) {
    let chat = &state.chat;
    let keys = if matches!(chat.mode, Mode::Correcting(_)) {
        " `enter` accept  `alt-enter` new line  `esc` cancel"
    } else if chat.draft.is_empty() && !chat.turns.is_empty() {
        " `enter` send  `←→` slider  `esc` other keys, such as correct and add to data"
    } else {
        " `enter` send  `alt-enter` new line  `esc` other keys"
    };

    let mut left = area;
    if let Some(toast) = &state.toast {
        left = painter.right_aligned_text(area, Role::Warning, format_args!(" {} ", toast.text));
    }
    painter.line(left, painter.with_keys(Role::Quiet, keys));
}

fn sliders(painter: &mut Painter, area: Rect, state: &State) {
    let mix = &state.mixer_state.mix;
    let inside = painter.pane(area, "Adapters", Vec::new());
    // The track gets half of the pane, within limits, and the rest is for the value and the name.
    let track_width = slider::track_width((inside.width / 2).clamp(10, 61));

    painter.list(inside, state.list(), mix.adapters.len(), |painter, index, line| {
        let Some((name, entry)) = mix.adapters.get_index(index) else { return };
        let is_applied = mix.is_applied(entry);
        let left = slider::draw(painter, line, track_width, &Selector::adapter(name), entry.scale, is_applied);
        let status = if is_applied { "" } else { " · muted" };
        painter.line(left, [painter.span(Role::Text, name), painter.span(Role::Quiet, status)]);
    });
}

/// Draws the end of the conversation, or an earlier part if it is scrolled back.
fn conversation(painter: &mut Painter, area: Rect, state: &State) {
    let chat = &state.chat;
    let mut note = Vec::new();
    if chat.scroll.get() > 0 {
        note.push(painter.span(Role::Quiet, "scrolled back"));
    }
    let mut inside = painter.pane(area, "Chat", note);

    if let Some(hint) = state.worker.chat_format.form.hint() {
        let mut lines = painter.wrap_plain(Role::Quiet, &hint, inside.width);
        lines.truncate(3);
        let rest = below(inside, lines.len());
        painter.lines(inside, lines);
        inside = rest;
    }
    if chat.turns.is_empty() {
        let text = "Write a message, and the model replies with the mix of adapters.\n\n\
                    Moving a slider rewrites the last reply.\nYou can correct a reply, and keep it as training data.";
        painter.placeholder(inside, text);
        return;
    }

    let height = usize::from(inside.height);
    let wanted_lines = height.saturating_add(chat.scroll.get());
    let lines = last_lines(painter, state, inside.width, wanted_lines);
    // `scroll` counts lines back from the end, so with 0 all the lines that do not fit are skipped.
    let max_scroll = lines.len().saturating_sub(height);
    let scroll = chat.scroll.get().min(max_scroll);
    chat.scroll.set(scroll);
    painter.lines(inside, lines.into_iter().skip(max_scroll - scroll));
}

/// The lines at the end of the conversation. Only as many turns are laid out as it takes to fill `wanted` lines.
fn last_lines(painter: &Painter, state: &State, cells: u16, wanted: usize) -> Vec<Spans> {
    let chat = &state.chat;
    let mut lines = how_to_train(painter, state, cells);
    for (turns_back, turn) in chat.turns.iter().rev().enumerate() {
        if lines.len() >= wanted {
            break;
        }

        let heading = vec![painter.span(Role::Title, "you")];
        let mut turn_lines = block(painter, heading, Role::Text, &turn.message, cells);
        if turns_back == 0 {
            turn_lines.extend(last_reply(painter, state, turn, cells));
        } else {
            turn_lines.extend(reply(painter, turn, "", ReplyStyle::new(state, Role::Text), cells));
        }
        // The turns are visited from the last, so each goes before the lines so far.
        lines.splice(0..0, turn_lines);
    }

    // The last block needs no empty line after it.
    lines.pop();
    lines
}

/// If the conversation has been appended to a file as it is now, how to train on that file.
fn how_to_train(painter: &Painter, state: &State, cells: u16) -> Vec<Spans> {
    let Some(file) = state.chat.appended_to() else { return Vec::new() };
    let heading = painter.span(Role::Good, format_args!("This is in {file}. When that has enough rows, train on it:"));
    block(painter, vec![heading], Role::Quiet, &training_advice(state, file), cells)
}

fn training_advice(state: &State, file: &str) -> String {
    let config = state.config();
    let mix = &state.mixer_state.mix;
    let data = path_as_word(&config.root.join(file));

    // A new experiment can start from the mix only if that is one adapter, and one from a run, because only a run
    // records its model and its prompts.
    let applied: Vec<_> = mix.adapters.values().filter(|entry| mix.is_applied(entry)).collect();
    if let [only] = applied.as_slice()
        && config.graph.is_none()
        && Path::new(&only.path).starts_with(&config.train.output_dir)
    {
        let run = path_as_word(Path::new(&only.path));
        return format!("  loradeck init next --data {data} --start-from {run}");
    }

    if config.train_file().is_none() {
        return format!("  loradeck init next --data {data} --model MODEL");
    }

    let mut advice = format!("  set data_dir to {file}");
    if config.train.columns.is_some() {
        advice += ", and columns to null";
    }
    if file == PAIRS_FILE {
        advice += ", and objective to dpo";
    }
    advice
}

fn path_as_word(path: &Path) -> String {
    shell_word(&display_path(path))
}

/// A heading, a text, and an empty line.
fn block(painter: &Painter, heading: Spans, role: Role, text: &str, cells: u16) -> Vec<Spans> {
    let mut lines = vec![heading];
    lines.extend(painter.wrap_plain(role, text, cells));
    lines.push(Vec::new());
    lines
}

/// A heading, a reply's parts, and an empty line.
fn reply_block(painter: &Painter, heading: Spans, parts: &ReplyParts, style: ReplyStyle, cells: u16) -> Vec<Spans> {
    let mut lines = vec![heading];
    lines.extend(reply_lines(painter, parts, style, cells));
    lines.push(Vec::new());
    lines
}

fn reply(painter: &Painter, turn: &Turn, status: &str, style: ReplyStyle, cells: u16) -> Vec<Spans> {
    let status = if turn.rejected.is_some() { " · corrected" } else { status };
    let heading = vec![painter.span(Role::Accent, "mix"), painter.span(Role::Quiet, status)];
    reply_block(painter, heading, &turn.reply, style, cells)
}

/// The last reply, with the base model's at its left if that is shown.
fn last_reply(painter: &Painter, state: &State, turn: &Turn, cells: u16) -> Vec<Spans> {
    let chat = &state.chat;
    if let Some(failure) = &chat.replies.failure {
        return block(painter, vec![painter.span(Role::Error, "no reply")], Role::Text, failure, cells);
    }

    let status = if chat.is_replying() {
        " · writing…"
    } else if chat.replies.mix.is_cut {
        " · cut off"
    } else {
        ""
    };
    let style = ReplyStyle { is_growing: chat.is_replying(), ..ReplyStyle::new(state, Role::Text) };
    let base = &chat.replies.base;
    // While `follows_mix` is set, the worker writes the last replies, so the base model's is there or on its way.
    let has_base_reply = chat.follows_mix || base.parts != ReplyParts::default();
    if !chat.shows_base || !has_base_reply {
        return reply(painter, turn, status, style, cells);
    }

    // The rule between the two replies takes 3 cells.
    let half = cells.saturating_sub(3) / 2;
    let base_style = ReplyStyle { role: Role::Quiet, is_growing: chat.follows_mix && !base.done, ..style };
    let heading = if base_style.is_growing { "base · writing…" } else { "base" };
    let left = reply_block(painter, vec![painter.span(Role::Quiet, heading)], &base.parts, base_style, half);
    let right = reply(painter, turn, status, style, half);
    side_by_side(painter, &left, &right, half.into())
}

/// Joins two blocks into one, with a rule between them.
fn side_by_side(painter: &Painter, left: &[Spans], right: &[Spans], left_width: usize) -> Vec<Spans> {
    // The empty line at the end has no rule.
    let ruled_lines = left.len().max(right.len()) - 1;
    let mut lines = Vec::new();
    for index in 0..ruled_lines {
        let mut line = left.get(index).cloned().unwrap_or_default();
        let padding = left_width.saturating_sub(width(&line));
        line.push(painter.span(Role::Quiet, format_args!("{:padding$} │ ", "")));
        if let Some(right_line) = right.get(index) {
            line.extend_from_slice(right_line);
        }
        lines.push(line);
    }
    lines.push(Vec::new());
    lines
}
