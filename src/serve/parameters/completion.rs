//! [`Completion`], a request that has been checked.

use std::{
    hash::{BuildHasher, RandomState},
    sync::Arc,
};

use serde_json::json;

use super::{
    chat::take_chat_prompt,
    context::reply_limit,
    fields::{Fields, Result},
    rule::{RULE_FIELDS, RequestedRule, WantedContent},
    sampling::{take_alternatives, take_logit_bias, take_max_tokens, take_sampling, take_seed, take_stops},
    text::{Echo, take_text_prompts},
    tools::ToolUse,
};
use crate::{
    data::Record,
    infer::{Constraint, Request},
    model::Model,
    random::Key,
    serve::{
        api_error::ApiError,
        catalog::{Catalog, Chosen, MIX},
        endpoint::Endpoint,
    },
};

const MAX_SCALES: usize = 256;
/// The most replies to one request, for all its prompts together.
const MAX_CHOICES: usize = 128;
/// The most log-probabilities that one response may come to, with those of the alternatives.
const MAX_LOG_PROBS: usize = 1_000_000;

pub struct Completion {
    pub endpoint: Endpoint,
    pub model: Arc<Model>,
    pub model_name: String,
    /// There is at least one.
    pub prompts: Vec<PromptRequest>,
    pub choices_per_prompt: usize,
    seed: Option<u64>,
    /// If there is one, it must be given to [`Self::constrained_by`].
    pub rule: Option<RequestedRule>,
    pub allows_several_calls: bool,
    pub streams: bool,
    /// Whether a stream ends with a chunk that has the usage.
    pub streams_usage: bool,
}

/// What all the choices for one prompt have in common.
pub struct PromptRequest {
    pub request: Request,
    pub echo: Option<Arc<Echo>>,
}

impl Completion {
    pub fn parse(body: &[u8], endpoint: Endpoint, catalog: &Catalog) -> Result<Self> {
        let mut fields = Fields::parse(body)?;
        let model_name: String = fields.take("model")?.unwrap_or(MIX.into());
        let chosen = catalog.choose(&model_name, &take_scales(&mut fields)?)?;
        let choices_per_prompt = take_choice_count(&mut fields)?;

        // A rule is what the reply must satisfy. Its size decides in which queue it waits to be compiled, and is
        // measured before its fields are taken out.
        let rule_bytes = fields.bytes_of(&RULE_FIELDS);
        let content = WantedContent::take(&mut fields)?;
        let content_field = content.as_ref().map(|content| content.field);
        let mut allows_several_calls = true;
        let rule;
        let prompts = match endpoint {
            Endpoint::Chat => {
                let tools = ToolUse::take(&mut fields, &chosen.encoder)?;
                allows_several_calls = tools.allows_several;
                rule = RequestedRule::for_chat(content, &tools, &chosen.encoder, rule_bytes);
                vec![take_chat_request(&mut fields, &tools, &chosen)?]
            }
            Endpoint::Text => {
                rule = content.map(|content| RequestedRule::for_text(content, rule_bytes));
                take_text_requests(&mut fields, &chosen, MAX_CHOICES / choices_per_prompt)?
            }
        };
        if let Some(field) = content_field {
            refuse_stops_beside(field, &prompts[0].request, &chosen)?;
        }

        let stream_options: Record = fields.take("stream_options")?.unwrap_or_default();
        let completion = Self {
            endpoint,
            model: chosen.model,
            model_name,
            prompts,
            choices_per_prompt,
            seed: take_seed(&mut fields)?,
            rule,
            allows_several_calls,
            streams: fields.take("stream")?.unwrap_or(false),
            streams_usage: stream_options.get("include_usage") == Some(&json!(true)),
        };
        fields.refuse_the_rest()?;
        completion.limit_log_probs()?;
        Ok(completion)
    }

    /// Compiles a rule, which may take long, and holds every reply to it.
    pub fn constrained_by(mut self, requested: &RequestedRule) -> Result<Self> {
        let refusal = |error| requested.refusal(error);
        let constraint = Constraint::new(&requested.rule, &requested.format, &self.model.tokenizer).map_err(refusal)?;
        for prompt in &mut self.prompts {
            prompt.request.constrain(&constraint).map_err(refusal)?;
        }
        Ok(self)
    }

    pub fn choice_count(&self) -> usize {
        self.prompts.len() * self.choices_per_prompt
    }

    /// The most tokens that its prompts and replies can have together.
    pub fn most_tokens(&self) -> usize {
        let mut tokens = 0;
        for PromptRequest { request, .. } in &self.prompts {
            tokens += request.prompt.len() + self.choices_per_prompt * request.sampling.max_new_tokens;
        }
        tokens
    }

    /// The decoder's row for each choice. The decoder finds by itself that they share their prompts.
    pub fn rows(&self) -> Vec<Request> {
        let mut rows = Vec::new();
        for prompt in &self.prompts {
            for choice in 0..self.choices_per_prompt {
                let mut row = prompt.request.clone();
                row.sampling.seed = self.seed_of(choice);
                rows.push(row);
            }
        }
        rows
    }

    fn seed_of(&self, choice: usize) -> u64 {
        match self.seed {
            // A prompt's first choice is then the reply that it gets alone.
            Some(seed) if choice == 0 => seed,
            Some(seed) => Key(seed).with(choice as u64).0,
            // A randomly keyed hash is a random number.
            None => RandomState::new().hash_one(()),
        }
    }

    fn limit_log_probs(&self) -> Result<()> {
        let mut count = 0;
        for PromptRequest { request, .. } in &self.prompts {
            let Some(alternatives) = request.alternatives else { continue };
            let of_prompt = if request.wants_prompt_log_probs { request.prompt.len() } else { 0 };
            count += self.choices_per_prompt * (of_prompt + request.sampling.max_new_tokens) * (1 + alternatives);
        }

        if count > MAX_LOG_PROBS {
            let message =
                format!("the response could have {count} log-probabilities, and the limit is {MAX_LOG_PROBS}");
            return Err(ApiError::invalid("logprobs", message));
        }
        Ok(())
    }
}

/// A stop would cut the content short of the form that `field` asks for, and the reply would seem complete.
fn refuse_stops_beside(field: &str, request: &Request, chosen: &Chosen) -> Result<()> {
    if request.stop_texts.is_empty() && request.stop_tokens == chosen.encoder.stops {
        return Ok(());
    }
    Err(ApiError::unsupported("stop", format!("`stop` cannot be used with `{field}`, whose form it would cut short")))
}

fn take_scales(fields: &mut Fields) -> Result<Vec<String>> {
    let scales: Vec<String> = fields.take("scales")?.unwrap_or_default();
    if scales.len() > MAX_SCALES {
        return Err(ApiError::invalid("scales", format!("`scales` may have at most {MAX_SCALES} entries")));
    }
    Ok(scales)
}

fn take_choice_count(fields: &mut Fields) -> Result<usize> {
    let count: usize = fields.take("n")?.unwrap_or(1);
    if !(1..=MAX_CHOICES).contains(&count) {
        return Err(ApiError::invalid("n", format!("`n` must be from 1 to {MAX_CHOICES}")));
    }
    Ok(count)
}

/// A request with the settings that both endpoints have. It still needs its prompt, and the limit of its reply.
fn take_settings(fields: &mut Fields, endpoint: Endpoint, chosen: &Chosen) -> Result<Request> {
    let sampling = take_sampling(fields)?;
    let stops = take_stops(fields, &chosen.encoder.stops, &chosen.model.tokenizer)?;
    Ok(Request {
        stop_texts: stops.texts,
        alternatives: take_alternatives(fields, endpoint)?,
        logit_bias: take_logit_bias(fields, chosen.model.vocabulary())?,
        ..Request::new(Vec::new(), chosen.attached.clone(), &stops.tokens, sampling)
    })
}

fn take_chat_request(fields: &mut Fields, tools: &ToolUse, chosen: &Chosen) -> Result<PromptRequest> {
    let echoes = false;
    let max_tokens = take_max_tokens(fields, echoes)?;
    let mut request = take_settings(fields, Endpoint::Chat, chosen)?;

    request.prompt = take_chat_prompt(fields, tools, chosen)?;
    request.sampling.max_new_tokens = reply_limit(request.prompt.len(), max_tokens, Endpoint::Chat, chosen.context)?;
    request.reader = chosen.encoder.reply_reader(&request.prompt);
    request.reader.set_tools(tools.callable.as_slice().into());
    Ok(PromptRequest { request, echo: None })
}

fn take_text_requests(fields: &mut Fields, chosen: &Chosen, max_prompts: usize) -> Result<Vec<PromptRequest>> {
    let echoes = fields.take("echo")?.unwrap_or(false);
    let max_tokens = take_max_tokens(fields, echoes)?;
    let mut settings = take_settings(fields, Endpoint::Text, chosen)?;
    settings.continues_text = true;
    settings.wants_prompt_log_probs = echoes && settings.alternatives.is_some();

    let mut requests = Vec::new();
    for prompt in take_text_prompts(fields, chosen, max_prompts)? {
        let mut request = settings.clone();
        request.sampling.max_new_tokens = reply_limit(prompt.ids.len(), max_tokens, Endpoint::Text, chosen.context)?;

        let mut echo = None;
        if echoes {
            echo = Some(Echo::of(&prompt, request.wants_prompt_log_probs, &chosen.model.tokenizer).into());
        }
        request.prompt = prompt.ids;
        requests.push(PromptRequest { request, echo });
    }
    Ok(requests)
}
