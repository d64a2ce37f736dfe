//! Turns clean text into what a speaker or a hasty typist would have made of it.

use super::words::{LANGUAGES, Words};
use crate::{
    config::{InjectConfig, OpName},
    error::{Result, input_error},
    random::Draws,
    text::{list, quote},
};

pub struct Injector {
    ops: Vec<Op>,
    /// The fewest and the most ops to draw.
    counts: (usize, usize),
    kinds: Vec<Vec<&'static str>>,
}

struct Op {
    name: OpName,
    weight: f64,
    always: bool,
    phrases: Vec<String>,
    most_words: usize,
}

fn is_punctuation(c: char) -> bool {
    ".,;:!?¡¿…\"“”„«»()[]—–、。，！？".contains(c)
}

fn bare(word: &str) -> &str {
    word.trim_matches(is_punctuation)
}

/// Signs between words become spaces. Those inside a number stay, and Chinese and Japanese have no spaces.
fn unpunctuated(text: &str) -> String {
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
    pub fn new(config: &InjectConfig, language: &str) -> Result<Self> {
        let primary = language.split(['-', '_']).next().unwrap_or_default();
        let words = LANGUAGES.iter().find(|words| words.language.eq_ignore_ascii_case(primary));
        let op = |(&name, given): (&OpName, &crate::config::Op)| {
            let settings = given.settings();
            let own = phrases(name);
            let phrases = match (settings.words.clone(), own, words) {
                (Some(given), ..) => given,
                (_, Some(own), Some(words)) => own(words).split(',').map(String::from).collect(),
                (_, None, _) => Vec::new(),
                (.., None) => {
                    let known = list(LANGUAGES.iter().map(|words| words.language));
                    let error = input_error!(
                        "inject has no word lists for the language {}; there are {known}",
                        quote(language)
                    );
                    return Err(error
                        .note(format_args!("Or give `{}` its own `words` in inject.yaml.", name.name()))
                        .at_key("language"));
                }
            };
            let most_words = settings.max_words.map_or(if name == OpName::FalseStart { 3 } else { 2 }, usize::from);
            Ok(Op { name, weight: settings.weight(), always: settings.always, phrases, most_words })
        };
        let mut ops = config.ops.iter().map(op).collect::<Result<Vec<_>>>()?;
        ops.sort_by_key(|op| op.name);
        let kinds = words.iter().flat_map(|words| words.kinds).map(|kind| kind.split(',').collect()).collect();
        Ok(Self { ops, counts: (config.sampling.ops_per_example_min, config.sampling.ops_per_example_max), kinds })
    }

    /// Whether no row could ever change.
    pub fn is_idle(&self) -> bool {
        !self.ops.iter().any(|op| op.always || op.weight > 0.0 && self.counts.1 > 0)
    }

    /// The noisy text, and the ops that changed it. A wrong word that is of no known kind is taken from `neighbour`.
    pub fn inject(&self, clean: &str, neighbour: &str, mut draws: Draws) -> (String, Vec<OpName>) {
        let weights: Vec<_> = self.ops.iter().map(|op| op.weight).collect();
        let count = self.counts.0 + draws.below(self.counts.1 - self.counts.0 + 1);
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

    fn apply(&self, op: &Op, words: &mut Vec<String>, neighbour: &str, draws: &mut Draws) -> Option<()> {
        let phrase = draws.pick(&op.phrases).cloned();
        let anywhere = draws.below(words.len());
        let length = 1 + draws.below(op.most_words);
        let is_long = |word: &str| bare(word).chars().count() >= 4;
        let long = draws.pick(&(0..words.len()).filter(|&at| is_long(&words[at])).collect::<Vec<_>>()).copied();
        let said = |words: &[String]| words.iter().map(|word| bare(word).to_owned()).collect::<Vec<_>>();
        let (at, inserted) = match op.name {
            OpName::Filler => (anywhere, vec![phrase?]),
            OpName::Repetition => (anywhere, said(&words[anywhere..words.len().min(anywhere.saturating_add(length))])),
            OpName::FalseStart => {
                (0, [said(&words[..length.min(words.len().checked_sub(1)?)]), vec![phrase?]].concat())
            }
            OpName::Stutter => {
                (long?, vec![bare(&words[long?]).chars().take(1 + draws.below(2)).chain(['-']).collect()])
            }
            OpName::SelfCorrection => {
                let kind_of =
                    |at: usize| Some((at, self.kinds.iter().find(|kind| kind.contains(&bare(&words[at])))?.clone()));
                let other = || {
                    Some((long?, neighbour.split_whitespace().skip(1).filter(|word| is_long(word)).map(bare).collect()))
                };
                let (at, mut wrong) =
                    draws.pick(&(0..words.len()).filter_map(kind_of).collect::<Vec<_>>()).cloned().or_else(other)?;
                wrong.retain(|word| *word != bare(&words[at]));
                (at, vec![draws.pick(&wrong)?.to_string(), phrase?])
            }
            OpName::Typo => {
                let mut letters: Vec<char> = words[long?].chars().collect();
                let at = 1 + draws.below(letters.len() - 3);
                match draws.below(3) {
                    0 if letters[at] != letters[at + 1] => letters.swap(at, at + 1),
                    1 => drop(letters.remove(at)),
                    _ => letters.insert(at, letters[at]),
                }
                words[long?] = letters.into_iter().collect();
                (0, Vec::new())
            }
            OpName::DropPunctuation => {
                *words = unpunctuated(&words.join(" ")).split_whitespace().map(String::from).collect();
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

/// The list that an op speaks from.
fn phrases(op: OpName) -> Option<fn(&Words) -> &'static str> {
    match op {
        OpName::Filler => Some(|words| words.fillers),
        OpName::SelfCorrection => Some(|words| words.corrections),
        OpName::FalseStart => Some(|words| words.restarts),
        _ => None,
    }
}
