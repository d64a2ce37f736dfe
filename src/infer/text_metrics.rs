//! Compares greedy replies with their references by exact match, chrF and word error rate. chrF and WER are computed
//! from counts over the whole corpus, as sacrebleu and jiwer do, and are not means over rows.

use std::collections::HashMap;

use serde::Serialize;

use super::{Request, Runner, Sampling, generate_in_order};
use crate::{
    data::{Dataset, Encoder},
    error::Result,
    graph::Pause,
};

/// How closely generated replies match their references.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct TextMetrics {
    /// The fraction of replies that equal their reference, ignoring white space at the ends.
    pub exact_match: f64,
    /// The character n-gram F-score from 0 to 100, as sacrebleu's chrF2.
    pub chrf: f64,
    /// The word error rate: word edits divided by reference words, as in jiwer.
    pub wer: f64,
}

impl TextMetrics {
    /// Generates the last reply of every sequence and scores the replies. Each is limited to twice its reference's
    /// length plus 16 tokens. `on_progress` is called with the number generated so far.
    pub fn generate(
        runner: Runner,
        encoder: &Encoder,
        data: &Dataset,
        pause: Pause,
        on_progress: &mut dyn FnMut(usize),
    ) -> Result<Self> {
        let requests = (0..data.len()).map(|index| {
            let (ids, reply) = (data.sequence(index).ids(), data.sequence(index).reply());
            let sampling = Sampling::greedy(2 * reply.len() + 16);
            let request = Request::new(ids[..reply.start].into(), runner.attached.clone(), &encoder.stops, sampling);
            Ok((encoder.tokenizer.decode(&ids[reply], false), request))
        });
        let mut pairs = Vec::new();
        generate_in_order(runner.model, requests, pause, &mut |reference, reply| {
            // A reply whose logits are not finite counts as empty.
            pairs.push([reply.map(|reply| reply.text).unwrap_or_default(), reference]);
            on_progress(pairs.len());
            Ok(())
        })?;
        Ok(Self::of(&pairs))
    }

    /// Scores pairs of `[reply, reference]`.
    pub fn of(pairs: &[[String; 2]]) -> Self {
        let exact = pairs.iter().filter(|[reply, reference]| reply.trim() == reference.trim()).count();
        Self { exact_match: exact as f64 / pairs.len().max(1) as f64, chrf: chrf(pairs), wer: wer(pairs) }
    }
}

/// chrF2: precision and recall are averaged over character n-grams of length 1 to 6, and combined in an F-score with β
/// = 2.
fn chrf(pairs: &[[String; 2]]) -> f64 {
    // For each order: n-grams in the replies, in the references, and in both.
    let mut orders = [[0usize; 3]; 6];
    for pair in pairs {
        let [reply, reference] =
            pair.each_ref().map(|text| text.chars().filter(|c| !c.is_whitespace()).collect::<Vec<_>>());
        for (n, [reply_ngrams, reference_ngrams, matching_ngrams]) in
            (1..).zip(&mut orders).filter(|(n, _)| reference.len() >= *n)
        {
            let mut counts: HashMap<&[char], [usize; 2]> = HashMap::new();
            for (side, text) in [&reply, &reference].into_iter().enumerate() {
                for gram in text.windows(n) {
                    counts.entry(gram).or_default()[side] += 1;
                }
            }
            for [in_reply, in_reference] in counts.into_values() {
                *reply_ngrams += in_reply;
                *reference_ngrams += in_reference;
                *matching_ngrams += in_reply.min(in_reference);
            }
        }
    }
    let present: Vec<_> = orders
        .into_iter()
        .filter(|[reply_ngrams, reference_ngrams, _]| *reply_ngrams > 0 && *reference_ngrams > 0)
        .collect();
    let mean = |side: usize| {
        present.iter().map(|order| order[2] as f64 / order[side] as f64).sum::<f64>() / present.len().max(1) as f64
    };
    let (precision, recall) = (mean(0), mean(1));
    if precision + recall == 0.0 { 0.0 } else { 100.0 * 5.0 * precision * recall / (4.0 * precision + recall) }
}

/// The word-level edit distance of all the pairs, divided by the number of reference words.
fn wer(pairs: &[[String; 2]]) -> f64 {
    /// Splits words as jiwer does: at a space, or at two or more white-space characters, but not at a single line
    /// break.
    fn words(text: &str) -> Vec<String> {
        let characters: Vec<char> = text.trim().chars().collect();
        let runs = characters.chunk_by(|a, b| a.is_whitespace() && b.is_whitespace());
        let spaced: String = runs.map(|run| if let [lone] = run { *lone } else { ' ' }).collect();
        spaced.split(' ').filter(|word| !word.is_empty()).map(String::from).collect()
    }
    let (edits, total) = pairs.iter().fold((0, 0), |(edits, total), [reply, reference]| {
        let reference = words(reference);
        (edits + strsim::generic_levenshtein(&words(reply), &reference), total + reference.len())
    });
    edits as f64 / total.max(1) as f64
}
