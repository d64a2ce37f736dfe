//! Turns the JSON of a completion request into a row for the decoder.
//!
//! Each field is taken out as it is used. Any that is left over and asks for something is refused by name, so that no
//! option is ignored in silence.

use std::hash::{BuildHasher, RandomState};

use axum::http::StatusCode;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::{
    api_error::ApiError,
    catalog::{Catalog, MIX},
};
use crate::{
    data::{Record, parse_messages},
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

/// The fields that have not been used yet.
struct Fields(Record);

impl Completion {
    pub fn parse(body: &[u8], endpoint: Endpoint, catalog: &Catalog) -> Result<Self> {
        let not_json = |error| {
            ApiError::new(StatusCode::BAD_REQUEST, "invalid_json", format!("the body is not a JSON object: {error}"))
        };
        let mut fields = Fields(serde_json::from_slice(body).map_err(not_json)?);
        fields.0.retain(|name, value| !value.is_null() && !IGNORED.contains(&&**name));
        let model_name: String = fields.take("model")?.unwrap_or(MIX.into());
        let scales: Vec<String> = fields.take("scales")?.unwrap_or_default();
        if scales.len() > MAX_SCALES {
            return Err(ApiError::invalid("scales", format!("`scales` may have at most {MAX_SCALES} entries")));
        }
        let attached = catalog.attached(&model_name, &scales)?;
        let prompt = match endpoint {
            Endpoint::Chat => fields.conversation(catalog)?,
            Endpoint::Text => fields.text(catalog)?,
        };
        let (prompt, max_new_tokens) = fields.fit(prompt, endpoint, catalog.context())?;
        let request = Request {
            stop_texts: fields.stops()?,
            alternatives: fields.alternatives(endpoint)?,
            continues_text: endpoint == Endpoint::Text,
            ..Request::new(prompt, attached, &catalog.encoder.stops, fields.sampling(max_new_tokens)?)
        };
        let streams = fields.take("stream")?.unwrap_or(false);
        let options: Record = fields.take("stream_options")?.unwrap_or_default();
        fields.refuse_the_rest()?;
        Ok(Self { request, model_name, streams, streams_usage: options.get("include_usage") == Some(&json!(true)) })
    }
}

impl Fields {
    fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        let value = self.0.shift_remove(name).map(serde_json::from_value).transpose();
        value.map_err(|error| ApiError::invalid(name, format!("`{name}`: {}", clip(&error.to_string(), 200))))
    }

    fn required<T: DeserializeOwned>(&mut self, name: &str) -> Result<T> {
        let missing = || {
            ApiError::new(StatusCode::BAD_REQUEST, "missing_required_parameter", format!("`{name}` is missing"))
                .about(name)
        };
        self.take(name)?.ok_or_else(missing)
    }

    /// The prompt of a chat, or `None` if it is longer than the context.
    fn conversation(&mut self, catalog: &Catalog) -> Result<Option<Vec<u32>>> {
        let (messages, tools): (Vec<Value>, Option<Vec<Value>>) = (self.required("messages")?, self.take("tools")?);
        if messages.is_empty() {
            return Err(ApiError::invalid("messages", "`messages` is empty"));
        }
        let tools = tools
            .filter(|tools| !tools.is_empty() && self.0.get("tool_choice") != Some(&json!("none")))
            .map(Value::from);
        if catalog.encoder.template_source().is_none() {
            return Err(ApiError::invalid(
                "messages",
                "this model is used with no chat template, so send its prompt to /v1/completions",
            ));
        }
        let prompt = parse_messages(messages.into(), "messages")
            .and_then(|messages| catalog.encoder.conversation_prompt(messages, tools.as_ref(), catalog.context()));
        prompt.map_err(|error| ApiError::invalid("messages", error))
    }

    /// The prompt of a text, or `None` if it is longer than the context.
    fn text(&mut self, catalog: &Catalog) -> Result<Option<Vec<u32>>> {
        let known = catalog.model.vocabulary();
        match self.required("prompt")? {
            Prompt::Text(text) | Prompt::Texts([text]) => catalog
                .encoder
                .text_prompt(&text, catalog.context())
                .map_err(|error| ApiError::invalid("prompt", error)),
            Prompt::Ids(ids) | Prompt::Lists([ids])
                if !ids.is_empty() && ids.iter().all(|&id| (id as usize) < known) =>
            {
                Ok(Some(ids))
            }
            _ => {
                Err(ApiError::invalid("prompt", format!("`prompt` needs at least one token id, and all below {known}")))
            }
        }
    }

    /// The prompt and the most tokens of its reply, if both fit in the `context`.
    fn fit(&mut self, prompt: Option<Vec<u32>>, endpoint: Endpoint, context: usize) -> Result<(Vec<u32>, usize)> {
        let asked: Option<std::num::NonZeroUsize> = self.take("max_completion_tokens")?.or(self.take("max_tokens")?);
        let (name, default) = if endpoint == Endpoint::Chat {
            ("messages", DEFAULT_CHAT_TOKENS)
        } else {
            ("prompt", DEFAULT_TEXT_TOKENS)
        };
        let too_long = |detail: String| {
            let message = format!("the context is limited to {context} tokens, and {detail}");
            ApiError::new(StatusCode::BAD_REQUEST, "context_length_exceeded", message).about(name)
        };
        let prompt = prompt
            .filter(|prompt| prompt.len() < context)
            .ok_or_else(|| too_long("the prompt leaves no room for a reply".into()))?;
        let room = context - prompt.len();
        match asked.map(usize::from) {
            Some(asked) if asked > room => {
                Err(too_long(format!("the prompt leaves {room} of them, where `max_tokens` is {asked}")))
            }
            asked => Ok((prompt, asked.unwrap_or(default.min(room)))),
        }
    }

    fn sampling(&mut self, max_new_tokens: usize) -> Result<Sampling> {
        let seed: Option<i128> = self.take("seed")?;
        let sampling = Sampling {
            max_new_tokens,
            temperature: self.take("temperature")?.unwrap_or(1.0),
            // Other servers take -1 for no limit.
            top_k: self.take::<i64>("top_k")?.and_then(|count| count.try_into().ok()).unwrap_or(0),
            top_p: self.take::<f64>("top_p")?.map_or(1.0, |share| if share == 0.0 { f64::MIN_POSITIVE } else { share }),
            min_p: self.take("min_p")?.unwrap_or(0.0),
            repetition_penalty: self.take("repetition_penalty")?.unwrap_or(1.0),
            seed: seed.map_or_else(|| RandomState::new().hash_one(()), |seed| seed as u64),
        };
        sampling.validate(str::to_owned)?;
        Ok(sampling)
    }

    fn stops(&mut self) -> Result<Vec<String>> {
        let stops = match self.take("stop")? {
            Some(Stops::One(stop)) => vec![stop],
            Some(Stops::Several(stops)) => stops,
            None => Vec::new(),
        };
        if stops.len() > MAX_STOPS || stops.iter().any(|stop| stop.len() > MAX_STOP_BYTES) {
            return Err(ApiError::invalid(
                "stop",
                format!("`stop` may have at most {MAX_STOPS} texts of {MAX_STOP_BYTES} bytes"),
            ));
        }
        Ok(stops)
    }

    fn alternatives(&mut self, endpoint: Endpoint) -> Result<Option<usize>> {
        let name = if endpoint == Endpoint::Chat { "top_logprobs" } else { "logprobs" };
        let mut count = self.take(name)?;
        if endpoint == Endpoint::Chat {
            count = match self.take("logprobs")? {
                Some(true) => count.or(Some(0)),
                _ if count > Some(0) => {
                    return Err(ApiError::invalid(name, "`top_logprobs` needs `logprobs` to be true"));
                }
                _ => None,
            };
        }
        if count > Some(MAX_ALTERNATIVES) {
            return Err(ApiError::invalid(name, format!("`{name}` may be at most {MAX_ALTERNATIVES}")));
        }
        Ok(count)
    }

    fn refuse_the_rest(self) -> Result<()> {
        let asks_for_nothing = |name: &str, value: &Value| match name {
            "n" | "best_of" => value == 1,
            "frequency_penalty" | "presence_penalty" => value.as_f64() == Some(0.0),
            "echo" | "store" => value == false,
            "suffix" => value == "",
            "logit_bias" => *value == json!({}),
            "response_format" => value["type"] == "text",
            "modalities" => *value == json!(["text"]),
            "tool_choice" => value == "auto" || value == "none",
            _ => false,
        };
        let Some((name, value)) = self.0.iter().find(|(name, value)| !asks_for_nothing(name, value)) else {
            return Ok(());
        };
        let message = format!("this server does not support {} set to {}", quote(name), clip(&value.to_string(), 60));
        Err(ApiError::new(StatusCode::BAD_REQUEST, "unsupported_parameter", message).about(name))
    }
}
