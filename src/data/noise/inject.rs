//! Adds noise to clean text, as a speaker or a hasty typist would: fillers, repetitions, corrections and typos.
//!
//! The noise is a function of the random draws, so a seed always gives the same files. Changing the order or number of
//! draws changes those files.

use super::word_lists::{LANGUAGES, WordLists};
use crate::{
    config::{self, InjectConfig, OpName},
    error::{Error, Result, input_error},
    random::Draws,
    text::{list, quote},
};

/// Applies the ops of inject.yaml to sentences.
pub struct Injector {
    ops: Vec<Op>,
    /// The fewest and the most ops to draw for a row.
    min_ops: usize,
    max_ops: usize,
    /// Groups of words that a speaker may mix up, such as the weekdays.
    word_categories: Vec<Vec<&'static str>>,
}

/// A sentence with noise.
#[derive(Debug, PartialEq)]
pub struct Noisy {
    pub text: String,
    /// The ops that changed it.
    pub ops: Vec<OpName>,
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

impl Op {
    fn new(name: OpName, given: &config::Op, language: &str) -> Result<Self> {
        let settings = given.settings();
        let phrases = match &settings.words {
            Some(words) => words.clone(),
            None => builtin_phrases(name, language)?,
        };

        let usual_max_words = if name == OpName::FalseStart { 3 } else { 2 };
        let max_words = settings.max_words.map_or(usual_max_words, usize::from);
        Ok(Self { name, weight: settings.weight(), always: settings.always, phrases, max_words })
    }
}

/// The word lists for a language such as `en-GB`.
fn word_lists_of(language: &str) -> Option<&'static WordLists> {
    let primary = language.split(['-', '_']).next().unwrap_or_default();
    LANGUAGES.iter().find(|lists| lists.language.eq_ignore_ascii_case(primary))
}

/// An op's phrases from a language's word lists. An op that inserts no phrase has none, and needs no lists.
fn builtin_phrases(op: OpName, language: &str) -> Result<Vec<String>> {
    let lists = word_lists_of(language);
    let phrases = match op {
        OpName::Filler => lists.map(|lists| lists.fillers),
        OpName::SelfCorrection => lists.map(|lists| lists.corrections),
        OpName::FalseStart => lists.map(|lists| lists.restarts),
        _ => return Ok(Vec::new()),
    };

    let Some(phrases) = phrases else { return Err(unknown_language_error(op, language)) };
    Ok(phrases.split(',').map(String::from).collect())
}

fn unknown_language_error(op: OpName, language: &str) -> Error {
    let known = list(LANGUAGES.iter().map(|lists| lists.language));
    let error = input_error!(
        "the noise `{}` in inject.yaml has no word lists for the language {}; the choices are {known}",
        op.name(),
        quote(language)
    );
    error.note("Set `language` to one of those, or give that noise its own `words`.").at_key("language")
}

impl Injector {
    /// Resolves the ops for a language such as `en-GB`. It is an error if an op needs phrases, and neither the config
    /// nor the built-in lists have them.
    pub fn new(config: &InjectConfig, language: &str) -> Result<Self> {
        let mut ops = Vec::new();
        for (&name, given) in config.ops.iter() {
            ops.push(Op::new(name, given, language)?);
        }
        // Ops are applied in the order of `OpName`, whatever their order in the file.
        ops.sort_by_key(|op| op.name);

        let mut word_categories = Vec::new();
        if let Some(lists) = word_lists_of(language) {
            for category in lists.word_categories {
                word_categories.push(category.split(',').collect());
            }
        }

        let sampling = &config.sampling;
        Ok(Self { ops, min_ops: sampling.ops_per_example_min, max_ops: sampling.ops_per_example_max, word_categories })
    }

    /// Whether no op can ever be applied.
    pub fn changes_nothing(&self) -> bool {
        !self.ops.iter().any(|op| op.always || (op.weight > 0.0 && self.max_ops > 0))
    }

    /// Adds noise to a sentence. `neighbour` is another one, from which a self-correction takes its wrong word if
    /// `clean` has no word of a known category.
    pub fn inject(&self, clean: &str, neighbour: &str, mut draws: Draws) -> Noisy {
        let mut words: Vec<String> = clean.split_whitespace().map(String::from).collect();
        let mut applied = Vec::new();
        for index in self.choose_ops(&mut draws) {
            let op = &self.ops[index];
            let before = words.clone();
            self.apply(op, &mut words, neighbour, &mut draws);
            if words != before {
                applied.push(op.name);
            }
        }

        let text = if applied.is_empty() { clean.into() } else { words.join(" ") };
        Noisy { text, ops: applied }
    }

    /// The indices of the ops for one sentence, in order. An op may be drawn more than once.
    fn choose_ops(&self, draws: &mut Draws) -> Vec<usize> {
        let weights: Vec<_> = self.ops.iter().map(|op| op.weight).collect();
        let count = self.min_ops + draws.below(self.max_ops - self.min_ops + 1);

        let mut chosen = Vec::new();
        for _ in 0..count {
            if let Some(index) = draws.weighted(&weights) {
                chosen.push(index);
            }
        }
        chosen.extend((0..self.ops.len()).filter(|&index| self.ops[index].always));
        chosen.sort_unstable();
        chosen
    }

    /// Applies one op to `words`. It changes nothing if the op does not fit this sentence.
    fn apply(&self, op: &Op, words: &mut Vec<String>, neighbour: &str, draws: &mut Draws) {
        let choices = Choices::draw(op, words, draws);
        match op.name {
            OpName::Filler => add_filler(words, &choices),
            OpName::Repetition => repeat_words(words, &choices),
            OpName::FalseStart => add_false_start(words, &choices),
            OpName::Stutter => add_stutter(words, &choices, draws),
            OpName::SelfCorrection => self.add_self_correction(words, &choices, neighbour, draws),
            OpName::Typo => add_typo(words, &choices, draws),
            OpName::DropPunctuation => {
                *words = remove_punctuation(&words.join(" ")).split_whitespace().map(String::from).collect();
            }
            OpName::Lowercase => {
                for word in words.iter_mut() {
                    *word = word.to_lowercase();
                }
            }
        }
        words.retain(|word| !word.is_empty());
    }

    /// Puts a wrong word and a phrase that takes it back before the right word. The wrong word is of the same category,
    /// or else it is a long word of `neighbour`.
    fn add_self_correction(&self, words: &mut Vec<String>, choices: &Choices, neighbour: &str, draws: &mut Draws) {
        let mut mix_ups = Vec::new();
        for (position, word) in words.iter().enumerate() {
            if let Some(category) = self.category_of(trim_punctuation(word)) {
                mix_ups.push(MixUp { position, wrong_words: category.to_vec() });
            }
        }

        let mix_up = match draws.pick(&mix_ups) {
            Some(mix_up) => mix_up.clone(),
            None => {
                let Some(position) = choices.long_word else { return };
                // The first word is left out, since it is likely to have a capital letter.
                let long_words = neighbour.split_whitespace().skip(1).filter(|word| is_long(word));
                MixUp { position, wrong_words: long_words.map(trim_punctuation).collect() }
            }
        };

        let MixUp { position, mut wrong_words } = mix_up;
        let right_word = trim_punctuation(&words[position]);
        wrong_words.retain(|word| *word != right_word);
        let Some(&wrong_word) = draws.pick(&wrong_words) else { return };
        let Some(phrase) = choices.phrase else { return };
        words.splice(position..position, [wrong_word.into(), phrase.into()]);
    }

    fn category_of(&self, word: &str) -> Option<&[&'static str]> {
        self.word_categories.iter().map(Vec::as_slice).find(|category| category.contains(&word))
    }
}

/// A word of a sentence, and those that a speaker might say in its place.
#[derive(Clone)]
struct MixUp<'a> {
    position: usize,
    wrong_words: Vec<&'a str>,
}

/// What is drawn for every op before it is applied, whether that op uses it or not.
struct Choices<'a> {
    phrase: Option<&'a str>,
    /// The position of any word.
    position: usize,
    /// How many words to repeat.
    length: usize,
    /// The position of a long word, if there is one.
    long_word: Option<usize>,
}

impl<'a> Choices<'a> {
    fn draw(op: &'a Op, words: &[String], draws: &mut Draws) -> Self {
        let phrase = draws.pick(&op.phrases).map(String::as_str);
        let position = draws.below(words.len());
        let length = 1 + draws.below(op.max_words);

        let long_words: Vec<_> = (0..words.len()).filter(|&at| is_long(&words[at])).collect();
        let long_word = draws.pick(&long_words).copied();
        Self { phrase, position, length, long_word }
    }
}

fn add_filler(words: &mut Vec<String>, choices: &Choices) {
    if let Some(phrase) = choices.phrase {
        words.insert(choices.position, phrase.into());
    }
}

fn repeat_words(words: &mut Vec<String>, choices: &Choices) {
    let start = choices.position;
    let end = words.len().min(start.saturating_add(choices.length));
    let repeated = without_punctuation(&words[start..end]);
    words.splice(start..start, repeated);
}

/// Begins the sentence twice: first come its opening words, but never all of them, then a phrase that breaks off, and
/// then the whole sentence.
fn add_false_start(words: &mut Vec<String>, choices: &Choices) {
    let Some(all_but_one) = words.len().checked_sub(1) else { return };
    let Some(phrase) = choices.phrase else { return };

    let mut false_start = without_punctuation(&words[..choices.length.min(all_but_one)]);
    false_start.push(phrase.into());
    words.splice(0..0, false_start);
}

/// Puts the first one or two letters of a long word before it.
fn add_stutter(words: &mut Vec<String>, choices: &Choices, draws: &mut Draws) {
    let Some(position) = choices.long_word else { return };
    let letters = 1 + draws.below(2);

    let mut stutter: String = trim_punctuation(&words[position]).chars().take(letters).collect();
    stutter.push('-');
    words.insert(position, stutter);
}

/// Swaps, removes or doubles a letter inside a long word.
fn add_typo(words: &mut [String], choices: &Choices, draws: &mut Draws) {
    let Some(position) = choices.long_word else { return };
    let mut letters: Vec<char> = words[position].chars().collect();
    // This is neither the first character nor one of the last two, so even a swap leaves the first and the last alone.
    let at = 1 + draws.below(letters.len() - 3);

    // Swapping two equal letters would change nothing, so the letter is doubled then.
    match draws.below(3) {
        0 if letters[at] != letters[at + 1] => letters.swap(at, at + 1),
        1 => {
            letters.remove(at);
        }
        _ => letters.insert(at, letters[at]),
    }
    words[position] = letters.into_iter().collect();
}

/// Whether a word has at least four letters, which [`add_typo`] needs to leave its ends alone.
fn is_long(word: &str) -> bool {
    trim_punctuation(word).chars().count() >= 4
}

fn is_punctuation(c: char) -> bool {
    ".,;:!?¡¿…\"“”„«»()[]—–、。，！？".contains(c)
}

fn trim_punctuation(word: &str) -> &str {
    word.trim_matches(is_punctuation)
}

fn without_punctuation(words: &[String]) -> Vec<String> {
    words.iter().map(|word| trim_punctuation(word).into()).collect()
}

/// Replaces punctuation with spaces. Punctuation between two digits stays, and Chinese and Japanese marks are removed
/// without a space.
fn remove_punctuation(text: &str) -> String {
    let letters: Vec<char> = text.chars().collect();
    let is_digit = |at: usize| letters.get(at).is_some_and(char::is_ascii_digit);

    let mut kept = String::new();
    for (at, &letter) in letters.iter().enumerate() {
        if matches!(letter, '、' | '。' | '，' | '！' | '？') {
            continue;
        }
        let is_between_digits = at > 0 && is_digit(at - 1) && is_digit(at + 1);
        let stays = !is_punctuation(letter) || is_between_digits;
        kept.push(if stays { letter } else { ' ' });
    }
    kept
}
