//! The built-in byte-level tokenizer, for a model that is trained from scratch.

use std::sync::Arc;

use serde_json::{Map, Value, json};

use super::Tokenizer;
use crate::error::{Error, Result};

/// The token that ends a text, which comes after the bytes.
const EOS: &str = "<|end|>";
const EOS_ID: u32 = 256;

impl Tokenizer {
    /// The tokenizer for a model trained from scratch: each byte's id is its value, and id 256 ends a text.
    pub fn bytes() -> Result<Self> {
        let byte_level =
            json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
        let eos_token = json!({
            "id": EOS_ID, "content": EOS, "special": true,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        });
        let model = json!({"type": "BPE", "vocab": byte_vocabulary(), "merges": []});
        let tokenizer_json = json!({
            "version": "1.0", "added_tokens": [eos_token],
            "pre_tokenizer": byte_level, "decoder": byte_level, "model": model,
        });
        let inner = tokenizer_json.to_string().parse().map_err(Error::failure)?;

        let mut specials = Map::new();
        specials.insert("eos_token".into(), EOS.into());

        Ok(Self {
            inner,
            size: EOS_ID as usize + 1,
            template: None,
            tool_template: None,
            unknown_template: None,
            response_template: Value::Null,
            specials,
            stops: vec![EOS_ID],
            context: None,
            files: Vec::new(),
            changed: None,
            model_type: String::new(),
            compatible: Arc::default(),
        })
    }
}

/// Each byte's id, by its character. The byte-level scheme writes printable bytes as themselves, and the others as U+0100 on.
fn byte_vocabulary() -> Map<String, Value> {
    byte_characters().into_iter().zip(0..=u8::MAX).map(|(character, byte)| (character.into(), byte.into())).collect()
}

/// The character with which a byte-level tokenizer writes each byte, in the bytes' order.
pub(super) fn byte_characters() -> Vec<char> {
    let mut characters = Vec::new();
    let mut spare_characters = '\u{100}'..;
    for byte in 0..=u8::MAX {
        characters.push(match byte {
            b'!'..=b'~' | 0xa1..=0xac | 0xae.. => char::from(byte),
            _ => spare_characters.next().unwrap_or_default(),
        });
    }
    characters
}
