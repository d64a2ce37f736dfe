//! Describes a tokenizer, its chat template and its stop tokens in GGUF's keys.

use std::collections::HashMap;

use serde::Deserialize;
use serde_json::json;
use tokenizers::{AddedToken, Encoding, Tokenizer};

use super::{architecture::Architecture, file::Metadata, pre_tokenizer};
use crate::{
    data::Encoder,
    error::{Error, Result, bail},
    export::built_in_format::with_format,
};

/// The `model` of a tokenizer.json, if that is BPE.
#[derive(Deserialize)]
struct Bpe {
    merges: Vec<(String, String)>,
    byte_fallback: bool,
    ignore_merges: bool,
    unk_token: Option<String>,
}

/// The values of `tokenizer.ggml.token_type`.
#[derive(Clone, Copy)]
enum TokenType {
    Normal = 1,
    Unknown = 2,
    Control = 3,
    UserDefined = 4,
    Unused = 5,
    Byte = 6,
}

/// A token as the file lists it.
struct Token {
    text: String,
    kind: TokenType,
}

/// The BOS token as the file describes it.
pub struct Bos {
    id: Option<u32>,
    /// Whether the file asks for it before every prompt.
    pub adds_bos: bool,
}

/// Writes the keys of one tokenizer.
struct KeyWriter<'a> {
    encoder: &'a Encoder,
    tokenizer: &'a Tokenizer,
    bpe: Bpe,
    architecture: &'a Architecture,
    metadata: &'a mut Metadata,
    differences: &'a mut Vec<String>,
}

/// Adds the tokenizer's keys to `metadata`, and to `differences` a sentence for each way in which llama.cpp differs.
pub fn describe(
    encoder: &Encoder,
    architecture: &Architecture,
    metadata: &mut Metadata,
    differences: &mut Vec<String>,
) -> Result<Bos> {
    let tokenizer = &encoder.tokenizer.inner;
    let Ok(bpe) = serde_json::from_value::<Bpe>(json!(tokenizer.get_model())) else {
        bail!("only a BPE tokenizer can be written to GGUF: use `--format merged`");
    };
    let mut writer = KeyWriter { encoder, tokenizer, bpe, architecture, metadata, differences };

    let tokens = writer.tokens();
    writer.set_tokens(&tokens);
    if writer.bpe.byte_fallback {
        writer.set_space_prefix()?;
    }
    // A tokenizer with `byte_fallback` is SentencePiece to llama.cpp, except Gemma 4's, which it runs by its merges.
    let is_sentencepiece = writer.bpe.byte_fallback && architecture.name != "gemma4";
    if is_sentencepiece {
        writer.set_scores(&tokens);
    } else {
        writer.set_merges()?;
    }

    let bos = writer.choose_bos()?;
    writer.set_special_tokens(&bos);
    writer.set_chat_templates();
    Ok(bos)
}

impl KeyWriter<'_> {
    /// A token for each row of the model's embedding.
    fn tokens(&self) -> Vec<Token> {
        let added = self.tokenizer.get_added_tokens_decoder();
        (0..self.architecture.vocabulary as u32).map(|id| self.token(id, added.get(&id))).collect()
    }

    /// The token of this `id`. `added` is its entry among the tokenizer's added tokens.
    fn token(&self, id: u32, added: Option<&AddedToken>) -> Token {
        // A row gets a placeholder if it has no token, or if its token's text encodes to another id.
        let text = match self.tokenizer.id_to_token(id) {
            Some(text) if self.tokenizer.token_to_id(&text) == Some(id) => text,
            _ => return Token { text: format!("[PAD{id}]"), kind: TokenType::Unused },
        };

        if self.bpe.byte_fallback {
            let is_byte = text.len() == "<0xFF>".len() && text.starts_with("<0x") && text.ends_with('>');
            if is_byte {
                return Token { text, kind: TokenType::Byte };
            }
            if self.bpe.unk_token.as_ref() == Some(&text) {
                return Token { text, kind: TokenType::Unknown };
            }
        }

        let Some(added) = added else {
            return Token { text, kind: TokenType::Normal };
        };
        if added.special {
            return Token { text, kind: TokenType::Control };
        }
        // llama.cpp looks for an added token in the raw text, in which a space has not yet become `▁`.
        let text = if self.bpe.byte_fallback { text.replace('▁', " ") } else { text };
        Token { text, kind: TokenType::UserDefined }
    }

    fn set_tokens(&mut self, tokens: &[Token]) {
        let texts: Vec<_> = tokens.iter().map(|token| token.text.as_str()).collect();
        self.metadata.set("tokenizer.ggml.tokens", texts);

        let kinds: Vec<_> = tokens.iter().map(|token| token.kind as i32).collect();
        self.metadata.set("tokenizer.ggml.token_type", kinds);
    }

    fn encode_plain(&self, text: &str) -> Result<Encoding> {
        self.tokenizer.encode(text, false).map_err(Error::failure)
    }

    fn encode_with_special_tokens(&self, text: &str) -> Result<Encoding> {
        self.tokenizer.encode(text, true).map_err(Error::failure)
    }

    /// Whether the tokenizer puts a space before a word that directly follows `start`.
    fn adds_space_after(&self, start: &str) -> Result<bool> {
        let encoding = self.encode_plain(&format!("{start}a"))?;
        Ok(encoding.get_tokens().concat().ends_with("▁a"))
    }

    fn set_space_prefix(&mut self) -> Result<()> {
        let adds_space = self.adds_space_after("")?;
        self.metadata.set("tokenizer.ggml.add_space_prefix", adds_space);

        if adds_space
            && let Some(eos) = self.encoder.tokenizer.eos()
            && !self.adds_space_after(eos)?
        {
            let difference = "llama.cpp puts a space after each special token, and this model's tokenizer does not.";
            self.differences.push(difference.into());
        }
        Ok(())
    }

    /// Describes it as SentencePiece, which joins first the pair whose result has the highest score.
    fn set_scores(&mut self, tokens: &[Token]) {
        // A token's score is minus the rank of the first merge that makes it, so earlier merges win.
        let mut ranks = HashMap::with_capacity(self.bpe.merges.len());
        for (rank, (left, right)) in self.bpe.merges.iter().enumerate() {
            ranks.entry(format!("{left}{right}")).or_insert(rank);
        }

        let mut scores = Vec::with_capacity(tokens.len());
        for token in tokens {
            let rank = ranks.get(&token.text).copied().unwrap_or(self.bpe.merges.len());
            scores.push(-(rank as f32));
        }

        self.metadata.set("tokenizer.ggml.model", "llama");
        self.metadata.set("tokenizer.ggml.pre", "default");
        self.metadata.set("tokenizer.ggml.scores", scores);
    }

    /// Describes it by its list of merges.
    fn set_merges(&mut self) -> Result<()> {
        let joined_pairs: Vec<_> = self.bpe.merges.iter().map(|(left, right)| format!("{left} {right}")).collect();
        let merges: Vec<_> = joined_pairs.iter().map(String::as_str).collect();
        self.metadata.set("tokenizer.ggml.merges", merges);

        if self.bpe.byte_fallback {
            self.metadata.set("tokenizer.ggml.model", "gemma4");
        } else {
            self.metadata.set("tokenizer.ggml.model", "gpt2");
            self.metadata.set("tokenizer.ggml.pre", pre_tokenizer::name_of(self.tokenizer, self.bpe.ignore_merges)?);
        }
        Ok(())
    }

    /// The id of the token that the tokenizer's config has under a `key` such as `bos_token`.
    fn special_id(&self, key: &str) -> Option<u32> {
        let text = self.encoder.tokenizer.specials.get(key)?.as_str()?;
        self.tokenizer.token_to_id(text)
    }

    /// The token that the tokenizer puts before a text by itself, if any.
    fn added_first_token(&self) -> Result<Option<u32>> {
        let plain = self.encode_plain("a")?;
        let whole = self.encode_with_special_tokens("a")?;
        let first = whole.get_ids().first();
        Ok(if first == plain.get_ids().first() { None } else { first.copied() })
    }

    /// Finds the BOS token. The file asks for it if the tokenizer adds it and the trained prompts begin with it, or if
    /// llama.cpp adds it anyway.
    fn choose_bos(&mut self) -> Result<Bos> {
        let added_first = self.added_first_token()?;
        let id = added_first.or(self.special_id("bos_token"));
        let no_limit = usize::MAX;
        let prompt = self.encoder.prompt_within("a", no_limit)?.unwrap_or_default();
        let begins_prompts = id.is_some() && prompt.first() == id.as_ref();

        // llama.cpp adds one for Gemma 4's tokenizer, whatever it is told.
        let is_forced = self.bpe.byte_fallback && self.architecture.name == "gemma4";
        if is_forced && !begins_prompts {
            let difference = "llama.cpp puts a BOS token before each prompt, and this model's prompts have none.";
            self.differences.push(difference.into());
        }
        let is_wanted = added_first.is_some() && begins_prompts;
        Ok(Bos { id, adds_bos: is_forced || is_wanted })
    }

    fn is_in_vocabulary(&self, id: u32) -> bool {
        (id as usize) < self.architecture.vocabulary
    }

    /// Gives a role such as `eos` to a token, if there is one and the model has it.
    fn set_role(&mut self, role: &str, id: Option<u32>) {
        if let Some(id) = id
            && self.is_in_vocabulary(id)
        {
            self.metadata.set(&format!("tokenizer.ggml.{role}_token_id"), id);
        }
    }

    fn set_special_tokens(&mut self, bos: &Bos) {
        self.metadata.set("tokenizer.ggml.add_bos_token", bos.adds_bos);
        self.metadata.set("tokenizer.ggml.add_eos_token", false);

        let stops: Vec<_> = self.encoder.stops.iter().copied().filter(|&id| self.is_in_vocabulary(id)).collect();
        // A template may write the tokenizer's own EOS, so that keeps its role.
        let eos = self.special_id("eos_token").or(stops.first().copied());
        // llama.cpp also stops at the tokens with the roles `eot` and `eom`, the ends of a turn and of a message.
        let mut other_stops = stops.iter().copied().filter(|&id| Some(id) != eos);

        self.set_role("bos", bos.id.or(eos));
        self.set_role("eos", eos);
        self.set_role("eot", other_stops.next());
        self.set_role("eom", other_stops.next());
        self.set_role("unknown", self.special_id("unk_token"));
        self.set_role("padding", self.special_id("pad_token"));
        if other_stops.next().is_some() {
            self.differences.push("llama.cpp is told only the first three of the model's stop tokens.".into());
        }

        // Ollama reads this list.
        let all_stops: Vec<_> = stops.iter().map(|&id| id as i32).collect();
        self.metadata.set("tokenizer.ggml.eos_token_ids", all_stops);
    }

    fn set_chat_templates(&mut self) {
        let Some(template) = self.encoder.template_source() else {
            return;
        };
        self.metadata.set("tokenizer.chat_template", with_format(template, self.encoder).as_str());

        // The model's template for tools is left out if the config has replaced its chat template with another.
        if self.encoder.own_template.is_none()
            && let Some(for_tools) = self.encoder.tokenizer.tool_template.as_deref()
        {
            self.metadata.set("tokenizer.chat_template.tool_use", with_format(for_tools, self.encoder).as_str());
        }
    }
}
