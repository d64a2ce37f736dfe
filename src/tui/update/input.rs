//! Gives each key, paste and mouse event to its handler. An open dialog takes them all, so typed text never triggers an
//! action.

use crossterm::event::{Event, KeyEvent, KeyEventKind};

use super::context::Update;
use crate::tui::{
    action::{Action, View},
    bindings::{key_name, lookup},
    click::ClickTargets,
    message::Effect,
};

impl Update<'_> {
    pub(super) fn handle_input(&mut self, event: Event, click_targets: &ClickTargets) {
        let has_dialog = !self.state.dialogs.is_empty();
        match event {
            Event::Key(key) => self.handle_key(key),
            Event::Paste(text) if has_dialog => self.paste_into_dialog(&text),
            Event::Paste(text) if self.state.view == View::Chat => self.paste_into_chat(&text),
            Event::Mouse(mouse) if !has_dialog => self.handle_mouse(mouse, click_targets),
            Event::Resize(..) => self.effects.push(Effect::Redraw),
            _ => {}
        }
    }

    fn handle_key(&mut self, key: KeyEvent) {
        // Any key dismisses the toast.
        self.state.toast = None;

        if key.kind == KeyEventKind::Release {
            return;
        }
        if self.is_editing_chat() {
            self.handle_chat_key(key);
            return;
        }

        let action = key_name(key).and_then(|name| lookup(&name, self.state.view));
        let works_over_dialog = matches!(action, Some(Action::Suspend | Action::Redraw));
        if !self.state.dialogs.is_empty() && !works_over_dialog {
            self.handle_dialog_key(key);
        } else if let Some(action) = action {
            self.handle_action(action);
        }
    }
}

/// Pasted text with a line feed for each line ending, since terminals send carriage returns.
pub(super) fn with_line_feeds(text: &str) -> String {
    text.replace("\r\n", "\n").replace('\r', "\n")
}
