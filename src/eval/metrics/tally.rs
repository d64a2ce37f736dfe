//! Adds up a model's losses and replies, row by row, and computes the metrics and the uncertainty of a difference.
//!
//! Every metric is a function of counts that add up over rows. The rows are dealt into G groups, and a confidence
//! interval comes from the jackknife: with dᵢ the difference between two models when group i is left out,
//! SE² = (G − 1)/G · Σ(dᵢ − d̄)². For a mean over rows, that is the paired t interval. It costs the same for any number
//! of rows, so it can follow results as they come in, and it draws no random numbers.

use std::collections::HashMap;

use super::{
    summary::{Confusion, Figure, Measure, Summary},
    task::{Task, are_equal, field, parse_json},
    text::{TextCounts, TextMetrics},
};
use crate::{eval::Outcome, text::clip};

/// The most groups. It is prime, so that labels which come in turn do not each fill groups of their own.
const GROUPS: usize = 251;
/// With fewer rows there is no interval.
pub const MIN_INTERVAL_ROWS: usize = 5;
/// How many of the replies that are no label are listed.
const MAX_OTHER_REPLIES: usize = 20;

#[derive(Clone, Default)]
struct Counts {
    loss: f64,
    tokens: f64,
    /// The number of preference pairs.
    pairs: f64,
    /// How many of them are ranked correctly.
    correct_pairs: f64,
    margin_sum: f64,
    text: TextCounts,
    /// Replies that are a label, or that are JSON.
    valid: f64,
    /// For each label or JSON field: in how many replies it is right, in how many it is given, and in how many wanted.
    parts: Vec<[f64; 3]>,
}

impl Counts {
    fn values_mut(&mut self) -> impl Iterator<Item = &mut f64> {
        let Self { loss, tokens, pairs, correct_pairs, margin_sum, text, valid, parts } = self;
        let single = [loss, tokens, pairs, correct_pairs, margin_sum, valid];
        single.into_iter().chain(text.values_mut()).chain(parts.as_flattened_mut())
    }

    /// These counts plus `factor` times the others.
    fn plus(mut self, factor: f64, mut other: Self) -> Self {
        self.values_mut().zip(other.values_mut()).for_each(|(own, other)| *own += factor * *other);
        self
    }

    /// The value of each measure that applies. One that has no rows is NaN.
    fn measures(&self, task: &Task, has_pairs: bool, has_replies: bool) -> Vec<(Measure, f64)> {
        let mut measures = vec![(Measure::Loss, self.loss / self.tokens)];
        if has_pairs {
            measures.push((Measure::PairAccuracy, self.correct_pairs / self.pairs));
            measures.push((Measure::PairMargin, self.margin_sum / self.pairs));
        }
        if !has_replies {
            return measures;
        }
        let (TextMetrics { exact_match, chrf, wer }, replies) = (self.text.metrics(), self.text.replies);
        match task {
            Task::Text => {}
            Task::Labels(_) => {
                let f1 =
                    |[right, given, wanted]: &[f64; 3]| (given + wanted > 0.0).then(|| 2.0 * right / (given + wanted));
                let scores: Vec<_> = self.parts.iter().filter_map(f1).collect();
                measures.extend([
                    (Measure::Accuracy, exact_match),
                    (Measure::MacroF1, scores.iter().sum::<f64>() / scores.len() as f64),
                    (Measure::NoLabel, 1.0 - self.valid / replies),
                ]);
            }
            Task::Json(fields) => {
                measures.push((Measure::ValidJson, self.valid / replies));
                let accuracies = self.parts.iter().map(|[right, _, wanted]| right / wanted);
                measures.extend(fields.iter().map(|keys| Measure::Field(keys.join("."))).zip(accuracies));
            }
        }
        measures.extend([(Measure::ExactMatch, exact_match), (Measure::Chrf, chrf), (Measure::Wer, wer)]);
        measures
    }
}

/// One model's counts on the rows of a set.
pub struct Tally {
    task: Task,
    rows: usize,
    groups: Vec<Counts>,
    /// As in [`Confusion::counts`].
    confusion: Vec<Vec<usize>>,
    other_replies: HashMap<String, usize>,
}

/// The 97.5% quantile of Student's t distribution, by its series in 1/`degrees` around the normal one.
fn t_quantile(degrees: f64) -> f64 {
    [1.5895, 2.5558, 2.8225, 2.3723, 1.95996].into_iter().fold(0.0, |sum, term| sum / degrees + term)
}

impl Tally {
    pub fn new(task: &Task) -> Self {
        let labels = if let Task::Labels(labels) = task { labels.len() } else { 0 };
        let confusion = vec![vec![0; labels + 1]; labels];
        Self { task: task.clone(), rows: 0, groups: Vec::new(), confusion, other_replies: HashMap::new() }
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    /// Counts the next row.
    pub fn add(&mut self, reference: &str, outcome: &Outcome) {
        if self.groups.len() < GROUPS {
            let parts = if let Task::Json(fields) = &self.task { fields.len() } else { self.confusion.len() };
            self.groups.push(Counts { parts: vec![[0.0; 3]; parts], ..Counts::default() });
        }
        let counts = &mut self.groups[self.rows % GROUPS];
        self.rows += 1;
        let loss = outcome.loss.unwrap_or_default();
        counts.loss += loss.sum;
        counts.tokens += loss.tokens as f64;
        if let Some(margin) = outcome.margin() {
            counts.pairs += 1.0;
            counts.correct_pairs += f64::from(margin > 0.0);
            counts.margin_sum += margin;
        }
        let Some(reply) = &outcome.reply else { return };
        counts.text.count(reply, reference);
        match &self.task {
            Task::Text => {}
            Task::Labels(labels) => {
                let index_of = |text: &str| labels.binary_search_by(|label| label.as_str().cmp(text.trim())).ok();
                let (Some(wanted), given) = (index_of(reference), index_of(reply)) else { return };
                self.confusion[wanted][given.unwrap_or(labels.len())] += 1;
                counts.parts[wanted][2] += 1.0;
                let Some(given) = given else {
                    *self.other_replies.entry(clip(reply.trim(), 100).into()).or_default() += 1;
                    return;
                };
                counts.valid += 1.0;
                counts.parts[given][0] += f64::from(given == wanted);
                counts.parts[given][1] += 1.0;
            }
            Task::Json(fields) => {
                let (given, wanted) = (parse_json(reply), parse_json(reference));
                counts.valid += f64::from(given.is_some());
                for (keys, part) in fields.iter().zip(&mut counts.parts) {
                    let [given, wanted] = [&given, &wanted].map(|value| field(value.as_ref()?, keys));
                    part[0] += f64::from(given.zip(wanted).is_some_and(|(given, wanted)| are_equal(given, wanted)));
                    part[2] += f64::from(wanted.is_some());
                }
            }
        }
    }

    /// The measures on all rows, and their values with each group left out in turn.
    fn jackknife(&self) -> (Vec<(Measure, f64)>, Vec<Vec<f64>>) {
        let Some(total) = self.groups.iter().cloned().reduce(|sum, group| sum.plus(1.0, group)) else {
            return Default::default();
        };
        let measures = |counts: &Counts| counts.measures(&self.task, total.pairs > 0.0, total.text.replies > 0.0);
        let without =
            |group: &Counts| measures(&total.clone().plus(-1.0, group.clone())).into_iter().map(|(_, value)| value);
        (measures(&total), self.groups.iter().map(|group| without(group).collect()).collect())
    }

    /// The metrics, beside those of `other`, which has counted the same rows.
    pub fn summary(&self, other: Option<&Self>) -> Summary {
        let (measures, own_parts) = self.jackknife();
        let (other_measures, other_parts) = other.map(Self::jackknife).unwrap_or_default();
        let finite = |value: f64| value.is_finite().then_some(value);
        let margin = |index: usize| {
            let pairs = own_parts.iter().zip(&other_parts);
            let differences: Vec<f64> = pairs.filter_map(|(own, other)| Some(own[index] - other.get(index)?)).collect();
            let count = differences.len() as f64;
            let mean = differences.iter().sum::<f64>() / count;
            let squares: f64 = differences.iter().map(|difference| (difference - mean).powi(2)).sum();
            let margin = t_quantile(count - 1.0) * ((count - 1.0) / count * squares).sqrt();
            finite(margin).filter(|_| differences.len() >= MIN_INTERVAL_ROWS)
        };
        let figure = |(index, (measure, value))| Figure {
            measure,
            value: finite(value),
            other: other_measures.get(index).and_then(|(_, value): &(Measure, f64)| finite(*value)),
            margin: margin(index),
        };
        let figures: Vec<_> = measures.into_iter().enumerate().map(figure).collect();
        Summary {
            rows: self.rows,
            confusion: self.confusion().filter(|_| self.groups.iter().any(|group| group.text.replies > 0.0)),
            figures,
        }
    }

    fn confusion(&self) -> Option<Confusion> {
        let Task::Labels(labels) = &self.task else { return None };
        let mut others: Vec<_> = self.other_replies.iter().collect();
        others.sort_by_key(|&(reply, count)| (std::cmp::Reverse(count), reply));
        let other_replies = others.into_iter().take(MAX_OTHER_REPLIES).map(|(reply, count)| (reply.clone(), *count));
        Some(Confusion {
            labels: labels.clone(),
            counts: self.confusion.clone(),
            other_replies: other_replies.collect(),
        })
    }
}
