//! Text to tokens, remembering words.
//!
//! A tokenizer spends most of its time cutting text up and keeping track of offsets, and the same words come again and
//! again. Where its own first step cuts before every space and around every added token, as the byte-level ones do,
//! each piece is tokenised once and looked up from then on.

use std::{
    collections::{HashMap, HashSet},
    ops::Range,
    sync::{Arc, PoisonError, RwLock},
};

use tokenizers::{OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer};

use crate::{
    error::{Result, input_error},
    model::Tokenizer,
};

/// The most pieces that are remembered, and the most bytes in one.
const REMEMBERED: usize = 200_000;
const LONGEST: usize = 64;

#[derive(Clone, Debug, PartialEq)]
pub struct Token {
    pub id: u32,
    /// Empty for one that the tokenizer has added.
    pub bytes: Range<usize>,
}

pub struct Tokeniser {
    tokenizer: Arc<Tokenizer>,
    words: Option<Words>,
}

struct Words {
    /// The added tokens of the form `<…>`.
    marks: HashSet<String>,
    /// What the tokenizer puts before a text, when asked to.
    opening: Vec<Token>,
    known: RwLock<HashMap<Box<str>, Box<[Token]>>>,
}

impl Tokeniser {
    pub fn new(tokenizer: &Arc<Tokenizer>) -> Self {
        let mut tokeniser = Self { tokenizer: tokenizer.clone(), words: Words::of(tokenizer) };
        let mark = tokeniser.words.iter().flat_map(|words| &words.marks).next().map_or("", String::as_str);
        let trial = format!("A cafe\u{301}, it's  1234 5{mark} x\n y{mark}z ");
        if [false, true]
            .into_iter()
            .any(|specials| tokeniser.tokens(&trial, specials) != whole(tokenizer, &trial, specials))
        {
            tokeniser.words = None;
        }
        tokeniser
    }

    /// With `specials`, also those that the tokenizer adds by itself.
    pub fn tokens(&self, text: &str, specials: bool) -> Result<Vec<Token>> {
        let Some(words) = &self.words else { return whole(&self.tokenizer, text, specials) };
        let mut tokens = if specials { words.opening.clone() } else { Vec::new() };
        let mut learnt = HashMap::new();
        let known = words.known.read().unwrap_or_else(PoisonError::into_inner);
        for piece in words.pieces(text) {
            let (start, piece) = (piece.start, &text[piece]);
            let own = match known.get(piece).or(learnt.get(piece)) {
                Some(own) => own,
                None => learnt.entry(piece).or_insert(whole(&self.tokenizer, piece, false)?.into()),
            };
            tokens.extend(
                own.iter().map(|Token { id, bytes }| Token { id: *id, bytes: start + bytes.start..start + bytes.end }),
            );
        }
        learnt.retain(|piece, _| piece.len() <= LONGEST && known.len() < REMEMBERED);
        drop(known);
        if !learnt.is_empty() {
            let mut known = words.known.write().unwrap_or_else(PoisonError::into_inner);
            known.extend(learnt.into_iter().map(|(piece, tokens)| (piece.into(), tokens)));
        }
        Ok(tokens)
    }
}

fn whole(tokenizer: &Tokenizer, text: &str, specials: bool) -> Result<Vec<Token>> {
    let encoding =
        tokenizer.inner.encode(text, specials).map_err(|error| input_error!("the tokenizer fails: {error}"))?;
    let token = |(&id, &(start, end))| Token { id, bytes: start..end };
    Ok(encoding.get_ids().iter().zip(encoding.get_offsets()).map(token).collect())
}

impl Words {
    /// `None` if a token could reach across one of the cuts.
    fn of(tokenizer: &Tokenizer) -> Option<Self> {
        let mut trial = PreTokenizedString::from("to be, 1 or");
        tokenizer.inner.get_pre_tokenizer()?.pre_tokenize(&mut trial).ok()?;
        let starts: Vec<_> =
            trial.get_splits(OffsetReferential::Original, OffsetType::Byte).iter().map(|split| split.1.0).collect();
        let added = tokenizer.inner.get_added_tokens_decoder().into_values();
        let (marks, others): (Vec<_>, Vec<_>) =
            added.partition(|token| mark_at(&token.content) == Some(&token.content));
        let reaches = marks.iter().chain(&others).any(|token| token.lstrip || token.rstrip || token.single_word)
            || others
                .iter()
                .any(|token| token.content.contains(['<', '>']) || token.content.trim_start().contains(' '));
        if reaches || ![2, 6, 8].iter().all(|cut| starts.contains(cut)) {
            return None;
        }
        let marks = marks.into_iter().map(|token| token.content).collect();
        Some(Self { marks, opening: whole(tokenizer, "", true).ok()?, known: RwLock::default() })
    }

    /// Cuts around each mark, and before each space that follows anything but white space.
    fn pieces(&self, text: &str) -> impl Iterator<Item = Range<usize>> {
        let mark = move |at: usize| mark_at(&text[at..]).filter(|mark| self.marks.contains(*mark));
        let is_cut = move |at: usize, sign: &str| match sign {
            " " => !text[..at].ends_with(char::is_whitespace),
            _ => mark(at).is_some(),
        };
        let mut end = 0;
        std::iter::from_fn(move || {
            let start = end;
            let mut cuts = text[start..].match_indices([' ', '<']).map(|(at, sign)| (start + at, sign));
            end = match mark(start) {
                Some(mark) => start + mark.len(),
                None => cuts.find(|&(at, sign)| at > start && is_cut(at, sign)).map_or(text.len(), |(at, _)| at),
            };
            (start < end).then_some(start..end)
        })
    }
}

/// The short `<…>` that a text begins with.
fn mark_at(text: &str) -> Option<&str> {
    let end = text.strip_prefix('<')?.bytes().take(LONGEST).position(|byte| b"<>".contains(&byte))? + 2;
    Some(&text[..end]).filter(|mark| mark.ends_with('>'))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::{
        model::Model,
        testing::{case, seeded},
    };

    fn tokeniser(edit: impl Fn(&mut Value)) -> Tokeniser {
        let folder = tempfile::tempdir().unwrap();
        let mut description: Value = crate::files::read_json(case("models/llama/tokenizer.json").as_ref()).unwrap();
        edit(&mut description);
        crate::files::write_json(&folder.path().join("tokenizer.json"), &description).unwrap();
        crate::files::copy(case("models/llama/config.json").as_ref(), &folder.path().join("config.json")).unwrap();
        Tokeniser::new(&Model::named(folder.path().to_str().unwrap()).unwrap().tokenizer)
    }

    #[test]
    fn remembered_words_give_what_the_whole_text_gives() {
        let level = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
        // In the manner of Llama 3 and Qwen: a word takes any one sign before it, and signs take line breaks after.
        let pattern =
            r"(?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
        let split = json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
        let newer = tokeniser(|description| {
            description["pre_tokenizer"] = json!({"type": "Sequence", "pretokenizers": [split, level]});
            description["normalizer"] = json!({"type": "NFC"});
        });
        let texts = r"(the| |  |\n|\t|'s|[0-9]{1,5}|[.,<>]|<\|im_end\|>|<s>|<b>|\u{301}|\u{a0}|\PC){0,30}";
        for tokeniser in [tokeniser(|_| {}), newer] {
            assert!(tokeniser.words.is_some());
            let outcome = proptest::test_runner::TestRunner::new(seeded(500)).run(
                &(texts, proptest::bool::ANY),
                |(text, specials)| {
                    proptest::prop_assert_eq!(
                        tokeniser.tokens(&text, specials),
                        whole(&tokeniser.tokenizer, &text, specials)
                    );
                    Ok(())
                },
            );
            outcome.unwrap();
        }
        assert!(tokeniser(|description| description["pre_tokenizer"] = level.clone()).words.is_none());
        assert!(tokeniser(|description| description["added_tokens"][0]["rstrip"] = true.into()).words.is_none());
        assert!(
            tokeniser(|description| description["normalizer"] = json!({"type": "Prepend", "prepend": "_"}))
                .words
                .is_none()
        );
    }
}
