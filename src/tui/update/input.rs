//! Keys, pasted text and the mouse. While a dialog is open it takes them all, so typed text never acts as keys.

use crossterm::event::{Event, KeyCode, KeyEvent, KeyEventKind, MouseButton, MouseEvent, MouseEventKind};
use ratatui::layout::Position;
use tui_input::{Input, InputRequest, backend::crossterm::to_input_request};

use super::{Effect, Update};
use crate::{
    engine::protocol::{Command, Task},
    error::{Result, input_error},
    export::Request,
    text::quote,
    tui::{
        action::{Action, lookup, spell},
        dialog::{Dialog, Purpose},
        view::{Hit, Hits},
        widget::slider,
    },
};

const LONGEST_INPUT: usize = 10_000;

impl Update<'_> {
    pub(super) fn input(&mut self, event: Event, hits: &Hits) {
        match event {
            Event::Key(key) if key.kind == KeyEventKind::Release => {}
            Event::Key(key) => {
                match (spell(key).and_then(|key| lookup(&key, self.state.view)), self.state.dialogs.is_empty()) {
                    (Some(action @ (Action::Suspend | Action::Redraw)), _) | (Some(action), true) => self.act(action),
                    (_, false) => self.dialog_key(key),
                    (None, true) => {}
                }
            }
            Event::Paste(text) => self.edit_text(|input| {
                let (before, after): (Vec<_>, Vec<_>) =
                    input.value().chars().enumerate().partition(|(at, _)| *at < input.cursor());
                let text = text.trim_end_matches(['\r', '\n']).replace("\r\n", "\n").replace('\r', "\n");
                let start: String =
                    before.into_iter().map(|(_, c)| c).chain(text.chars()).take(LONGEST_INPUT).collect();
                let cursor = start.chars().count();
                *input = Input::new(start + &after.into_iter().map(|(_, c)| c).collect::<String>()).with_cursor(cursor);
            }),
            Event::Mouse(mouse) if self.state.dialogs.is_empty() => self.mouse(mouse, hits),
            Event::Resize(..) => self.effects.push(Effect::Redraw),
            _ => {}
        }
    }

    fn mouse(&mut self, MouseEvent { kind, column, row, .. }: MouseEvent, hits: &Hits) {
        match kind {
            MouseEventKind::ScrollDown => self.act(Action::Move(1)),
            MouseEventKind::ScrollUp => self.act(Action::Move(-1)),
            MouseEventKind::Up(_) => self.state.dragging = None,
            MouseEventKind::Down(MouseButton::Left) => {
                let under: Vec<_> = hits.iter().filter(|(area, _)| area.contains(Position::new(column, row))).collect();
                let is_on_track = under.iter().any(|(_, hit)| matches!(hit, Hit::Track(_)));
                for (area, hit) in under {
                    match hit {
                        Hit::Act(action) => self.act(*action),
                        Hit::Row(index) if *index == self.state.list().cursor && !is_on_track => self.act(Action::Fold),
                        Hit::Row(index) => self.state.list_mut().cursor = *index,
                        Hit::Track(held) => self.state.dragging = Some((held.clone(), *area)),
                    }
                }
            }
            _ => {}
        }
        if let (MouseEventKind::Down(_) | MouseEventKind::Drag(_), Some((held, track))) =
            (kind, self.state.dragging.clone())
        {
            self.slide(&held, slider::value_at(column.saturating_sub(track.x), track.width));
        }
    }

    fn edit_text(&mut self, edit: impl FnOnce(&mut Input)) {
        let view = self.state.view as usize;
        match self.state.dialogs.front_mut() {
            Some(Dialog::Input { purpose, input, mistake }) => {
                edit(input);
                *mistake = None;
                if *purpose == Purpose::Filter {
                    self.state.lists[view].filter = input.value().trim().into();
                    self.state.lists[view].cursor = 0;
                }
            }
            Some(Dialog::Picker(picker)) => {
                edit(&mut picker.input);
                picker.cursor = 0;
            }
            _ => {}
        }
    }

    fn dialog_key(&mut self, key: KeyEvent) {
        let (name, Some(mut dialog)) = (spell(key).unwrap_or_default(), self.state.dialogs.pop_front()) else { return };
        let step = |letters: bool| match lookup(&name, crate::tui::action::View::Train) {
            Some(Action::Move(by))
                if letters || matches!(key.code, KeyCode::Up | KeyCode::Down | KeyCode::PageUp | KeyCode::PageDown) =>
            {
                Some(by)
            }
            _ => None,
        };
        let mut request: Option<InputRequest> = None;
        match (&mut dialog, name.as_str()) {
            (Dialog::Input { purpose: Purpose::Filter, .. }, "esc" | "ctrl-c") => {
                return self.state.list_mut().filter.clear();
            }
            (_, "esc" | "ctrl-c") | (Dialog::Help { .. }, "?" | "q" | "enter") => return self.rejoin(),
            (Dialog::Help { scroll }, _) => {
                *scroll = scroll.saturating_add_signed(step(true).unwrap_or(0)).min(crate::tui::action::BINDINGS.len())
            }
            (Dialog::Message(message), _) => match message.choices.iter().find(|(key, ..)| name == key.to_string()) {
                Some((.., deed)) => return self.perform(deed.clone()),
                None if ["enter", "q", "n"].contains(&name.as_str()) => return self.rejoin(),
                None => {
                    message.scroll =
                        message.scroll.saturating_add_signed(step(true).unwrap_or(0)).min(message.text.lines().count())
                }
            },
            (Dialog::Input { purpose, input, mistake }, "enter") => match self.submit(purpose, input.value().trim()) {
                Ok(()) => return,
                Err(error) => *mistake = Some(error.to_string()),
            },
            (Dialog::Picker(picker), "enter") => {
                return picker.matching().into_iter().nth(picker.cursor).map_or((), |item| self.perform(item.deed));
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

    fn submit(&mut self, purpose: &Purpose, text: &str) -> Result<()> {
        match purpose {
            Purpose::Value(slider) => {
                let value = text.parse().map_err(|_| input_error!("{} is not a number", quote(text)))?;
                self.state.mixer_state.mix.clone().set(slider, value)?;
                self.state.history.last_move = None;
                self.slide(slider, value);
            }
            Purpose::Prompt => self.state.mixer_state.typed = Some(text.to_owned()).filter(|text| !text.is_empty()),
            Purpose::Export(_) if text.is_empty() => return Err(input_error!("type a path")),
            &Purpose::Export(format) => {
                self.send(Command::Task(Task::Export(Request {
                    format,
                    out: crate::files::absolute(text),
                    dtype: None,
                    force: false,
                })));
            }
            Purpose::Filter => {}
        }
        Ok(())
    }
}
