//! Reads a conversation that is written out as one text, as in `Human: … Assistant: …`.
//!
//! Such a row stays a prompt and a completion, which is right for a model with no chat template. With a template, the
//! encoder asks for its turns.

use super::{cells::Record, data_row::Content, messages::message};

/// What stands before each speaker's turn. The first turn needs no line break before its label.
#[derive(Clone, Copy)]
struct Speakers {
    user: &'static str,
    assistant: &'static str,
}

/// A style with blank lines comes before its like without, so that a label on a line inside a turn is left there.
const STYLES: [Speakers; 5] = [
    Speakers { user: "\n\nHuman:", assistant: "\n\nAssistant:" },
    Speakers { user: "\n\nUser:", assistant: "\n\nAssistant:" },
    Speakers { user: "\nHuman:", assistant: "\nAssistant:" },
    Speakers { user: "\nUser:", assistant: "\nAssistant:" },
    Speakers { user: "### Human:", assistant: "### Assistant:" },
];

/// What stands before the reply in texts that are not read as turns.
const OTHER_REPLY_LABELS: [&str; 8] =
    ["\nAssistant:", "ASSISTANT:", "### Assistant:", "### Response:", "\nResponse:", "\nAnswer:", "\nA:", "[/INST]"];

impl Speakers {
    /// The style of a text that opens with the user's turn and has one of the assistant's.
    fn of(text: &str) -> Option<Self> {
        let text = text.trim_start();
        STYLES.into_iter().find(|style| text.starts_with(style.user.trim_start()) && text.contains(style.assistant))
    }

    /// The turns of a text that begins just after the label of `role`. The speakers take turns, as templates require.
    fn turns(self, mut text: &str, mut role: &str) -> Vec<Record> {
        let mut turns = Vec::new();
        loop {
            let (next_role, label) = if role == "user" { ("assistant", self.assistant) } else { ("user", self.user) };
            let Some((turn, rest)) = text.split_once(label) else { break };
            turns.push(message(role, turn.trim()));
            text = rest;
            role = next_role;
        }
        turns.push(message(role, text.trim()));
        turns
    }
}

pub fn is_transcript(text: &str) -> bool {
    Speakers::of(text).is_some()
}

/// The byte offset just after the last label of a reply in a text, if it has one.
pub fn start_of_last_reply(text: &str) -> Option<usize> {
    let end_of = |label: &str| text.rfind(label).map(|start| start + label.len());
    match Speakers::of(text) {
        Some(speakers) => end_of(speakers.assistant),
        None => OTHER_REPLY_LABELS.into_iter().filter_map(end_of).max(),
    }
}

impl Content {
    /// The same row as a conversation, if its prompt is a transcript that ends with the assistant's label.
    pub fn transcript_as_conversation(&self) -> Option<Self> {
        let Self::Pair { system, prompt, completion } = self else { return None };
        let speakers = Speakers::of(prompt)?;
        let after_label = prompt.trim_start().strip_prefix(speakers.user.trim_start())?;

        let mut messages = speakers.turns(after_label, "user");
        // The assistant's label at the prompt's end has made an empty turn. Without one, the prompt asks for no reply.
        messages.pop_if(|last| last["role"] == "assistant" && last["content"] == "")?;
        if let Some(system) = system {
            messages.insert(0, message("system", system));
        }

        // Nothing after the last reply is trained, so a completion that runs on into the user's turn is kept as one.
        let mut replies = speakers.turns(completion, "assistant");
        if replies.last().is_some_and(|last| last["role"] == "user") {
            replies = vec![message("assistant", completion.trim())];
        }

        let first_trained = messages.len();
        messages.extend(replies);
        Some(Self::Chat { messages, tools: None, first_trained })
    }
}
