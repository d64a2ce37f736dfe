//! Adds the tokens that only the files beside tokenizer.json list, as transformers does, and checks its post-processor.

use serde_json::{Map, Value, json};
use tokenizers::AddedToken;

use crate::{
    error::{Error, Result, bail},
    text::quote,
};

/// What makes a token special.
#[derive(Clone, Copy, PartialEq)]
enum Special {
    /// The config names it among its special tokens.
    Always,
    /// Only its own option `special` does.
    IfMarked,
}

/// A token as a config gives it: as its text, or as an object with its text and its options.
fn added_token(value: &Value, special: Special) -> Option<AddedToken> {
    let text = value.get("content").unwrap_or(value).as_str()?;
    if text.is_empty() {
        return None;
    }

    let option = |name: &str| value.get(name).and_then(Value::as_bool);
    let is_special = special == Special::Always || option("special") == Some(true);
    let token = AddedToken::from(text, is_special)
        .lstrip(option("lstrip") == Some(true))
        .rstrip(option("rstrip") == Some(true))
        .single_word(option("single_word") == Some(true))
        .normalized(option("normalized").unwrap_or(!is_special));
    Some(token)
}

/// A token, with the id that a config gives it.
struct NumberedToken {
    id: u64,
    token: AddedToken,
}

/// Adds the tokens of `added_tokens_decoder`, or else of added_tokens.json, and then any other special token that
/// `settings` names. `by_text` is the contents of added_tokens.json.
pub fn add_tokens(
    tokenizer: &mut tokenizers::Tokenizer,
    settings: &Map<String, Value>,
    by_text: &Map<String, Value>,
) -> Result<()> {
    let specials = named_specials(settings);
    let mut numbered = match settings.get("added_tokens_decoder").and_then(Value::as_object) {
        Some(by_id) => tokens_by_id(by_id),
        None => missing_tokens_by_text(tokenizer, by_text, &specials),
    };
    // The tokenizer gives each new token the next free id, so they must be added in the order of their ids.
    numbered.sort_by_key(|numbered| numbered.id);

    let existing = tokenizer.get_added_tokens_decoder();
    let mut to_add = Vec::new();
    for NumberedToken { id, token } in numbered {
        let is_known = u32::try_from(id).is_ok_and(|id| existing.get(&id) == Some(&token));
        if !is_known {
            to_add.push(token);
        }
    }

    let is_listed =
        |special: &AddedToken| existing.values().chain(&to_add).any(|token| token.content == special.content);
    let unlisted_specials: Vec<_> = specials.into_iter().filter(|special| !is_listed(special)).collect();
    to_add.extend(unlisted_specials);

    tokenizer.add_tokens(to_add).map_err(Error::failure)?;
    Ok(())
}

/// The special tokens that `settings` names, each under a key such as `eos_token` or in a list.
fn named_specials(settings: &Map<String, Value>) -> Vec<AddedToken> {
    let mut values = Vec::new();
    for (key, value) in settings {
        if key.ends_with("_token") {
            values.push(value);
        }
    }

    for key in ["additional_special_tokens", "extra_special_tokens"] {
        match settings.get(key) {
            Some(Value::Array(tokens)) => values.extend(tokens),
            Some(Value::Object(tokens)) => values.extend(tokens.values()),
            _ => {}
        }
    }

    values.into_iter().filter_map(|value| added_token(value, Special::Always)).collect()
}

/// The tokens of `added_tokens_decoder`.
fn tokens_by_id(by_id: &Map<String, Value>) -> Vec<NumberedToken> {
    let mut tokens = Vec::new();
    for (id, value) in by_id {
        let Ok(id) = id.parse() else { continue };
        let Some(token) = added_token(value, Special::IfMarked) else { continue };
        tokens.push(NumberedToken { id, token });
    }
    tokens
}

/// The tokens of added_tokens.json that the tokenizer lacks.
fn missing_tokens_by_text(
    tokenizer: &tokenizers::Tokenizer,
    by_text: &Map<String, Value>,
    specials: &[AddedToken],
) -> Vec<NumberedToken> {
    let mut tokens = Vec::new();
    for (text, id) in by_text {
        if tokenizer.token_to_id(text).is_some() {
            continue;
        }
        let Some(id) = id.as_u64() else { continue };

        let is_named = specials.iter().any(|special| special.content == *text);
        let special = if is_named { Special::Always } else { Special::IfMarked };
        if let Some(token) = added_token(&json!(text), special) {
            tokens.push(NumberedToken { id, token });
        }
    }
    tokens
}

/// Refuses a post-processor that adds a special token for which it has no id. The tokenizers crate would panic on it.
pub fn check_post_processor(tokenizer: &tokenizers::Tokenizer) -> Result<()> {
    check_processor(&json!(tokenizer.get_post_processor()))
}

/// Checks a post-processor's templates, and then any processors that it is a sequence of.
fn check_processor(processor: &Value) -> Result<()> {
    for form in ["single", "pair"] {
        for piece in items(&processor[form]) {
            if let Some(name) = piece["SpecialToken"]["id"].as_str()
                && processor["special_tokens"].get(name).is_none()
            {
                bail!("its post-processor adds {}, which is not among its `special_tokens`", quote(name));
            }
        }
    }

    for inner in items(&processor["processors"]) {
        check_processor(inner)?;
    }
    Ok(())
}

/// The items of an array. Any other value has none.
fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}
