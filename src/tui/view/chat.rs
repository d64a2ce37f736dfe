//! Draws the Chat view: each adapter's slider, the conversation, and the editor.

use std::path::Path;

use ratatui::{
    layout::{Constraint::*, Layout, Rect},
    text::Span,
};

use crate::{
    config::Selector,
    text::{display_path, shell_word},
    tui::{
        conversation::{Conversation, Mode, PAIRS_FILE, Turn},
        state::State,
        theme::Role,
        widget::{Painter, below, slider, text::width},
    },
};

type Line = Vec<Span<'static>>;

const MAX_SLIDER_ROWS: usize = 3;
const MAX_EDITOR_ROWS: usize = 8;

pub fn is_editing(state: &State) -> bool {
    !matches!(state.chat.mode, Mode::Reading)
}

pub fn draw(painter: &mut Painter, area: Rect, state: &State) {
    let chat = &state.chat;
    let (title, editor) = match &chat.mode {
        Mode::Correcting(editor) => ("Correct the reply", &**editor),
        _ => ("Message", &chat.draft),
    };
    let cells = usize::from(area.width.saturating_sub(4)).max(1);
    let editor_rows: usize = editor.lines().iter().take(MAX_EDITOR_ROWS).map(|line| line.len() / cells + 1).sum();
    let adapters = state.mixer_state.mix.adapters.len().min(MAX_SLIDER_ROWS);
    let heights = [if adapters == 0 { 0 } else { adapters + 2 }, editor_rows.min(MAX_EDITOR_ROWS) + 2]
        .map(|rows| Length(rows as u16));
    let [top, middle, bottom] = Layout::vertical([heights[0], Fill(1), heights[1]]).areas(area);
    if adapters > 0 {
        sliders(painter, top, state);
    }
    conversation(painter, middle, state);
    if is_editing(state) {
        let inside = painter.pane_with_border(bottom, Role::Accent, title, Vec::new());
        return painter.widget(inside, editor);
    }
    let inside = painter.pane(bottom, title, Vec::new());
    let lines = match editor.is_empty() {
        true => painter.wrap_with_keys(Role::Quiet, "Press `i` to write a message.", inside.width),
        false => {
            editor.lines().iter().take(MAX_EDITOR_ROWS).map(|line| vec![painter.span(Role::Quiet, line)]).collect()
        }
    };
    painter.lines(inside, lines);
}

/// Draws the footer while the editor has the keys.
pub fn editor_keys(painter: &mut Painter, area: Rect, state: &State) {
    let keys = match state.chat.mode {
        Mode::Correcting(_) => " `enter` accept  `alt-enter` new line  `esc` cancel",
        _ if state.chat.draft.is_empty() && !state.chat.turns.is_empty() => {
            " `enter` send  `←→` slider  `esc` other keys, such as correct and add to data"
        }
        _ => " `enter` send  `alt-enter` new line  `esc` other keys",
    };
    let toast = state.toast.iter().map(|(text, _)| painter.span(Role::Warning, format_args!(" {text} ")));
    let left = painter.right_aligned(area, toast.collect::<Vec<_>>());
    painter.line(left, painter.wrap_with_keys(Role::Quiet, keys, u16::MAX).concat());
}

fn sliders(painter: &mut Painter, area: Rect, state: &State) {
    let mix = &state.mixer_state.mix;
    let inside = painter.pane(area, "Adapters", Vec::new());
    let track = slider::track_width((inside.width / 2).clamp(10, 61));
    painter.list(inside, state.list(), mix.adapters.len(), |painter, index, line| {
        let Some((name, entry)) = mix.adapters.get_index(index) else { return };
        let left = slider::draw(painter, line, track, &Selector::adapter(name), entry.scale, mix.is_applied(entry));
        let status = if mix.is_applied(entry) { "" } else { " · muted" };
        painter.line(left, [painter.span(Role::Text, name), painter.span(Role::Quiet, status)]);
    });
}

/// Draws the end of the conversation, or an earlier part if it is scrolled back. Only the turns that show are laid out.
fn conversation(painter: &mut Painter, area: Rect, state: &State) {
    let chat = &state.chat;
    let note = (chat.scroll.get() > 0).then(|| painter.span(Role::Quiet, "scrolled back"));
    let inside = painter.pane(area, "Chat", note.into_iter().collect());
    let warning = state.typed_prompt_warning().map(|warning| painter.wrap_plain(Role::Warning, warning, inside.width));
    let warning: Vec<_> = warning.into_iter().flatten().take(3).collect();
    let (top, inside) = (inside, below(inside, warning.len()));
    painter.lines(top, warning);
    if chat.turns.is_empty() {
        let text = "Write a message, and the model replies with the mix of adapters.\n\n\
                    Moving a slider rewrites the last reply.\nYou can correct a reply, and keep it as training data.";
        return painter.placeholder(inside, text);
    }
    let height = usize::from(inside.height);
    let mut lines = how_to_train(painter, state, inside.width);
    for (back, turn) in chat.turns.iter().rev().enumerate() {
        if lines.len() >= height.saturating_add(chat.scroll.get()) {
            break;
        }
        let mut own = block(painter, vec![painter.span(Role::Title, "you")], Role::Text, &turn.message, inside.width);
        own.extend(if back == 0 {
            last_reply(painter, chat, turn, inside.width)
        } else {
            reply(painter, turn, "", inside.width)
        });
        lines.splice(0..0, own);
    }
    lines.pop();
    chat.scroll.set(chat.scroll.get().min(lines.len().saturating_sub(height)));
    let first = lines.len().saturating_sub(height + chat.scroll.get());
    painter.lines(inside, lines.into_iter().skip(first).take(height));
}

/// If the conversation has been appended to a file as it is now, how to train on that file.
fn how_to_train(painter: &Painter, state: &State, cells: u16) -> Vec<Line> {
    let Some(file) = state.chat.appended_to() else { return Vec::new() };
    let (config, mix) = (state.config(), &state.mixer_state.mix);
    let word = |path: &Path| shell_word(&display_path(path));
    let data = word(&config.root.join(file));
    // Only one adapter can be trained further, and only a run records its model and its prompts.
    let applied: Vec<_> = mix.adapters.values().filter(|entry| mix.is_applied(entry)).collect();
    let advice = match &applied[..] {
        [only] if config.graph.is_none() && Path::new(&only.path).starts_with(&config.train.output_dir) => {
            format!("  loradeck init next --data {data} --start-from {}", word(only.path.as_ref()))
        }
        _ if config.file().is_none() => format!("  loradeck init next --data {data} --model MODEL"),
        _ if file == PAIRS_FILE => format!("  set data_dir to {file}, and objective to dpo"),
        _ => format!("  set data_dir to {file}"),
    };
    let heading = painter.span(Role::Good, format_args!("This is in {file}. When that has enough rows, train on it:"));
    block(painter, vec![heading], Role::Quiet, &advice, cells)
}

/// A heading, a text, and an empty line.
fn block(painter: &Painter, heading: Line, role: Role, text: &str, cells: u16) -> Vec<Line> {
    [vec![heading], painter.wrap_plain(role, text, cells), vec![Line::new()]].concat()
}

fn reply(painter: &Painter, turn: &Turn, status: &str, cells: u16) -> Vec<Line> {
    let status = if turn.rejected.is_some() { " · corrected" } else { status };
    block(
        painter,
        vec![painter.span(Role::Accent, "mix"), painter.span(Role::Quiet, status)],
        Role::Text,
        &turn.reply,
        cells,
    )
}

/// The last reply, with the base model's at its left if that is shown.
fn last_reply(painter: &Painter, chat: &Conversation, turn: &Turn, cells: u16) -> Vec<Line> {
    if let Some(failure) = &chat.replies.failure {
        return block(painter, vec![painter.span(Role::Error, "no reply")], Role::Text, failure, cells);
    }
    let status = match (chat.is_replying(), chat.replies.is_cut) {
        (true, _) => " · writing…",
        (_, true) => " · cut off",
        _ => "",
    };
    let base = &chat.replies.base;
    if !chat.shows_base || !chat.follows_mix && base.text.is_empty() {
        return reply(painter, turn, status, cells);
    }
    let half = cells.saturating_sub(3) / 2;
    let heading = if base.done || !chat.follows_mix { "base" } else { "base · writing…" };
    let left = block(painter, vec![painter.span(Role::Quiet, heading)], Role::Quiet, &base.text, half);
    let right = reply(painter, turn, status, half);
    let rows = left.len().max(right.len()) - 1;
    let side_by_side = (0..rows).map(|index| {
        let [left, right] = [&left, &right].map(|lines| lines.get(index).cloned().unwrap_or_default());
        let gap =
            painter.span(Role::Quiet, format_args!("{:1$} │ ", "", usize::from(half).saturating_sub(width(&left))));
        [left, vec![gap], right].concat()
    });
    side_by_side.chain([Line::new()]).collect()
}
