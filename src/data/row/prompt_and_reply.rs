//! Decides whether a prompt and its completion are two texts or the messages of one conversation.
//!
//! A text that spells out messages usually stands for them. But it is meant as text where the other column shows that
//! the model is to write a dialogue, or to say something about a finished one.

use serde_json::Value;

use super::{
    cells::{Cell, Record},
    part::{Part, is_same_turn},
};
use crate::{
    error::{Result, bail},
    text::quote,
};

pub enum PromptAndReply {
    Texts { prompt: String, completion: String },
    Messages { prompt: Vec<Record>, reply: Vec<Record> },
}

impl PromptAndReply {
    pub fn read(prompt_cell: Cell, reply_cell: Cell) -> Result<Self> {
        let mut prompt = Part::read(prompt_cell.value.clone(), &prompt_cell.column)?;
        let mut reply = Part::read(reply_cell.value.clone(), &reply_cell.column)?;

        if reply.is_whole_conversation() {
            if let Some(conversation) = split_after_prompt(&prompt, &reply) {
                return Ok(conversation);
            }
            // It does not repeat the prompt. So if the cell is a text, the model is to write that dialogue.
            if let Value::String(text) = reply_cell.value {
                reply = Part::Text(text);
            } else if prompt.is_text() {
                bail!(
                    "{} is a conversation that does not have the {} in it, and does not begin with a reply",
                    quote(&reply_cell.column),
                    quote(&prompt_cell.column)
                );
            }
        }

        // A text that spells out a finished dialogue is something to comment on, and stays a text.
        if prompt.ends_with_reply()
            && reply.is_text()
            && let Value::String(text) = prompt_cell.value
        {
            prompt = Part::Text(text);
        }

        Ok(match (prompt, reply) {
            (Part::Text(prompt), Part::Text(completion)) => Self::Texts { prompt, completion },
            (prompt, reply) => {
                Self::Messages { prompt: prompt.into_messages("user"), reply: reply.into_messages("assistant") }
            }
        })
    }
}

/// Splits a `whole` conversation after the prompt's last message, if it repeats that. Sets of preference pairs have
/// such a column for the chosen side.
fn split_after_prompt(prompt: &Part, whole: &Part) -> Option<PromptAndReply> {
    let mut prompt = prompt.clone().into_messages("user");
    let mut earlier = whole.clone().into_messages("assistant");

    // A user may say the same twice, so the place that the prompt's length gives is tried first.
    let last = prompt.last()?;
    let mut places = std::iter::once(prompt.len() - 1).chain(0..earlier.len());
    let place = places.find(|&place| earlier.get(place).is_some_and(|turn| is_same_turn(turn, last)))?;
    let reply = earlier.split_off(place + 1);

    // Only one of the two may have the system message, or the turns before.
    if earlier.len() > prompt.len() {
        prompt = earlier;
    }
    Some(PromptAndReply::Messages { prompt, reply })
}
