//! Adds up a model's losses and replies, row by row, and computes the metrics and the uncertainty of a difference.
//!
//! Every metric is a function of counts that add up over rows. The rows are dealt into G groups, and a confidence
//! interval comes from the jackknife: with dᵢ the difference between two models when group i is left out,
//! SE² = (G − 1)/G · Σ(dᵢ − d̄)². For a mean over rows, that is the paired t interval. It costs the same for any number
//! of rows, so it can follow results as they come in, and it draws no random numbers.

use std::{cmp::Reverse, collections::HashMap};

use super::{
    counts::{Counts, Measured},
    summary::{Confusion, Cuts, Figure, Measure, Summary},
    task::Task,
};
use crate::{
    data::Reference,
    eval::{Compared, Generated, Outcome},
    text::clip,
};

/// The most groups. It is prime, so that labels which come in turn do not each fill groups of their own.
const GROUPS: usize = 251;
/// With fewer rows there is no interval.
pub const MIN_INTERVAL_ROWS: usize = 5;
/// How many of the replies that are no label are listed.
const MAX_OTHER_REPLIES: usize = 20;

/// One model's counts on the rows of a set.
pub struct Tally {
    task: Task,
    rows: usize,
    groups: Vec<Counts>,
    /// As in [`Confusion::counts`].
    confusion: Vec<Vec<usize>>,
    other_replies: HashMap<String, usize>,
    cuts: Cuts,
}

/// One model's measures. There are none without rows.
#[derive(Default)]
struct Jackknife {
    /// The measures on all rows.
    measures: Vec<Measured>,
    /// For each group, the values of those measures when it is left out.
    without_group: Vec<Vec<f64>>,
}

impl Tally {
    pub fn new(task: &Task) -> Self {
        let label_count = match task {
            Task::Labels(labels) => labels.len(),
            Task::Text | Task::Json(_) => 0,
        };
        // The last column is for the replies that are no label.
        let confusion = vec![vec![0; label_count + 1]; label_count];
        Self {
            task: task.clone(),
            rows: 0,
            groups: Vec::new(),
            confusion,
            other_replies: HashMap::new(),
            cuts: Cuts::default(),
        }
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    /// Counts the next row, which has these references.
    pub fn add(&mut self, references: &[Reference], outcome: &Outcome) {
        if self.groups.len() < GROUPS {
            self.groups.push(Counts::new(&self.task));
        }
        let group = self.rows % GROUPS;
        self.rows += 1;

        self.groups[group].count_losses(outcome);
        for (reply, reference) in outcome.replies.iter().zip(references) {
            self.groups[group].count_reply(reply, reference);
            if reference.has_text() {
                self.count_for_task(group, reply, &reference.parts.content);
            }
        }

        // A reference `goes_on` if it is a piece of a longer plain text. A right reply would go on too, so one that
        // reaches its limit there does not count as cut short.
        if !references.iter().any(|reference| reference.goes_on) {
            for reply in outcome.cut_replies() {
                self.cuts.replies += 1;
                self.cuts.in_reasoning += usize::from(reply.is_cut_in_reasoning());
            }
        }
    }

    /// Counts a reply as a label or as JSON, in the group with this index.
    fn count_for_task(&mut self, group: usize, reply: &Generated, reference: &str) {
        let counts = &mut self.groups[group];
        let content = &reply.parts.content;
        match &self.task {
            Task::Text => {}
            Task::Json(fields) => counts.count_json(content, reference, fields),
            Task::Labels(labels) => {
                let Some(wanted) = label_index(labels, reference) else {
                    return;
                };
                let given = reply.answer().and_then(|answer| label_index(labels, answer));
                counts.count_label(wanted, given);

                let column_of_no_label = labels.len();
                self.confusion[wanted][given.unwrap_or(column_of_no_label)] += 1;
                if given.is_none() {
                    let shortened = clip(content.trim(), 100);
                    *self.other_replies.entry(shortened.into()).or_default() += 1;
                }
            }
        }
    }

    /// The metrics, beside those of `other`, which has counted the same rows.
    pub fn summary(&self, other: Option<&Self>) -> Summary {
        // Both models get the same measures, even if only one of them has called a tool.
        let mut of_both = self.total();
        if let Some(other) = other {
            of_both.add(&other.total(), 1.0);
        }
        let judged = self.jackknife(&of_both);
        let baseline = other.map(|other| other.jackknife(&of_both)).unwrap_or_default();

        // DPO's reference model ranks no pair correctly, and no pair wrongly. Any model at all would beat that share of 0.
        let baseline_ranks_no_pair =
            other.is_some_and(|other| other.groups.iter().all(|group| group.objective.ties_every_pair()));

        let mut figures = Vec::new();
        for (index, measured) in judged.measures.into_iter().enumerate() {
            let differences = differences_in_measure(&judged.without_group, &baseline.without_group, index);
            let mut baseline_value = baseline.measures.get(index).and_then(|other| finite(other.value));
            if measured.measure == Measure::RewardAccuracy && baseline_ranks_no_pair {
                baseline_value = None;
            }

            figures.push(Figure {
                measure: measured.measure,
                value: finite(measured.value),
                other: baseline_value,
                margin: interval_margin(&differences),
            });
        }

        let cuts = Compared { judged: self.cuts, baseline: other.map(|other| other.cuts).unwrap_or_default() };
        Summary { rows: self.rows, figures, confusion: self.confusion(), cuts }
    }

    fn total(&self) -> Counts {
        let mut total = Counts::new(&self.task);
        for group in &self.groups {
            total.add(group, 1.0);
        }
        total
    }

    /// The measures that apply to a set with the counts `of_set`.
    fn jackknife(&self, of_set: &Counts) -> Jackknife {
        if self.groups.is_empty() {
            return Jackknife::default();
        }
        let total = self.total();

        let mut without_group = Vec::with_capacity(self.groups.len());
        for group in &self.groups {
            let mut others = total.clone();
            // A factor of -1 takes the group out again.
            others.add(group, -1.0);
            let measures = others.measures(&self.task, of_set);
            without_group.push(measures.iter().map(|measured| measured.value).collect());
        }
        Jackknife { measures: total.measures(&self.task, of_set), without_group }
    }

    /// The confusion matrix, if the references are labels and there are replies.
    fn confusion(&self) -> Option<Confusion> {
        let Task::Labels(labels) = &self.task else {
            return None;
        };
        if !self.groups.iter().any(Counts::has_texts) {
            return None;
        }

        let mut commonest: Vec<_> = self.other_replies.iter().collect();
        commonest.sort_by_key(|&(reply, count)| (Reverse(count), reply));
        commonest.truncate(MAX_OTHER_REPLIES);
        let other_replies = commonest.into_iter().map(|(reply, count)| (reply.clone(), *count)).collect();
        Some(Confusion { labels: labels.clone(), counts: self.confusion.clone(), other_replies })
    }
}

/// The place of a text among the sorted `labels`, if it is one of them.
fn label_index(labels: &[String], text: &str) -> Option<usize> {
    let text = text.trim();
    labels.binary_search_by(|label| label.as_str().cmp(text)).ok()
}

/// The dᵢ of the measure at `index`, from two models' [`Jackknife::without_group`].
fn differences_in_measure(judged: &[Vec<f64>], baseline: &[Vec<f64>], index: usize) -> Vec<f64> {
    let mut differences = Vec::new();
    for (judged_values, baseline_values) in judged.iter().zip(baseline) {
        if let Some(baseline_value) = baseline_values.get(index) {
            differences.push(judged_values[index] - baseline_value);
        }
    }
    differences
}

/// Half the width of the 95% confidence interval of a difference, from its values with each group left out.
fn interval_margin(differences: &[f64]) -> Option<f64> {
    if differences.len() < MIN_INTERVAL_ROWS {
        return None;
    }

    let count = differences.len() as f64;
    let mean = differences.iter().sum::<f64>() / count;
    let squares: f64 = differences.iter().map(|difference| (difference - mean).powi(2)).sum();
    let standard_error = ((count - 1.0) / count * squares).sqrt();
    finite(t_quantile(count - 1.0) * standard_error)
}

/// The 97.5% quantile of Student's t distribution, by its series in 1/`degrees` around the normal one.
fn t_quantile(degrees: f64) -> f64 {
    // Horner's rule, from the highest power down. The last coefficient is the normal quantile.
    let mut quantile = 0.0;
    for coefficient in [1.5895, 2.5558, 2.8225, 2.3723, 1.95996] {
        quantile = quantile / degrees + coefficient;
    }
    quantile
}

fn finite(value: f64) -> Option<f64> {
    value.is_finite().then_some(value)
}
