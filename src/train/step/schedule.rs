//! The schedule of a run: how many steps it has, which rows each step takes, and at what learning rate.
//!
//! The formulas are those of the Hugging Face Trainer. Everything is a function of the config and the step number, so a
//! resumed or edited run needs no scheduler state.

use std::{f64::consts::PI, ops::Range};

use crate::{
    config::{Interval, ObjectiveName, Scheduler, TrainConfig},
    random::Key,
};

/// The step counts of a run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Schedule {
    sequences: usize,
    /// The rows in a full step. The last step of an epoch takes whatever is left.
    rows: usize,
    /// How many steps in a row take the same rows. Only GRPO has more than one.
    repeats: usize,
    pub steps_per_epoch: usize,
    /// The number of steps in the run.
    pub total: usize,
    /// The number of warm-up steps.
    pub warmup: usize,
}

impl Schedule {
    /// The schedule for a training set of `sequences` rows.
    pub fn new(config: &TrainConfig, sequences: usize) -> Self {
        let rows = (config.rows_in_a_step() / config.samples_of_a_row()).max(1);
        let repeats = if config.objective == ObjectiveName::Grpo { config.num_iterations.get() } else { 1 };
        let steps_per_epoch = sequences.div_ceil(rows).max(1).saturating_mul(repeats);
        let total = crate::runs::total_steps(config, steps_per_epoch);
        Self {
            sequences,
            rows,
            repeats,
            steps_per_epoch,
            total,
            warmup: config.warmup_steps.unwrap_or((total as f64 * config.warmup_ratio).ceil() as usize),
        }
    }

    /// The length in steps of an interval such as `eval_steps`.
    pub fn steps_in(self, interval: Interval) -> usize {
        interval.steps(self.steps_per_epoch, self.total)
    }

    /// For the step after `done` finished steps: its epoch, and the range that it takes from that epoch's
    /// [`Self::order`].
    pub fn rows_of_step(self, done: usize) -> (usize, Range<usize>) {
        let start = done % self.steps_per_epoch / self.repeats * self.rows;
        (done / self.steps_per_epoch, start..self.sequences.min(start.saturating_add(self.rows)))
    }

    /// The dataset indices in the order in which an epoch visits them.
    pub fn order(self, config: &TrainConfig, epoch: usize) -> Vec<usize> {
        let mut order: Vec<_> = (0..self.sequences).collect();
        if config.shuffle {
            Key(config.seed).named("order").with(epoch as u64).draws().shuffle(&mut order);
        }
        order
    }

    /// The learning rate of the step after `done` finished steps.
    pub fn learning_rate(self, config: &TrainConfig, done: usize) -> f64 {
        /// The rate at which `polynomial` ends, and the time scale of `inverse_sqrt` when there is no warm-up.
        const FINAL_RATE: f64 = 1e-7;
        const TIME_SCALE: f64 = 10_000.0;
        let peak = config.learning_rate;
        let t = done as f64;
        let warmup = self.warmup as f64;
        let progress = (t - warmup) / (self.total as f64 - warmup).max(1.0);
        let decay_to = |end: f64, factor: f64| (peak - end.min(peak)) * factor + end.min(peak);
        let least = config.min_learning_rate;
        match config.lr_scheduler_type {
            Scheduler::Constant => peak,
            _ if done < self.warmup => peak * t / warmup,
            Scheduler::ConstantWithWarmup => peak,
            Scheduler::Linear => decay_to(least, 1.0 - progress),
            Scheduler::Cosine | Scheduler::CosineWithRestarts => decay_to(least, (1.0 + (PI * progress).cos()) / 2.0),
            Scheduler::Polynomial => decay_to(if least > 0.0 { least } else { FINAL_RATE }, 1.0 - progress),
            Scheduler::InverseSqrt if self.warmup == 0 => peak * (TIME_SCALE / (t + TIME_SCALE)).sqrt(),
            Scheduler::InverseSqrt => peak * (warmup / t).sqrt(),
        }
    }
}
