//! Reads a chat's messages and the template's arguments, and makes its prompt.

use serde_json::Value;

use super::{
    context::prompt_too_long,
    fields::{Fields, Result},
    fitting::fit_to_template,
    history::tidy_history,
    omissions::ensure_nothing_is_omitted,
    tools::ToolUse,
};
use crate::{
    data::{ENABLE_THINKING, Record, TemplateInput, parse_messages},
    serve::{api_error::ApiError, catalog::Chosen, endpoint::Endpoint},
};

const ARGUMENTS: &str = "chat_template_kwargs";
/// The template's variables that the server itself sets.
const RESERVED_ARGUMENTS: [&str; 3] = ["messages", "tools", "add_generation_prompt"];
const EFFORT: &str = "reasoning_effort";
const EFFORTS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];
/// The most that `fields` may add to all of the user's messages together.
const MAX_FILLED_BYTES: usize = 4 << 20;

pub fn take_chat_prompt(fields: &mut Fields, tools: &ToolUse, chosen: &Chosen) -> Result<Vec<u32>> {
    let Chosen { encoder, context, .. } = chosen;
    let mut messages: Vec<Value> = fields.take_required("messages")?;
    if messages.is_empty() {
        return Err(ApiError::invalid("messages", "`messages` is empty"));
    }
    if messages.last().is_some_and(|last| last["prefix"] == true) {
        let message = "this server does not go on with a message that has `prefix`; send its text to /v1/completions";
        return Err(ApiError::unsupported("messages", message));
    }
    // Each message takes at least a token, so these need not be rendered.
    if messages.len() > *context {
        return Err(prompt_too_long(Endpoint::Chat, *context));
    }
    if encoder.template_source().is_none() {
        let message = "this model is used with no chat template, so send its prompt to /v1/completions";
        return Err(ApiError::invalid("messages", message));
    }

    let invalid = |error| ApiError::invalid("messages", error);
    tidy_history(&mut messages);
    let mut messages = parse_messages(messages.into(), "messages").map_err(invalid)?;
    let form_fields = take_form_fields(fields, &messages)?;
    encoder.form.fill_conversation(&mut messages, &form_fields).map_err(invalid)?;

    let mut input = TemplateInput { tools: tools.listed.clone(), arguments: take_template_arguments(fields)? };
    let messages = fit_to_template(messages, &mut input, encoder);
    let Some(ids) = encoder.conversation_prompt(messages.clone(), &input, *context).map_err(invalid)? else {
        return Err(prompt_too_long(Endpoint::Chat, *context));
    };
    ensure_nothing_is_omitted(messages, input, encoder)?;
    Ok(ids)
}

fn take_form_fields(fields: &mut Fields, messages: &[Record]) -> Result<Record> {
    let copies = messages.iter().filter(|message| message["role"] == "user").count();
    if fields.bytes_of(&["fields"]) * copies > MAX_FILLED_BYTES {
        let limit = MAX_FILLED_BYTES >> 20;
        let message = format!("`fields` would add more than {limit} MiB to the user's {copies} messages");
        return Err(ApiError::invalid("fields", message));
    }
    Ok(fields.take("fields")?.unwrap_or_default())
}

fn take_template_arguments(fields: &mut Fields) -> Result<Record> {
    let mut arguments: Record = fields.take(ARGUMENTS)?.unwrap_or_default();
    if let Some(name) = RESERVED_ARGUMENTS.into_iter().find(|&name| arguments.contains_key(name)) {
        return Err(ApiError::invalid(ARGUMENTS, format!("`{ARGUMENTS}` cannot set `{name}`")));
    }

    if let Some(effort) = fields.take::<String>(EFFORT)? {
        if !EFFORTS.contains(&effort.as_str()) {
            return Err(ApiError::invalid(EFFORT, format!("`{EFFORT}` must be one of {}", EFFORTS.join(", "))));
        }
        // Most templates know no efforts, and have only this switch. vLLM sets it in the same way.
        arguments.entry(ENABLE_THINKING).or_insert(Value::Bool(effort != "none"));
        arguments.insert(EFFORT.into(), effort.into());
    }
    Ok(arguments)
}
