//! Dialogs, over the view. Their keys take the footer's place.

use ratatui::{
    layout::{Constraint::Length, Margin, Rect},
    text::Span,
    widgets::Clear,
};
use tui_input::Input;

use super::columns;
use crate::tui::{
    action::{BINDINGS, Binding},
    dialog::{Dialog, Message, Picker, Purpose},
    state::{List, State},
    theme::Role,
    widget::{Painter, below, row},
};

pub fn draw(p: &mut Painter, body: Rect, footer: Rect, dialog: &Dialog, state: &State) {
    let keys = match dialog {
        Dialog::Help { scroll } => help(p, body, *scroll, state),
        Dialog::Message(message) => tell(p, body, message),
        Dialog::Picker(picker) => pick(p, body, picker),
        // A filter acts as it is typed, so it must not hide the rows.
        Dialog::Input { purpose: Purpose::Filter, input, .. } => {
            let left = p.right(footer, p.prose(Role::Quiet, "`enter` keep  `esc` clear ", u16::MAX).concat());
            return field(p, left, " /", input);
        }
        Dialog::Input { purpose, input, mistake } => {
            let (title, hint) = match purpose {
                Purpose::Value(slider) => {
                    (format!("Set {slider}"), "Any finite number. 0 is the base model, and 1 the adapter as trained.")
                }
                Purpose::Export(_) => ("Export to".into(), "A new folder, or for GGUF a new file."),
                _ => ("Try a prompt".into(), "A user's turn. An empty one goes back to the probes."),
            };
            let inside = window(p, body, (76, 4), Role::Accent, &title);
            field(p, row(inside, 0), "› ", input);
            p.put(
                row(inside, 1),
                if mistake.is_some() { Role::Error } else { Role::Quiet },
                mistake.as_deref().unwrap_or(hint),
            );
            "`enter` accept  `esc` cancel".into()
        }
    };
    p.line(footer, p.prose(Role::Quiet, &format!(" {keys}"), u16::MAX).concat());
}

fn window(p: &mut Painter, body: Rect, (width, height): (u16, usize), border: Role, title: &str) -> Rect {
    let area = body.centered(Length(width), Length(height.min(body.height.into()) as u16));
    // One cell more on each side, so that no wide character is left half under the border.
    let cleared = area.outer(Margin::new(1, 0)).intersection(body).intersection(p.buffer.area);
    p.widget(cleared, Clear);
    p.buffer.set_style(cleared, p.theme[Role::Text]);
    p.framed(area, border, title, Vec::new())
}

/// A line of input, scrolled so that its cursor shows.
fn field(p: &mut Painter, area: Rect, lead: &str, input: &Input) {
    let letters: Vec<_> = input.value().chars().chain([' ']).map(|letter| p.span(Role::Text, letter)).collect();
    let cursor = input.cursor().min(letters.len() - 1);
    let mut room = usize::from(area.width).saturating_sub(lead.len() + 2);
    let fits = |letter: &&Span| room.checked_sub(letter.width()).map(|left| room = left).is_some();
    let first = cursor - letters[..cursor].iter().rev().take_while(fits).count();
    let text = |letters: &[Span]| Span::raw(letters.iter().map(|letter| &*letter.content).collect::<String>());
    let under = letters[cursor].clone().style(ratatui::style::Style::new().reversed());
    p.line(area, [p.span(Role::Key, lead), text(&letters[first..cursor]), under, text(&letters[cursor + 1..])]);
}

fn tell(p: &mut Painter, body: Rect, Message { title, text, is_error, choices, scroll }: &Message) -> String {
    let width = body.width.min(
        text.lines()
            .chain([title.as_str()])
            .map(|line| line.chars().count().min(96) as u16 + 6)
            .max()
            .unwrap_or(0)
            .max(44),
    );
    let lines = if *is_error {
        p.verbatim(Role::Text, text, width.saturating_sub(4))
    } else {
        p.prose(Role::Text, text, width.saturating_sub(4))
    };
    let leave = if choices.is_empty() { "`esc` close" } else { "`esc` cancel" };
    let keys = choices.iter().map(|(key, label, _)| format!("`{key}` {label}   ")).collect::<String>() + leave;
    let inside = window(p, body, (width, lines.len() + 4), if *is_error { Role::Error } else { Role::Accent }, title);
    let room = inside.height.saturating_sub(2);
    let hidden = lines.len().saturating_sub(room.into());
    let last = row(inside, usize::from(inside.height).saturating_sub(1));
    p.lines(Rect { height: room, ..inside }, lines.into_iter().skip(hidden.min(*scroll)));
    p.line(last, p.prose(Role::Text, &keys, u16::MAX).concat());
    if hidden > 0 { "`↑↓` scroll".into() } else { String::new() }
}

fn pick(p: &mut Painter, body: Rect, picker: &Picker) -> String {
    let items = picker.matching();
    let height = picker.items.len().clamp(3, 14) + 4;
    let inside = window(p, body, (76, height), Role::Accent, picker.title);
    field(p, row(inside, 0), "› ", &picker.input);
    if items.is_empty() {
        p.empty(
            below(inside, 1),
            if picker.takes_paths { "Type an adapter's folder, file or hub id." } else { "Nothing matches." },
        );
    }
    p.list(below(inside, 2), &List { cursor: picker.cursor, ..List::default() }, items.len(), |p, index, line| {
        let left = p.right(line, [p.span(Role::Quiet, &items[index].detail)]);
        p.put(left, Role::Text, &items[index].label);
    });
    format!(
        "type to search{}  `↑↓` move  `enter` choose  `esc` cancel",
        if picker.takes_paths { ", or a path or hub id" } else { "" }
    )
}

/// The keys of this view first, in as many columns as fit.
fn help(p: &mut Painter, body: Rect, scroll: usize, state: &State) -> String {
    const COLUMN: u16 = 68;
    let mut groups: Vec<&[Binding]> = BINDINGS.chunk_by(|a, b| a.scope == b.scope).collect();
    groups.sort_by_key(|group| {
        (!group[0].scope.holds_in(state.view), group[0].scope == crate::tui::action::Scope::Moving)
    });
    let mut lines = Vec::new();
    for group in groups {
        lines.push(vec![p.span(Role::Title, group[0].scope.name())]);
        let keyed = group.iter().filter(|binding| !binding.label().is_empty());
        lines.extend(keyed.map(|binding| {
            vec![p.span(Role::Key, format_args!("{:>13}  ", binding.label())), p.span(Role::Text, binding.help)]
        }));
    }
    let count = (body.width.saturating_sub(4) / COLUMN).clamp(1, 2);
    let inside = window(
        p,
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
        p.lines(column, lines.by_ref().take(if column.is_empty() { 0 } else { column.height.into() }));
    }
    format!("{}`esc` close   The mouse clicks, drags and scrolls.", if hidden > 0 { "`↑↓` more keys  " } else { "" })
}
