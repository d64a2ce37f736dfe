//! Writes a reply's parts as a chat's message, or as what a chunk adds to one.

use std::hash::{BuildHasher, RandomState};

use serde_json::{Value, json};

use crate::data::{ReplyParts, ToolCall};

/// Mistral's templates take a call back only if its id is nine letters and digits.
const CALL_ID_LENGTH: usize = 9;
const CALL_ID_LETTERS: &[u8] = b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789";

pub fn whole_message(ReplyParts { reasoning, content, tool_calls }: &ReplyParts) -> Value {
    let mut message = json!({"role": "assistant", "content": content, "reasoning_content": null, "refusal": null});
    if !reasoning.is_empty() {
        message["reasoning_content"] = json!(reasoning);
    }
    if !tool_calls.is_empty() {
        message["tool_calls"] = tool_calls.iter().map(call_object).collect();
        if content.is_empty() {
            message["content"] = Value::Null;
        }
    }
    message
}

pub fn delta(ReplyParts { reasoning, content, tool_calls }: &ReplyParts) -> Value {
    let mut delta = json!({});
    if !reasoning.is_empty() {
        delta["reasoning_content"] = json!(reasoning);
    }
    if !content.is_empty() {
        delta["content"] = json!(content);
    }

    let mut calls: Vec<_> = tool_calls.iter().map(call_object).collect();
    for (index, call) in calls.iter_mut().enumerate() {
        call["index"] = index.into();
    }
    if !calls.is_empty() {
        delta["tool_calls"] = calls.into();
    }
    delta
}

fn call_object(ToolCall { name, arguments }: &ToolCall) -> Value {
    let arguments = json!(arguments).to_string();
    json!({"id": new_call_id(), "type": "function", "function": {"name": name, "arguments": arguments}})
}

fn new_call_id() -> String {
    let random = RandomState::new();
    let letter_at = |place: usize| CALL_ID_LETTERS[random.hash_one(place) as usize % CALL_ID_LETTERS.len()];
    (0..CALL_ID_LENGTH).map(|place| char::from(letter_at(place))).collect()
}
