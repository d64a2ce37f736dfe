//! The state of the Chat view: the conversation, and the editor under it.

use std::cell::Cell;

use ratatui_textarea::{TextArea, WrapMode};
use serde_json::{Value, json};

use crate::{
    data::{Record, ReplyParts, Thought, message, split_reasoning},
    engine::protocol::{ChatFormat, ChatPrompt, ChatReplies, ChatRequest},
};

/// The files in the experiment's folder to which conversations are appended.
pub const CHAT_FILE: &str = "chat.jsonl";
pub const PAIRS_FILE: &str = "chat-pairs.jsonl";
/// The file for the corrections that are in neither when the workbench ends without having asked about them.
pub const UNSAVED_FILE: &str = "chat-unsaved.jsonl";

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
    /// The format in which the model was given the conversation.
    pub format: ChatFormat,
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
    pub reply: ReplyParts,
    /// The markers with which the model's reasoning stays in the text of its message, if it must.
    pub inline_thought: Option<Thought>,
    /// If the user has corrected the reply, all that the model had written.
    pub rejected: Option<ReplyParts>,
    /// Whether the reply, as it is now, has been appended to a file.
    pub is_saved: bool,
}

impl Turn {
    pub fn has_unsaved_correction(&self) -> bool {
        self.rejected.is_some() && !self.is_saved
    }

    /// The text from which a correction begins: the content, with any reasoning that the user has written.
    pub fn text_to_correct(&self) -> String {
        let ReplyParts { reasoning, content, .. } = &self.reply;
        if self.rejected.is_none() || reasoning.is_empty() {
            return content.clone();
        }
        let Thought { open, close } = Thought::usual();
        format!("{open}{reasoning}{close}{content}")
    }

    /// Makes `text` the whole reply, since the model's reasoning and calls have led to another answer. It is no
    /// correction if it is the content that the model wrote.
    pub fn correct(&mut self, text: String, format: &ChatFormat) {
        if text == self.text_to_correct() {
            return;
        }

        // After an earlier correction, the reply is the user's and `rejected` is the model's.
        let model_wrote = self.rejected.take().unwrap_or_else(|| self.reply.clone());
        if text == model_wrote.content {
            self.reply = model_wrote;
        } else {
            // The user's reasoning is in the usual tags. They stay in the text unless the model has markers of its own.
            let (reasoning, content) = match split_reasoning(&text) {
                Some(parts) if format.has_thought_of_family => parts,
                _ => ("", text.as_str()),
            };
            self.reply = ReplyParts { reasoning: reasoning.into(), content: content.into(), tool_calls: Vec::new() };
            self.rejected = Some(model_wrote);
        }
        self.is_saved = false;
    }

    /// The reply as a message, in the form that is trained as its author wrote it.
    fn reply_message(&self) -> Record {
        let inline_thought = if self.rejected.is_some() { None } else { self.inline_thought.as_ref() };
        self.reply.to_chat_message(inline_thought)
    }

    /// The same for the model's own reply, if the user has corrected it.
    fn rejected_message(&self) -> Option<Record> {
        Some(self.rejected.as_ref()?.to_chat_message(self.inline_thought.as_ref()))
    }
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

/// The messages and replies in turn, without the last reply.
fn prompt_messages(turns: &[Turn]) -> Vec<Record> {
    let mut messages = Vec::new();
    for turn in turns {
        messages.push(message("user", &turn.message));
        messages.push(turn.reply_message());
    }
    messages.pop();
    messages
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

    /// What the worker is to reply to, if anything.
    pub fn request(&self) -> Option<ChatRequest> {
        if !self.follows_mix {
            return None;
        }
        Some(ChatRequest { id: self.request_id, messages: prompt_messages(&self.turns), with_base: self.shows_base })
    }

    /// The prompt that the model was given for the last of `turns`.
    fn prompt_of(&self, turns: &[Turn]) -> Option<ChatPrompt> {
        let messages = prompt_messages(turns);
        // A message that lacks a field of the `prompt_template` gives no prompt. The user may still have written a
        // reply to it, so the messages are then taken as they were typed.
        let as_typed = ChatFormat { form: Default::default(), ..self.format.clone() };
        self.format.prompt(&messages).or_else(|_| as_typed.prompt(&messages)).ok()
    }

    /// The conversation as a row of training data.
    pub fn row(&self) -> Option<Value> {
        let reply = self.turns.last()?.reply_message();
        match self.prompt_of(&self.turns)? {
            ChatPrompt::Text(prompt) => Some(json!({"prompt": prompt, "completion": reply["content"]})),
            ChatPrompt::Messages(mut messages) => {
                messages.push(reply);
                Some(json!({"messages": messages}))
            }
        }
    }

    /// The last of `turns` as a preference pair, if its reply has been corrected.
    fn pair_of(&self, turns: &[Turn]) -> Option<Value> {
        let chosen = turns.last()?.reply_message();
        let rejected = turns.last()?.rejected_message()?;
        match self.prompt_of(turns)? {
            ChatPrompt::Text(prompt) => {
                Some(json!({"prompt": prompt, "chosen": chosen["content"], "rejected": rejected["content"]}))
            }
            ChatPrompt::Messages(messages) => {
                Some(json!({"prompt": messages, "chosen": [chosen], "rejected": [rejected]}))
            }
        }
    }

    /// A preference pair for each corrected reply.
    pub fn pairs(&self) -> Vec<Value> {
        (1..=self.turns.len()).filter_map(|count| self.pair_of(&self.turns[..count])).collect()
    }

    /// A preference pair for each correction that is in no file, with the one that is still in the editor.
    pub fn unsaved_pairs(&self) -> Vec<Value> {
        let mut turns = self.turns.clone();
        if let Mode::Correcting(editor) = &self.mode
            && let Some(last) = turns.last_mut()
        {
            last.correct(editor.lines().join("\n"), &self.format);
        }

        let mut pairs = Vec::new();
        for (index, turn) in turns.iter().enumerate() {
            if turn.has_unsaved_correction() {
                pairs.extend(self.pair_of(&turns[..=index]));
            }
        }
        pairs
    }

    /// Notes which replies are saved by a row that is in `file`.
    /// A row of [`CHAT_FILE`] holds the whole conversation, and a pair only its own reply.
    pub fn mark_saved(&mut self, file: &str, row: &Value) {
        for index in 0..self.turns.len() {
            if file == CHAT_FILE || self.pair_of(&self.turns[..=index]).as_ref() == Some(row) {
                self.turns[index].is_saved = true;
            }
        }
    }

    /// The file to which the conversation, as it is now, was appended last.
    pub fn appended_to(&self) -> Option<&'static str> {
        if self.appended.is_empty() {
            return None;
        }

        let as_row = self.row();
        let as_pair = self.pair_of(&self.turns);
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
        self.turns.iter().any(Turn::has_unsaved_correction)
    }
}
