//! [`Responder`], which follows the choices of one response and writes its objects.

use std::{
    hash::{BuildHasher, RandomState},
    sync::Arc,
};

use serde_json::{Value, json};

use super::{
    log_probs::{TextOffsets, chat_log_probs, text_log_probs},
    message::{delta, whole_message},
    piece::Piece,
};
use crate::{
    error::Result,
    infer::Update,
    model::Tokenizer,
    ops::Picked,
    serve::{
        endpoint::Endpoint,
        parameters::{Completion, Echo},
    },
    text::quote,
};

const CHAT_WHOLE: &str = "chat.completion";
const CHAT_CHUNK: &str = "chat.completion.chunk";

pub struct Responder {
    endpoint: Endpoint,
    id: String,
    created: i64,
    model_name: String,
    tokenizer: Arc<Tokenizer>,
    stop_tokens: Vec<u32>,
    has_log_probs: bool,
    allows_several_calls: bool,
    streams_usage: bool,
    /// Each prompt counts once, however many choices it has.
    prompt_tokens: usize,
    choices: Vec<Choice>,
}

/// How far one choice has come.
#[derive(Default)]
struct Choice {
    echo: Option<Arc<Echo>>,
    text_offsets: TextOffsets,
    new_tokens: usize,
    /// How many of those there were when the reasoning last grew.
    reasoning_tokens: usize,
    has_ended: bool,
}

impl Responder {
    pub fn new(completion: &Completion) -> Self {
        let prefix = match completion.endpoint {
            Endpoint::Chat => "chatcmpl",
            Endpoint::Text => "cmpl",
        };
        let random_number = RandomState::new().hash_one(());

        let mut choices = Vec::new();
        for prompt in &completion.prompts {
            for _ in 0..completion.choices_per_prompt {
                let text_offsets = prompt.echo.as_deref().map(TextOffsets::after).unwrap_or_default();
                choices.push(Choice { echo: prompt.echo.clone(), text_offsets, ..Choice::default() });
            }
        }

        let first_request = &completion.prompts[0].request;
        Self {
            endpoint: completion.endpoint,
            id: format!("{prefix}-{random_number:016x}"),
            created: jiff::Timestamp::now().as_second(),
            model_name: completion.model_name.clone(),
            tokenizer: completion.model.tokenizer.clone(),
            stop_tokens: first_request.stop_tokens.clone(),
            has_log_probs: first_request.alternatives.is_some(),
            allows_several_calls: completion.allows_several_calls,
            streams_usage: completion.streams_usage,
            prompt_tokens: completion.prompts.iter().map(|prompt| prompt.request.prompt.len()).sum(),
            choices,
        }
    }

    pub fn choice_count(&self) -> usize {
        self.choices.len()
    }

    pub fn has_ended(&self) -> bool {
        self.choices.iter().all(|choice| choice.has_ended)
    }

    /// What each choice has before any update: its prompt if that is echoed, and otherwise nothing.
    pub fn first_pieces(&self) -> Vec<Piece> {
        let mut pieces = Vec::new();
        for (index, choice) in self.choices.iter().enumerate() {
            let mut piece = Piece { index, ..Piece::default() };
            if let Some(echo) = &choice.echo {
                piece.parts.content.clone_from(&echo.text);
                // Nothing predicts a prompt's first token, so it has no log-probability.
                piece.tokens.push(Picked { token: echo.first_token, ..Picked::default() });
            }
            pieces.push(piece);
        }
        pieces
    }

    /// What an update adds to the choice at `index`. If that reply has ended with an error, this returns the error.
    pub fn read(&mut self, index: usize, update: Update) -> Result<Piece> {
        let finish = update.end.transpose()?.map(|reply| reply.finish);
        let mut piece = Piece { index, parts: update.added, tokens: update.prompt_tokens, finish };
        // All of a reply's calls are read at its end and come in one update, so this leaves one in the whole reply.
        if !self.allows_several_calls {
            piece.parts.tool_calls.truncate(1);
        }

        let choice = &mut self.choices[index];
        if let Some(picked) = update.picked {
            choice.new_tokens += 1;
            // A client that scores a prompt leaves out the last token as the new one, so even a stop token must be there.
            let is_reported = choice.echo.is_some() || !self.stop_tokens.contains(&picked.token);
            if self.has_log_probs && is_reported {
                piece.tokens.push(picked);
            }
        }
        if !piece.parts.reasoning.is_empty() {
            choice.reasoning_tokens = choice.new_tokens;
        }
        choice.has_ended = finish.is_some();
        Ok(piece)
    }

    /// The response that is not streamed. Each of the `pieces` is a whole choice.
    pub fn whole(&mut self, pieces: &[Piece]) -> Value {
        let mut choices = Vec::new();
        for piece in pieces {
            let mut choice = self.choice(piece);
            match self.endpoint {
                Endpoint::Chat => choice["message"] = whole_message(&piece.parts),
                Endpoint::Text => choice["text"] = json!(piece.parts.content),
            }
            choices.push(choice);
        }
        self.object(CHAT_WHOLE, choices, self.usage())
    }

    /// The chunks of a stream that come before any update.
    pub fn opening_chunks(&mut self) -> Vec<Value> {
        if self.endpoint == Endpoint::Text {
            return self.first_pieces().iter().filter_map(|piece| self.chunk(piece)).collect();
        }

        let mut chunks = Vec::new();
        for index in 0..self.choices.len() {
            let delta = json!({"role": "assistant", "content": ""});
            let choice = json!({"index": index, "delta": delta, "logprobs": null, "finish_reason": null});
            chunks.push(self.object(CHAT_CHUNK, vec![choice], Value::Null));
        }
        chunks
    }

    /// The chunk for a piece, unless it has nothing to say.
    pub fn chunk(&mut self, piece: &Piece) -> Option<Value> {
        if piece.is_empty() {
            return None;
        }

        let mut choice = self.choice(piece);
        match self.endpoint {
            Endpoint::Chat => choice["delta"] = delta(&piece.parts),
            Endpoint::Text => choice["text"] = json!(piece.parts.content),
        }
        Some(self.object(CHAT_CHUNK, vec![choice], Value::Null))
    }

    /// The chunk after the last, with no choice, if the request has asked for it.
    pub fn usage_chunk(&self) -> Option<Value> {
        if !self.streams_usage {
            return None;
        }
        Some(self.object(CHAT_CHUNK, Vec::new(), self.usage()))
    }

    /// What the log says of the response.
    pub fn summary(&self) -> String {
        let ending = if self.has_ended() { "" } else { ", unfinished" };
        format!("{}: {} tokens in, {} out{ending}", quote(&self.model_name), self.prompt_tokens, self.new_tokens())
    }

    fn new_tokens(&self) -> usize {
        self.choices.iter().map(|choice| choice.new_tokens).sum()
    }

    fn usage(&self) -> Value {
        let mut usage = json!({
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.new_tokens(),
            "total_tokens": self.prompt_tokens + self.new_tokens(),
        });
        if self.endpoint == Endpoint::Chat {
            let reasoning_tokens: usize = self.choices.iter().map(|choice| choice.reasoning_tokens).sum();
            usage["completion_tokens_details"] = json!({"reasoning_tokens": reasoning_tokens});
        }
        usage
    }

    fn object(&self, kind_in_chat: &str, choices: Vec<Value>, usage: Value) -> Value {
        let kind = match self.endpoint {
            Endpoint::Chat => kind_in_chat,
            Endpoint::Text => "text_completion",
        };
        let mut object = json!({"id": self.id, "object": kind, "created": self.created, "model": self.model_name});
        object["choices"] = choices.into();
        object["usage"] = usage;
        object
    }

    /// A piece's choice, without its text.
    fn choice(&mut self, piece: &Piece) -> Value {
        let mut choice = json!({"index": piece.index, "finish_reason": piece.finish_reason()});
        choice["logprobs"] = self.log_probs(piece);
        choice
    }

    fn log_probs(&mut self, piece: &Piece) -> Value {
        if !self.has_log_probs {
            return Value::Null;
        }
        if self.endpoint == Endpoint::Chat {
            return chat_log_probs(&piece.tokens, &self.tokenizer);
        }
        text_log_probs(&piece.tokens, &mut self.choices[piece.index].text_offsets, &self.tokenizer)
    }
}
