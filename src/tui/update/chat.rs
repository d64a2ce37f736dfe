//! Handles the Chat view: its editor, its requests to the worker, and appending a conversation to a data file.

use crossterm::event::{KeyCode, KeyEvent, KeyModifiers};
use serde_json::Value;

use super::{context::Update, input::with_line_feeds};
use crate::{
    data::ReplyParts,
    engine::protocol::{ChatReplies, Command},
    error::Result,
    random::Key,
    text::display_path,
    tui::{
        action::{Action, ChatAction, View},
        bindings::{key_name, lookup},
        dialog::{Choice, Dialog, DialogAction},
        message::Effect,
        state::{AppendedRow, CHAT_FILE, Mode, PAIRS_FILE, Turn, editor_with},
    },
};

/// The most text that the editor takes.
const MAX_EDITOR_BYTES: usize = 256 << 10;

impl Update<'_> {
    /// Does an action, but asks first if it would drop a correction that has not been saved.
    pub(super) fn handle_chat_action(&mut self, action: ChatAction) {
        let chat = &self.state.chat;
        let is_last_unsaved = chat.turns.last().is_some_and(Turn::has_unsaved_correction);
        let question = match action {
            ChatAction::Clear if chat.has_unsaved_correction() => "Begin a new conversation?",
            ChatAction::Again if is_last_unsaved => "Generate the reply again?",
            ChatAction::RemoveTurn if is_last_unsaved => "Take back the last message?",
            _ => return self.do_chat_action(action),
        };
        self.ask_before_dropping(question, Choice::new('y', "drop it", DialogAction::DropCorrection(action)));
    }

    pub(super) fn do_chat_action(&mut self, action: ChatAction) {
        let chat = &mut self.state.chat;
        let is_reply_unfinished = chat.is_replying() || chat.replies.mix.is_cut || chat.replies.failure.is_some();
        match action {
            ChatAction::Write => chat.mode = Mode::Writing,
            ChatAction::Scroll(by) => chat.scroll.set(chat.scroll.get().saturating_add_signed(by)),
            ChatAction::ToggleBase => {
                chat.shows_base = !chat.shows_base;
                self.send_chat_request();
            }
            ChatAction::Clear => self.clear_conversation(),

            // The actions from here on need a conversation.
            _ if chat.turns.is_empty() => {
                self.state.show_toast("there is no conversation yet: press i to write a message");
            }
            ChatAction::Again => self.ask_for_reply(),
            ChatAction::Correct => self.begin_correction(),
            ChatAction::RemoveTurn => self.take_back_turn(),

            ChatAction::Append if is_reply_unfinished => {
                self.state.show_toast("an unfinished reply cannot be saved: press c to correct it");
            }
            ChatAction::Append => self.append_conversation(),
            ChatAction::AppendPair => self.append_pairs(),
        }
    }

    pub(super) fn is_editing_chat(&self) -> bool {
        self.state.view == View::Chat && self.state.dialogs.is_empty() && !matches!(self.state.chat.mode, Mode::Reading)
    }

    /// Gives a key to the editor, unless it is one that keeps its binding there.
    pub(super) fn handle_chat_key(&mut self, key: KeyEvent) {
        let name = key_name(key).unwrap_or_default();
        if self.keeps_binding_in_editor(&name)
            && let Some(action) = lookup(&name, View::Chat)
        {
            self.handle_action(action);
            return;
        }

        let Some(editor) = self.state.chat.editor_mut() else { return };
        let is_enter_with_modifier = key.code == KeyCode::Enter && key.modifiers != KeyModifiers::NONE;
        if is_enter_with_modifier || name == "ctrl-j" {
            editor.insert_newline();
        } else if name == "enter" {
            let text = editor.lines().join("\n");
            self.submit_editor(text);
        } else if name == "esc" || name == "ctrl-c" {
            self.leave_chat_editor();
        } else {
            editor.input(key);
        }
    }

    /// A draft stays when its editor is left, but a correction does not, so the user is asked about one that they have begun.
    fn leave_chat_editor(&mut self) {
        let chat = &self.state.chat;
        if let Mode::Correcting(editor) = &chat.mode
            && chat.turns.last().is_some_and(|turn| editor_with(&turn.text_to_correct()).lines() != editor.lines())
        {
            let choices = vec![Choice::new('y', "drop it", DialogAction::CancelCorrection)];
            self.show_dialog(Dialog::message("Cancel the correction?", "In the editor, `enter` accepts it.", choices));
        } else {
            self.close_chat_editor();
        }
    }

    pub(super) fn close_chat_editor(&mut self) {
        self.state.chat.mode = Mode::Reading;
    }

    /// Whether a key does its usual action, and is not typed. While the draft is empty, the arrows and the tab keys do.
    fn keeps_binding_in_editor(&self, name: &str) -> bool {
        let chat = &self.state.chat;
        match name {
            "ctrl-z" | "ctrl-l" | "pgup" | "pgdn" => true,
            "←" | "→" | "↑" | "↓" | "tab" | "shift-tab" => {
                matches!(chat.mode, Mode::Writing) && chat.draft.is_empty()
            }
            _ => false,
        }
    }

    /// Inserts pasted text, and opens the editor for it if need be.
    pub(super) fn paste_into_chat(&mut self, text: &str) {
        if matches!(self.state.chat.mode, Mode::Reading) {
            self.state.chat.mode = Mode::Writing;
        }
        let Some(editor) = self.state.chat.editor_mut() else { return };

        let held_bytes: usize = editor.lines().iter().map(String::len).sum();
        if held_bytes + text.len() > MAX_EDITOR_BYTES {
            self.state.show_toast(format_args!("the editor takes at most {} KiB", MAX_EDITOR_BYTES >> 10));
            return;
        }
        editor.insert_str(with_line_feeds(text));
    }

    /// Takes the editor's text as a correction, or sends it as a message.
    fn submit_editor(&mut self, text: String) {
        if text.trim().is_empty() {
            return;
        }
        let chat = &self.state.chat;
        if matches!(chat.mode, Mode::Correcting(_)) && !chat.turns.is_empty() {
            self.take_correction(text);
        } else {
            self.send_message(text);
        }
    }

    fn send_message(&mut self, message: String) {
        let chat = &mut self.state.chat;
        if chat.is_replying() {
            self.state.show_toast("the last reply is not finished: wait, or press esc twice to stop it");
            return;
        }
        let is_last_reply_empty = chat.turns.last().is_some_and(|turn| turn.reply == ReplyParts::default());
        if is_last_reply_empty && chat.replies.failure.is_some() {
            self.state.show_toast("the last message has no reply: press esc, then d to take it back");
            return;
        }

        chat.turns.push(Turn { message, ..Turn::default() });
        chat.draft = editor_with("");
        self.ask_for_reply();
    }

    fn begin_correction(&mut self) {
        let chat = &mut self.state.chat;
        let Some(turn) = chat.turns.last() else { return };
        chat.mode = Mode::Correcting(Box::new(editor_with(&turn.text_to_correct())));
        if chat.is_replying() {
            self.stop_reply();
        }
    }

    fn take_correction(&mut self, text: String) {
        let chat = &mut self.state.chat;
        let Some(turn) = chat.turns.last_mut() else { return };
        turn.correct(text, &chat.format);
        chat.mode = Mode::Reading;

        // `rejected` has the model's text if the user's differs from it. The user's reply is then complete, whatever
        // became of the model's.
        if turn.rejected.is_some() {
            chat.replies.mix.is_cut = false;
            chat.replies.failure = None;
            self.stop_reply();
        }
    }

    /// Asks for the last reply, from its beginning.
    fn ask_for_reply(&mut self) {
        let chat = &mut self.state.chat;
        let Some(turn) = chat.turns.last_mut() else { return };
        turn.reply = ReplyParts::default();
        turn.inline_thought = None;
        turn.rejected = None;
        turn.is_saved = false;
        chat.format = self.state.worker.chat_format.clone();

        // The next id is a hash of the last, and not one more, so that it does not run into another viewer's ids.
        let Key(next_id) = Key(chat.request_id).with(1);
        chat.request_id = next_id;
        // While this is set, the worker writes the reply, and writes it again when a slider moves.
        chat.follows_mix = true;
        chat.replies = ChatReplies::default();
        chat.scroll.set(0);
        self.send_chat_request();
    }

    fn send_chat_request(&mut self) {
        self.send(Command::Chat(self.state.chat.request()));
    }

    /// Keeps the last reply as it is now, whatever the sliders do.
    pub(super) fn stop_reply(&mut self) {
        let chat = &mut self.state.chat;
        let is_uncorrected = chat.turns.last().is_some_and(|turn| turn.rejected.is_none());
        if chat.is_replying() && is_uncorrected {
            chat.replies.mix.is_cut = true;
        }
        chat.follows_mix = false;
        self.send(Command::Chat(None));
    }

    pub(super) fn handle_chat_replies(&mut self, replies: ChatReplies) {
        let chat = &mut self.state.chat;
        // The reply that is being corrected is the rejected side of a pair, so it must stay as the user has seen it.
        let is_correcting = matches!(chat.mode, Mode::Correcting(_));
        if !chat.follows_mix || replies.id != chat.request_id || is_correcting {
            return;
        }
        let Some(turn) = chat.turns.last_mut() else { return };

        // The old reply stays on screen until the new one has begun.
        if replies.mix.parts != ReplyParts::default() || replies.mix.done {
            turn.reply.clone_from(&replies.mix.parts);
            turn.inline_thought.clone_from(&replies.inline_thought);
        }
        chat.format = self.state.worker.chat_format.clone();
        chat.replies = replies;
    }

    /// Removes the last turn. Its message becomes the draft, unless there is one.
    fn take_back_turn(&mut self) {
        let chat = &mut self.state.chat;
        let Some(turn) = chat.turns.pop() else { return };
        if chat.draft.is_empty() {
            chat.draft = editor_with(&turn.message);
        }

        self.stop_reply();
        self.state.chat.replies = ChatReplies::default();
    }

    /// Offers to save the conversation's corrections, or to `drop_them`.
    pub(super) fn ask_before_dropping(&mut self, question: &str, drop_them: Choice) {
        let run = |action| DialogAction::Run(Some(View::Chat), Action::Chat(action));
        let choices = vec![
            Choice::new('a', "append it first", run(ChatAction::Append)),
            Choice::new('A', "as a pair", run(ChatAction::AppendPair)),
            drop_them,
        ];
        self.show_dialog(Dialog::message(question, "The Chat view has a correction that has not been saved.", choices));
    }

    pub(super) fn clear_conversation(&mut self) {
        self.stop_reply();

        let chat = &mut self.state.chat;
        chat.turns.clear();
        chat.replies = ChatReplies::default();
        chat.mode = Mode::Reading;
    }

    fn append_conversation(&mut self) {
        if let Some(row) = self.state.chat.row() {
            self.append(CHAT_FILE, row);
        }
    }

    fn append_pairs(&mut self) {
        let pairs = self.state.chat.pairs();
        if pairs.is_empty() {
            self.state.show_toast("a pair needs a corrected reply: press c to correct the last one");
        }
        for pair in pairs {
            self.append(PAIRS_FILE, pair);
        }
    }

    fn append(&mut self, file: &'static str, row: Value) {
        if self.state.chat.has_appended(file, &row) {
            self.state.chat.mark_saved(file, &row);
            self.state.show_toast(format_args!("this conversation is in {file} already"));
        } else {
            self.effects.push(Effect::AppendRow(file, row));
        }
    }

    pub(super) fn row_appended(&mut self, file: &'static str, row: Result<Value>) {
        match row {
            Ok(row) => {
                self.state.chat.mark_saved(file, &row);
                self.state.chat.appended.push(AppendedRow { file, row });
                let path = self.state.experiment.root.join(file);
                self.state.show_toast(format!("appended to {}", display_path(&path)));
            }
            Err(error) => self.show_error("The conversation was not saved", error),
        }
    }
}
