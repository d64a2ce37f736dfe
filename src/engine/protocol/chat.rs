//! A conversation that a viewer wants a reply to, and the replies so far.

use serde::{Deserialize, Serialize};

use super::preview::Reply;
use crate::{
    data::{Encoder, MessageForm, Record, Thought, message},
    error::Result,
};

/// The worker replies to this, and again whenever the mix changes while the Chat view is on screen.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ChatRequest {
    /// Identifies the conversation. It is unique among all viewers.
    pub id: u64,
    /// The user's messages and the replies in turn. The last is the user's.
    pub messages: Vec<Record>,
    /// Whether the base model is to reply too.
    pub with_base: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ChatReplies {
    /// The id of the request that these replies answer.
    pub id: u64,
    pub mix: Reply,
    pub base: Reply,
    /// The markers with which the mix's reasoning must stay in the text of its message, if it must.
    pub inline_thought: Option<Thought>,
    pub failure: Option<String>,
}

/// How a conversation becomes a prompt. A viewer needs it to save the conversation as the model has seen it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ChatFormat {
    /// Whether there is no chat template.
    pub is_plain_text: bool,
    /// Whether the model has markers of its own for reasoning.
    pub has_thought_of_family: bool,
    pub system_prompt: Option<String>,
    pub form: MessageForm,
}

/// What the model is asked to reply to.
pub enum ChatPrompt {
    Messages(Vec<Record>),
    /// With no chat template, the conversation is one text that the model goes on with.
    Text(String),
}

impl ChatFormat {
    pub fn of(encoder: &Encoder) -> Self {
        Self {
            is_plain_text: encoder.template_source().is_none(),
            has_thought_of_family: encoder.reply_format.has_thought_of_family(),
            system_prompt: encoder.system_prompt.clone(),
            form: encoder.form.clone(),
        }
    }

    /// The prompt for the user's messages and the replies in turn.
    pub fn prompt(&self, messages: &[Record]) -> Result<ChatPrompt> {
        let mut messages = messages.to_vec();
        self.form.fill_conversation(&mut messages, &Record::new())?;

        if self.is_plain_text {
            return Ok(ChatPrompt::Text(messages.iter().filter_map(|message| message["content"].as_str()).collect()));
        }
        if let Some(system_prompt) = &self.system_prompt {
            messages.insert(0, message("system", system_prompt));
        }
        Ok(ChatPrompt::Messages(messages))
    }
}
