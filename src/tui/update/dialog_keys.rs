//! Handles the keys and the pasted text that an open dialog takes.
//!
//! For each key the dialog is taken off the queue. Its handler puts it back, unless the key closes it. The dialog that
//! closes may be the one that reported a lost worker, so closing one starts a new worker if there is none.

use crossterm::event::{Event, KeyCode, KeyEvent};
use tui_input::{Input, backend::crossterm::to_input_request};

use super::{context::Update, input::with_line_feeds};
use crate::{
    error::{Result, input_error},
    tui::{
        action::{Action, View},
        bindings::{BINDINGS, key_name, lookup},
        dialog::{Dialog, InputPurpose, MessageBox, Picker},
        message::Effect,
    },
};

const MAX_INPUT_CHARS: usize = 10_000;

impl Update<'_> {
    pub(super) fn handle_dialog_key(&mut self, key: KeyEvent) {
        let Some(dialog) = self.state.dialogs.pop_front() else { return };
        let name = key_name(key).unwrap_or_default();
        if name == "esc" || name == "ctrl-c" {
            self.cancel_dialog(&dialog);
            return;
        }

        match dialog {
            Dialog::Help { scroll } => self.handle_help_key(scroll, &name),
            Dialog::Message(message) => self.handle_message_key(message, &name),
            Dialog::Picker(picker) => self.handle_picker_key(picker, key, &name),
            Dialog::Input { purpose, input, .. } if name == "enter" => self.submit_input(purpose, input),
            Dialog::Input { .. } => {
                // Typing goes to the dialog at the front of the queue, so it is put back first.
                self.keep_open(dialog);
                self.type_into_dialog(key);
            }
        }
    }

    fn keep_open(&mut self, dialog: Dialog) {
        self.state.dialogs.push_front(dialog);
    }

    fn cancel_dialog(&mut self, dialog: &Dialog) {
        if matches!(dialog, Dialog::Input { purpose: InputPurpose::Filter, .. }) {
            self.state.list_mut().filter.clear();
        } else {
            self.reconnect_if_lost();
        }
    }

    fn handle_help_key(&mut self, scroll: usize, name: &str) {
        if matches!(name, "?" | "q" | "enter") {
            self.reconnect_if_lost();
            return;
        }
        // Only drawing knows how many lines are hidden, so this limit is a rough one.
        let scroll = scroll.saturating_add_signed(rows_moved_by(name)).min(BINDINGS.len());
        self.keep_open(Dialog::Help { scroll });
    }

    fn handle_message_key(&mut self, mut message: MessageBox, name: &str) {
        if let Some(choice) = message.choices.iter().find(|choice| name == choice.key.to_string()) {
            self.handle_dialog_action(choice.action.clone());
            return;
        }
        // Many boxes offer `y` as their choice, so `n` declines it.
        if matches!(name, "enter" | "q" | "n") {
            self.reconnect_if_lost();
            return;
        }

        // Only the view knows how the lines wrap, so this allows for the narrowest box.
        const NARROWEST_TEXT: usize = 40;
        let line_count = message.text.lines().map(|line| line.len() / NARROWEST_TEXT + 1).sum();
        message.scroll = message.scroll.saturating_add_signed(rows_moved_by(name)).min(line_count);
        self.keep_open(Dialog::Message(message));
    }

    fn handle_picker_key(&mut self, mut picker: Picker, key: KeyEvent, name: &str) {
        let is_character = matches!(key.code, KeyCode::Char(_));
        match name {
            "enter" => {
                if let Some(item) = picker.selected() {
                    self.handle_dialog_action(item.action);
                }
            }
            "tab" => {
                let completed = picker.completed();
                self.keep_open(Dialog::Picker(picker));
                if let Some(path) = completed {
                    self.edit_text(|input| *input = Input::new(path));
                }
            }
            // The other keys that move through a list, such as `j` and `home`, edit the text here. So does an arrow
            // that is typed as a character, which has the same name as the arrow key.
            "↑" | "↓" | "pgup" | "pgdn" if !is_character => {
                let last = picker.matching().len().saturating_sub(1);
                picker.cursor = picker.cursor.saturating_add_signed(rows_moved_by(name)).min(last);
                self.keep_open(Dialog::Picker(picker));
            }
            _ => {
                self.keep_open(Dialog::Picker(picker));
                self.type_into_dialog(key);
            }
        }
    }

    fn type_into_dialog(&mut self, key: KeyEvent) {
        let Some(request) = to_input_request(&Event::Key(key)) else { return };
        self.edit_text(|input| {
            input.handle(request);
        });
    }

    pub(super) fn paste_into_dialog(&mut self, text: &str) {
        let pasted = with_line_feeds(text.trim_end_matches(['\r', '\n']));
        self.edit_text(|input| insert_at_cursor(input, &pasted));
    }

    /// Changes the text field of the open dialog, if it has one. A filter applies to its list at once.
    fn edit_text(&mut self, edit: impl FnOnce(&mut Input)) {
        match self.state.dialogs.front_mut() {
            Some(Dialog::Input { purpose, input, error }) => {
                edit(input);
                *error = None;
                if *purpose == InputPurpose::Filter {
                    let filter = input.value().trim().to_owned();
                    let list = self.state.list_mut();
                    list.filter = filter;
                    list.cursor = 0;
                }
            }
            Some(Dialog::Picker(picker)) => {
                edit(&mut picker.input);
                picker.cursor = 0;
                if picker.path_use.is_some() {
                    let typed = picker.input.value().trim().to_owned();
                    self.effects.push(Effect::CompletePath(typed));
                }
            }
            _ => {}
        }
    }

    /// Acts on the text of an input dialog. An error is shown in the dialog, which stays open.
    fn submit_input(&mut self, purpose: InputPurpose, input: Input) {
        if let Err(refusal) = self.use_text(&purpose, input.value().trim()) {
            self.keep_open(Dialog::Input { purpose, input, error: Some(refusal.to_string()) });
        }
    }

    fn use_text(&mut self, purpose: &InputPurpose, text: &str) -> Result<()> {
        match purpose {
            InputPurpose::Value(slider) => self.set_slider_to_typed(slider, text)?,
            InputPurpose::Prompt => self.preview_prompt(text),
            InputPurpose::Export(format) => self.resolve_export_path(*format, text)?,
            InputPurpose::Port => self.serve_on_port(text)?,
            InputPurpose::Weight(set) => self.set_weight(set, text)?,
            InputPurpose::MixName => self.save_mix_as(text)?,
            InputPurpose::Goal => self.tune_to_goal(text)?,
            InputPurpose::Queue => self.enqueue(text)?,
            InputPurpose::MoreSentence => self.take_more_sentence(text)?,
            InputPurpose::LessSentence => self.take_less_sentence(text)?,
            InputPurpose::Filter => {}
        }
        Ok(())
    }

    fn serve_on_port(&mut self, text: &str) -> Result<()> {
        let port = text.parse().map_err(|_| input_error!("a port is a number from 0 to 65535"))?;
        self.reconnect_if_lost();
        self.effects.push(Effect::Serve(port));
        Ok(())
    }
}

/// How many rows down the key of this name moves through a list. It is 0 for a key that does not move.
fn rows_moved_by(name: &str) -> isize {
    // The Train view has no keys of its own that could hide those for moving.
    match lookup(name, View::Train) {
        Some(Action::Move(by)) => by,
        _ => 0,
    }
}

/// Inserts text, and puts the cursor after it. What is before the cursor is then cut to `MAX_INPUT_CHARS`.
fn insert_at_cursor(input: &mut Input, text: &str) {
    let before = input.value().chars().take(input.cursor());
    let after = input.value().chars().skip(input.cursor());

    let mut value: String = before.chain(text.chars()).take(MAX_INPUT_CHARS).collect();
    let cursor = value.chars().count();
    value.extend(after);
    *input = Input::new(value).with_cursor(cursor);
}
