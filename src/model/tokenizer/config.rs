//! Changes a tokenizer that was read from tokenizer.json as transformers does, by the settings in the files beside it.
//!
//! transformers adds the tokens that only those files list. For some classes of tokenizer it also builds the pipeline
//! anew, and keeps only the vocabulary and the post-processor of tokenizer.json.

use serde_json::{Map, Value, json};
use tokenizers::AddedToken;

use crate::{
    error::{Error, Result, bail},
    text::quote,
};

/// The model types whose tokenizer.json transformers uses as it is, whatever class their config names.
const TYPES_READ_AS_STORED: [&str; 7] =
    ["mistral", "mistral3", "ministral3", "phi3", "granite", "granitemoehybrid", "olmo3"];
const QWEN2_WORDS: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

fn parse<T: serde::de::DeserializeOwned>(description: Value) -> Result<Option<T>> {
    serde_json::from_str(&description.to_string()).map_err(Error::failure)
}

/// Gives the tokenizer the normalizer, pre-tokenizer and decoder of its class. `settings` is tokenizer_config.json.
pub fn rebuild_pipeline(
    tokenizer: &mut tokenizers::Tokenizer,
    settings: &Map<String, Value>,
    model_type: &str,
) -> Result<()> {
    let class = settings.get("tokenizer_class").and_then(Value::as_str).unwrap_or_default().trim_end_matches("Fast");
    let flag = |name: &str| settings.get(name).and_then(Value::as_bool);
    let is_byte_level =
        json!([tokenizer.get_pre_tokenizer(), tokenizer.get_decoder()]).to_string().contains("ByteLevel");
    let byte_level = |use_regex: bool| {
        let add_prefix_space = flag("add_prefix_space").unwrap_or(false);
        json!({"type": "ByteLevel", "add_prefix_space": add_prefix_space, "trim_offsets": true, "use_regex": use_regex})
    };
    let (normalizer, pre_tokenizer) = match class {
        _ if TYPES_READ_AS_STORED.contains(&model_type) => return Ok(()),
        "LlamaTokenizer" if !is_byte_level => {
            // With `legacy`, the text after each special token gets a leading space too.
            let adds_space = flag("add_prefix_space").unwrap_or(true);
            let scheme = if !adds_space {
                "never"
            } else if flag("legacy") == Some(true) {
                "always"
            } else {
                "first"
            };
            let replace = json!({"type": "Replace", "pattern": {"String": "▁"}, "content": " "});
            let mut decoders = vec![replace, json!({"type": "ByteFallback"}), json!({"type": "Fuse"})];
            decoders.extend(adds_space.then(|| json!({"type": "Strip", "content": " ", "start": 1, "stop": 0})));
            tokenizer
                .with_decoder(parse::<tokenizers::DecoderWrapper>(json!({"type": "Sequence", "decoders": decoders}))?);
            (Value::Null, json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false}))
        }
        "GPT2Tokenizer" if is_byte_level && model_type != "qwen2" => (Value::Null, byte_level(true)),
        "Qwen2Tokenizer" if is_byte_level => {
            let words =
                json!({"type": "Split", "pattern": {"Regex": QWEN2_WORDS}, "behavior": "Isolated", "invert": false});
            (json!({"type": "NFC"}), json!({"type": "Sequence", "pretokenizers": [words, byte_level(false)]}))
        }
        _ => return Ok(()),
    };
    tokenizer.with_normalizer(parse::<tokenizers::NormalizerWrapper>(normalizer)?).map_err(Error::failure)?;
    tokenizer.with_pre_tokenizer(parse::<tokenizers::PreTokenizerWrapper>(pre_tokenizer)?);
    Ok(())
}

/// A token as a config gives it: as its text, or as an object with its text and its options.
fn added_token(value: &Value, is_special: bool) -> Option<AddedToken> {
    let option = |name: &str| value.get(name).and_then(Value::as_bool);
    let special = is_special || option("special") == Some(true);
    let token =
        AddedToken::from(value.get("content").unwrap_or(value).as_str().filter(|text| !text.is_empty())?, special)
            .lstrip(option("lstrip") == Some(true))
            .rstrip(option("rstrip") == Some(true))
            .single_word(option("single_word") == Some(true));
    Some(token.normalized(option("normalized").unwrap_or(!special)))
}

/// Adds the tokens of `added_tokens_decoder`, or else of added_tokens.json, and then any other special token that
/// `settings` names.
pub fn add_tokens(
    tokenizer: &mut tokenizers::Tokenizer,
    settings: &Map<String, Value>,
    by_text: &Map<String, Value>,
) -> Result<()> {
    let named = settings.iter().filter(|(key, _)| key.ends_with("_token")).map(|(_, token)| token);
    let lists = ["additional_special_tokens", "extra_special_tokens"].into_iter().filter_map(|key| settings.get(key));
    let listed = lists.flat_map(|tokens| {
        tokens.as_array().into_iter().flatten().chain(tokens.as_object().into_iter().flat_map(Map::values))
    });
    let specials: Vec<_> = named.chain(listed).filter_map(|token| added_token(token, true)).collect();
    let is_special = |text: &str| specials.iter().any(|special| special.content == text);

    let mut numbered: Vec<(u64, AddedToken)> = match settings.get("added_tokens_decoder").and_then(Value::as_object) {
        Some(by_id) => {
            by_id.iter().filter_map(|(id, token)| Some((id.parse().ok()?, added_token(token, false)?))).collect()
        }
        None => {
            let missing = by_text.iter().filter(|(text, _)| tokenizer.token_to_id(text).is_none());
            missing
                .filter_map(|(text, id)| Some((id.as_u64()?, added_token(&json!(text), is_special(text))?)))
                .collect()
        }
    };
    numbered.sort_by_key(|(id, _)| *id);
    let known = tokenizer.get_added_tokens_decoder();
    let is_known = |id: u64, token: &AddedToken| u32::try_from(id).is_ok_and(|id| known.get(&id) == Some(token));
    let new: Vec<_> =
        numbered.into_iter().filter(|(id, token)| !is_known(*id, token)).map(|(_, token)| token).collect();
    let is_added = |special: &AddedToken| known.values().chain(&new).any(|token| token.content == special.content);
    let new_specials: Vec<_> = specials.iter().filter(|special| !is_added(special)).cloned().collect();
    tokenizer.add_tokens([new, new_specials].concat()).map(drop).map_err(Error::failure)
}

/// Refuses a post-processor that adds a special token for which it has no id. The tokenizers crate would panic on it.
pub fn check_post_processor(tokenizer: &tokenizers::Tokenizer) -> Result<()> {
    fn check(processor: &Value) -> Result<()> {
        let pieces = ["single", "pair"].into_iter().filter_map(|form| processor[form].as_array()).flatten();
        let mut names = pieces.filter_map(|piece| piece["SpecialToken"]["id"].as_str());
        if let Some(name) = names.find(|name| processor["special_tokens"].get(name).is_none()) {
            bail!("its post-processor adds {}, which is not among its `special_tokens`", quote(name));
        }
        processor["processors"].as_array().into_iter().flatten().try_for_each(check)
    }
    check(&json!(tokenizer.get_post_processor()))
}
