//! A run's metrics as curves of bounded size, so that a million steps are charted as fast as a hundred.

use indexmap::IndexMap;

use crate::{config::Metric, runs::metrics::MetricsRow};

const MAX_POINTS: usize = 1024;
const MAX_EDITS: usize = 256;

/// One metric over the steps of a run. Each point is the mean of up to `stride` values. When there are more than
/// `MAX_POINTS`, neighbouring points are merged in pairs and the stride doubles.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Series {
    /// For each point: the sum of its steps, the sum of its values, and how many values it has.
    buckets: Vec<(f64, f64, usize)>,
    stride: usize,
    /// The value before the first step, if there is one.
    pub start: Option<f64>,
    /// The newest value, not averaged.
    pub last: Option<f64>,
}

impl Series {
    fn push(&mut self, step: usize, value: Option<f64>) {
        let Some(value) = value else { return };
        self.last = Some(value);
        self.start = self.start.or((step == 0).then_some(value));
        if self.buckets.len() > MAX_POINTS {
            let sum =
                |pair: &[(f64, f64, usize)]| pair.iter().fold((0.0, 0.0, 0), |a, b| (a.0 + b.0, a.1 + b.1, a.2 + b.2));
            self.buckets = self.buckets.chunks(2).map(sum).collect();
            self.stride = 2 * self.stride.max(1);
        }
        match self.buckets.last_mut().filter(|bucket| bucket.2 < self.stride) {
            Some(open) => *open = (open.0 + step as f64, open.1 + value, open.2 + 1),
            None => self.buckets.push((step as f64, value, 1)),
        }
    }

    /// The points as `(step, value)`.
    pub fn points(&self) -> Vec<(f64, f64)> {
        self.buckets.iter().map(|&(steps, values, count)| (steps / count as f64, values / count as f64)).collect()
    }
}

/// The curves of one run.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Curves {
    pub loss: Series,
    pub eval_loss: Series,
    /// The other evaluation metrics: those of the replies, and the loss on each set.
    pub metrics: IndexMap<Metric, Series>,
    /// The step and the value of the lowest validation loss.
    lowest: Option<(usize, f64)>,
    /// How many evaluations in a row have had a higher validation loss than the one before.
    rises: usize,
    pub reward_margin: Series,
    pub reward_accuracy: Series,
    pub reward: Series,
    pub completion_length: Series,
    /// The share of groups whose rewards are all the same.
    pub no_spread: Series,
    pub learning_rate: Series,
    pub grad_norm: Series,
    /// The newest rows that record a config edit made while the run was training.
    pub edits: Vec<MetricsRow>,
    /// The step of the newest row.
    pub step: usize,
}

impl Curves {
    /// If the validation loss has risen at the last two evaluations, the step at which it was lowest and its value there.
    pub fn rising_since(&self) -> Option<(usize, f64)> {
        self.lowest.filter(|_| self.rises >= 2)
    }

    /// Adds the next row of the run's metrics file.
    pub fn push(&mut self, row: MetricsRow) {
        self.step = row.step;
        self.loss.push(row.step, row.loss);
        if let Some(loss) = row.eval_loss {
            self.rises = if self.eval_loss.last.is_some_and(|last| loss > last) { self.rises + 1 } else { 0 };
            self.lowest = self.lowest.filter(|(_, lowest)| *lowest <= loss).or(Some((row.step, loss)));
        }
        for (metric, value) in row.evaluation().filter(|(metric, _)| *metric != Metric::Loss) {
            self.metrics.entry(metric).or_default().push(row.step, Some(value));
        }
        self.eval_loss.push(row.step, row.eval_loss);
        self.reward_margin.push(row.step, row.figures.reward_margin);
        self.reward_accuracy.push(row.step, row.figures.reward_accuracy);
        self.reward.push(row.step, row.figures.reward);
        self.completion_length.push(row.step, row.figures.completion_length);
        self.no_spread.push(row.step, row.figures.frac_reward_zero_std);
        self.learning_rate.push(row.step, row.learning_rate);
        self.grad_norm.push(row.step, row.grad_norm);
        if row.changed.is_some() {
            self.edits.push(row);
            self.edits.drain(..self.edits.len().saturating_sub(MAX_EDITS));
        }
    }
}
