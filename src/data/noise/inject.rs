//! Adds noise to clean text, as a speaker or a hasty typist would: fillers, repetitions, corrections and typos.
//!
//! The noise is a function of the random draws, so a seed always gives the same files. Changing the order or number of
//! draws changes those files.

use super::word_lists::{LANGUAGES, WordLists};
use crate::{
    config::{InjectConfig, OpName},
    error::{Result, input_error},
    random::Draws,
    text::{list, quote},
};

/// Applies the ops of inject.yaml to sentences.
pub struct Injector {
    ops: Vec<Op>,
    /// The fewest and the most ops to draw for a row.
    ops_per_row: (usize, usize),
    /// Groups of words that a speaker may mix up, such as the weekdays.
    word_categories: Vec<Vec<&'static str>>,
}

/// One op with its settings resolved.
struct Op {
    name: OpName,
    /// Its relative chance of being drawn.
    weight: f64,
    /// Whether it is applied to every row, besides the ops that are drawn.
    always: bool,
    /// The phrases that it may insert.
    phrases: Vec<String>,
    /// The most words that it may repeat.
    max_words: usize,
}

fn is_punctuation(c: char) -> bool {
    ".,;:!?¡¿…\"“”„«»()[]—–、。，！？".contains(c)
}

fn trim_punctuation(word: &str) -> &str {
    word.trim_matches(is_punctuation)
}

/// Replaces punctuation with spaces. Punctuation between two digits stays, and Chinese and Japanese marks are removed
/// without a space.
fn remove_punctuation(text: &str) -> String {
    let letters: Vec<char> = text.chars().collect();
    let is_digit = |at: usize| letters.get(at).is_some_and(char::is_ascii_digit);
    let kept = |(at, &letter): (usize, &char)| match letter {
        '、' | '。' | '，' | '！' | '？' => None,
        _ if !is_punctuation(letter) || is_digit(at.wrapping_sub(1)) && is_digit(at + 1) => Some(letter),
        _ => Some(' '),
    };
    letters.iter().enumerate().filter_map(kept).collect()
}

impl Injector {
    /// Resolves the ops for a language such as `en-GB`. It is an error if an op needs phrases, and neither the config
    /// nor the built-in lists have them.
    pub fn new(config: &InjectConfig, language: &str) -> Result<Self> {
        let primary = language.split(['-', '_']).next().unwrap_or_default();
        let word_lists = LANGUAGES.iter().find(|words| words.language.eq_ignore_ascii_case(primary));
        let op = |(&name, given): (&OpName, &crate::config::Op)| {
            let settings = given.settings();
            let builtin = builtin_phrases(name);
            let phrases = match (settings.words.clone(), builtin, word_lists) {
                (Some(given), ..) => given,
                (_, Some(builtin), Some(words)) => builtin(words).split(',').map(String::from).collect(),
                (_, None, _) => Vec::new(),
                (.., None) => {
                    let known = list(LANGUAGES.iter().map(|words| words.language));
                    let error = input_error!(
                        "the noise `{}` in inject.yaml has no word lists for the language {}; the choices are {known}",
                        name.name(),
                        quote(language)
                    );
                    return Err(error
                        .note("Set `language` to one of those, or give that noise its own `words`.")
                        .at_key("language"));
                }
            };
            let max_words = settings.max_words.map_or(if name == OpName::FalseStart { 3 } else { 2 }, usize::from);
            Ok(Op { name, weight: settings.weight(), always: settings.always, phrases, max_words })
        };
        let mut ops = config.ops.iter().map(op).collect::<Result<Vec<_>>>()?;
        ops.sort_by_key(|op| op.name);
        let word_categories = word_lists
            .iter()
            .flat_map(|words| words.word_categories)
            .map(|category| category.split(',').collect())
            .collect();
        Ok(Self {
            ops,
            ops_per_row: (config.sampling.ops_per_example_min, config.sampling.ops_per_example_max),
            word_categories,
        })
    }

    /// Whether no op can ever be applied.
    pub fn changes_nothing(&self) -> bool {
        !self.ops.iter().any(|op| op.always || op.weight > 0.0 && self.ops_per_row.1 > 0)
    }

    /// Returns the noisy text and the ops that changed it. `neighbour` is another sentence, from which a
    /// self-correction takes its wrong word if `clean` has no word of a known category.
    pub fn inject(&self, clean: &str, neighbour: &str, mut draws: Draws) -> (String, Vec<OpName>) {
        let weights: Vec<_> = self.ops.iter().map(|op| op.weight).collect();
        let count = self.ops_per_row.0 + draws.below(self.ops_per_row.1 - self.ops_per_row.0 + 1);
        let mut chosen: Vec<_> = (0..count).filter_map(|_| draws.weighted(&weights)).collect();
        chosen.extend((0..self.ops.len()).filter(|&index| self.ops[index].always));
        chosen.sort_unstable();
        let mut words: Vec<String> = clean.split_whitespace().map(String::from).collect();
        let mut applied = Vec::new();
        for op in chosen.into_iter().map(|index| &self.ops[index]) {
            let before = words.clone();
            self.apply(op, &mut words, neighbour, &mut draws);
            if words != before {
                applied.push(op.name);
            }
        }
        (if applied.is_empty() { clean.into() } else { words.join(" ") }, applied)
    }

    /// Applies one op to `words`. Returns `None`, and changes nothing, if the op does not fit this sentence.
    fn apply(&self, op: &Op, words: &mut Vec<String>, neighbour: &str, draws: &mut Draws) -> Option<()> {
        let phrase = draws.pick(&op.phrases).cloned();
        let position = draws.below(words.len());
        let length = 1 + draws.below(op.max_words);
        let is_long = |word: &str| trim_punctuation(word).chars().count() >= 4;
        let long_word = draws.pick(&(0..words.len()).filter(|&at| is_long(&words[at])).collect::<Vec<_>>()).copied();
        let without_punctuation =
            |words: &[String]| words.iter().map(|word| trim_punctuation(word).to_owned()).collect::<Vec<_>>();
        let (at, inserted) = match op.name {
            OpName::Filler => (position, vec![phrase?]),
            OpName::Repetition => {
                (position, without_punctuation(&words[position..words.len().min(position.saturating_add(length))]))
            }
            OpName::FalseStart => {
                (0, [without_punctuation(&words[..length.min(words.len().checked_sub(1)?)]), vec![phrase?]].concat())
            }
            OpName::Stutter => (
                long_word?,
                vec![trim_punctuation(&words[long_word?]).chars().take(1 + draws.below(2)).chain(['-']).collect()],
            ),
            OpName::SelfCorrection => {
                let category_of = |at: usize| {
                    Some((
                        at,
                        self.word_categories
                            .iter()
                            .find(|category| category.contains(&trim_punctuation(&words[at])))?
                            .clone(),
                    ))
                };
                let from_neighbour = || {
                    Some((
                        long_word?,
                        neighbour
                            .split_whitespace()
                            .skip(1)
                            .filter(|word| is_long(word))
                            .map(trim_punctuation)
                            .collect(),
                    ))
                };
                let (at, mut wrong) = draws
                    .pick(&(0..words.len()).filter_map(category_of).collect::<Vec<_>>())
                    .cloned()
                    .or_else(from_neighbour)?;
                wrong.retain(|word| *word != trim_punctuation(&words[at]));
                (at, vec![draws.pick(&wrong)?.to_string(), phrase?])
            }
            OpName::Typo => {
                let mut letters: Vec<char> = words[long_word?].chars().collect();
                let at = 1 + draws.below(letters.len() - 3);
                match draws.below(3) {
                    0 if letters[at] != letters[at + 1] => letters.swap(at, at + 1),
                    1 => drop(letters.remove(at)),
                    _ => letters.insert(at, letters[at]),
                }
                words[long_word?] = letters.into_iter().collect();
                (0, Vec::new())
            }
            OpName::DropPunctuation => {
                *words = remove_punctuation(&words.join(" ")).split_whitespace().map(String::from).collect();
                (0, Vec::new())
            }
            OpName::Lowercase => {
                for word in words.iter_mut() {
                    *word = word.to_lowercase();
                }
                (0, Vec::new())
            }
        };
        words.splice(at..at, inserted);
        words.retain(|word| !word.is_empty());
        Some(())
    }
}

/// Selects an op's phrases from a language's word lists, or is `None` for an op that inserts no phrase.
fn builtin_phrases(op: OpName) -> Option<fn(&WordLists) -> &'static str> {
    match op {
        OpName::Filler => Some(|words| words.fillers),
        OpName::SelfCorrection => Some(|words| words.corrections),
        OpName::FalseStart => Some(|words| words.restarts),
        _ => None,
    }
}
