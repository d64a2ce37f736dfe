//! Reads a chat's messages and the template's arguments, and makes its prompt.

use serde_json::Value;

use super::{
    context::prompt_too_long,
    fields::{Fields, Result},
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

pub fn take_chat_prompt(fields: &mut Fields, tools: &ToolUse, chosen: &Chosen) -> Result<Vec<u32>> {
    let Chosen { encoder, context, .. } = chosen;
    let mut messages: Vec<Value> = fields.take_required("messages")?;
    if messages.is_empty() {
        return Err(ApiError::invalid("messages", "`messages` is empty"));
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
    let form_fields = fields.take("fields")?.unwrap_or_default();
    encoder.form.fill_conversation(&mut messages, &form_fields).map_err(invalid)?;

    let input = TemplateInput { tools: tools.listed.clone(), arguments: take_template_arguments(fields)? };
    let Some(ids) = encoder.conversation_prompt(messages.clone(), &input, *context).map_err(invalid)? else {
        return Err(prompt_too_long(Endpoint::Chat, *context));
    };
    ensure_nothing_is_omitted(messages, input, encoder)?;
    Ok(ids)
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
