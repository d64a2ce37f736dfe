//! Draws the open dialog over the view. The dialog's keys are listed in place of the footer.

use ratatui::{
    layout::{Constraint::Length, Margin, Rect},
    text::Span,
    widgets::Clear,
};
use tui_input::Input;

use super::layout::columns;
use crate::tui::{
    bindings::{BINDINGS, Binding, Scope},
    dialog::{Dialog, InputPurpose, MessageBox, PathUse, Picker},
    state::{ListState, State},
    theme::Role,
    widget::{Painter, below, row, text::fit},
};

pub fn draw(painter: &mut Painter, body: Rect, footer: Rect, dialog: &Dialog, state: &State) {
    let keys = match dialog {
        Dialog::Help { scroll } => help(painter, body, *scroll, state),
        Dialog::Message(message) => message_box(painter, body, message),
        Dialog::Picker(picker) => picker_box(painter, body, picker),
        // A filter acts as it is typed, so it must not hide the rows.
        Dialog::Input { purpose: InputPurpose::Filter, input, .. } => {
            let left = painter.right_aligned(
                footer,
                painter.wrap_with_keys(Role::Quiet, "`enter` keep  `esc` clear ", u16::MAX).concat(),
            );
            return input_line(painter, left, " /", input);
        }
        Dialog::Input { purpose, input, error } => {
            let (title, hint) = match purpose {
                InputPurpose::Value(slider) => {
                    (format!("Set {slider}"), "Any finite number. 0 is the base model, and 1 the adapter as trained.")
                }
                InputPurpose::Export(_) => ("Export to".into(), "A new folder, or for GGUF a new file."),
                InputPurpose::Port => {
                    ("Serve on port".into(), "For this machine only. Its replies follow the sliders. S stops it.")
                }
                InputPurpose::Weight(set) => {
                    (format!("The weight of {set}"), "How much its loss counts in tuning. 0 leaves it out.")
                }
                InputPurpose::Queue => (
                    "Queue the config as it is, or type a grid".into(),
                    "This would queue four runs: lora.r=8,32 learning_rate=1e-4,3e-4",
                ),
                _ => (
                    "Try a prompt".into(),
                    state
                        .typed_prompt_warning()
                        .unwrap_or("Type a message for the model. An empty one goes back to the examples."),
                ),
            };
            let inside = window(painter, body, (76, 4), Role::Accent, &title);
            input_line(painter, row(inside, 0), "› ", input);
            painter.text(
                row(inside, 1),
                if error.is_some() { Role::Error } else { Role::Quiet },
                error.as_deref().unwrap_or(hint),
            );
            "`enter` accept  `esc` cancel".into()
        }
    };
    painter.line(footer, painter.wrap_with_keys(Role::Quiet, &format!(" {keys}"), u16::MAX).concat());
}

/// Clears and frames a box in the middle of `body`, and returns the area inside it.
fn window(painter: &mut Painter, body: Rect, (width, height): (u16, usize), border: Role, title: &str) -> Rect {
    let area = body.centered(Length(width), Length(height.min(body.height.into()) as u16));
    // One cell more on each side, so that no wide character is left half under the border.
    let cleared = area.outer(Margin::new(1, 0)).intersection(body).intersection(painter.buffer.area);
    painter.widget(cleared, Clear);
    painter.buffer.set_style(cleared, painter.theme[Role::Text]);
    painter.pane_with_border(area, border, title, Vec::new())
}

/// Draws a text field after the prefix `lead`, scrolled so that its cursor is visible.
fn input_line(painter: &mut Painter, area: Rect, lead: &str, input: &Input) {
    let letters: Vec<_> = input.value().chars().chain([' ']).map(|letter| painter.span(Role::Text, letter)).collect();
    let cursor = input.cursor().min(letters.len() - 1);
    let mut room = usize::from(area.width).saturating_sub(lead.len() + 2);
    let fits = |letter: &&Span| room.checked_sub(letter.width()).map(|left| room = left).is_some();
    let first = cursor - letters[..cursor].iter().rev().take_while(fits).count();
    let text = |letters: &[Span]| Span::raw(letters.iter().map(|letter| &*letter.content).collect::<String>());
    let under = letters[cursor].clone().style(ratatui::style::Style::new().reversed());
    painter.line(
        area,
        [painter.span(Role::Key, lead), text(&letters[first..cursor]), under, text(&letters[cursor + 1..])],
    );
}

/// Draws a message box, and returns the key hints for the footer.
fn message_box(
    painter: &mut Painter,
    body: Rect,
    MessageBox { title, text, is_error, choices, scroll }: &MessageBox,
) -> String {
    let width = body.width.min(
        text.lines()
            .chain([title.as_str()])
            .map(|line| line.chars().count().min(96) as u16 + 6)
            .max()
            .unwrap_or(0)
            .max(44),
    );
    let lines = if *is_error {
        painter.wrap_plain(Role::Text, text, width.saturating_sub(4))
    } else {
        painter.wrap_with_keys(Role::Text, text, width.saturating_sub(4))
    };
    let leave = if choices.is_empty() { "`esc` close" } else { "`esc` cancel" };
    let keys = choices.iter().map(|(key, label, _)| format!("`{key}` {label}   ")).collect::<String>() + leave;
    let inside =
        window(painter, body, (width, lines.len() + 4), if *is_error { Role::Error } else { Role::Accent }, title);
    let room = inside.height.saturating_sub(2);
    let hidden = lines.len().saturating_sub(room.into());
    let last = row(inside, usize::from(inside.height).saturating_sub(1));
    painter.lines(Rect { height: room, ..inside }, lines.into_iter().skip(hidden.min(*scroll)));
    painter.line(last, painter.wrap_with_keys(Role::Text, &keys, u16::MAX).concat());
    if hidden > 0 { "`↑↓` scroll".into() } else { String::new() }
}

/// Draws a picker, and returns the key hints for the footer.
fn picker_box(painter: &mut Painter, body: Rect, picker: &Picker) -> String {
    let items = picker.matching();
    let height = picker.items.len().max(items.len()).clamp(3, 14) + 4;
    let width = if picker.path_use.is_some() { body.width.saturating_sub(4).clamp(76, 120) } else { 76 };
    let inside = window(painter, body, (width, height), Role::Accent, picker.title);
    input_line(painter, row(inside, 0), "› ", &picker.input);
    if items.is_empty() {
        painter.placeholder(
            below(inside, 1),
            match picker.path_use {
                Some(PathUse::Set) => "Type the path of a data file, or of another experiment.",
                Some(_) => "Type the path of an adapter or of another experiment, or a hub id.",
                None => "Nothing matches.",
            },
        );
    }
    painter.list(
        below(inside, 2),
        &ListState { cursor: picker.cursor, ..ListState::default() },
        items.len(),
        |painter, index, line| {
            let label = painter.span(Role::Text, &items[index].label);
            let room = usize::from(line.width).saturating_sub(label.width() + 2).max(usize::from(line.width) / 3);
            let left = painter.right_aligned(line, fit(vec![painter.span(Role::Quiet, &items[index].detail)], room));
            painter.line(left, [label]);
        },
    );
    format!(
        "type to search{}  `↑↓` move  `enter` choose  `esc` cancel",
        if picker.path_use.is_some() { " or a path  `tab` complete" } else { "" }
    )
}

/// Draws the key bindings in one or two columns, with this view's first, and returns the key hints for the footer.
fn help(painter: &mut Painter, body: Rect, scroll: usize, state: &State) -> String {
    const COLUMN: u16 = 68;
    let mut groups: Vec<&[Binding]> = BINDINGS.chunk_by(|a, b| a.scope == b.scope).collect();
    groups.sort_by_key(|group| (!group[0].scope.applies_in(state.view), group[0].scope == Scope::Navigation));
    let mut lines = Vec::new();
    for group in groups {
        lines.push(vec![painter.span(Role::Title, group[0].scope.name())]);
        let keyed = group.iter().filter(|binding| !binding.label().is_empty());
        lines.extend(keyed.map(|binding| {
            vec![
                painter.span(Role::Key, format_args!("{:>13}  ", binding.label())),
                painter.span(Role::Text, binding.help),
            ]
        }));
    }
    let count = (body.width.saturating_sub(4) / COLUMN).clamp(1, 2);
    let inside = window(
        painter,
        body,
        (
            if body.width < COLUMN + 20 { body.width } else { count * COLUMN + 5 },
            lines.len().div_ceil(count.into()) + 2,
        ),
        Role::Accent,
        "Keys",
    );
    let hidden = lines.len().saturating_sub(usize::from(inside.height * count));
    let mut lines = lines.into_iter().skip(scroll.min(hidden));
    for column in columns(inside, [if count == 2 { COLUMN } else { 0 }, 0]) {
        painter.lines(column, lines.by_ref().take(if column.is_empty() { 0 } else { column.height.into() }));
    }
    format!("{}`esc` close   The mouse clicks, drags and scrolls.", if hidden > 0 { "`↑↓` more keys  " } else { "" })
}
