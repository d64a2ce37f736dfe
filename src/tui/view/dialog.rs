//! Draws the open dialog over the view. The dialog's keys are listed in place of the footer.

use ratatui::{
    layout::{Constraint::Length, Margin, Rect},
    style::Style,
    text::Span,
    widgets::Clear,
};
use tui_input::Input;

use super::layout::columns;
use crate::tui::{
    action::View,
    bindings::{BINDINGS, Binding, Scope},
    dialog::{Dialog, InputPurpose, MessageBox, PathUse, Picker, PickerItem},
    state::{ListState, State},
    theme::Role,
    widget::{PANE_FRAME_WIDTH, Painter, Spans, below, row, text::fit},
};

/// The width of an input dialog, and the least width of a picker.
const INPUT_WIDTH: u16 = 76;
/// The width of one column of the help.
const HELP_COLUMN_WIDTH: u16 = 68;

pub fn draw(painter: &mut Painter, body: Rect, footer: Rect, dialog: &Dialog, state: &State) {
    let keys = match dialog {
        Dialog::Help { scroll } => help(painter, body, *scroll, state),
        Dialog::Message(message) => message_box(painter, body, message),
        Dialog::Picker(picker) => picker_box(painter, body, picker),
        Dialog::Input { purpose: InputPurpose::Filter, input, .. } => {
            filter_line(painter, footer, input);
            return;
        }
        Dialog::Input { purpose, input, error } => input_box(painter, body, purpose, input, error.as_deref(), state),
    };
    painter.line(footer, painter.with_keys(Role::Quiet, &format!(" {keys}")));
}

/// Clears and frames a box in the middle of `body`, and returns the area inside it.
fn window(painter: &mut Painter, body: Rect, width: u16, height: usize, border: Role, title: &str) -> Rect {
    let height = height.min(body.height.into()) as u16;
    let area = body.centered(Length(width), Length(height));

    // One cell more is cleared on each side, so that no wide character is left half under the border.
    let cleared = area.outer(Margin::new(1, 0)).intersection(body).intersection(painter.buffer.area);
    painter.widget(cleared, Clear);
    painter.buffer.set_style(cleared, painter.theme[Role::Text]);

    painter.pane_with_border(area, border, title, Vec::new())
}

/// Draws a text field after the prefix `lead`, scrolled so that its cursor is visible.
fn input_line(painter: &mut Painter, area: Rect, lead: &str, input: &Input) {
    let mut letters: Spans = input.value().chars().map(|letter| painter.span(Role::Text, letter)).collect();
    // The cursor is on this space when it is at the end of the text.
    letters.push(painter.span(Role::Text, ' '));
    let cursor = input.cursor().min(letters.len() - 1);

    // The text is shown from the earliest letter that leaves room for the cursor, which may be 2 cells wide.
    let mut room = usize::from(area.width).saturating_sub(lead.len() + 2);
    let mut first_shown = cursor;
    while first_shown > 0 && letters[first_shown - 1].width() <= room {
        first_shown -= 1;
        room -= letters[first_shown].width();
    }

    let before = joined(&letters[first_shown..cursor]);
    let under_cursor = letters[cursor].clone().style(Style::new().reversed());
    let after = joined(&letters[cursor + 1..]);
    painter.line(area, [painter.span(Role::Key, lead), before, under_cursor, after]);
}

fn joined(letters: &[Span]) -> Span<'static> {
    let text: String = letters.iter().map(|letter| &*letter.content).collect();
    Span::raw(text)
}

/// Draws a filter in the footer. It acts as it is typed, so it must not hide the rows.
fn filter_line(painter: &mut Painter, footer: Rect, input: &Input) {
    let keys = painter.with_keys(Role::Quiet, "`enter` keep  `esc` clear ");
    let left = painter.right_aligned(footer, keys);
    input_line(painter, left, " /", input);
}

/// Draws an input dialog, and returns the key hints for the footer.
fn input_box(
    painter: &mut Painter,
    body: Rect,
    purpose: &InputPurpose,
    input: &Input,
    error: Option<&str>,
    state: &State,
) -> String {
    let form_hint = state.worker.chat_format.form.hint();
    let question = Question::of(purpose, form_hint.as_deref());
    // The 4 lines are the input, the hint or the error, and two of border.
    let inside = window(painter, body, INPUT_WIDTH, 4, Role::Accent, &question.title);

    input_line(painter, row(inside, 0), "› ", input);
    match error {
        Some(error) => painter.text(row(inside, 1), Role::Error, error),
        None => painter.text(row(inside, 1), Role::Quiet, question.hint),
    }
    "`enter` accept  `esc` cancel".into()
}

/// What an input dialog asks for.
struct Question<'a> {
    title: String,
    hint: &'a str,
}

impl<'a> Question<'a> {
    /// `form_hint` says what becomes of a typed prompt, if anything does.
    fn of(purpose: &InputPurpose, form_hint: Option<&'a str>) -> Self {
        match purpose {
            InputPurpose::Value(slider) => Self {
                title: format!("Set {slider}"),
                hint: "Any finite number. 0 is the base model, and 1 the adapter as trained.",
            },
            InputPurpose::Export(_) => {
                Self { title: "Export to".into(), hint: "A new folder, or for GGUF a new file." }
            }
            InputPurpose::Port => Self {
                title: "Serve on port".into(),
                hint: "For this machine only. Its replies follow the sliders. S stops it.",
            },
            InputPurpose::Weight(set) => Self {
                title: format!("The weight of {set}"),
                hint: "How much its loss counts in tuning. 0 leaves it out.",
            },
            InputPurpose::MixName => Self {
                title: "Save the mix as".into(),
                hint: "A name, such as short. The server offers it as a model.",
            },
            InputPurpose::Goal => Self {
                title: "Tune to a goal of loss, metric, length, reward or drift".into(),
                hint: "min length, keep 95% of metric   or   max metric, drift <= 0.1",
            },
            InputPurpose::Queue => Self {
                title: "Queue the config as it is, or type a grid".into(),
                hint: "This would queue four runs: lora.r=8,32 learning_rate=1e-4,3e-4",
            },
            InputPurpose::MoreSentence => Self {
                title: "A new slider: what should it do at 1?".into(),
                hint: "Tell the model, as in: Answer in one short sentence.",
            },
            InputPurpose::LessSentence => Self {
                title: "And at -1? This may be left empty".into(),
                hint: "The opposite, as in: Answer at length, with every detail.",
            },
            // A filter is typed in the footer, so it never comes here.
            InputPurpose::Prompt | InputPurpose::Filter => {
                let usual_hint = "Type a message for the model. An empty one goes back to the examples.";
                Self { title: "Try a prompt".into(), hint: form_hint.unwrap_or(usual_hint) }
            }
        }
    }
}

/// Draws a message box, and returns the key hints for the footer.
fn message_box(painter: &mut Painter, body: Rect, message: &MessageBox) -> String {
    let width = message_width(message).min(body.width);
    let text_width = width.saturating_sub(PANE_FRAME_WIDTH);
    let lines = if message.is_error {
        painter.wrap_plain(Role::Text, &message.text, text_width)
    } else {
        painter.wrap_with_keys(Role::Text, &message.text, text_width)
    };

    let border = if message.is_error { Role::Error } else { Role::Accent };
    // Besides the text, there are two lines of border, an empty line and the line of choices.
    let inside = window(painter, body, width, lines.len() + 4, border, &message.title);
    let text_area = Rect { height: inside.height.saturating_sub(2), ..inside };
    let last_line = row(inside, usize::from(inside.height).saturating_sub(1));

    let hidden = lines.len().saturating_sub(text_area.height.into());
    painter.lines(text_area, lines.into_iter().skip(message.scroll.min(hidden)));
    painter.line(last_line, painter.with_keys(Role::Text, &choice_keys(message)));

    if hidden > 0 { "`↑↓` scroll".into() } else { String::new() }
}

/// The width of a box that holds the message's title and its longest line, within limits.
fn message_width(message: &MessageBox) -> u16 {
    const MAX_TEXT_WIDTH: usize = 96;
    const SPARE_CELLS: u16 = 2;
    const MIN_WIDTH: u16 = 44;

    let longest_line = message.text.lines().map(|line| line.chars().count()).max().unwrap_or(0);
    let longest = longest_line.max(message.title.chars().count());
    (longest.min(MAX_TEXT_WIDTH) as u16 + PANE_FRAME_WIDTH + SPARE_CELLS).max(MIN_WIDTH)
}

fn choice_keys(message: &MessageBox) -> String {
    if message.choices.is_empty() {
        return "`esc` close".into();
    }
    let choices: String =
        message.choices.iter().map(|choice| format!("`{}` {}   ", choice.key, choice.label)).collect();
    choices + "`esc` cancel"
}

/// Draws a picker, and returns the key hints for the footer.
fn picker_box(painter: &mut Painter, body: Rect, picker: &Picker) -> String {
    let items = picker.matching();
    let takes_path = picker.path_use.is_some();
    // The box does not shrink as the search narrows. Its border, the input and an empty line take 4 lines.
    // The list has from 3 to 14 lines, and scrolls if there are more items.
    let height = picker.items.len().max(items.len()).clamp(3, 14) + 4;
    // Paths are long, so their picker widens with the view, up to 120 cells.
    let width = if takes_path { body.width.saturating_sub(4).clamp(INPUT_WIDTH, 120) } else { INPUT_WIDTH };
    let inside = window(painter, body, width, height, Role::Accent, picker.title);

    input_line(painter, row(inside, 0), "› ", &picker.input);
    if items.is_empty() {
        let advice = match picker.path_use {
            Some(PathUse::Set) => "Type the path of a data file, or of another experiment.",
            Some(_) => "Type the path of an adapter or of another experiment, or a hub id.",
            None => "Nothing matches.",
        };
        painter.placeholder(below(inside, 1), advice);
    }
    let list = ListState { cursor: picker.cursor, ..ListState::default() };
    painter.list(below(inside, 2), &list, items.len(), |painter, index, line| {
        picker_row(painter, line, &items[index]);
    });

    let path_keys = if takes_path { " or a path  `tab` complete" } else { "" };
    format!("type to search{path_keys}  `↑↓` move  `enter` choose  `esc` cancel")
}

/// Draws an item's label and its detail. However long the label is, the detail may take a third of the line.
fn picker_row(painter: &mut Painter, line: Rect, item: &PickerItem) {
    let label = painter.span(Role::Text, &item.label);
    let width = usize::from(line.width);
    let detail_width = width.saturating_sub(label.width() + 2).max(width / 3);
    let detail = fit(vec![painter.span(Role::Quiet, &item.detail)], detail_width);

    let left = painter.right_aligned(line, detail);
    painter.line(left, [label]);
}

/// Draws the key bindings in one or two columns, and returns the key hints for the footer.
fn help(painter: &mut Painter, body: Rect, scroll: usize, state: &State) -> String {
    let lines = help_lines(painter, state.view);
    let column_count = (body.width.saturating_sub(PANE_FRAME_WIDTH) / HELP_COLUMN_WIDTH).clamp(1, 2);
    // With fewer than 20 cells to spare beside one column, the box is as wide as the view. The gap after the first
    // column takes one cell.
    let is_narrow = body.width < HELP_COLUMN_WIDTH + 20;
    let width = if is_narrow { body.width } else { column_count * HELP_COLUMN_WIDTH + PANE_FRAME_WIDTH + 1 };
    let height = lines.len().div_ceil(column_count.into()) + 2;
    let inside = window(painter, body, width, height, Role::Accent, "Keys");
    // The first width of 0 takes the spare room, and a second one hides its column.
    let widths = if column_count == 2 { [HELP_COLUMN_WIDTH, 0] } else { [0, 0] };

    let hidden = lines.len().saturating_sub(usize::from(inside.height * column_count));
    let mut lines = lines.into_iter().skip(scroll.min(hidden));
    for column in columns(inside, widths) {
        if !column.is_empty() {
            painter.lines(column, lines.by_ref().take(column.height.into()));
        }
    }

    let scroll_keys = if hidden > 0 { "`↑↓` more keys  " } else { "" };
    format!("{scroll_keys}`esc` close   The mouse clicks, drags and scrolls.")
}

/// A heading and the keys of each scope. The scopes of this view come first, with navigation as the last of them.
fn help_lines(painter: &Painter, view: View) -> Vec<Spans> {
    let mut groups: Vec<&[Binding]> = BINDINGS.chunk_by(|a, b| a.scope == b.scope).collect();
    groups.sort_by_key(|group| place_in_help(group[0].scope, view));

    let mut lines = Vec::new();
    for group in groups {
        lines.push(vec![painter.span(Role::Title, group[0].scope.name())]);
        for binding in group {
            let label = binding.label();
            if !label.is_empty() {
                let keys = painter.span(Role::Key, format_args!("{label:>13}  "));
                lines.push(vec![keys, painter.span(Role::Text, binding.help)]);
            }
        }
    }
    lines
}

/// Where a scope comes in the help of a view. The lowest is first.
fn place_in_help(scope: Scope, view: View) -> u8 {
    if !scope.applies_in(view) {
        2
    } else if scope == Scope::Navigation {
        1
    } else {
        0
    }
}
