//! Reads how a reply's tokens are to be picked, where it is to end, and which log-probabilities are wanted.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::fields::{Fields, Result};
use crate::{
    infer::Sampling,
    model::Tokenizer,
    serve::{api_error::ApiError, endpoint::Endpoint},
};

const MAX_ALTERNATIVES: usize = 20;
const MAX_STOPS: usize = 16;
const MAX_STOP_BYTES: usize = 1024;
const MAX_BIASES: usize = 1024;
const MAX_BIAS: f32 = 100.0;

#[derive(Deserialize)]
#[serde(untagged, expecting = "must be a text or a list of texts")]
enum GivenStops {
    One(String),
    Several(Vec<String>),
}

/// What ends a reply.
pub struct Stops {
    pub texts: Vec<String>,
    pub tokens: Vec<u32>,
}

/// All the settings but the seed and the number of tokens, which each row has for itself.
pub fn take_sampling(fields: &mut Fields) -> Result<Sampling> {
    let top_k: i64 = fields.take("top_k")?.unwrap_or(0);
    let top_p: f64 = fields.take("top_p")?.unwrap_or(1.0);

    let sampling = Sampling {
        temperature: fields.take("temperature")?.unwrap_or(1.0),
        // Other servers take -1 for no limit.
        top_k: usize::try_from(top_k).unwrap_or(0),
        // The sampler refuses 0. The least positive value keeps only the likeliest token, which is what 0 asks for.
        top_p: if top_p == 0.0 { f64::MIN_POSITIVE } else { top_p },
        min_p: fields.take("min_p")?.unwrap_or(0.0),
        repetition_penalty: fields.take("repetition_penalty")?.unwrap_or(1.0),
        presence_penalty: fields.take("presence_penalty")?.unwrap_or(0.0),
        frequency_penalty: fields.take("frequency_penalty")?.unwrap_or(0.0),
        ..Sampling::greedy(0)
    };
    // An error names the field as it is, since a request spells it the same way.
    sampling.validate(str::to_owned)?;
    Ok(sampling)
}

pub fn take_seed(fields: &mut Fields) -> Result<Option<u64>> {
    // A seed may be negative, or too large for an `i64`.
    Ok(fields.take::<i128>("seed")?.map(|seed| seed as u64))
}

pub fn take_max_tokens(fields: &mut Fields, echoes: bool) -> Result<Option<usize>> {
    let mut max_tokens = None;
    // The newer name wins.
    for name in ["max_tokens", "max_completion_tokens"] {
        let Some(given) = fields.take::<usize>(name)? else { continue };
        if given == 0 && !echoes {
            return Err(ApiError::invalid(name, format!("`{name}` must be at least 1, unless `echo` is set")));
        }
        max_tokens = Some(given);
    }
    Ok(max_tokens)
}

pub fn take_logit_bias(fields: &mut Fields, vocabulary: usize) -> Result<BTreeMap<u32, f32>> {
    let biases: BTreeMap<u32, f32> = fields.take("logit_bias")?.unwrap_or_default();
    let are_in_range = biases.iter().all(|(&token, bias)| (token as usize) < vocabulary && bias.abs() <= MAX_BIAS);
    if biases.len() > MAX_BIASES || !are_in_range {
        let message = format!(
            "`logit_bias` may have at most {MAX_BIASES} token ids below {vocabulary}, each with a bias from -{MAX_BIAS} to {MAX_BIAS}"
        );
        return Err(ApiError::invalid("logit_bias", message));
    }
    Ok(biases)
}

/// The request's stops, after the `usual_tokens` that end any reply.
pub fn take_stops(fields: &mut Fields, usual_tokens: &[u32], tokenizer: &Tokenizer) -> Result<Stops> {
    let stops = match fields.take("stop")? {
        Some(GivenStops::One(stop)) => vec![stop],
        Some(GivenStops::Several(stops)) => stops,
        None => Vec::new(),
    };
    if stops.len() > MAX_STOPS || stops.iter().any(|stop| stop.len() > MAX_STOP_BYTES) {
        let message = format!("`stop` may have at most {MAX_STOPS} texts of {MAX_STOP_BYTES} bytes");
        return Err(ApiError::invalid("stop", message));
    }

    let mut texts = Vec::new();
    let mut tokens = usual_tokens.to_vec();
    for stop in stops.into_iter().filter(|stop| !stop.is_empty()) {
        // A special token is no part of a reply's text, so it would never be found there.
        match tokenizer.special_id(&stop) {
            Some(id) if tokens.contains(&id) => {}
            Some(id) => tokens.push(id),
            None => texts.push(stop),
        }
    }
    Ok(Stops { texts, tokens })
}

/// How many of the likeliest tokens to give with each token, or `None` for no log-probabilities at all.
pub fn take_alternatives(fields: &mut Fields, endpoint: Endpoint) -> Result<Option<usize>> {
    let name = match endpoint {
        Endpoint::Chat => "top_logprobs",
        Endpoint::Text => "logprobs",
    };
    let mut count = fields.take(name)?;

    // In a chat, `logprobs` is not the count but a switch, which turns log-probabilities on.
    if endpoint == Endpoint::Chat {
        let wants_log_probs = fields.take("logprobs")?.unwrap_or(false);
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
