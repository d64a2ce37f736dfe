//! Tells what single tokens are: which are special, and for which bytes each stands.

use std::{collections::HashMap, sync::LazyLock};

use super::{Tokenizer, added_text::byte_level_decoder, byte_level::byte_characters};

/// The byte for which each character of a byte-level token stands.
static BYTE_OF: LazyLock<HashMap<char, u8>> =
    LazyLock::new(|| byte_characters().into_iter().zip(0..=u8::MAX).collect());

/// A token that is a signal to the model, and not text.
#[derive(Clone, Debug, PartialEq)]
pub struct SpecialToken {
    pub id: u32,
    pub text: String,
}

impl Tokenizer {
    /// Its special tokens, in the order of their ids.
    pub fn special_tokens(&self) -> Vec<SpecialToken> {
        let mut tokens = Vec::new();
        for (&id, token) in self.inner.get_added_vocabulary().get_added_tokens_decoder() {
            if self.has_special(&token.content) {
                tokens.push(SpecialToken { id, text: token.content.clone() });
            }
        }
        tokens.sort_by_key(|token| token.id);
        tokens
    }

    pub fn is_special(&self, id: u32) -> bool {
        self.inner.id_to_token(id).is_some_and(|text| self.has_special(&text))
    }

    /// The id of the special token that has this text, if there is one.
    pub fn special_id(&self, text: &str) -> Option<u32> {
        if self.has_special(text) { self.inner.token_to_id(text) } else { None }
    }

    /// The bytes that an id adds to a text, which may be a part of a character. An id that has no token has none.
    pub fn bytes_of_token(&self, id: u32) -> Vec<u8> {
        self.bytes_of(id, byte_level_decoder(&self.inner).is_some())
    }

    /// What [`Self::bytes_of_token`] gives for each id.
    pub fn bytes_of_tokens(&self) -> Vec<Vec<u8>> {
        let is_byte_level = byte_level_decoder(&self.inner).is_some();
        (0..self.size as u32).map(|id| self.bytes_of(id, is_byte_level)).collect()
    }

    fn bytes_of(&self, id: u32, is_byte_level: bool) -> Vec<u8> {
        let token = self.inner.id_to_token(id).unwrap_or_default();
        let is_added = self.inner.get_added_vocabulary().get_added_tokens_decoder().contains_key(&id);
        if !is_byte_level && let Some(byte) = spelled_byte(&token) {
            vec![byte]
        } else if is_added && !self.token_text(id).contains(char::REPLACEMENT_CHARACTER) {
            // An added token is its own text, unless it stands for a part of a character.
            self.token_text(id).into_bytes()
        } else if is_byte_level {
            token.chars().filter_map(|letter| BYTE_OF.get(&letter).copied()).collect()
        } else {
            // SentencePiece has this character for a space.
            token.replace('▁', " ").into_bytes()
        }
    }
}

/// The byte for which a token such as `<0x0A>` stands.
fn spelled_byte(token: &str) -> Option<u8> {
    u8::from_str_radix(token.strip_prefix("<0x")?.strip_suffix('>')?, 16).ok()
}
