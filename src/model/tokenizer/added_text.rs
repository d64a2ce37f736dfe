//! Makes a byte-level tokenizer decode its added tokens as they were written.
//!
//! Its decoder takes each character of a token for one byte, so `Rückgabe` becomes `R�ckgabe`. But it leaves a token
//! alone that has a character which stands for no byte. So one stage before it marks such tokens with one, and a stage
//! after it removes the marks. These stages are saved in tokenizer.json, so other programs decode the tokens rightly too.

use serde_json::json;
use tokenizers::{Decoder, DecoderWrapper, Model};

use super::class::parse_stage;
use crate::error::Result;

/// A noncharacter, which Unicode keeps for a program's own use.
const MARK: &str = "\u{fdd0}";

/// The tokenizer's byte-level decoder, without any stages that [`keep_added_text`] has put around it. Any other kind of
/// decoder gives `None`.
pub(super) fn byte_level_decoder(tokenizer: &tokenizers::Tokenizer) -> Option<DecoderWrapper> {
    let decoder = match tokenizer.get_decoder()? {
        DecoderWrapper::Sequence(sequence) => match sequence.get_decoders() {
            [only] => only,
            [first, middle, _] if json!(first)["content"] == MARK => middle,
            _ => return None,
        },
        single => single,
    };
    matches!(decoder, DecoderWrapper::ByteLevel(_)).then(|| decoder.clone())
}

/// The added tokens that a plain byte-level decoder would garble, in the order of their ids.
pub fn garbled_tokens(tokenizer: &tokenizers::Tokenizer) -> Vec<String> {
    let Some(decoder) = byte_level_decoder(tokenizer) else {
        return Vec::new();
    };
    let mut ids: Vec<_> = tokenizer.get_added_tokens_decoder().into_keys().collect();
    ids.sort_unstable();

    let mut garbled = Vec::new();
    for text in ids.into_iter().filter_map(|id| tokenizer.id_to_token(id)) {
        let decoded = decoder.decode(vec![text.clone()]).unwrap_or_default();
        // A token of the vocabulary itself may really stand for bytes: for one alone, or for whole characters.
        let could_be_bytes = text.chars().count() == 1 || !decoded.contains(char::REPLACEMENT_CHARACTER);
        let is_bytes = could_be_bytes && tokenizer.get_model().token_to_id(&text).is_some();
        if decoded != text && !is_bytes {
            garbled.push(text);
        }
    }
    garbled
}

/// Gives the tokenizer a decoder that garbles none of the added tokens which it has now.
pub fn keep_added_text(tokenizer: &mut tokenizers::Tokenizer) -> Result<()> {
    let garbled = garbled_tokens(tokenizer);
    if garbled.is_empty() {
        return Ok(());
    }

    let alternatives: Vec<_> = garbled.iter().map(|text| fancy_regex::escape(text)).collect();
    // This matches the empty start of a token that is wholly one of those, so replacing it puts the mark in front.
    let start_of_token = format!(r"\A(?=(?:{})\z)", alternatives.join("|"));
    let stages = json!([
        {"type": "Replace", "pattern": {"Regex": start_of_token}, "content": MARK},
        byte_level_decoder(tokenizer),
        {"type": "Replace", "pattern": {"String": MARK}, "content": ""},
    ]);
    tokenizer.with_decoder(parse_stage::<DecoderWrapper>(json!({"type": "Sequence", "decoders": stages}))?);
    Ok(())
}
