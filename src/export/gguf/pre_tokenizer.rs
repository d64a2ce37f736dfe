//! Finds llama.cpp's name for the way in which a byte-level tokenizer splits text into words.
//!
//! llama.cpp does not read a tokenizer's pipeline. It has a fixed set of ways to split text, and a file names one.
//! Regular expressions can be spelled in many ways, so the name is found by splitting a test text with each.

use fancy_regex::Regex;
use tokenizers::{OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer, Tokenizer};

use crate::error::{Error, Result, bail};

/// A text that each of the known ways splits differently, and that shows most other changes to a pattern.
const TEST_TEXT: &str = "It's WE'LL they'Re I'd camelCase HTTPServer (x) $y\tz  1234567 a1b22 3.14 ٣٤ cafe\u{301}s \
                         e\u{301}! नमस्ते 日本語、です。 🙂🙂 a_b-c...\n\n/usr/bin;\n/x \r\n  \n   end  ";

const CONTRACTIONS: &str = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
const GPT2_WORDS: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const BEFORE_WORD: &str = r"[^\r\n\p{L}\p{N}]?";
const SPACES: &str = r"\s*[\r\n]+|\s+(?!\S)|\s+";
const UPPER_CASE: &str = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]";
const LOWER_CASE: &str = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]";

/// One of llama.cpp's ways to split text.
struct KnownSplit {
    name: &'static str,
    /// They are applied in turn.
    patterns: Vec<String>,
}

fn known_splits() -> [KnownSplit; 7] {
    [
        KnownSplit { name: "gpt-2", patterns: vec![GPT2_WORDS.into()] },
        KnownSplit { name: "smollm", patterns: vec![r"\p{N}".into(), GPT2_WORDS.into()] },
        KnownSplit { name: "dbrx", patterns: vec![words_of_letters(r"\p{L}", r"\p{N}{1,3}")] },
        KnownSplit { name: "qwen2", patterns: vec![words_of_letters(r"\p{L}", r"\p{N}")] },
        KnownSplit { name: "qwen35", patterns: vec![words_of_letters(r"\p{L}\p{M}", r"\p{N}")] },
        KnownSplit { name: "tekken", patterns: vec![words_by_case("", r"\p{N}")] },
        KnownSplit { name: "gpt-4o", patterns: vec![words_by_case(&format!("{CONTRACTIONS}?"), r"\p{N}{1,3}")] },
    ]
}

/// A pattern in which a word is a run of `letters`.
fn words_of_letters(letters: &str, digits: &str) -> String {
    format!(r"{CONTRACTIONS}|{BEFORE_WORD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{SPACES}")
}

/// A pattern in which a capital after a small letter begins a new word. Each word is followed by `ending`.
fn words_by_case(ending: &str, digits: &str) -> String {
    let lower_case_word = format!("{BEFORE_WORD}{UPPER_CASE}*{LOWER_CASE}+{ending}");
    let upper_case_word = format!("{BEFORE_WORD}{UPPER_CASE}+{LOWER_CASE}*{ending}");
    format!(r"{lower_case_word}|{upper_case_word}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}")
}

/// The byte offsets at which the patterns cut the test text, with 0 and its length.
fn cuts_by_patterns(patterns: &[String]) -> Result<Vec<usize>> {
    let mut cuts = vec![0, TEST_TEXT.len()];
    for pattern in patterns {
        let regex = Regex::new(pattern).map_err(Error::failure)?;
        let earlier_cuts = cuts.clone();
        for &[start, end] in earlier_cuts.array_windows() {
            for found in regex.find_iter(&TEST_TEXT[start..end]).flatten() {
                cuts.push(start + found.start());
                cuts.push(start + found.end());
            }
        }
        cuts.sort_unstable();
        cuts.dedup();
    }
    Ok(cuts)
}

/// The same offsets for a tokenizer, or `None` if it puts a space before the text.
fn cuts_by_tokenizer(tokenizer: &Tokenizer) -> Result<Option<Vec<usize>>> {
    let mut text = PreTokenizedString::from(TEST_TEXT);
    if let Some(pre_tokenizer) = tokenizer.get_pre_tokenizer() {
        pre_tokenizer.pre_tokenize(&mut text).map_err(Error::failure)?;
    }

    let pieces = text.get_splits(OffsetReferential::Original, OffsetType::Byte);
    // A space that has been added is part of the first piece, which is then not how the text begins.
    let adds_no_space = pieces.first().is_some_and(|(piece, ..)| TEST_TEXT.starts_with(piece));
    if !adds_no_space {
        return Ok(None);
    }

    let mut cuts = vec![0];
    for (_text, (_start, end), _tokens) in pieces {
        cuts.push(end);
    }
    Ok(Some(cuts))
}

/// The value of `tokenizer.ggml.pre`. `ignores_merges` says that a word that is in the vocabulary is not split.
pub fn name_of(tokenizer: &Tokenizer, ignores_merges: bool) -> Result<&'static str> {
    if let Some(cuts) = cuts_by_tokenizer(tokenizer)? {
        for KnownSplit { name, patterns } in known_splits() {
            if cuts_by_patterns(&patterns)? == cuts {
                // Llama 3's tokenizer splits as `dbrx` does, and differs from it only in `ignore_merges`.
                return Ok(if name == "dbrx" && ignores_merges { "llama-bpe" } else { name });
            }
        }
    }
    bail!("llama.cpp has no pre-tokenizer that splits text as this model's tokenizer does: use `--format merged`")
}
