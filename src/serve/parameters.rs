//! Turns the JSON of a completion request into a row for the decoder.
//!
//! Each field is taken out as it is used. Any that is left over and asks for something is refused by name, so that no
//! option is ignored in silence.

use std::{
    hash::{BuildHasher, RandomState},
    num::NonZeroUsize,
};

use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::{
    api_error::ApiError,
    catalog::{Catalog, Chosen, MIX},
};
use crate::{
    data::{Encoder, Record, TemplateInput, parse_messages},
    infer::{Request, Sampling},
    text::{clip, quote},
};

/// The most tokens in a chat's reply if the request sets no limit.
const DEFAULT_CHAT_TOKENS: usize = 4096;
/// The most tokens in a text's completion if the request sets no limit, as in OpenAI's API.
const DEFAULT_TEXT_TOKENS: usize = 16;
const MAX_ALTERNATIVES: usize = 20;
const MAX_STOPS: usize = 16;
const MAX_STOP_BYTES: usize = 1024;
const MAX_SCALES: usize = 256;
/// The fields that have no bearing on a reply.
const IGNORED: [&str; 7] = [
    "user",
    "metadata",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "parallel_tool_calls",
];

type Result<T> = std::result::Result<T, ApiError>;

#[derive(Clone, Copy, PartialEq)]
pub enum Endpoint {
    Chat,
    Text,
}

/// A request that has been checked.
pub struct Completion {
    pub request: Request,
    pub model_name: String,
    pub streams: bool,
    /// Whether a stream ends with a chunk that has the usage.
    pub streams_usage: bool,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "must be a text or a list of texts")]
enum Stops {
    One(String),
    Several(Vec<String>),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "must be one text, or one list of token ids")]
enum Prompt {
    Text(String),
    Texts([String; 1]),
    Ids(Vec<u32>),
    Lists([Vec<u32>; 1]),
}

/// A prompt that fits in the context together with its reply.
struct FittedPrompt {
    ids: Vec<u32>,
    max_new_tokens: usize,
}

/// The fields that have not been used yet.
struct Fields(Record);

impl Endpoint {
    /// The field that holds the prompt.
    fn prompt_field(self) -> &'static str {
        match self {
            Self::Chat => "messages",
            Self::Text => "prompt",
        }
    }

    fn default_max_tokens(self) -> usize {
        match self {
            Self::Chat => DEFAULT_CHAT_TOKENS,
            Self::Text => DEFAULT_TEXT_TOKENS,
        }
    }
}

impl Completion {
    pub fn parse(body: &[u8], endpoint: Endpoint, catalog: &Catalog) -> Result<Self> {
        let mut fields = Fields::parse(body)?;

        let model_name: String = fields.take("model")?.unwrap_or(MIX.into());
        let scales = fields.take_scales()?;
        let Chosen { attached, encoder } = catalog.choose(&model_name, &scales)?;

        let prompt_ids = match endpoint {
            Endpoint::Chat => fields.take_conversation(catalog, &encoder)?,
            Endpoint::Text => fields.take_text(catalog, &encoder)?,
        };
        let max_tokens = fields.take_max_tokens()?;
        let prompt = fit_in_context(prompt_ids, max_tokens, endpoint, catalog.context())?;

        let stop_texts = fields.take_stops()?;
        let alternatives = fields.take_alternatives(endpoint)?;
        let sampling = fields.take_sampling(prompt.max_new_tokens)?;
        let request = Request {
            stop_texts,
            alternatives,
            continues_text: endpoint == Endpoint::Text,
            ..Request::new(prompt.ids, attached, &encoder.stops, sampling)
        };

        let streams = fields.take("stream")?.unwrap_or(false);
        let stream_options: Record = fields.take("stream_options")?.unwrap_or_default();
        let streams_usage = stream_options.get("include_usage") == Some(&json!(true));

        fields.refuse_the_rest()?;
        Ok(Self { request, model_name, streams, streams_usage })
    }
}

impl Fields {
    fn parse(body: &[u8]) -> Result<Self> {
        let mut fields: Record = serde_json::from_slice(body).map_err(|error| {
            ApiError::bad_request("invalid_json", format!("the body is not a JSON object: {error}"))
        })?;
        fields.retain(|name, value| !value.is_null() && !IGNORED.contains(&name.as_str()));
        Ok(Self(fields))
    }

    fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        let Some(value) = self.0.shift_remove(name) else {
            return Ok(None);
        };
        match serde_json::from_value(value) {
            Ok(value) => Ok(Some(value)),
            Err(error) => Err(ApiError::invalid(name, format!("`{name}`: {}", clip(&error.to_string(), 200)))),
        }
    }

    fn take_required<T: DeserializeOwned>(&mut self, name: &str) -> Result<T> {
        let Some(value) = self.take(name)? else {
            return Err(ApiError::bad_request("missing_required_parameter", format!("`{name}` is missing")).about(name));
        };
        Ok(value)
    }

    fn take_scales(&mut self) -> Result<Vec<String>> {
        let scales: Vec<String> = self.take("scales")?.unwrap_or_default();
        if scales.len() > MAX_SCALES {
            return Err(ApiError::invalid("scales", format!("`scales` may have at most {MAX_SCALES} entries")));
        }
        Ok(scales)
    }

    /// The prompt of a chat, or `None` if it is longer than the context.
    fn take_conversation(&mut self, catalog: &Catalog, encoder: &Encoder) -> Result<Option<Vec<u32>>> {
        let messages: Vec<Value> = self.take_required("messages")?;
        let tools = self.take_tools()?;
        if messages.is_empty() {
            return Err(ApiError::invalid("messages", "`messages` is empty"));
        }
        // Each message takes at least a token, so these need not be rendered.
        if messages.len() > catalog.context() {
            return Ok(None);
        }
        if encoder.template_source().is_none() {
            let message = "this model is used with no chat template, so send its prompt to /v1/completions";
            return Err(ApiError::invalid("messages", message));
        }

        let invalid = |error| ApiError::invalid("messages", error);
        let mut messages = parse_messages(messages.into(), "messages").map_err(invalid)?;
        let prompt_fields = self.take("fields")?.unwrap_or_default();
        encoder.form.fill_conversation(&mut messages, &prompt_fields).map_err(invalid)?;
        encoder
            .conversation_prompt(messages, &TemplateInput::of_tools(tools.as_ref()), catalog.context())
            .map_err(invalid)
    }

    /// The list of tools to tell the model of, if there are any that it may call.
    fn take_tools(&mut self) -> Result<Option<Value>> {
        let tools: Vec<Value> = self.take("tools")?.unwrap_or_default();
        if tools.is_empty() || self.0.get("tool_choice") == Some(&json!("none")) {
            return Ok(None);
        }
        Ok(Some(tools.into()))
    }

    /// The prompt of a text, or `None` if it is longer than the context.
    fn take_text(&mut self, catalog: &Catalog, encoder: &Encoder) -> Result<Option<Vec<u32>>> {
        match self.take_required("prompt")? {
            Prompt::Text(mut text) | Prompt::Texts([mut text]) => {
                let invalid = |error| ApiError::invalid("prompt", error);
                // With no chat template, this is the only way to send a message. With one, it is the way to send any text.
                if encoder.template_source().is_none() {
                    let prompt_fields = self.take("fields")?.unwrap_or_default();
                    text = encoder.form.fill(&text, &prompt_fields).map_err(invalid)?;
                }
                encoder.text_prompt(&text, catalog.context()).map_err(invalid)
            }
            Prompt::Ids(ids) | Prompt::Lists([ids]) => {
                let vocabulary = catalog.model.vocabulary();
                if ids.is_empty() || ids.iter().any(|&id| id as usize >= vocabulary) {
                    let message = format!("`prompt` needs at least one token id, and all below {vocabulary}");
                    return Err(ApiError::invalid("prompt", message));
                }
                Ok(Some(ids))
            }
        }
    }

    fn take_max_tokens(&mut self) -> Result<Option<usize>> {
        let by_new_name: Option<NonZeroUsize> = self.take("max_completion_tokens")?;
        let by_old_name: Option<NonZeroUsize> = self.take("max_tokens")?;
        Ok(by_new_name.or(by_old_name).map(usize::from))
    }

    fn take_sampling(&mut self, max_new_tokens: usize) -> Result<Sampling> {
        // A seed may be negative, or too large for an `i64`. With none, a randomly keyed hash gives a random one.
        let seed = match self.take::<i128>("seed")? {
            Some(seed) => seed as u64,
            None => RandomState::new().hash_one(()),
        };
        let temperature = self.take("temperature")?.unwrap_or(1.0);
        let top_k: i64 = self.take("top_k")?.unwrap_or(0);
        let top_p: f64 = self.take("top_p")?.unwrap_or(1.0);
        let min_p = self.take("min_p")?.unwrap_or(0.0);
        let repetition_penalty = self.take("repetition_penalty")?.unwrap_or(1.0);

        let sampling = Sampling {
            max_new_tokens,
            temperature,
            // Other servers take -1 for no limit.
            top_k: usize::try_from(top_k).unwrap_or(0),
            // The sampler refuses 0. The least positive value keeps only the likeliest token, which is what 0 asks for.
            top_p: if top_p == 0.0 { f64::MIN_POSITIVE } else { top_p },
            min_p,
            repetition_penalty,
            seed,
            ..Sampling::greedy(max_new_tokens)
        };
        // An error names the field as it is, since a request spells it the same way.
        sampling.validate(str::to_owned)?;
        Ok(sampling)
    }

    fn take_stops(&mut self) -> Result<Vec<String>> {
        let stops = match self.take("stop")? {
            Some(Stops::One(stop)) => vec![stop],
            Some(Stops::Several(stops)) => stops,
            None => Vec::new(),
        };
        if stops.len() > MAX_STOPS || stops.iter().any(|stop| stop.len() > MAX_STOP_BYTES) {
            let message = format!("`stop` may have at most {MAX_STOPS} texts of {MAX_STOP_BYTES} bytes");
            return Err(ApiError::invalid("stop", message));
        }
        Ok(stops)
    }

    /// How many of the likeliest tokens to give with each token, or `None` for no log-probabilities at all.
    fn take_alternatives(&mut self, endpoint: Endpoint) -> Result<Option<usize>> {
        let name = match endpoint {
            Endpoint::Chat => "top_logprobs",
            Endpoint::Text => "logprobs",
        };
        let mut count = self.take(name)?;

        // In a chat, `logprobs` is not the count but a switch, which turns log-probabilities on.
        if endpoint == Endpoint::Chat {
            let wants_log_probs = self.take("logprobs")?.unwrap_or(false);
            let given = count.unwrap_or(0);
            if given > 0 && !wants_log_probs {
                return Err(ApiError::invalid(name, "`top_logprobs` needs `logprobs` to be true"));
            }
            count = wants_log_probs.then_some(given);
        }

        if count.is_some_and(|count| count > MAX_ALTERNATIVES) {
            return Err(ApiError::invalid(name, format!("`{name}` may be at most {MAX_ALTERNATIVES}")));
        }
        Ok(count)
    }

    fn refuse_the_rest(self) -> Result<()> {
        for (name, value) in &self.0 {
            if !asks_for_nothing(name, value) {
                let message =
                    format!("this server does not support {} set to {}", quote(name), clip(&value.to_string(), 60));
                return Err(ApiError::bad_request("unsupported_parameter", message).about(name));
            }
        }
        Ok(())
    }
}

/// Whether a field that the server does not support has a value that changes nothing.
fn asks_for_nothing(name: &str, value: &Value) -> bool {
    match name {
        "n" | "best_of" => value == 1,
        "frequency_penalty" | "presence_penalty" => value.as_f64() == Some(0.0),
        "echo" | "store" => value == false,
        "suffix" => value == "",
        "logit_bias" => *value == json!({}),
        "response_format" => value["type"] == "text",
        "modalities" => *value == json!(["text"]),
        "tool_choice" => value == "auto" || value == "none",
        _ => false,
    }
}

/// Refuses a prompt that leaves too little of the `context` for its reply. `None` is a prompt that is longer than it.
fn fit_in_context(
    prompt: Option<Vec<u32>>,
    max_tokens: Option<usize>,
    endpoint: Endpoint,
    context: usize,
) -> Result<FittedPrompt> {
    let ids = match prompt {
        Some(ids) if ids.len() < context => ids,
        _ => return Err(context_error(endpoint, context, "the prompt leaves no room for a reply")),
    };

    let room = context - ids.len();
    let max_new_tokens = max_tokens.unwrap_or(endpoint.default_max_tokens().min(room));
    if max_new_tokens > room {
        let detail = format!("the prompt leaves {room} of them, where `max_tokens` is {max_new_tokens}");
        return Err(context_error(endpoint, context, &detail));
    }
    Ok(FittedPrompt { ids, max_new_tokens })
}

fn context_error(endpoint: Endpoint, context: usize, detail: &str) -> ApiError {
    let message = format!("the context is limited to {context} tokens, and {detail}");
    ApiError::bad_request("context_length_exceeded", message).about(endpoint.prompt_field())
}
