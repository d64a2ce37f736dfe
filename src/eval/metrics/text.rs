//! Compares greedy replies with their references by chrF and word error rate. Both are computed from counts over the
//! whole corpus, as sacrebleu and jiwer do, and are not means over rows.

use std::collections::HashMap;

/// chrF counts the character n-grams of each length from 1 to this.
const LONGEST_NGRAM: usize = 6;

/// How closely generated replies match their references.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TextMetrics {
    /// The character n-gram F-score from 0 to 100, as sacrebleu's chrF2.
    pub chrf: f64,
    /// The word error rate: word edits divided by reference words, as in jiwer.
    pub wer: f64,
}

/// The counts from which the metrics are computed. Those of two sets of rows add up to those of both.
#[derive(Clone, Copy, Default)]
pub struct TextCounts {
    pub replies: f64,
    /// One for each length, from 1 on.
    ngrams: [NgramCounts; LONGEST_NGRAM],
    word_edits: f64,
    reference_words: f64,
}

/// The numbers of character n-grams of one length.
#[derive(Clone, Copy, Default)]
struct NgramCounts {
    in_replies: f64,
    in_references: f64,
    in_both: f64,
}

/// How often one n-gram occurs in a row.
#[derive(Default)]
struct Occurrences {
    in_reply: f64,
    in_reference: f64,
}

/// Splits words as jiwer does: at a space, or at two or more white-space characters, but not at a single line break.
fn words(text: &str) -> Vec<String> {
    let characters: Vec<char> = text.trim().chars().collect();

    // A chunk is one character, or a run of white space.
    let mut spaced = String::with_capacity(text.len());
    for chunk in characters.chunk_by(|a, b| a.is_whitespace() && b.is_whitespace()) {
        match chunk {
            [lone] => spaced.push(*lone),
            _ => spaced.push(' '),
        }
    }
    spaced.split(' ').filter(|word| !word.is_empty()).map(String::from).collect()
}

fn without_white_space(text: &str) -> Vec<char> {
    text.chars().filter(|character| !character.is_whitespace()).collect()
}

impl NgramCounts {
    /// Adds one row's n-grams of this `length`.
    fn count(&mut self, reply: &[char], reference: &[char], length: usize) {
        let mut by_ngram: HashMap<&[char], Occurrences> = HashMap::new();
        for ngram in reply.windows(length) {
            by_ngram.entry(ngram).or_default().in_reply += 1.0;
        }
        for ngram in reference.windows(length) {
            by_ngram.entry(ngram).or_default().in_reference += 1.0;
        }

        for Occurrences { in_reply, in_reference } in by_ngram.into_values() {
            self.in_replies += in_reply;
            self.in_references += in_reference;
            self.in_both += in_reply.min(in_reference);
        }
    }
}

impl TextCounts {
    /// Adds one reply.
    pub fn count(&mut self, reply: &str, reference: &str) {
        self.replies += 1.0;

        let reference_words = words(reference);
        self.word_edits += strsim::generic_levenshtein(&words(reply), &reference_words) as f64;
        self.reference_words += reference_words.len() as f64;

        let reply = without_white_space(reply);
        let reference = without_white_space(reference);
        // The reply's n-grams that are longer than the whole reference do not count.
        let longest = LONGEST_NGRAM.min(reference.len());
        for length in 1..=longest {
            self.ngrams[length - 1].count(&reply, &reference, length);
        }
    }

    /// Adds `factor` times the other counts to these. It is 1 to include their rows, and −1 to take them out again, as
    /// the jackknife does for its error bars.
    pub fn add(&mut self, other: &Self, factor: f64) {
        self.replies += factor * other.replies;
        self.word_edits += factor * other.word_edits;
        self.reference_words += factor * other.reference_words;

        for (ngrams, other) in self.ngrams.iter_mut().zip(&other.ngrams) {
            ngrams.in_replies += factor * other.in_replies;
            ngrams.in_references += factor * other.in_references;
            ngrams.in_both += factor * other.in_both;
        }
    }

    pub fn metrics(&self) -> TextMetrics {
        TextMetrics { chrf: self.chrf(), wer: self.word_edits / self.reference_words.max(1.0) }
    }

    /// chrF2: precision and recall are averaged over the lengths of n-grams, and combined in an F-score with β = 2.
    fn chrf(&self) -> f64 {
        let mut precision_sum = 0.0;
        let mut recall_sum = 0.0;
        let mut length_count: usize = 0;
        for ngrams in &self.ngrams {
            if ngrams.in_replies > 0.0 && ngrams.in_references > 0.0 {
                precision_sum += ngrams.in_both / ngrams.in_replies;
                recall_sum += ngrams.in_both / ngrams.in_references;
                length_count += 1;
            }
        }

        let precision = precision_sum / length_count.max(1) as f64;
        let recall = recall_sum / length_count.max(1) as f64;
        if precision + recall == 0.0 {
            return 0.0;
        }
        let beta_squared = 4.0;
        100.0 * (1.0 + beta_squared) * precision * recall / (beta_squared * precision + recall)
    }
}
