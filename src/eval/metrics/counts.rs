//! The counts of some of a set's rows, and the measures that are computed from them.
//!
//! The counts of two groups of rows add up to those of both, so a group can also be taken out of a total.

use super::{
    calls::CallCounts,
    json::{are_equal, field, parse_json},
    objective::ObjectiveCounts,
    summary::Measure,
    task::{Task, is_exact_match},
    text::TextCounts,
};
use crate::{
    data::Reference,
    eval::{Generated, Outcome},
};

#[derive(Clone, Default)]
pub struct Counts {
    loss: f64,
    tokens: f64,
    /// The number of preference pairs.
    pairs: f64,
    /// How many of them are ranked correctly.
    correct_pairs: f64,
    /// A pair's margin is the rejected reply's loss per token minus the chosen one's.
    margin_sum: f64,
    pub objective: ObjectiveCounts,
    /// The number of replies that have a reference, and how many of them are exact matches.
    replies: f64,
    exact: f64,
    /// The number of all replies, with or without a reference, and of their tokens.
    written: f64,
    reply_tokens: f64,
    calls: CallCounts,
    /// This has only the replies whose reference has a text.
    text: TextCounts,
    /// Replies that are a label, or that are JSON.
    valid: f64,
    /// One for each label or JSON field.
    parts: Vec<PartCounts>,
}

/// The counts of one label or JSON field.
#[derive(Clone, Copy, Default)]
struct PartCounts {
    /// In how many replies it is right.
    right: f64,
    /// How many replies are this label. It is not counted for a field.
    given: f64,
    /// How many references have it.
    wanted: f64,
}

/// The value of one measure.
pub struct Measured {
    pub measure: Measure,
    pub value: f64,
}

impl Counts {
    /// The counts of no rows.
    pub fn new(task: &Task) -> Self {
        let part_count = match task {
            Task::Text => 0,
            Task::Labels(labels) => labels.len(),
            Task::Json(fields) => fields.len(),
        };
        Self { parts: vec![PartCounts::default(); part_count], ..Self::default() }
    }

    pub fn has_texts(&self) -> bool {
        self.text.replies > 0.0
    }

    /// Counts a row's loss, its margin if it is a preference pair, and what an objective makes of it.
    pub fn count_losses(&mut self, outcome: &Outcome) {
        let loss = outcome.loss.unwrap_or_default();
        self.loss += loss.sum;
        self.tokens += loss.tokens as f64;
        self.objective.count(outcome);

        if let Some(margin) = outcome.margin() {
            self.pairs += 1.0;
            self.margin_sum += margin;
            if margin > 0.0 {
                self.correct_pairs += 1.0;
            }
        }
    }

    /// Counts what is measured of any reply, whatever the task.
    pub fn count_reply(&mut self, reply: &Generated, reference: &Reference) {
        self.written += 1.0;
        self.reply_tokens += reply.tokens as f64;
        if reference.is_absent {
            return;
        }

        self.replies += 1.0;
        self.exact += f64::from(is_exact_match(reply, &reference.parts));
        self.calls.count(&reply.parts.tool_calls, &reference.parts.tool_calls);
        if reference.has_text() {
            self.text.count(&reply.parts.content, &reference.parts.content);
        }
    }

    /// Counts a row whose reference is the label with the index `wanted`. `given` is the reply's, if it is a label.
    pub fn count_label(&mut self, wanted: usize, given: Option<usize>) {
        self.parts[wanted].wanted += 1.0;
        let Some(given) = given else {
            return;
        };

        self.valid += 1.0;
        self.parts[given].given += 1.0;
        if given == wanted {
            self.parts[given].right += 1.0;
        }
    }

    /// Counts whether a reply is JSON, and which of its `fields` are right.
    pub fn count_json(&mut self, reply: &str, reference: &str, fields: &[Vec<String>]) {
        let reply = parse_json(reply);
        if reply.is_some() {
            self.valid += 1.0;
        }
        let Some(reference) = parse_json(reference) else {
            return;
        };

        for (keys, part) in fields.iter().zip(&mut self.parts) {
            let Some(wanted) = field(&reference, keys) else { continue };
            part.wanted += 1.0;

            let given = reply.as_ref().and_then(|reply| field(reply, keys));
            if given.is_some_and(|given| are_equal(given, wanted)) {
                part.right += 1.0;
            }
        }
    }

    /// Adds `factor` times the other counts to these.
    pub fn add(&mut self, other: &Self, factor: f64) {
        self.loss += factor * other.loss;
        self.tokens += factor * other.tokens;
        self.pairs += factor * other.pairs;
        self.correct_pairs += factor * other.correct_pairs;
        self.margin_sum += factor * other.margin_sum;
        self.replies += factor * other.replies;
        self.written += factor * other.written;
        self.reply_tokens += factor * other.reply_tokens;
        self.exact += factor * other.exact;
        self.valid += factor * other.valid;
        self.calls.add(&other.calls, factor);
        self.objective.add(&other.objective, factor);
        self.text.add(&other.text, factor);

        for (part, other) in self.parts.iter_mut().zip(&other.parts) {
            part.right += factor * other.right;
            part.given += factor * other.given;
            part.wanted += factor * other.wanted;
        }
    }

    /// The value of each measure that applies to a set with the counts `total`. One that has no rows here is NaN.
    pub fn measures(&self, task: &Task, total: &Self) -> Vec<Measured> {
        let mut measures = vec![Measured { measure: Measure::Loss, value: self.loss / self.tokens }];
        measures.extend(self.objective.measures(&total.objective));
        if total.pairs > 0.0 {
            measures.push(Measured { measure: Measure::PairAccuracy, value: self.correct_pairs / self.pairs });
            measures.push(Measured { measure: Measure::PairMargin, value: self.margin_sum / self.pairs });
        }
        if total.replies > 0.0 {
            measures.extend(self.measures_against_references(task, total));
        }
        if total.written > 0.0 {
            measures.push(Measured { measure: Measure::Length, value: self.reply_tokens / self.written });
        }
        measures
    }

    fn measures_against_references(&self, task: &Task, total: &Self) -> Vec<Measured> {
        let mut measures = self.calls.measures(&total.calls);
        if total.has_texts() {
            measures.extend(self.measures_of_task(task));
        }
        measures.push(Measured { measure: Measure::ExactMatch, value: self.exact / self.replies });
        if total.has_texts() {
            let text = self.text.metrics();
            measures.push(Measured { measure: Measure::Chrf, value: text.chrf });
            measures.push(Measured { measure: Measure::Wer, value: text.wer });
        }
        measures
    }

    /// The measures that only labels or only JSON have.
    fn measures_of_task(&self, task: &Task) -> Vec<Measured> {
        let mut measures = Vec::new();
        let valid_share = self.valid / self.text.replies;
        match task {
            Task::Text => {}
            Task::Labels(_) => {
                let right: f64 = self.parts.iter().map(|label| label.right).sum();
                measures.push(Measured { measure: Measure::Accuracy, value: right / self.text.replies });
                measures.push(Measured { measure: Measure::MacroF1, value: self.macro_f1() });
                measures.push(Measured { measure: Measure::NoLabel, value: 1.0 - valid_share });
            }
            Task::Json(fields) => {
                measures.push(Measured { measure: Measure::ValidJson, value: valid_share });
                if !fields.is_empty() {
                    let right: f64 = self.parts.iter().map(|field| field.right).sum();
                    let wanted: f64 = self.parts.iter().map(|field| field.wanted).sum();
                    measures.push(Measured { measure: Measure::FieldAccuracy, value: right / wanted });
                }
                for (keys, part) in fields.iter().zip(&self.parts) {
                    let measure = Measure::Field(keys.join("."));
                    measures.push(Measured { measure, value: part.right / part.wanted });
                }
            }
        }
        measures
    }

    /// The mean over the labels that occur of F1 = 2 · right / (given + wanted).
    fn macro_f1(&self) -> f64 {
        let mut scores = Vec::new();
        for label in &self.parts {
            let occurrences = label.given + label.wanted;
            if occurrences > 0.0 {
                scores.push(2.0 * label.right / occurrences);
            }
        }
        scores.iter().sum::<f64>() / scores.len() as f64
    }
}
