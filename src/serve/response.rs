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
    /// The characters of the tokens whose log-probabilities have been given.
    offset: usize,
}

impl Responder {
    pub fn new(
        endpoint: Endpoint,
        Completion { request, model_name, .. }: &Completion,
        tokenizer: Arc<Tokenizer>,
    ) -> Self {
        let prefix = if endpoint == Endpoint::Chat { "chatcmpl" } else { "cmpl" };
        Self {
            endpoint,
            id: format!("{prefix}-{:016x}", RandomState::new().hash_one(())),
            created: jiff::Timestamp::now().as_second(),
            model_name: model_name.clone(),
            prompt_tokens: request.prompt.len(),
            tokenizer,
            stop_tokens: request.stop_tokens.clone(),
            has_log_probs: request.alternatives.is_some(),
            offset: 0,
        }
    }

    /// The response that is not streamed.
    pub fn whole(&mut self, reply: &Reply, picked: &[Picked]) -> Value {
        let message = json!({"role": "assistant", "content": reply.text, "refusal": null});
        let choice = self.choice(("message", message), &reply.text, picked, Some(reply.finish));
        self.object("chat.completion", vec![choice], Some(reply))
    }

    /// The first chunk of a stream, if it has one before any token.
    pub fn opening(&mut self) -> Option<Value> {
        let choice = self.choice(("delta", json!({"role": "assistant", "content": ""})), "", &[], None);
        (self.endpoint == Endpoint::Chat).then(|| self.object("chat.completion.chunk", vec![choice], None))
    }

    /// The chunk for a step, unless it has nothing to say.
    pub fn chunk(&mut self, text: &str, picked: &[Picked], finish: Option<Finish>) -> Option<Value> {
        let delta = if text.is_empty() { json!({}) } else { json!({"content": text}) };
        let choice = self.choice(("delta", delta), text, picked, finish);
        (!text.is_empty() || finish.is_some() || self.has_log_probs)
            .then(|| self.object("chat.completion.chunk", vec![choice], None))
    }

    /// The chunk after the last, with no choice.
    pub fn usage_chunk(&self, reply: &Reply) -> Value {
        self.object("chat.completion.chunk", Vec::new(), Some(reply))
    }

    fn object(&self, kind_in_chat: &str, choices: Vec<Value>, counted: Option<&Reply>) -> Value {
        let kind = if self.endpoint == Endpoint::Chat { kind_in_chat } else { "text_completion" };
        let usage = counted.map(|reply| {
            let (prompt, own) = (self.prompt_tokens, reply.ids.len());
            json!({"prompt_tokens": prompt, "completion_tokens": own, "total_tokens": prompt + own})
        });
        json!({"id": self.id, "object": kind, "created": self.created, "model": self.model_name, "choices": choices, "usage": usage})
    }

    fn choice(&mut self, in_chat: (&str, Value), text: &str, picked: &[Picked], finish: Option<Finish>) -> Value {
        let (name, content) = if self.endpoint == Endpoint::Chat { in_chat } else { ("text", text.into()) };
        let reason = finish.map(|finish| if finish == Finish::Stop { "stop" } else { "length" });
        let log_probs = (self.has_log_probs && !picked.is_empty()).then(|| self.log_probs(picked));
        json!({"index": 0, name: content, "logprobs": log_probs, "finish_reason": reason})
    }

    /// The log-probabilities of the reply's own tokens, which leaves out the one that stops it.
    fn log_probs(&mut self, picked: &[Picked]) -> Value {
        let own: Vec<_> = picked.iter().filter(|picked| !self.stop_tokens.contains(&picked.token)).collect();
        let text = |token| self.tokenizer.token_text(token);
        if self.endpoint == Endpoint::Chat {
            let entry = |token, log_prob: Option<f32>| {
                // A token that is a part of a character has no text from which to take its bytes.
                let bytes = Some(text(token))
                    .filter(|text| !text.contains(char::REPLACEMENT_CHARACTER))
                    .map(String::into_bytes);
                json!({"token": text(token), "logprob": log_prob, "bytes": bytes})
            };
            let with_alternatives = |picked: &Picked| {
                let mut own = entry(picked.token, picked.log_prob);
                own["top_logprobs"] =
                    picked.alternatives.iter().map(|&(token, log_prob)| entry(token, Some(log_prob))).collect();
                own
            };
            return json!({"content": own.into_iter().map(with_alternatives).collect::<Value>(), "refusal": null});
        }
        let tokens: Vec<_> = own.iter().map(|picked| text(picked.token)).collect();
        let likeliest = |picked: &&Picked| {
            picked.alternatives.iter().map(|&(token, log_prob)| (text(token), log_prob)).collect::<Value>()
        };
        let top: Value = own.iter().map(likeliest).collect();
        let mut offsets = Vec::new();
        for token in &tokens {
            offsets.push(self.offset);
            self.offset += token.chars().count();
        }
        let log_probs: Value = own.iter().map(|picked| picked.log_prob).collect();
        json!({"tokens": tokens, "token_logprobs": log_probs, "top_logprobs": top, "text_offset": offsets})
    }
}
