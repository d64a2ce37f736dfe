//! The state of the Chat view: the conversation, and the editor under it.

use std::cell::Cell;

use ratatui_textarea::{TextArea, WrapMode};
use serde_json::{Value, json};

use crate::{
    data::message,
    engine::protocol::{ChatReplies, ChatRequest},
};

/// The files in the experiment's folder to which conversations are appended.
pub const CHAT_FILE: &str = "chat.jsonl";
pub const PAIRS_FILE: &str = "chat-pairs.jsonl";

#[derive(Default)]
pub struct Conversation {
    pub turns: Vec<Turn>,
    /// The message that is being written. It stays when the user leaves the editor.
    pub draft: TextArea<'static>,
    pub mode: Mode,
    pub shows_base: bool,
    /// The id of the newest request.
    pub request_id: u64,
    /// Whether the worker writes the last reply, and rewrites it when a slider moves.
    pub follows_mix: bool,
    /// What the worker has last said of that request.
    pub replies: ChatReplies,
    /// How many lines it is scrolled back. Drawing limits it, because only drawing knows how many there are.
    pub scroll: Cell<usize>,
    /// The rows that have been appended, so that none is appended twice.
    pub appended: Vec<AppendedRow>,
}

/// A row of training data, and the name of the file that it was appended to.
pub struct AppendedRow {
    pub file: &'static str,
    pub row: Value,
}

/// A user's message and its reply.
#[derive(Clone, Default)]
pub struct Turn {
    pub message: String,
    pub reply: String,
    /// If the user has corrected the reply, what the model had written.
    pub rejected: Option<String>,
}

/// Where the keys go.
#[derive(Default)]
pub enum Mode {
    /// To the view's bindings.
    #[default]
    Reading,
    /// To the draft.
    Writing,
    /// To this copy of the last reply.
    Correcting(Box<TextArea<'static>>),
}

/// An editor that holds `text`, with the cursor at its end.
pub fn editor_with(text: &str) -> TextArea<'static> {
    let mut editor = TextArea::default();
    editor.set_wrap_mode(WrapMode::WordOrGlyph);
    // By default, the line that has the cursor is underlined.
    editor.set_cursor_line_style(Default::default());
    editor.insert_str(text);
    editor
}

impl Conversation {
    /// The editor that takes the keys, if one does.
    pub fn editor_mut(&mut self) -> Option<&mut TextArea<'static>> {
        match &mut self.mode {
            Mode::Reading => None,
            Mode::Writing => Some(&mut self.draft),
            Mode::Correcting(editor) => Some(editor),
        }
    }

    /// Whether the last reply is still being written.
    pub fn is_replying(&self) -> bool {
        self.follows_mix && !self.replies.mix.done && self.replies.failure.is_none()
    }

    /// The messages and replies in turn, without the last reply.
    fn prompt_texts(&self) -> Vec<String> {
        let mut texts = Vec::new();
        for turn in &self.turns {
            texts.push(turn.message.clone());
            texts.push(turn.reply.clone());
        }
        texts.pop();
        texts
    }

    /// What the worker is to reply to, if anything.
    pub fn request(&self) -> Option<ChatRequest> {
        if !self.follows_mix {
            return None;
        }
        Some(ChatRequest { id: self.request_id, texts: self.prompt_texts(), with_base: self.shows_base })
    }

    fn prompt_messages(&self) -> Vec<Value> {
        let mut messages = Vec::new();
        for (index, text) in self.prompt_texts().iter().enumerate() {
            let role = if index % 2 == 0 { "user" } else { "assistant" };
            messages.push(message(role, text).into());
        }
        messages
    }

    /// The conversation as a row of training data.
    pub fn row(&self) -> Option<Value> {
        let last_turn = self.turns.last()?;
        let mut messages = self.prompt_messages();
        messages.push(message("assistant", &last_turn.reply).into());
        Some(json!({"messages": messages}))
    }

    /// The conversation as a preference pair, if its last reply has been corrected.
    pub fn pair(&self) -> Option<Value> {
        let last_turn = self.turns.last()?;
        let rejected = message("assistant", last_turn.rejected.as_ref()?);
        let chosen = message("assistant", &last_turn.reply);
        Some(json!({"prompt": self.prompt_messages(), "chosen": [chosen], "rejected": [rejected]}))
    }

    /// The file to which the conversation, as it is now, was appended last.
    pub fn appended_to(&self) -> Option<&'static str> {
        if self.appended.is_empty() {
            return None;
        }

        let as_row = self.row();
        let as_pair = self.pair();
        for AppendedRow { file, row } in self.appended.iter().rev() {
            if as_row.as_ref() == Some(row) || as_pair.as_ref() == Some(row) {
                return Some(file);
            }
        }
        None
    }

    pub fn has_appended(&self, file: &str, row: &Value) -> bool {
        self.appended.iter().any(|appended| appended.file == file && appended.row == *row)
    }

    /// Whether it has a correction that is in neither file.
    pub fn has_unsaved_correction(&self) -> bool {
        self.turns.iter().any(|turn| turn.rejected.is_some()) && self.appended_to().is_none()
    }
}
