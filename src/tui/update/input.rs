//! Handles keys, pasted text and the mouse. An open dialog takes them all, so typed text never triggers an action.

use crossterm::event::{Event, KeyCode, KeyEvent, KeyEventKind, MouseButton, MouseEvent, MouseEventKind};
use ratatui::layout::Position;
use tui_input::{Input, InputRequest, backend::crossterm::to_input_request};

use super::context::Update;
use crate::{
    error::{Result, input_error},
    text::quote,
    tui::{
        action::{Action, ChatAction, View},
        bindings::{key_name, lookup},
        click::{ClickTarget, ClickTargets},
        dialog::{Dialog, InputPurpose},
        message::Effect,
        widget::slider,
    },
};

const MAX_INPUT_CHARS: usize = 10_000;

impl Update<'_> {
    pub(super) fn handle_input(&mut self, event: Event, click_targets: &ClickTargets) {
        match event {
            Event::Key(key) if key.kind == KeyEventKind::Release => {}
            Event::Key(key) if self.is_editing_chat() => self.handle_chat_key(key),
            Event::Paste(text) if self.state.view == View::Chat && self.state.dialogs.is_empty() => {
                self.paste_into_chat(&text)
            }
            Event::Key(key) => {
                match (key_name(key).and_then(|key| lookup(&key, self.state.view)), self.state.dialogs.is_empty()) {
                    (Some(action @ (Action::Suspend | Action::Redraw)), _) | (Some(action), true) => {
                        self.handle_action(action)
                    }
                    (_, false) => self.handle_dialog_key(key),
                    (None, true) => {}
                }
            }
            Event::Paste(text) => self.edit_text(|input| {
                let (before, after): (Vec<_>, Vec<_>) =
                    input.value().chars().enumerate().partition(|(at, _)| *at < input.cursor());
                let text = text.trim_end_matches(['\r', '\n']).replace("\r\n", "\n").replace('\r', "\n");
                let start: String =
                    before.into_iter().map(|(_, c)| c).chain(text.chars()).take(MAX_INPUT_CHARS).collect();
                let cursor = start.chars().count();
                *input = Input::new(start + &after.into_iter().map(|(_, c)| c).collect::<String>()).with_cursor(cursor);
            }),
            Event::Mouse(mouse) if self.state.dialogs.is_empty() => self.handle_mouse(mouse, click_targets),
            Event::Resize(..) => self.effects.push(Effect::Redraw),
            _ => {}
        }
    }

    fn handle_mouse(&mut self, MouseEvent { kind, column, row, .. }: MouseEvent, click_targets: &ClickTargets) {
        match kind {
            MouseEventKind::ScrollDown if self.state.view == View::Chat => {
                self.handle_chat_action(ChatAction::Scroll(-3))
            }
            MouseEventKind::ScrollUp if self.state.view == View::Chat => self.handle_chat_action(ChatAction::Scroll(3)),
            MouseEventKind::ScrollDown => self.handle_action(Action::Move(1)),
            MouseEventKind::ScrollUp => self.handle_action(Action::Move(-1)),
            MouseEventKind::Up(_) => self.state.dragging = None,
            MouseEventKind::Down(MouseButton::Left) => {
                let under: Vec<_> =
                    click_targets.iter().filter(|(area, _)| area.contains(Position::new(column, row))).collect();
                let is_on_track = under.iter().any(|(_, target)| matches!(target, ClickTarget::SliderTrack(_)));
                for (area, target) in under {
                    match target {
                        ClickTarget::Action(action) => self.handle_action(*action),
                        ClickTarget::Row(index) if *index == self.state.list().cursor && !is_on_track => {
                            self.handle_action(Action::ToggleExpanded)
                        }
                        ClickTarget::Row(index) => self.state.list_mut().cursor = *index,
                        ClickTarget::SliderTrack(held) => self.state.dragging = Some((held.clone(), *area)),
                    }
                }
            }
            _ => {}
        }
        if let (MouseEventKind::Down(_) | MouseEventKind::Drag(_), Some((held, track))) =
            (kind, self.state.dragging.clone())
        {
            self.set_slider(&held, slider::value_at(column.saturating_sub(track.x), track.width));
        }
    }

    /// Changes the text field of the open dialog, if it has one. A filter applies to its list at once.
    fn edit_text(&mut self, edit: impl FnOnce(&mut Input)) {
        let view = self.state.view as usize;
        match self.state.dialogs.front_mut() {
            Some(Dialog::Input { purpose, input, error }) => {
                edit(input);
                *error = None;
                if *purpose == InputPurpose::Filter {
                    self.state.lists[view].filter = input.value().trim().into();
                    self.state.lists[view].cursor = 0;
                }
            }
            Some(Dialog::Picker(picker)) => {
                edit(&mut picker.input);
                picker.cursor = 0;
                self.effects.extend(picker.path_use.map(|_| Effect::CompletePath(picker.input.value().trim().into())));
            }
            _ => {}
        }
    }

    /// Gives a key to the open dialog. That is taken off the queue, and put back unless the key closes it.
    fn handle_dialog_key(&mut self, key: KeyEvent) {
        let (name, Some(mut dialog)) = (key_name(key).unwrap_or_default(), self.state.dialogs.pop_front()) else {
            return;
        };
        let step = |letters: bool| match lookup(&name, View::Train) {
            Some(Action::Move(by))
                if letters || matches!(key.code, KeyCode::Up | KeyCode::Down | KeyCode::PageUp | KeyCode::PageDown) =>
            {
                Some(by)
            }
            _ => None,
        };
        let mut request: Option<InputRequest> = None;
        match (&mut dialog, name.as_str()) {
            (Dialog::Input { purpose: InputPurpose::Filter, .. }, "esc" | "ctrl-c") => {
                return self.state.list_mut().filter.clear();
            }
            (_, "esc" | "ctrl-c") | (Dialog::Help { .. }, "?" | "q" | "enter") => return self.reconnect_if_lost(),
            (Dialog::Help { scroll }, _) => {
                *scroll =
                    scroll.saturating_add_signed(step(true).unwrap_or(0)).min(crate::tui::bindings::BINDINGS.len())
            }
            (Dialog::Message(message), _) => match message.choices.iter().find(|(key, ..)| name == key.to_string()) {
                Some((.., action)) => return self.handle_dialog_action(action.clone()),
                None if ["enter", "q", "n"].contains(&name.as_str()) => return self.reconnect_if_lost(),
                None => {
                    message.scroll =
                        message.scroll.saturating_add_signed(step(true).unwrap_or(0)).min(message.text.lines().count())
                }
            },
            (Dialog::Input { purpose, input, error }, "enter") => match self.submit(purpose, input.value().trim()) {
                Ok(()) => return,
                Err(refusal) => *error = Some(refusal.to_string()),
            },
            (Dialog::Picker(picker), "enter") => {
                return picker
                    .matching()
                    .into_iter()
                    .nth(picker.cursor)
                    .map_or((), |item| self.handle_dialog_action(item.action));
            }
            (Dialog::Picker(picker), "tab") => {
                let completed = picker.completed();
                self.state.dialogs.push_front(dialog);
                return completed.map_or((), |path| self.edit_text(|input| *input = Input::new(path)));
            }
            (Dialog::Picker(picker), _) if step(false).is_some() => {
                picker.cursor = picker
                    .cursor
                    .saturating_add_signed(step(false).unwrap_or(0))
                    .min(picker.matching().len().saturating_sub(1));
            }
            _ => request = to_input_request(&Event::Key(key)),
        }
        self.state.dialogs.push_front(dialog);
        if let Some(request) = request {
            self.edit_text(|input| _ = input.handle(request));
        }
    }

    /// Acts on the text of an input dialog. An error is shown in the dialog, which stays open.
    fn submit(&mut self, purpose: &InputPurpose, text: &str) -> Result<()> {
        match purpose {
            InputPurpose::Value(slider) => {
                let value = text.parse().map_err(|_| input_error!("{} is not a number", quote(text)))?;
                self.state.mixer_state.mix.clone().set(slider, value)?;
                self.state.history.last_move = None;
                self.set_slider(slider, value);
            }
            InputPurpose::Prompt => {
                self.state.mixer_state.row = None;
                self.state.mixer_state.typed = Some(text.to_owned()).filter(|text| !text.is_empty())
            }
            InputPurpose::Export(_) if text.is_empty() => return Err(input_error!("type a path")),
            &InputPurpose::Export(format) => self.effects.push(Effect::ResolveExportPath(format, text.into())),
            InputPurpose::Port => {
                let port = text.parse().map_err(|_| input_error!("a port is a number from 0 to 65535"))?;
                self.reconnect_if_lost();
                self.effects.push(Effect::Serve(port));
            }
            InputPurpose::Weight(set) => self.set_weight(set, text)?,
            InputPurpose::Queue => self.enqueue(text)?,
            InputPurpose::Filter => {}
        }
        Ok(())
    }
}
