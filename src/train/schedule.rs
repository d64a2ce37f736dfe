//! How many steps a run has, which rows each takes, and at what rate, as in the Hugging Face Trainer.

use std::{f64::consts::PI, ops::Range, time::Duration};

use crate::{
    config::{Scheduler, TrainConfig},
    random::Key,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Plan {
    sequences: usize,
    /// Rows in a full step. An epoch's last step takes what is left.
    rows: usize,
    pub steps_per_epoch: usize,
    pub total: usize,
    pub warmup: usize,
}

impl Plan {
    pub fn new(config: &TrainConfig, sequences: usize) -> Self {
        let rows = config.rows_in_a_step();
        let steps_per_epoch = sequences.div_ceil(rows).max(1);
        let total = Self::steps(config, steps_per_epoch);
        Self { sequences, rows, steps_per_epoch, total, warmup: (total as f64 * config.warmup_ratio).ceil() as usize }
    }

    pub fn steps(config: &TrainConfig, steps_per_epoch: usize) -> usize {
        crate::runs::total_steps(config, steps_per_epoch)
    }

    /// The epoch of the step after `done` steps, and that step's stretch of the epoch's order.
    pub fn place(self, done: usize) -> (usize, Range<usize>) {
        let start = done % self.steps_per_epoch * self.rows;
        (done / self.steps_per_epoch, start..self.sequences.min(start.saturating_add(self.rows)))
    }

    pub fn order(self, config: &TrainConfig, epoch: usize) -> Vec<usize> {
        let mut order: Vec<_> = (0..self.sequences).collect();
        if config.shuffle {
            Key(config.seed).named("order").with(epoch as u64).draws().shuffle(&mut order);
        }
        order
    }

    /// The rate of the step after `done` steps.
    pub fn learning_rate(self, config: &TrainConfig, done: usize) -> f64 {
        /// Where `polynomial` ends, and the time scale of `inverse_sqrt` when there is no warm-up.
        const FLOOR: f64 = 1e-7;
        const SCALE: f64 = 10_000.0;
        let peak = config.learning_rate;
        let t = done as f64;
        let warmup = self.warmup as f64;
        let progress = (t - warmup) / (self.total as f64 - warmup).max(1.0);
        match config.lr_scheduler_type {
            Scheduler::Constant => peak,
            _ if done < self.warmup => peak * t / warmup,
            Scheduler::ConstantWithWarmup => peak,
            Scheduler::Linear => peak * (1.0 - progress),
            Scheduler::Cosine | Scheduler::CosineWithRestarts => peak * (1.0 + (PI * progress).cos()) / 2.0,
            Scheduler::Polynomial => (peak - FLOOR.min(peak)) * (1.0 - progress) + FLOOR.min(peak),
            Scheduler::InverseSqrt if self.warmup == 0 => peak * (SCALE / (t + SCALE)).sqrt(),
            Scheduler::InverseSqrt => peak * (warmup / t).sqrt(),
        }
    }
}

/// Running means of a step's seconds and tokens, and how many steps they have seen.
#[derive(Default)]
pub struct Pace(Option<(f64, f64)>, usize);

impl Pace {
    pub fn add(&mut self, time: Duration, tokens: usize) {
        let seconds = time.as_secs_f64().max(1e-9);
        let tokens = tokens as f64;
        // A step counts by its share of the last ten seconds, so that short steps do not make the figures jump.
        let weight = (seconds / 10.0).clamp(1.0 / (self.1 + 1) as f64, 1.0);
        let blend = |mean: f64, value: f64| mean + weight * (value - mean);
        *self = Self(
            Some(self.0.map_or((seconds, tokens), |mean| (blend(mean.0, seconds), blend(mean.1, tokens)))),
            self.1 + 1,
        );
    }

    pub fn tokens_per_second(&self) -> f64 {
        self.0.map_or(0.0, |(seconds, tokens)| tokens / seconds)
    }

    /// At most some centuries, so that it is always a `Duration`.
    pub fn seconds_for(&self, steps: usize) -> f64 {
        self.0.map_or(0.0, |(seconds, _)| (seconds * steps as f64).min(1e10))
    }
}
