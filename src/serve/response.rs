//! Builds OpenAI's response objects from the decoder's updates: one whole object, or the chunks of a stream.

use std::{
    hash::{BuildHasher, RandomState},
    sync::Arc,
};

use serde_json::{Value, json};

use super::parameters::{Completion, Endpoint};
use crate::{
    infer::{Finish, Reply},
    model::Tokenizer,
    ops::Picked,
};

const CHAT_WHOLE: &str = "chat.completion";
const CHAT_CHUNK: &str = "chat.completion.chunk";

/// What a choice carries.
enum Content<'a> {
    /// A chat's whole reply.
    Message(Value),
    /// What a chunk adds to a chat's reply.
    Delta(Value),
    /// A text's completion, or a part of it.
    Text(&'a str),
}

/// What all the objects of one response have in common.
pub struct Responder {
    endpoint: Endpoint,
    id: String,
    created: i64,
    model_name: String,
    prompt_tokens: usize,
    tokenizer: Arc<Tokenizer>,
    stop_tokens: Vec<u32>,
    has_log_probs: bool,
    /// Where the next token begins in the reply's text, in characters. It goes on from one chunk to the next.
    text_offset: usize,
}

impl Responder {
    pub fn new(endpoint: Endpoint, completion: &Completion, tokenizer: Arc<Tokenizer>) -> Self {
        let request = &completion.request;
        let prefix = match endpoint {
            Endpoint::Chat => "chatcmpl",
            Endpoint::Text => "cmpl",
        };
        let random_number = RandomState::new().hash_one(());

        Self {
            endpoint,
            id: format!("{prefix}-{random_number:016x}"),
            created: jiff::Timestamp::now().as_second(),
            model_name: completion.model_name.clone(),
            prompt_tokens: request.prompt.len(),
            tokenizer,
            stop_tokens: request.stop_tokens.clone(),
            has_log_probs: request.alternatives.is_some(),
            text_offset: 0,
        }
    }

    /// The response that is not streamed.
    pub fn whole(&mut self, reply: &Reply, picked: &[Picked]) -> Value {
        let content = match self.endpoint {
            Endpoint::Chat => {
                Content::Message(json!({"role": "assistant", "content": reply.parts.content, "refusal": null}))
            }
            Endpoint::Text => Content::Text(&reply.parts.content),
        };
        let choice = self.choice(content, picked, Some(reply.finish));
        self.object(CHAT_WHOLE, vec![choice], Some(self.usage(reply)))
    }

    /// The first chunk of a stream, if it has one before any token.
    pub fn opening(&mut self) -> Option<Value> {
        if self.endpoint != Endpoint::Chat {
            return None;
        }

        let content = Content::Delta(json!({"role": "assistant", "content": ""}));
        let choice = self.choice(content, &[], None);
        Some(self.object(CHAT_CHUNK, vec![choice], None))
    }

    /// The chunk for a step, unless it has nothing to say.
    pub fn chunk(&mut self, text: &str, picked: &[Picked], finish: Option<Finish>) -> Option<Value> {
        if text.is_empty() && finish.is_none() && !self.has_log_probs {
            return None;
        }

        let content = match self.endpoint {
            Endpoint::Chat if text.is_empty() => Content::Delta(json!({})),
            Endpoint::Chat => Content::Delta(json!({"content": text})),
            Endpoint::Text => Content::Text(text),
        };
        let choice = self.choice(content, picked, finish);
        Some(self.object(CHAT_CHUNK, vec![choice], None))
    }

    /// The chunk after the last, with no choice.
    pub fn usage_chunk(&self, reply: &Reply) -> Value {
        self.object(CHAT_CHUNK, Vec::new(), Some(self.usage(reply)))
    }

    fn usage(&self, reply: &Reply) -> Value {
        json!({
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": reply.ids.len(),
            "total_tokens": self.prompt_tokens + reply.ids.len(),
        })
    }

    fn object(&self, kind_in_chat: &str, choices: Vec<Value>, usage: Option<Value>) -> Value {
        let kind = match self.endpoint {
            Endpoint::Chat => kind_in_chat,
            Endpoint::Text => "text_completion",
        };
        json!({
            "id": self.id,
            "object": kind,
            "created": self.created,
            "model": self.model_name,
            "choices": choices,
            "usage": usage,
        })
    }

    fn choice(&mut self, content: Content, picked: &[Picked], finish: Option<Finish>) -> Value {
        let mut choice = json!({"index": 0});
        match content {
            Content::Message(message) => choice["message"] = message,
            Content::Delta(delta) => choice["delta"] = delta,
            Content::Text(text) => choice["text"] = text.into(),
        }
        choice["logprobs"] = self.log_probs(picked);
        choice["finish_reason"] = match finish {
            Some(Finish::Stop) => "stop".into(),
            Some(Finish::Length) => "length".into(),
            None => Value::Null,
        };
        choice
    }

    /// The log-probabilities of the reply's own tokens, which leaves out the one that stops it. They are null if they
    /// were not asked for, or if no token was picked.
    fn log_probs(&mut self, picked: &[Picked]) -> Value {
        if !self.has_log_probs || picked.is_empty() {
            return Value::Null;
        }

        let in_reply: Vec<_> = picked.iter().filter(|picked| !self.stop_tokens.contains(&picked.token)).collect();
        match self.endpoint {
            Endpoint::Chat => self.chat_log_probs(&in_reply),
            Endpoint::Text => self.text_log_probs(&in_reply),
        }
    }

    /// A chat has an object for each token.
    fn chat_log_probs(&self, in_reply: &[&Picked]) -> Value {
        let mut entries = Vec::with_capacity(in_reply.len());
        for picked in in_reply {
            let alternatives = picked.alternatives.iter();
            let mut entry = self.chat_entry(picked.token, picked.log_prob);
            entry["top_logprobs"] =
                alternatives.map(|&(token, log_prob)| self.chat_entry(token, Some(log_prob))).collect();
            entries.push(entry);
        }
        json!({"content": entries, "refusal": null})
    }

    fn chat_entry(&self, token: u32, log_prob: Option<f32>) -> Value {
        let text = self.tokenizer.token_text(token);
        // A token that is a part of a character has no text from which to take its bytes.
        let bytes = if text.contains(char::REPLACEMENT_CHARACTER) { None } else { Some(text.as_bytes()) };
        json!({"token": text, "logprob": log_prob, "bytes": bytes})
    }

    /// A text's completion has four lists, each with an item for each token.
    fn text_log_probs(&mut self, in_reply: &[&Picked]) -> Value {
        let mut tokens = Vec::new();
        let mut log_probs = Vec::new();
        let mut alternatives = Vec::new();
        let mut offsets = Vec::new();
        for picked in in_reply {
            let text = self.tokenizer.token_text(picked.token);
            offsets.push(self.text_offset);
            self.text_offset += text.chars().count();

            tokens.push(text);
            log_probs.push(picked.log_prob);
            alternatives.push(self.alternatives_by_text(picked));
        }
        json!({"tokens": tokens, "token_logprobs": log_probs, "top_logprobs": alternatives, "text_offset": offsets})
    }

    /// An object from the text of each of the likeliest tokens to its log-probability.
    fn alternatives_by_text(&self, picked: &Picked) -> Value {
        picked.alternatives.iter().map(|&(token, log_prob)| (self.tokenizer.token_text(token), log_prob)).collect()
    }
}
