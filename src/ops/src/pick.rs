//! Picks a row's next token from its logits.
//!
//! The steps are in transformers' order: the repetition penalty, any biases and constraint, the temperature, top-k, top-p
//! and min-p. One uniform number then picks a token by inverse transform sampling, with the likeliest first and the lower id first among equals.

use std::{borrow::Cow, cmp::Ordering, sync::Arc};

use candle_core::{DType, Result, Tensor};

/// A set of tokens, with a bit for each.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct TokenSet {
    words: Vec<u32>,
}

impl TokenSet {
    /// Token `t` is in the set if bit `t % 32` of word `t / 32` is 1. No token past the words is.
    pub fn from_words(words: Vec<u32>) -> Self {
        Self { words }
    }

    /// The word with this index.
    pub(crate) fn word(&self, index: usize) -> u32 {
        self.words.get(index).copied().unwrap_or(0)
    }

    pub fn contains(&self, token: u32) -> bool {
        (self.word(token as usize / 32) >> (token % 32)) & 1 == 1
    }
}

/// The sampling settings for one row's next token.
#[derive(Clone, Debug)]
pub struct PickRule {
    /// At 0, the likeliest token is picked.
    pub temperature: f64,
    /// At 0, there is no such limit.
    pub top_k: usize,
    pub top_p: f64,
    pub min_p: f64,
    /// A positive logit of one of the `penalized` tokens is divided by this, and a negative one is multiplied.
    pub penalty: f32,
    /// No token may be there twice. One that has no logit is ignored.
    pub penalized: Vec<u32>,
    /// What is then added to the logits of some tokens. None may be there twice, and one with no logit is ignored.
    pub biases: Vec<(u32, f32)>,
    /// If this is set, only one of these tokens is picked. At least one of them must have a logit.
    pub allowed: Option<Arc<TokenSet>>,
    /// Uniform in [0, 1).
    pub draw: f32,
    /// Asks for the log-probabilities of the picked token and of this many of the likeliest ones.
    pub alternatives: Option<usize>,
}

/// A token, with log-probabilities if they were wanted. They are the model's own, before any rule.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Picked {
    pub token: u32,
    pub log_prob: Option<f32>,
    /// The likeliest tokens, in order.
    pub alternatives: Vec<(u32, f32)>,
}

#[derive(Clone, Copy)]
struct Candidate {
    logit: f32,
    token: u32,
}

fn likeliest_first(a: &Candidate, b: &Candidate) -> Ordering {
    b.logit.total_cmp(&a.logit).then(a.token.cmp(&b.token))
}

/// The tokens from the likeliest on. Only as many are sorted as have been asked for, which is seldom more than a few.
struct Ranking {
    candidates: Vec<Candidate>,
    /// How many of the first candidates are in their final order.
    sorted: usize,
}

impl Ranking {
    fn of(logits: &[f32]) -> Self {
        // Adding 0 turns −0 into 0, which `total_cmp` would tell apart.
        let candidates = logits.iter().zip(0..).map(|(logit, token)| Candidate { logit: logit + 0.0, token });
        Self { candidates: candidates.collect(), sorted: 0 }
    }

    /// The candidate with this rank, where 0 is the likeliest.
    fn at(&mut self, rank: usize) -> Candidate {
        if rank >= self.sorted {
            // Each selection passes over all the unsorted tokens, so it takes far more than are needed now.
            let end = (8 * rank).max(64).min(self.candidates.len());
            self.candidates[self.sorted..].select_nth_unstable_by(end - 1 - self.sorted, likeliest_first);
            self.candidates[self.sorted..end].sort_unstable_by(likeliest_first);
            self.sorted = end;
        }
        self.candidates[rank]
    }
}

/// Each row's next token, after `logits: [rows, vocabulary]` have been read from the device.
pub(crate) fn on_host(logits: &Tensor, rules: &[PickRule]) -> Result<Vec<Option<Picked>>> {
    let rows = logits.to_dtype(DType::F32)?.to_vec2()?;
    Ok(rules.iter().zip(rows).map(|(rule, logits)| rule.apply(&logits)).collect())
}

/// The first of the largest logits, with its token. There is none if it is not finite, or if any is not a number.
fn likeliest(logits: &[f32]) -> Option<Candidate> {
    let mut best = Candidate { logit: f32::NEG_INFINITY, token: 0 };
    let mut has_nan = false;
    for (&logit, token) in logits.iter().zip(0..) {
        has_nan |= logit.is_nan();
        if logit > best.logit {
            best = Candidate { logit, token };
        }
    }

    if has_nan || !best.logit.is_finite() {
        return None;
    }
    Some(best)
}

/// A picked token with its log-probability, and with those of the `count` likeliest tokens.
fn with_log_probs(token: u32, logits: &[f32], count: usize) -> Picked {
    let mut ranking = Ranking::of(logits);
    let largest = ranking.at(0).logit;
    let sum: f64 = logits.iter().map(|logit| f64::from((logit - largest).exp())).sum();
    let log_sum = largest + sum.ln() as f32;

    let mut alternatives = Vec::new();
    for rank in 0..count.min(logits.len()) {
        let candidate = ranking.at(rank);
        alternatives.push((candidate.token, candidate.logit - log_sum));
    }
    Picked { token, log_prob: Some(logits[token as usize] - log_sum), alternatives }
}

impl PickRule {
    /// The pick from one row of logits, or `None` if they are not finite.
    pub(crate) fn apply(&self, logits: &[f32]) -> Option<Picked> {
        let scores = self.scores(logits);
        let best = likeliest(&scores)?;
        let token = if self.temperature == 0.0 { best.token } else { self.sample(&scores, best.logit) };

        match self.alternatives {
            Some(count) => Some(with_log_probs(token, logits, count)),
            None => Some(Picked { token, ..Picked::default() }),
        }
    }

    /// The logits after the penalty, the biases and the constraint.
    fn scores<'a>(&self, logits: &'a [f32]) -> Cow<'a, [f32]> {
        let mut scores = Cow::from(logits);
        for &token in &self.penalized {
            let Some(score) = scores.to_mut().get_mut(token as usize) else { continue };
            if *score > 0.0 {
                *score /= self.penalty;
            } else {
                *score *= self.penalty;
            }
        }

        for &(token, bias) in &self.biases {
            if let Some(score) = scores.to_mut().get_mut(token as usize) {
                *score += bias;
            }
        }
        if let Some(allowed) = &self.allowed {
            for (score, token) in scores.to_mut().iter_mut().zip(0..) {
                // A logit that is not a number stays, so that it is noticed.
                if !allowed.contains(token) && !score.is_nan() {
                    *score = f32::NEG_INFINITY;
                }
            }
        }
        scores
    }

    /// Draws a token among those that top-k, top-p and min-p keep. `largest` is the largest of the scores.
    fn sample(&self, scores: &[f32], largest: f32) -> u32 {
        // A token's weight is its probability at this temperature, over that of the likeliest token.
        let weight = |score: f32| (f64::from(score - largest) / self.temperature).exp();
        let mut ranking = Ranking::of(scores);

        let mut kept = if self.top_k == 0 { scores.len() } else { self.top_k.min(scores.len()) };
        let mut total: f64 = if kept < scores.len() {
            (0..kept).map(|rank| weight(ranking.at(rank).logit)).sum()
        } else {
            scores.iter().map(|&score| weight(score)).sum()
        };

        if self.top_p < 1.0 || self.min_p > 0.0 {
            let enough = self.top_p * total;
            // The likeliest token is always kept. Its weight is 1, so the other weights compare directly with `min_p`.
            let mut nucleus_weight = weight(ranking.at(0).logit);
            let mut count = 1;
            while count < kept && nucleus_weight < enough && weight(ranking.at(count).logit) >= self.min_p {
                nucleus_weight += weight(ranking.at(count).logit);
                count += 1;
            }
            kept = count;
            total = nucleus_weight;
        }

        let mut remaining = f64::from(self.draw) * total;
        for rank in 0..kept {
            let candidate = ranking.at(rank);
            remaining -= weight(candidate.logit);
            if remaining < 0.0 {
                return candidate.token;
            }
        }
        // Rounding can leave a little over.
        ranking.at(0).token
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PLAIN: PickRule = PickRule {
        temperature: 1.0,
        top_k: 0,
        top_p: 1.0,
        min_p: 0.0,
        penalty: 1.0,
        penalized: Vec::new(),
        biases: Vec::new(),
        allowed: None,
        draw: 0.0,
        alternatives: None,
    };

    #[test]
    fn each_rule_leaves_the_distribution_that_it_should() {
        let logits = [0.1f32, 0.4, 0.2, 0.3].map(|p| p.ln() + 3.0);
        let first_and_third = Some(Arc::new(TokenSet::from_words(vec![0b0101])));
        for (rule, expected) in [
            (PickRule { allowed: first_and_third.clone(), ..PLAIN }, [333, 0, 667, 0]),
            (PickRule { allowed: first_and_third, top_k: 3, top_p: 0.5, ..PLAIN }, [0, 0, 1000, 0]),
            (PickRule { biases: vec![(0, 11f32.ln()), (9, 5.0)], ..PLAIN }, [550, 200, 100, 150]),
            (PLAIN, [100, 400, 200, 300]),
            (PickRule { temperature: 0.5, ..PLAIN }, [33, 533, 133, 300]),
            (PickRule { temperature: 0.0, ..PLAIN }, [0, 1000, 0, 0]),
            (PickRule { top_k: 2, ..PLAIN }, [0, 571, 0, 429]),
            (PickRule { top_p: 0.75, ..PLAIN }, [0, 444, 222, 333]),
            (PickRule { top_k: 3, top_p: 0.75, ..PLAIN }, [0, 571, 0, 429]),
            (PickRule { min_p: 0.6, ..PLAIN }, [0, 571, 0, 429]),
            (PickRule { temperature: 0.0, penalty: 1.3, penalized: vec![1], ..PLAIN }, [0, 0, 0, 1000]),
            (PickRule { temperature: 0.0, penalty: 1.3, penalized: vec![4, 1], ..PLAIN }, [0, 0, 0, 1000]),
        ] {
            let mut counts = [0i32; 4];
            for index in 0..1000 {
                let draw = (index as f32 + 0.5) / 1000.0;
                let picked = PickRule { draw, ..rule.clone() }.apply(&logits).unwrap();
                counts[picked.token as usize] += 1;
            }
            assert!(counts.iter().zip(expected).all(|(a, b)| (a - b).abs() <= 1), "{rule:?}: {counts:?}");
        }
    }

    #[test]
    fn a_draw_reaches_every_rank_and_logits_that_are_not_finite_give_nothing() {
        let picked = PickRule { draw: 0.9005, alternatives: Some(2), ..PLAIN }.apply(&[0.0; 1000]).unwrap();
        let log_prob = -1000f32.ln();
        assert_eq!(
            picked,
            Picked { token: 900, log_prob: Some(log_prob), alternatives: vec![(0, log_prob), (1, log_prob)] }
        );

        assert!(PLAIN.apply(&[1.0, f32::NAN]).is_none());
        assert!(PLAIN.apply(&[1.0, f32::INFINITY]).is_none());
    }
}
