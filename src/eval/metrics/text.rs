//! Compares greedy replies with their references by exact match, chrF and word error rate. chrF and WER are computed
//! from counts over the whole corpus, as sacrebleu and jiwer do, and are not means over rows.

use std::collections::HashMap;

/// How closely generated replies match their references.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TextMetrics {
    /// The fraction of replies that equal their reference, ignoring white space at the ends.
    pub exact_match: f64,
    /// The character n-gram F-score from 0 to 100, as sacrebleu's chrF2.
    pub chrf: f64,
    /// The word error rate: word edits divided by reference words, as in jiwer.
    pub wer: f64,
}

/// The counts from which the metrics are computed. Those of two sets of rows add up to those of both.
#[derive(Clone, Copy, Default)]
pub struct TextCounts {
    pub replies: f64,
    exact: f64,
    /// For each length from 1 to 6: character n-grams in the replies, in the references, and in both.
    ngrams: [[f64; 3]; 6],
    word_edits: f64,
    reference_words: f64,
}

/// Splits words as jiwer does: at a space, or at two or more white-space characters, but not at a single line break.
fn words(text: &str) -> Vec<String> {
    let characters: Vec<char> = text.trim().chars().collect();
    let runs = characters.chunk_by(|a, b| a.is_whitespace() && b.is_whitespace());
    let spaced: String = runs.map(|run| if let [lone] = run { *lone } else { ' ' }).collect();
    spaced.split(' ').filter(|word| !word.is_empty()).map(String::from).collect()
}

impl TextCounts {
    /// Adds one reply.
    pub fn count(&mut self, reply: &str, reference: &str) {
        self.replies += 1.0;
        self.exact += f64::from(reply.trim() == reference.trim());
        let reference_words = words(reference);
        self.word_edits += strsim::generic_levenshtein(&words(reply), &reference_words) as f64;
        self.reference_words += reference_words.len() as f64;
        let texts = [reply, reference].map(|text| text.chars().filter(|c| !c.is_whitespace()).collect::<Vec<_>>());
        for (n, totals) in (1..=texts[1].len()).zip(&mut self.ngrams) {
            let mut counts: HashMap<&[char], [f64; 2]> = HashMap::new();
            for (side, text) in texts.iter().enumerate() {
                text.windows(n).for_each(|gram| counts.entry(gram).or_default()[side] += 1.0);
            }
            for [in_reply, in_reference] in counts.into_values() {
                *totals = [totals[0] + in_reply, totals[1] + in_reference, totals[2] + in_reply.min(in_reference)];
            }
        }
    }

    /// Every count, in a fixed order.
    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut f64> {
        let single = [&mut self.replies, &mut self.exact, &mut self.word_edits, &mut self.reference_words];
        single.into_iter().chain(self.ngrams.as_flattened_mut())
    }

    pub fn metrics(&self) -> TextMetrics {
        let wer = self.word_edits / self.reference_words.max(1.0);
        TextMetrics { exact_match: self.exact / self.replies.max(1.0), chrf: self.chrf(), wer }
    }

    /// chrF2: precision and recall are averaged over the lengths of n-grams, and combined in an F-score with β = 2.
    fn chrf(&self) -> f64 {
        let present: Vec<_> = self.ngrams.iter().filter(|counts| counts[0] > 0.0 && counts[1] > 0.0).collect();
        let mean = |side: usize| {
            present.iter().map(|counts| counts[2] / counts[side]).sum::<f64>() / present.len().max(1) as f64
        };
        let (precision, recall) = (mean(0), mean(1));
        if precision + recall == 0.0 { 0.0 } else { 100.0 * 5.0 * precision * recall / (4.0 * precision + recall) }
    }
}
