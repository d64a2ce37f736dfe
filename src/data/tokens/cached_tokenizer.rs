//! Tokenizes text with a cache of words.
//!
//! A tokenizer spends most of its time splitting text and tracking offsets, and the same words come again and again. If
//! its pre-tokenizer splits before every space and around every added token, as the byte-level ones do, each piece is
//! tokenized once and looked up from then on. Other tokenizers are called without the cache.

use std::{
    collections::{HashMap, HashSet},
    ops::Range,
    sync::{Arc, PoisonError, RwLock},
};

use tokenizers::{OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer};

use crate::{
    error::{Result, catch_panic, input_error},
    model::Tokenizer,
};

/// The cache stops growing at this many pieces.
const MAX_CACHED_PIECES: usize = 200_000;
/// The longest piece that is cached.
const MAX_PIECE_BYTES: usize = 64;

/// A token, and where it is in the text.
#[derive(Clone, Debug, PartialEq)]
pub struct Token {
    pub id: u32,
    /// Its byte range, which is empty for a token that the tokenizer adds, such as BOS.
    pub bytes: Range<usize>,
}

/// A tokenizer that caches words where that cannot change its output. Threads may share it.
pub struct CachedTokenizer {
    tokenizer: Arc<Tokenizer>,
    cache: Option<WordCache>,
}

/// The tokens of each piece of text seen so far, and what is needed to split a text into pieces.
struct WordCache {
    /// The added tokens of the form `<…>`.
    tags: HashSet<String>,
    /// The special tokens that the tokenizer puts before a text, when it is asked to add them.
    prefix_tokens: Vec<Token>,
    tokens_by_piece: RwLock<HashMap<Box<str>, Box<[Token]>>>,
}

impl CachedTokenizer {
    /// Turns the cache on only if it gives the tokenizer's own output on a sample of awkward text.
    pub fn new(tokenizer: &Arc<Tokenizer>) -> Self {
        let mut cached_tokenizer = Self { tokenizer: tokenizer.clone(), cache: WordCache::new(tokenizer) };
        let tag = cached_tokenizer.cache.iter().flat_map(|cache| &cache.tags).next().map_or("", String::as_str);
        let sample = format!("A cafe\u{301}, it's  1234 5{tag} x\n y{tag}z ");
        if [false, true].into_iter().any(|add_special_tokens| {
            cached_tokenizer.tokens(&sample, add_special_tokens)
                != tokenize_uncached(tokenizer, &sample, add_special_tokens)
        }) {
            cached_tokenizer.cache = None;
        }
        cached_tokenizer
    }

    /// Tokenizes a text. With `add_special_tokens`, the tokenizer also adds its own, such as BOS.
    pub fn tokens(&self, text: &str, add_special_tokens: bool) -> Result<Vec<Token>> {
        let Some(cache) = &self.cache else { return tokenize_uncached(&self.tokenizer, text, add_special_tokens) };
        let mut tokens = if add_special_tokens { cache.prefix_tokens.clone() } else { Vec::new() };
        let mut new_pieces = HashMap::new();
        let tokens_by_piece = cache.tokens_by_piece.read().unwrap_or_else(PoisonError::into_inner);
        for piece in cache.pieces(text) {
            let (start, piece) = (piece.start, &text[piece]);
            let piece_tokens = match tokens_by_piece.get(piece).or(new_pieces.get(piece)) {
                Some(piece_tokens) => piece_tokens,
                None => new_pieces.entry(piece).or_insert(tokenize_uncached(&self.tokenizer, piece, false)?.into()),
            };
            tokens.extend(
                piece_tokens
                    .iter()
                    .map(|Token { id, bytes }| Token { id: *id, bytes: start + bytes.start..start + bytes.end }),
            );
        }
        new_pieces.retain(|piece, _| piece.len() <= MAX_PIECE_BYTES && tokens_by_piece.len() < MAX_CACHED_PIECES);
        drop(tokens_by_piece);
        if !new_pieces.is_empty() {
            let mut tokens_by_piece = cache.tokens_by_piece.write().unwrap_or_else(PoisonError::into_inner);
            tokens_by_piece.extend(new_pieces.into_iter().map(|(piece, tokens)| (piece.into(), tokens)));
        }
        Ok(tokens)
    }
}

fn tokenize_uncached(tokenizer: &Tokenizer, text: &str, add_special_tokens: bool) -> Result<Vec<Token>> {
    // The tokenizers crate panics on some inconsistent files.
    let encoding = catch_panic(|| tokenizer.inner.encode(text, add_special_tokens).map_err(|error| error.to_string()));
    let encoding = encoding.flatten().map_err(|cause| input_error!("the tokenizer fails: {cause}"))?;
    let token = |(&id, &(start, end))| Token { id, bytes: start..end };
    Ok(encoding.get_ids().iter().zip(encoding.get_offsets()).map(token).collect())
}

impl WordCache {
    /// An empty cache, or `None` if one of this tokenizer's tokens could span two of the [`Self::pieces`].
    fn new(tokenizer: &Tokenizer) -> Option<Self> {
        let mut sample = PreTokenizedString::from("to be, 1 or");
        let pre_tokenizer = tokenizer.inner.get_pre_tokenizer()?;
        catch_panic(|| pre_tokenizer.pre_tokenize(&mut sample)).ok()?.ok()?;
        let starts: Vec<_> =
            sample.get_splits(OffsetReferential::Original, OffsetType::Byte).iter().map(|split| split.1.0).collect();
        let added = tokenizer.inner.get_added_tokens_decoder().into_values();
        let (tags, others): (Vec<_>, Vec<_>) =
            added.partition(|token| leading_tag(&token.content) == Some(&token.content));
        let crosses_cuts = tags.iter().chain(&others).any(|token| token.lstrip || token.rstrip || token.single_word)
            || others
                .iter()
                .any(|token| token.content.contains(['<', '>']) || token.content.trim_start().contains(' '));
        if crosses_cuts || ![2, 6, 8].iter().all(|cut| starts.contains(cut)) {
            return None;
        }
        let tags = tags.into_iter().map(|token| token.content).collect();
        Some(Self {
            tags,
            prefix_tokens: tokenize_uncached(tokenizer, "", true).ok()?,
            tokens_by_piece: RwLock::default(),
        })
    }

    /// Splits a text around each tag, and before each space that does not follow white space. Yields byte ranges.
    fn pieces(&self, text: &str) -> impl Iterator<Item = Range<usize>> {
        let tag = move |at: usize| leading_tag(&text[at..]).filter(|tag| self.tags.contains(*tag));
        let is_cut = move |at: usize, delimiter: &str| match delimiter {
            " " => !text[..at].ends_with(char::is_whitespace),
            _ => tag(at).is_some(),
        };
        let mut end = 0;
        std::iter::from_fn(move || {
            let start = end;
            let mut cuts = text[start..].match_indices([' ', '<']).map(|(at, delimiter)| (start + at, delimiter));
            end = match tag(start) {
                Some(tag) => start + tag.len(),
                None => {
                    cuts.find(|&(at, delimiter)| at > start && is_cut(at, delimiter)).map_or(text.len(), |(at, _)| at)
                }
            };
            (start < end).then_some(start..end)
        })
    }
}

/// The short `<…>` with which a text begins, if it does.
fn leading_tag(text: &str) -> Option<&str> {
    let end = text.strip_prefix('<')?.bytes().take(MAX_PIECE_BYTES).position(|byte| b"<>".contains(&byte))? + 2;
    Some(&text[..end]).filter(|tag| tag.ends_with('>'))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::{
        model::Model,
        testing::{case, seeded},
    };

    fn cached_tokenizer(edit: impl Fn(&mut Value)) -> CachedTokenizer {
        let folder = tempfile::tempdir().unwrap();
        let mut description: Value = crate::files::read_json(case("models/llama/tokenizer.json").as_ref()).unwrap();
        edit(&mut description);
        crate::files::write_json(&folder.path().join("tokenizer.json"), &description).unwrap();
        crate::files::copy(case("models/llama/config.json").as_ref(), &folder.path().join("config.json")).unwrap();
        CachedTokenizer::new(&Model::named(folder.path().to_str().unwrap()).unwrap().tokenizer)
    }

    #[test]
    fn cached_tokens_equal_uncached_tokens() {
        let byte_level =
            json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
        // As in Llama 3 and Qwen: a word takes one symbol before it, and symbols take the line breaks after them.
        let pattern =
            r"(?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
        let split = json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
        let regex_split = cached_tokenizer(|description| {
            description["pre_tokenizer"] = json!({"type": "Sequence", "pretokenizers": [split, byte_level]});
            description["normalizer"] = json!({"type": "NFC"});
        });
        let texts = r"(the| |  |\n|\t|'s|[0-9]{1,5}|[.,<>]|<\|im_end\|>|<s>|<b>|\u{301}|\u{a0}|\PC){0,30}";
        for cached_tokenizer in [cached_tokenizer(|_| {}), regex_split] {
            assert!(cached_tokenizer.cache.is_some());
            let outcome = proptest::test_runner::TestRunner::new(seeded(500)).run(
                &(texts, proptest::bool::ANY),
                |(text, add_special_tokens)| {
                    proptest::prop_assert_eq!(
                        cached_tokenizer.tokens(&text, add_special_tokens),
                        tokenize_uncached(&cached_tokenizer.tokenizer, &text, add_special_tokens)
                    );
                    Ok(())
                },
            );
            outcome.unwrap();
        }
        assert!(cached_tokenizer(|description| description["pre_tokenizer"] = byte_level.clone()).cache.is_none());
        assert!(cached_tokenizer(|description| description["added_tokens"][0]["rstrip"] = true.into()).cache.is_none());
        assert!(
            cached_tokenizer(|description| description["normalizer"] = json!({"type": "Prepend", "prepend": "_"}))
                .cache
                .is_none()
        );
    }
}
