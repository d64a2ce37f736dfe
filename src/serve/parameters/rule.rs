//! Reads what a reply is to be held to: OpenAI's `response_format`, vLLM's `structured_outputs`, and the tools.

use std::sync::Arc;

use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    fields::{Fields, Result},
    tools::{ToolChoice, ToolUse},
};
use crate::{
    data::{Encoder, Record, ReplyFormat},
    error::Error,
    infer::{CallRule, ContentRule, ReplyRule},
    serve::api_error::ApiError,
};

const RESPONSE_FORMAT: &str = "response_format";
const STRUCTURED_OUTPUTS: &str = "structured_outputs";
/// The fields from which a rule is made.
pub const RULE_FIELDS: [&str; 3] = [RESPONSE_FORMAT, STRUCTURED_OUTPUTS, "tools"];

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum ResponseFormat {
    Text,
    /// llama.cpp's server takes a schema here.
    JsonObject {
        schema: Option<Value>,
    },
    JsonSchema {
        json_schema: NamedSchema,
    },
}

#[derive(Deserialize)]
struct NamedSchema {
    schema: Value,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum StructuredOutputs {
    Json(Value),
    JsonObject(bool),
    Regex(String),
    Choice(Vec<String>),
}

/// The form that a request asks of the content.
pub struct WantedContent {
    rule: ContentRule,
    pub field: &'static str,
}

/// A rule that is still to be compiled.
pub struct RequestedRule {
    pub rule: ReplyRule,
    pub format: Arc<ReplyFormat>,
    /// The size of the [`RULE_FIELDS`]. A rule waits to be compiled only behind others of about its size.
    pub bytes: usize,
    /// The field that it comes from, unless there are two.
    field: Option<&'static str>,
}

impl WantedContent {
    pub fn take(fields: &mut Fields) -> Result<Option<Self>> {
        match (take_response_format(fields)?, take_structured_outputs(fields)?) {
            (Some(rule), None) => Ok(Some(Self { rule, field: RESPONSE_FORMAT })),
            (None, Some(rule)) => Ok(Some(Self { rule, field: STRUCTURED_OUTPUTS })),
            (None, None) => Ok(None),
            (Some(_), Some(_)) => {
                Err(ApiError::invalid(STRUCTURED_OUTPUTS, "give either `response_format` or `structured_outputs`"))
            }
        }
    }
}

fn any_object() -> ContentRule {
    ContentRule::Json(json!({"type": "object"}))
}

fn take_response_format(fields: &mut Fields) -> Result<Option<ContentRule>> {
    Ok(match fields.take(RESPONSE_FORMAT)? {
        None | Some(ResponseFormat::Text) => None,
        Some(ResponseFormat::JsonObject { schema }) => Some(schema.map_or_else(any_object, ContentRule::Json)),
        Some(ResponseFormat::JsonSchema { json_schema }) => Some(ContentRule::Json(json_schema.schema)),
    })
}

fn take_structured_outputs(fields: &mut Fields) -> Result<Option<ContentRule>> {
    let invalid = |message: &str| ApiError::invalid(STRUCTURED_OUTPUTS, format!("`{STRUCTURED_OUTPUTS}` {message}"));
    let mut given: Record = fields.take(STRUCTURED_OUTPUTS)?.unwrap_or_default();
    given.retain(|_, value| !value.is_null());
    if given.is_empty() {
        return Ok(None);
    }

    let Ok(wanted) = serde_json::from_value(given.into()) else {
        return Err(invalid("must have just one of `json`, `json_object`, `regex` and `choice`, a list of texts"));
    };
    Ok(match wanted {
        StructuredOutputs::Json(Value::String(text)) => {
            let schema = serde_json::from_str(&text).map_err(|_| invalid("has a `json` that is not JSON"))?;
            Some(ContentRule::Json(schema))
        }
        StructuredOutputs::Json(schema) => Some(ContentRule::Json(schema)),
        StructuredOutputs::JsonObject(is_wanted) => is_wanted.then(any_object),
        StructuredOutputs::Regex(pattern) => Some(ContentRule::Regex(pattern)),
        StructuredOutputs::Choice(choices) => Some(ContentRule::Choices(choices)),
    })
}

impl RequestedRule {
    /// The rule for the completion of a text, which has neither reasoning nor calls.
    pub fn for_text(content: WantedContent, bytes: usize) -> Self {
        Self { rule: content.rule.into(), format: Arc::default(), bytes, field: Some(content.field) }
    }

    /// The rule for a chat's reply, unless the model may write what it likes.
    pub fn for_chat(wanted: Option<WantedContent>, tools: &ToolUse, encoder: &Encoder, bytes: usize) -> Option<Self> {
        let mut calls = None;
        if !tools.callable.is_empty() {
            calls = Some(CallRule { tools: tools.callable.clone(), allows_several: tools.allows_several });
        }
        let format = encoder.reply_format.clone();
        let only_of_tools = |rule| Self { rule, format: format.clone(), bytes, field: Some("tools") };

        if tools.choice == ToolChoice::Required {
            // The reply must be a call and has no content, so any form that is wanted for that does not apply.
            return Some(only_of_tools(ReplyRule { content: None, calls }));
        }
        if let Some(wanted) = wanted {
            // With tools, a fault could be in either field.
            let field = calls.is_none().then_some(wanted.field);
            return Some(Self { rule: ReplyRule { content: Some(wanted.rule), calls }, format, bytes, field });
        }
        if must_limit_calls(tools, encoder) {
            return Some(only_of_tools(ReplyRule { content: Some(ContentRule::Any), calls }));
        }
        None
    }

    /// The response to a rule that cannot be honoured.
    pub fn refusal(&self, error: Error) -> ApiError {
        let refusal = ApiError::from(error);
        match self.field {
            Some(field) => refusal.about(field),
            None => refusal,
        }
    }
}

/// Whether the model, left to itself, could make a call that the request rules out.
fn must_limit_calls(tools: &ToolUse, encoder: &Encoder) -> bool {
    match tools.choice {
        ToolChoice::Required => true,
        ToolChoice::Forbidden => encoder.reply_format.calls.is_some(),
        // Some templates write calls but list no tools, which their models know from training. Only a rule can then
        // keep a reply to the tools that are offered.
        ToolChoice::Auto => tools.callable.iter().any(|tool| tool.is_strict || !encoder.supports_tools()),
    }
}
