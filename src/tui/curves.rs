//! A run's metrics as curves of bounded size, so that a million steps are charted as fast as a hundred.

use indexmap::IndexMap;

use crate::{config::Metric, runs::metrics::MetricsRow};

const MAX_POINTS: usize = 1024;
const MAX_EDITS: usize = 256;

/// One metric over the steps of a run. Each point is the mean of up to `stride` values. When there are more than
/// `MAX_POINTS`, neighbouring points are merged in pairs and the stride doubles.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Series {
    buckets: Vec<Bucket>,
    /// How many values fill a bucket. It is 0 until the first merge, which acts as 1.
    stride: usize,
    /// The value before the first step, if there is one.
    pub start: Option<f64>,
    /// The newest value, not averaged.
    pub last: Option<f64>,
}

/// The values whose mean is one point of a [`Series`].
#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Bucket {
    step_sum: f64,
    value_sum: f64,
    count: usize,
}

impl Bucket {
    fn merged(buckets: &[Self]) -> Self {
        let mut merged = Self::default();
        for bucket in buckets {
            merged.add(bucket);
        }
        merged
    }

    fn add(&mut self, other: &Self) {
        self.step_sum += other.step_sum;
        self.value_sum += other.value_sum;
        self.count += other.count;
    }

    /// The mean step and the mean value.
    fn point(&self) -> (f64, f64) {
        let count = self.count as f64;
        (self.step_sum / count, self.value_sum / count)
    }
}

impl Series {
    fn push(&mut self, step: usize, value: Option<f64>) {
        let Some(value) = value else { return };
        self.last = Some(value);
        if step == 0 && self.start.is_none() {
            self.start = Some(value);
        }

        if self.buckets.len() > MAX_POINTS {
            self.buckets = self.buckets.chunks(2).map(Bucket::merged).collect();
            self.stride = 2 * self.stride.max(1);
        }

        let bucket = Bucket { step_sum: step as f64, value_sum: value, count: 1 };
        match self.buckets.last_mut() {
            Some(last) if last.count < self.stride => last.add(&bucket),
            _ => self.buckets.push(bucket),
        }
    }

    /// The points as `(step, value)`.
    pub fn points(&self) -> Vec<(f64, f64)> {
        self.buckets.iter().map(Bucket::point).collect()
    }
}

/// The lowest validation loss of a run, and the step at which it was measured.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LowestLoss {
    pub step: usize,
    pub loss: f64,
}

/// The curves of one run.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Curves {
    pub loss: Series,
    pub eval_loss: Series,
    /// The other evaluation metrics: those of the replies, and the loss on each set.
    pub metrics: IndexMap<Metric, Series>,
    /// The lowest validation loss so far.
    lowest: Option<LowestLoss>,
    /// How many evaluations in a row have had a higher validation loss than the one before.
    rises_in_a_row: usize,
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
    /// If the validation loss has risen at the last two evaluations, where it was lowest.
    pub fn rising_since(&self) -> Option<LowestLoss> {
        if self.rises_in_a_row >= 2 { self.lowest } else { None }
    }

    /// Adds the next row of the run's metrics file.
    pub fn push(&mut self, row: MetricsRow) {
        let step = row.step;
        self.step = step;

        if let Some(loss) = row.eval_loss {
            self.push_eval_loss(step, loss);
        }
        for (metric, value) in row.evaluation() {
            if metric != Metric::Loss {
                self.metrics.entry(metric).or_default().push(step, Some(value));
            }
        }

        self.loss.push(step, row.loss);
        self.reward_margin.push(step, row.figures.reward_margin);
        self.reward_accuracy.push(step, row.figures.reward_accuracy);
        self.reward.push(step, row.figures.reward);
        self.completion_length.push(step, row.figures.completion_length);
        self.no_spread.push(step, row.figures.frac_reward_zero_std);
        self.learning_rate.push(step, row.learning_rate);
        self.grad_norm.push(step, row.grad_norm);

        if row.changed.is_some() {
            self.edits.push(row);
            let excess = self.edits.len().saturating_sub(MAX_EDITS);
            self.edits.drain(..excess);
        }
    }

    fn push_eval_loss(&mut self, step: usize, loss: f64) {
        if self.eval_loss.last.is_some_and(|last| loss > last) {
            self.rises_in_a_row += 1;
        } else {
            self.rises_in_a_row = 0;
        }

        let was_as_low_before = self.lowest.is_some_and(|lowest| lowest.loss <= loss);
        if !was_as_low_before {
            self.lowest = Some(LowestLoss { step, loss });
        }

        self.eval_loss.push(step, Some(loss));
    }
}
