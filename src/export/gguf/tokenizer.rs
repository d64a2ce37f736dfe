//! Describes a tokenizer, its chat template and its stop tokens in GGUF's keys.
//!
//! llama.cpp does not read a tokenizer's pipeline. It has a fixed set of ways to split text into words, and a file names
//! one. Regular expressions can be spelled in many ways, so the name is found by splitting a test text with each.

use std::collections::HashMap;

use fancy_regex::Regex;
use serde::Deserialize;
use serde_json::json;
use tokenizers::{OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer};

use super::{architecture::Architecture, file::Metadata};
use crate::{
    data::Encoder,
    error::{Error, Result, bail},
};

/// A text that each of the known ways splits differently, and that shows most other changes to a pattern.
const TEST_TEXT: &str = "It's WE'LL they'Re I'd camelCase HTTPServer (x) $y\tz  1234567 a1b22 3.14 ٣٤ cafe\u{301}s \
                         e\u{301}! नमस्ते 日本語、です。 🙂🙂 a_b-c...\n\n/usr/bin;\n/x \r\n  \n   end  ";

const CONTRACTIONS: &str = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
const GPT2_WORDS: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";

/// llama.cpp's names for ways to split text, each with the patterns that are applied in turn.
fn known_splits() -> [(&'static str, Vec<String>); 7] {
    let (lead, spaces) = (r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+");
    let plain = |letters: &str, digits: &str| {
        vec![format!(r"{CONTRACTIONS}|{lead}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{spaces}")]
    };
    let (upper, lower) = (r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]");
    let by_case = |ending: &str, digits: &str| {
        let words = format!("{lead}{upper}*{lower}+{ending}|{lead}{upper}+{lower}*{ending}");
        vec![format!(r"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{spaces}")]
    };
    [
        ("gpt-2", vec![GPT2_WORDS.into()]),
        ("smollm", vec![r"\p{N}".into(), GPT2_WORDS.into()]),
        ("dbrx", plain(r"\p{L}", r"\p{N}{1,3}")),
        ("qwen2", plain(r"\p{L}", r"\p{N}")),
        ("qwen35", plain(r"\p{L}\p{M}", r"\p{N}")),
        ("tekken", by_case("", r"\p{N}")),
        ("gpt-4o", by_case(&format!("{CONTRACTIONS}?"), r"\p{N}{1,3}")),
    ]
}

/// The byte offsets at which the patterns cut the test text, with 0 and its length.
fn cuts(patterns: &[String]) -> Result<Vec<usize>> {
    let mut cuts = vec![0, TEST_TEXT.len()];
    for pattern in patterns {
        let regex = Regex::new(pattern).map_err(Error::failure)?;
        for piece in cuts.clone().windows(2) {
            for found in regex.find_iter(&TEST_TEXT[piece[0]..piece[1]]).flatten() {
                cuts.extend([piece[0] + found.start(), piece[0] + found.end()]);
            }
        }
        cuts.sort_unstable();
        cuts.dedup();
    }
    Ok(cuts)
}

/// llama.cpp's name for the way in which a byte-level tokenizer splits text.
fn split_name(tokenizer: &tokenizers::Tokenizer, ignores_merges: bool) -> Result<&'static str> {
    let mut text = PreTokenizedString::from(TEST_TEXT);
    tokenizer.get_pre_tokenizer().map(|split| split.pre_tokenize(&mut text)).transpose().map_err(Error::failure)?;
    let pieces = text.get_splits(OffsetReferential::Original, OffsetType::Byte);
    let own: Vec<_> = std::iter::once(0).chain(pieces.iter().map(|(_, (_, end), _)| *end)).collect();
    let adds_no_space = pieces.first().is_some_and(|(piece, ..)| TEST_TEXT.starts_with(piece));
    for (name, patterns) in known_splits() {
        if adds_no_space && cuts(&patterns)? == own {
            // Llama 3's differs only in `ignore_merges`: a word that is in the vocabulary is not split.
            return Ok(if name == "dbrx" && ignores_merges { "llama-bpe" } else { name });
        }
    }
    bail!("llama.cpp has no pre-tokenizer that splits text as this model's tokenizer does: use `--format merged`")
}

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

/// Adds the tokenizer's keys to `metadata`. Returns whether they ask for a BOS token before every prompt.
pub fn describe(
    encoder: &Encoder,
    architecture: &Architecture,
    metadata: &mut Metadata,
    differences: &mut Vec<String>,
) -> Result<bool> {
    let tokenizer = &encoder.tokenizer.inner;
    let Ok(bpe) = serde_json::from_value::<Bpe>(json!(tokenizer.get_model())) else {
        bail!("only a BPE tokenizer can be written to GGUF: use `--format merged`")
    };
    let added = tokenizer.get_added_tokens_decoder();
    let entry = |id: u32| {
        let Some(text) = tokenizer.id_to_token(id).filter(|text| tokenizer.token_to_id(text) == Some(id)) else {
            return (format!("[PAD{id}]"), TokenType::Unused);
        };
        let is_byte = bpe.byte_fallback && text.len() == 6 && text.starts_with("<0x") && text.ends_with('>');
        match added.get(&id).map(|token| token.special) {
            _ if is_byte => (text, TokenType::Byte),
            _ if bpe.byte_fallback && bpe.unk_token.as_ref() == Some(&text) => (text, TokenType::Unknown),
            Some(true) => (text, TokenType::Control),
            // llama.cpp looks for these in the text as it is given.
            Some(false) if bpe.byte_fallback => (text.replace('▁', " "), TokenType::UserDefined),
            Some(false) => (text, TokenType::UserDefined),
            None => (text, TokenType::Normal),
        }
    };
    let (texts, types): (Vec<_>, Vec<_>) = (0..architecture.vocabulary as u32).map(entry).unzip();
    metadata.set("tokenizer.ggml.tokens", texts.iter().map(String::as_str).collect::<Vec<_>>());
    metadata.set("tokenizer.ggml.token_type", types.into_iter().map(|kind| kind as i32).collect::<Vec<_>>());

    let encode = |text: &str, special: bool| tokenizer.encode(text, special).map_err(Error::failure);
    if bpe.byte_fallback {
        let has_space = |text: &str| Ok::<_, Error>(encode(text, false)?.get_tokens().concat().ends_with("▁a"));
        let adds_space = has_space("a")?;
        metadata.set("tokenizer.ggml.add_space_prefix", adds_space);
        if let Some(eos) = encoder.tokenizer.eos().filter(|_| adds_space)
            && !has_space(&format!("{eos}a"))?
        {
            differences
                .push("llama.cpp puts a space after each special token, and this model's tokenizer does not.".into());
        }
    }
    if bpe.byte_fallback && architecture.name != "gemma4" {
        // SentencePiece joins first the pair whose result has the highest score.
        let ranks: HashMap<_, _> =
            bpe.merges.iter().enumerate().rev().map(|(rank, (left, right))| (format!("{left}{right}"), rank)).collect();
        let score = |text: &String| -(*ranks.get(text).unwrap_or(&bpe.merges.len()) as f32);
        metadata.set("tokenizer.ggml.model", "llama");
        metadata.set("tokenizer.ggml.pre", "default");
        metadata.set("tokenizer.ggml.scores", texts.iter().map(score).collect::<Vec<_>>());
    } else {
        let merges: Vec<_> = bpe.merges.iter().map(|(left, right)| format!("{left} {right}")).collect();
        metadata.set("tokenizer.ggml.merges", merges.iter().map(String::as_str).collect::<Vec<_>>());
        metadata.set("tokenizer.ggml.model", if bpe.byte_fallback { "gemma4" } else { "gpt2" });
        if !bpe.byte_fallback {
            metadata.set("tokenizer.ggml.pre", split_name(tokenizer, bpe.ignore_merges)?);
        }
    }

    let special = |name: &str| tokenizer.token_to_id(encoder.tokenizer.specials.get(name)?.as_str()?);
    let (bare, whole) = (encode("a", false)?, encode("a", true)?);
    let added_first = whole.get_ids().first().copied().filter(|first| bare.get_ids().first() != Some(first));
    let prompt = encoder.prompt_within("a", usize::MAX)?.unwrap_or_default();
    let bos = added_first.or(special("bos_token"));
    let begins_with_bos = bos.is_some() && prompt.first() == bos.as_ref();
    // llama.cpp adds one for Gemma 4's tokenizer, whatever it is told.
    let is_forced = bpe.byte_fallback && architecture.name == "gemma4";
    let adds_bos = is_forced || added_first.is_some() && begins_with_bos;
    if is_forced && !begins_with_bos {
        differences.push("llama.cpp puts a BOS token before each prompt, and this model's prompts have none.".into());
    }
    metadata.set("tokenizer.ggml.add_bos_token", adds_bos);
    metadata.set("tokenizer.ggml.add_eos_token", false);
    let is_known = |id: &u32| (*id as usize) < architecture.vocabulary;
    let stops: Vec<_> = encoder.stops.iter().copied().filter(is_known).collect();
    // A template may write the tokenizer's own EOS, so that keeps its role.
    let eos = special("eos_token").or(stops.first().copied());
    let mut others = stops.iter().copied().filter(|&id| Some(id) != eos);
    let roles = [
        ("bos", bos.or(eos)),
        ("eos", eos),
        ("eot", others.next()),
        ("eom", others.next()),
        ("unknown", special("unk_token")),
        ("padding", special("pad_token")),
    ];
    for (role, id) in roles {
        id.filter(is_known).into_iter().for_each(|id| metadata.set(&format!("tokenizer.ggml.{role}_token_id"), id));
    }
    if others.next().is_some() {
        differences.push("llama.cpp is told only the first three of the model's stop tokens.".into());
    }
    // Ollama reads this list.
    metadata.set("tokenizer.ggml.eos_token_ids", stops.into_iter().map(|id| id as i32).collect::<Vec<_>>());
    if let Some(template) = encoder.template_source() {
        metadata.set("tokenizer.chat_template", template);
        let for_tools = encoder.tokenizer.tool_template.as_deref().filter(|_| encoder.own_template.is_none());
        for_tools.into_iter().for_each(|template| metadata.set("tokenizer.chat_template.tool_use", template));
    }
    Ok(adds_bos)
}
