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

impl Token {
    /// The same token, so many bytes later in the text.
    fn moved_by(&self, offset: usize) -> Self {
        Self { id: self.id, bytes: offset + self.bytes.start..offset + self.bytes.end }
    }
}

/// Whether the tokenizer adds its own special tokens to a text, such as BOS.
#[derive(Clone, Copy, PartialEq)]
pub enum SpecialTokens {
    Add,
    Omit,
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
        if !cached_tokenizer.agrees_on_sample() {
            cached_tokenizer.cache = None;
        }
        cached_tokenizer
    }

    fn agrees_on_sample(&self) -> bool {
        let any_tag = self.cache.as_ref().and_then(|cache| cache.tags.iter().next());
        let tag = any_tag.map_or("", String::as_str);
        // It has a combining accent, a contraction, two spaces, digits, and tags beside both spaces and letters.
        let sample = format!("A cafe\u{301}, it's  1234 5{tag} x\n y{tag}z ");

        let agrees = |specials| self.tokens(&sample, specials) == tokenize_uncached(&self.tokenizer, &sample, specials);
        agrees(SpecialTokens::Omit) && agrees(SpecialTokens::Add)
    }

    pub fn tokens(&self, text: &str, specials: SpecialTokens) -> Result<Vec<Token>> {
        match &self.cache {
            Some(cache) => cache.tokens(&self.tokenizer, text, specials),
            None => tokenize_uncached(&self.tokenizer, text, specials),
        }
    }
}

fn tokenize_uncached(tokenizer: &Tokenizer, text: &str, specials: SpecialTokens) -> Result<Vec<Token>> {
    let add_special_tokens = specials == SpecialTokens::Add;
    // The tokenizers crate panics on some inconsistent files.
    let encoding = catch_panic(|| tokenizer.inner.encode(text, add_special_tokens).map_err(|error| error.to_string()));
    let encoding = encoding.flatten().map_err(|cause| input_error!("the tokenizer fails: {cause}"))?;

    let ids_and_offsets = encoding.get_ids().iter().zip(encoding.get_offsets());
    Ok(ids_and_offsets.map(|(&id, &(start, end))| Token { id, bytes: start..end }).collect())
}

impl WordCache {
    /// An empty cache, or `None` if one of this tokenizer's tokens could span two pieces.
    fn new(tokenizer: &Tokenizer) -> Option<Self> {
        if !splits_before_spaces(tokenizer) {
            return None;
        }

        let mut tags = HashSet::new();
        for token in tokenizer.inner.get_added_tokens_decoder().into_values() {
            // Such a token depends on the text beside it, which may be in another piece.
            if token.lstrip || token.rstrip || token.single_word {
                return None;
            }
            let text = token.content;
            let is_tag = leading_tag(&text) == Some(&text);
            if is_tag {
                tags.insert(text);
            } else if text.contains(['<', '>']) || text.trim_start().contains(' ') {
                // A text is cut at tags and spaces, so it could be cut inside this token. Leading spaces do no harm,
                // since no cut falls within a run of them.
                return None;
            }
        }

        // If some of these belong after the text, as an EOS does, `agrees_on_sample` fails and the cache is turned off.
        let prefix_tokens = tokenize_uncached(tokenizer, "", SpecialTokens::Add).ok()?;
        Some(Self { tags, prefix_tokens, tokens_by_piece: RwLock::default() })
    }

    /// Tokenizes a text a piece at a time, and remembers the pieces that are new.
    fn tokens(&self, tokenizer: &Tokenizer, text: &str, specials: SpecialTokens) -> Result<Vec<Token>> {
        let mut tokens = match specials {
            SpecialTokens::Add => self.prefix_tokens.clone(),
            SpecialTokens::Omit => Vec::new(),
        };
        let mut new_pieces = HashMap::new();
        let known_pieces = self.tokens_by_piece.read().unwrap_or_else(PoisonError::into_inner);

        let mut start = 0;
        while start < text.len() {
            let end = self.end_of_piece(text, start);
            let piece = &text[start..end];
            let piece_tokens = match known_pieces.get(piece).or_else(|| new_pieces.get(piece)) {
                Some(piece_tokens) => piece_tokens,
                None => {
                    let piece_tokens = tokenize_uncached(tokenizer, piece, SpecialTokens::Omit)?;
                    new_pieces.entry(piece).or_insert(piece_tokens.into())
                }
            };
            tokens.extend(piece_tokens.iter().map(|token| token.moved_by(start)));
            start = end;
        }

        let has_room = known_pieces.len() < MAX_CACHED_PIECES;
        // The read lock must be released before `remember` takes the write lock.
        drop(known_pieces);
        if has_room {
            self.remember(new_pieces);
        }
        Ok(tokens)
    }

    /// Adds the short ones of these pieces to the cache.
    fn remember(&self, mut pieces: HashMap<&str, Box<[Token]>>) {
        pieces.retain(|piece, _| piece.len() <= MAX_PIECE_BYTES);
        if pieces.is_empty() {
            return;
        }
        let mut known_pieces = self.tokens_by_piece.write().unwrap_or_else(PoisonError::into_inner);
        known_pieces.extend(pieces.into_iter().map(|(piece, tokens)| (piece.into(), tokens)));
    }

    /// Where the piece ends that begins at the byte `start`. A text is cut around each tag, and before each space that
    /// does not follow white space.
    fn end_of_piece(&self, text: &str, start: usize) -> usize {
        let rest = &text[start..];
        if let Some(tag) = self.known_tag(rest) {
            return start + tag.len();
        }

        for (offset, delimiter) in rest.match_indices([' ', '<']) {
            if offset == 0 {
                continue;
            }
            let is_cut = match delimiter {
                " " => !rest[..offset].ends_with(char::is_whitespace),
                _ => self.known_tag(&rest[offset..]).is_some(),
            };
            if is_cut {
                return start + offset;
            }
        }
        text.len()
    }

    /// The one of the tokenizer's tags with which a text begins, if it does.
    fn known_tag<'a>(&self, text: &'a str) -> Option<&'a str> {
        leading_tag(text).filter(|tag| self.tags.contains(*tag))
    }
}

/// Whether the pre-tokenizer starts a new split at each space of a sample.
fn splits_before_spaces(tokenizer: &Tokenizer) -> bool {
    const SAMPLE: &str = "to be, 1 or";

    let Some(pre_tokenizer) = tokenizer.inner.get_pre_tokenizer() else { return false };
    let mut sample = PreTokenizedString::from(SAMPLE);
    let Ok(Ok(())) = catch_panic(|| pre_tokenizer.pre_tokenize(&mut sample)) else { return false };

    let splits = sample.get_splits(OffsetReferential::Original, OffsetType::Byte);
    let starts: Vec<_> = splits.iter().map(|&(_text, (start, _end), _tokens)| start).collect();
    SAMPLE.match_indices(' ').all(|(space, _)| starts.contains(&space))
}

/// The short `<…>` with which a text begins, if it does.
fn leading_tag(text: &str) -> Option<&str> {
    let inside = text.strip_prefix('<')?;
    let name_length = inside.bytes().take(MAX_PIECE_BYTES).position(|byte| byte == b'<' || byte == b'>')?;
    // This runs through the next bracket, which makes a tag only if it is a closing one.
    let tag = &text[..name_length + "<>".len()];
    tag.ends_with('>').then_some(tag)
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
            let mut runner = proptest::test_runner::TestRunner::new(seeded(500));
            let outcome = runner.run(&(texts, proptest::bool::ANY), |(text, adds_specials)| {
                let specials = if adds_specials { SpecialTokens::Add } else { SpecialTokens::Omit };
                let uncached = tokenize_uncached(&cached_tokenizer.tokenizer, &text, specials);
                proptest::prop_assert_eq!(cached_tokenizer.tokens(&text, specials), uncached);
                Ok(())
            });
            outcome.unwrap();
        }

        assert!(cached_tokenizer(|description| description["pre_tokenizer"] = byte_level.clone()).cache.is_none());
        assert!(cached_tokenizer(|description| description["added_tokens"][0]["rstrip"] = true.into()).cache.is_none());
        let prepend = json!({"type": "Prepend", "prepend": "_"});
        assert!(cached_tokenizer(|description| description["normalizer"] = prepend.clone()).cache.is_none());
    }
}
