//! Reads the prompts of a request that completes texts.

use serde::Deserialize;

use super::{
    context::prompt_too_long,
    fields::{Fields, Result},
};
use crate::{
    data::Record,
    model::Tokenizer,
    serve::{api_error::ApiError, catalog::Chosen, endpoint::Endpoint},
};

#[derive(Deserialize)]
#[serde(untagged, expecting = "must be a text, a list of token ids, or a list of either")]
enum GivenPrompts {
    One(GivenPrompt),
    Several(Vec<GivenPrompt>),
}

#[derive(Deserialize)]
#[serde(untagged)]
enum GivenPrompt {
    Text(String),
    Ids(Vec<u32>),
}

pub struct Prompt {
    pub ids: Vec<u32>,
    /// `None` unless it was given as one text.
    pub text: Option<String>,
}

/// A prompt that is repeated before its completion.
pub struct Echo {
    pub text: String,
    pub first_token: u32,
    /// Where each of its tokens begins in `text`, in characters. It is empty unless log-probabilities are wanted.
    pub offsets: Vec<usize>,
}

/// Takes from 1 to `max_prompts` prompts.
pub fn take_text_prompts(fields: &mut Fields, chosen: &Chosen, max_prompts: usize) -> Result<Vec<Prompt>> {
    // An empty list is read as one prompt that has no tokens.
    let given = match fields.take_required("prompt")? {
        GivenPrompts::One(prompt) => vec![prompt],
        GivenPrompts::Several(prompts) => prompts,
    };
    if given.len() > max_prompts {
        return Err(ApiError::invalid(
            "prompt",
            format!("with this `n`, `prompt` may have at most {max_prompts} prompts"),
        ));
    }

    // With no chat template, this is the only way to send a message. With one, it is the way to send any text.
    let mut form_fields = None;
    if chosen.encoder.template_source().is_none() && given.iter().any(|prompt| matches!(prompt, GivenPrompt::Text(_))) {
        form_fields = Some(fields.take::<Record>("fields")?.unwrap_or_default());
    }

    let mut prompts = Vec::new();
    for prompt in given {
        prompts.push(match prompt {
            GivenPrompt::Text(text) => prompt_of_text(text, form_fields.as_ref(), chosen)?,
            GivenPrompt::Ids(ids) => prompt_of_ids(ids, chosen.model.vocabulary())?,
        });
    }
    Ok(prompts)
}

/// With `form_fields`, the text is a message that fills the `prompt_template`.
fn prompt_of_text(mut text: String, form_fields: Option<&Record>, chosen: &Chosen) -> Result<Prompt> {
    let invalid = |error| ApiError::invalid("prompt", error);
    if let Some(form_fields) = form_fields {
        text = chosen.encoder.form.fill(&text, form_fields).map_err(invalid)?;
    }

    let Some(ids) = chosen.encoder.text_prompt(&text, chosen.context).map_err(invalid)? else {
        return Err(prompt_too_long(Endpoint::Text, chosen.context));
    };
    Ok(Prompt { ids, text: Some(text) })
}

fn prompt_of_ids(ids: Vec<u32>, vocabulary: usize) -> Result<Prompt> {
    if ids.is_empty() || ids.iter().any(|&id| id as usize >= vocabulary) {
        let message = format!("`prompt` needs at least one token id, and all below {vocabulary}");
        return Err(ApiError::invalid("prompt", message));
    }
    Ok(Prompt { ids, text: None })
}

impl Echo {
    pub fn of(prompt: &Prompt, needs_offsets: bool, tokenizer: &Tokenizer) -> Self {
        let text = prompt.text.clone().unwrap_or_else(|| tokenizer.decode_with_special_tokens(&prompt.ids));
        let offsets = if needs_offsets { offsets_in(&text, &tokenizer.pieces(&prompt.ids)) } else { Vec::new() };
        Self { text, first_token: prompt.ids[0], offsets }
    }
}

/// Where each of the tokens' `pieces` begins in a text. What the tokenizer has added, such as a first token or a first
/// space, takes no room there.
fn offsets_in(mut text: &str, pieces: &[String]) -> Vec<usize> {
    let mut offsets = Vec::new();
    let mut offset = 0;
    for piece in pieces {
        offsets.push(offset);
        if let Some(found) = [piece.as_str(), piece.trim_start()].into_iter().find(|piece| text.starts_with(piece)) {
            offset += found.chars().count();
            text = &text[found.len()..];
        }
    }
    offsets
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_the_tokenizer_adds_takes_no_room_in_an_echoed_text() {
        let pieces = ["<s>", " Né", "", "東", " so"].map(String::from);
        assert_eq!(offsets_in("Né東 so", &pieces), [0, 0, 2, 2, 3]);
    }
}
