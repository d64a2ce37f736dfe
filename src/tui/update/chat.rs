//! Handles the Chat view: its editor, its requests to the worker, and appending a conversation to a data file.

use crossterm::event::{KeyCode, KeyEvent, KeyModifiers};
use serde_json::Value;

use super::context::Update;
use crate::{
    engine::protocol::{ChatReplies, Command},
    error::Result,
    random::Key,
    text::display_path,
    tui::{
        action::{Action, ChatAction, View},
        bindings::{key_name, lookup},
        conversation::{CHAT_FILE, Mode, PAIRS_FILE, Turn, editor_with},
        dialog::{Dialog, DialogAction},
        message::Effect,
    },
};

/// The most text that the editor takes.
const MAX_EDITOR_BYTES: usize = 256 << 10;

impl Update<'_> {
    pub(super) fn is_editing_chat(&self) -> bool {
        self.state.view == View::Chat && self.state.dialogs.is_empty() && !matches!(self.state.chat.mode, Mode::Reading)
    }

    /// Gives a key to the editor. While the draft is empty, the arrows still reach the sliders.
    pub(super) fn handle_chat_key(&mut self, key: KeyEvent) {
        let name = key_name(key).unwrap_or_default();
        let is_idle = matches!(self.state.chat.mode, Mode::Writing) && self.state.chat.draft.is_empty();
        let is_bound = match name.as_str() {
            "ctrl-z" | "ctrl-l" | "pgup" | "pgdn" => true,
            "←" | "→" | "↑" | "↓" | "tab" | "shift-tab" => is_idle,
            _ => false,
        };
        if let Some(action) = lookup(&name, View::Chat).filter(|_| is_bound) {
            return self.handle_action(action);
        }
        let Some(editor) = self.state.chat.editor_mut() else { return };
        match name.as_str() {
            _ if key.code == KeyCode::Enter && key.modifiers != KeyModifiers::NONE => editor.insert_newline(),
            "ctrl-j" => editor.insert_newline(),
            "enter" => self.submit_editor(),
            "esc" | "ctrl-c" => self.state.chat.mode = Mode::Reading,
            _ => _ = editor.input(key),
        }
    }

    /// Inserts pasted text, and opens the editor for it if need be.
    pub(super) fn paste_into_chat(&mut self, text: &str) {
        if matches!(self.state.chat.mode, Mode::Reading) {
            self.state.chat.mode = Mode::Writing;
        }
        let Some(editor) = self.state.chat.editor_mut() else { return };
        if editor.lines().iter().map(String::len).sum::<usize>() + text.len() > MAX_EDITOR_BYTES {
            return self.state.show_toast(format_args!("the editor takes at most {} KiB", MAX_EDITOR_BYTES >> 10));
        }
        editor.insert_str(text.replace("\r\n", "\n").replace('\r', "\n"));
    }

    /// Sends the draft, or takes the correction.
    fn submit_editor(&mut self) {
        let chat = &mut self.state.chat;
        let text = chat.editor_mut().map(|editor| editor.lines().join("\n")).unwrap_or_default();
        let has_no_reply =
            chat.turns.last().is_some_and(|turn| turn.reply.is_empty()) && chat.replies.failure.is_some();
        match (&chat.mode, chat.turns.len().checked_sub(1)) {
            _ if text.trim().is_empty() => {}
            (Mode::Correcting(_), Some(last)) => {
                let turn = &mut chat.turns[last];
                let model_wrote = turn.rejected.take().unwrap_or(turn.reply.clone());
                (turn.rejected, turn.reply) = (Some(model_wrote).filter(|old| *old != text), text);
                chat.mode = Mode::Reading;
                if turn.rejected.is_some() {
                    (chat.replies.is_cut, chat.replies.failure) = (false, None);
                    self.stop_reply();
                }
            }
            _ if chat.is_replying() => {
                self.state.show_toast("the last reply is not finished: wait, or press esc twice to stop it")
            }
            _ if has_no_reply => {
                self.state.show_toast("the last message has no reply: press esc, then d to take it back")
            }
            _ => {
                chat.turns.push(Turn { message: text, ..Turn::default() });
                chat.draft = editor_with("");
                self.ask_for_reply();
            }
        }
    }

    /// Asks for the last reply, from its beginning.
    fn ask_for_reply(&mut self) {
        let chat = &mut self.state.chat;
        let Some(turn) = chat.turns.last_mut() else { return };
        (turn.reply, turn.rejected) = (String::new(), None);
        (chat.request_id, chat.follows_mix, chat.replies) =
            (Key(chat.request_id).with(1).0, true, ChatReplies::default());
        chat.scroll.set(0);
        self.send(Command::Chat(self.state.chat.request()));
    }

    /// Keeps the last reply as it is now, whatever the sliders do.
    pub(super) fn stop_reply(&mut self) {
        let chat = &mut self.state.chat;
        chat.replies.is_cut |= chat.is_replying() && chat.turns.last().is_some_and(|turn| turn.rejected.is_none());
        chat.follows_mix = false;
        self.send(Command::Chat(None));
    }

    pub(super) fn handle_chat_replies(&mut self, replies: ChatReplies) {
        let chat = &mut self.state.chat;
        if let Some(turn) = chat.turns.last_mut().filter(|_| chat.follows_mix && replies.id == chat.request_id) {
            // The old reply stays on screen until the new one has begun.
            if !replies.mix.text.is_empty() || replies.mix.done {
                turn.reply.clone_from(&replies.mix.text);
            }
            chat.replies = replies;
        }
    }

    pub(super) fn clear_conversation(&mut self) {
        self.stop_reply();
        let chat = &mut self.state.chat;
        (chat.turns, chat.replies, chat.mode) = (Vec::new(), ChatReplies::default(), Mode::Reading);
    }

    pub(super) fn handle_chat_action(&mut self, action: ChatAction) {
        let chat = &mut self.state.chat;
        match action {
            ChatAction::Write => chat.mode = Mode::Writing,
            ChatAction::Scroll(by) => chat.scroll.set(chat.scroll.get().saturating_add_signed(by)),
            ChatAction::ToggleBase => {
                chat.shows_base = !chat.shows_base;
                self.send(Command::Chat(self.state.chat.request()));
            }
            ChatAction::Clear if chat.has_unsaved_correction() => {
                let keep = ('a', "append it first", DialogAction::Run(None, Action::Chat(ChatAction::Append)));
                let choices = vec![keep, ('y', "drop it", DialogAction::ClearConversation)];
                self.show_dialog(Dialog::message(
                    "Begin a new conversation?",
                    "This one has a correction that has not been saved.",
                    choices,
                ));
            }
            ChatAction::Clear => self.clear_conversation(),
            _ if chat.turns.is_empty() => {
                self.state.show_toast("there is no conversation yet: press i to write a message")
            }
            ChatAction::Again => self.ask_for_reply(),
            ChatAction::Correct => {
                chat.mode = Mode::Correcting(editor_with(chat.turns.last().map_or("", |turn| &turn.reply)).into());
                if chat.is_replying() {
                    self.stop_reply();
                }
            }
            ChatAction::RemoveTurn => {
                let message = chat.turns.pop().unwrap_or_default().message;
                if chat.draft.is_empty() {
                    chat.draft = editor_with(&message);
                }
                self.stop_reply();
                self.state.chat.replies = ChatReplies::default();
            }
            _ if chat.is_replying() || chat.replies.is_cut || chat.replies.failure.is_some() => {
                self.state.show_toast("an unfinished reply cannot be saved: press c to correct it")
            }
            ChatAction::Append => self.append(CHAT_FILE, self.state.chat.row()),
            ChatAction::AppendPair => self.append(PAIRS_FILE, self.state.chat.pair()),
        }
    }

    fn append(&mut self, file: &'static str, row: Option<Value>) {
        match row {
            None => self.state.show_toast("a pair needs a corrected reply: press c to correct the last one"),
            Some(row) if self.state.chat.appended.contains(&(file, row.clone())) => {
                self.state.show_toast(format_args!("this conversation is in {file} already"))
            }
            Some(row) => self.effects.push(Effect::AppendRow(file, row)),
        }
    }

    pub(super) fn row_appended(&mut self, file: &'static str, row: Result<Value>) {
        match row {
            Ok(row) => {
                self.state.chat.appended.push((file, row));
                self.state.show_toast(format!("appended to {}", display_path(&self.state.experiment.root.join(file))));
            }
            Err(error) => self.show_dialog(Dialog::error("The conversation was not saved", error, Vec::new())),
        }
    }
}
