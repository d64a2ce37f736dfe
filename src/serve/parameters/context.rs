//! Makes sure that a prompt and its reply fit in the context together.

use super::fields::Result;
use crate::serve::{api_error::ApiError, endpoint::Endpoint};

/// The most tokens in the reply to a prompt of this length. It refuses a prompt that leaves too little of the `context`.
pub fn reply_limit(
    prompt_length: usize,
    max_tokens: Option<usize>,
    endpoint: Endpoint,
    context: usize,
) -> Result<usize> {
    let least_room = if max_tokens == Some(0) { 0 } else { 1 };
    if prompt_length + least_room > context {
        return Err(prompt_too_long(endpoint, context));
    }

    let room = context - prompt_length;
    let limit = max_tokens.unwrap_or(endpoint.default_max_tokens().min(room));
    if limit > room {
        let detail = format!("the prompt leaves {room} of them, where `max_tokens` is {limit}");
        return Err(context_error(endpoint, context, &detail));
    }
    Ok(limit)
}

pub fn prompt_too_long(endpoint: Endpoint, context: usize) -> ApiError {
    context_error(endpoint, context, "the prompt leaves no room for a reply")
}

fn context_error(endpoint: Endpoint, context: usize, detail: &str) -> ApiError {
    let message = format!("the context is limited to {context} tokens, and {detail}");
    ApiError::bad_request("context_length_exceeded", message).about(endpoint.prompt_field())
}
