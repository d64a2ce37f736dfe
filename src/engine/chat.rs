//! Generates the Chat view's replies: the mix's, and the base model's beside it if that is wanted.
//!
//! They are greedy, so that whatever changes in a reply when a slider moves is the slider's doing.

use std::sync::Arc;

use super::{
    loaded_model::LoadedModel,
    protocol::{ChatReplies, ChatRequest, Event, Reply},
    shared::SharedState,
};
use crate::{
    data::{Encoder, message},
    error::{Result, input_error, without_panic},
    infer::{Decoder, Finish, Request, RowId, Sampling},
    model::Model,
    nn::Attached,
    random::Key,
};

const MAX_REPLY_TOKENS: usize = 1024;
/// The most tokens in a conversation, for a model that states no context length.
const MAX_PROMPT_TOKENS: usize = 32_768;

/// The replies to the current conversation, on one model.
#[derive(Default)]
pub struct Chat {
    decoder: Decoder,
    replies: ChatReplies,
    /// The row of the mix's reply, and the hash of the mix that it is for.
    mix_row: Option<(RowId, Key)>,
    base_row: Option<RowId>,
}

/// With no chat template, the conversation is one text that the model goes on with.
fn prompt(texts: &[String], encoder: &Encoder, model: &Model) -> Result<Vec<u32>> {
    let limit = model.context().unwrap_or(MAX_PROMPT_TOKENS);
    let messages = texts.iter().zip(["user", "assistant"].into_iter().cycle()).map(|(text, role)| message(role, text));
    let ids = match encoder.template_source() {
        Some(_) => encoder.conversation_prompt(messages.collect(), None, limit),
        None => encoder.text_prompt(&texts.concat(), limit),
    };
    ids?.ok_or_else(|| input_error!("the conversation is longer than the model's context, {limit} tokens"))
}

impl Chat {
    pub fn has_work(&self) -> bool {
        !self.decoder.is_empty()
    }

    /// Abandons the replies.
    pub fn stop(&mut self) {
        let rows = self.mix_row.take().map(|(row, _)| row).into_iter().chain(self.base_row.take());
        rows.for_each(|row| self.decoder.remove(row));
    }

    /// Begins whichever replies to `request` are missing, or are for another mix than the loaded one, whose hash is
    /// `mix`.
    pub fn follow(&mut self, request: &ChatRequest, mix: Key, loaded: &LoadedModel, shared: &SharedState) {
        if self.replies.id != request.id {
            self.stop();
            self.replies = ChatReplies { id: request.id, ..ChatReplies::default() };
        }
        let (model, encoder) = (&loaded.setup.model, &loaded.setup.encoder);
        let mut begin = || -> Result<()> {
            let row = |decoder: &mut Decoder, attached: Arc<Attached>| {
                let (prompt, sampling) = (prompt(&request.texts, encoder, model)?, Sampling::greedy(MAX_REPLY_TOKENS));
                let own = Request::new(prompt, attached, &encoder.stops, sampling);
                Ok::<_, crate::Error>(
                    decoder.add(model, Request { continues_text: encoder.template_source().is_none(), ..own }),
                )
            };
            if self.mix_row.is_none_or(|(_, old)| old != mix) {
                self.mix_row.take().into_iter().for_each(|(old, _)| self.decoder.remove(old));
                (self.replies.mix, self.replies.is_cut, self.replies.failure) = (Reply::default(), false, None);
                self.mix_row = Some((row(&mut self.decoder, loaded.adapted.runner().attached)?, mix));
            }
            if request.with_base && self.base_row.is_none() {
                self.replies.base = Reply::default();
                self.base_row = Some(row(&mut self.decoder, Arc::default())?);
            }
            Ok(())
        };
        if let Err(error) = begin() {
            self.replies.failure = Some(error.to_string());
        }
        shared.publish(Event::Chat(self.replies.clone()));
    }

    /// Computes a token of each reply, and publishes them. A failure ends only the replies.
    pub fn step(&mut self, model: &Model, shared: &SharedState) {
        let updates = without_panic(|| self.decoder.step(model, &mut || Ok(()))).unwrap_or_else(|error| {
            (self.decoder, self.base_row, self.mix_row) = Default::default();
            self.replies.failure = Some(error.to_string());
            Vec::new()
        });
        for update in updates {
            let is_base = Some(update.row) == self.base_row;
            let reply = if is_base { &mut self.replies.base } else { &mut self.replies.mix };
            reply.text += &update.text;
            reply.done = update.end.is_some();
            match update.end {
                Some(Err(error)) => self.replies.failure = Some(error.to_string()),
                Some(Ok(whole)) if !is_base => self.replies.is_cut = whole.finish == Finish::Length,
                _ => {}
            }
        }
        shared.publish(Event::Chat(self.replies.clone()));
    }
}
